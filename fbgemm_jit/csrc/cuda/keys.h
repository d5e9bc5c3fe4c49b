// Turns a batch's keys into rows, ahead of a lookup or an update. They go to the call's matrix.
// The host never learns how many items a stage has, so it launches enough threads for any.
#pragma once

#include "cuda/runtime.h"
#include "cuda/scan.h"
#include "keyed/admission.h"

namespace fj::cuda {

using keyed::Work;

template <class Stage>
FJ_KERNEL void visit_stage(const Work work) {
  const int64_t count = Stage::count(work);
  for (int64_t i = thread_index(); i < count; i += thread_count()) Stage::visit(work, i);
}

static FJ_KERNEL void find_rows(const Call call, const Work work) {
  const Batch& batch = call.batch;
  const int64_t p = thread_index();
  bool bad = sees_bad_offset(batch);
  if (p < batch.id_count) {
    const int64_t f = work.feature_at(p), id = batch.ids[p];
    const keyed::Table& table = work.tables[batch.features[f].table];
    if (!table.progress) {
      const bool is_valid = uint64_t(id) < uint64_t(batch.features[f].rows);
      work.rows[p] = is_valid ? id : keyed::kLeftOut;
      bad |= !is_valid && !batch.skip_bad_ids;
    } else if (work.gives_keys) {
      work.rows[p] = work.key_in(table, id);
    } else {
      work.rows[p] = work.settle(table, p, table.index.find(id));
      const bool is_refused = work.rows[p] == kAbsent && work.absent == keyed::kIsRefused;
      if (is_refused) work.refuse(keyed::kKeptOut, f, 0);
    }
  }
  if (bad) work.refuse(kBadId, 0, 0);
  report_if(bad, call);
}

struct StampRows {
  static FJ_INLINE int64_t count(const Work& w) { return w.unless_refused(w.batch.id_count); }

  static FJ_INLINE void visit(const Work& w, int64_t p) {
    const keyed::Table& table = w.tables[w.batch.features[w.feature_at(p)].table];
    if (!table.progress || w.rows[p] < 0) return;
    const bool counts = w.stamp == keyed::kStampAndCount;
    table.note_use(w.rows[p], w.now, uint32_t(table.progress->step), counts);
  }
};

// The kernels that follow skip all ids of a batch that was refused.
static FJ_KERNEL void report_refusal(const Stream stream, const Work work) {
  const keyed::Control& control = *work.control;
  if (!control.status) return;
  if (thread_index() < work.batch.id_count) work.rows[thread_index()] = keyed::kLeftOut;
  if (thread_index() == 0 && control.status != kBadId && stream.takes_report()) {
    const Fault fault{control.feature, 0, control.amount, 0, 0, 0};
    stream.post(control.status + 256 * stream.sender, fault);
  }
}

struct StageRunner {
  Launcher& launcher;
  const Stream& stream;

  template <class Stage>
  void each(const Work& work, int64_t most) const {
    launcher.launch(visit_stage<Stage>, lesser(most, 1 << 20), work);
  }

  template <class Stage>
  void scan(const Work& work, int64_t most) const {
    cuda::scan(launcher, stream, keyed::AsScan<Stage>{most, work}, work.scan_sums);
  }

  template <class Stage>
  void scan_until_enough(const Work& work, int64_t most) const {
    scan<Stage>(work, most);
  }

  void stamp(const Work& work) const {
    if (work.stamp) each<StampRows>(work, work.batch.id_count);
  }
};

inline int keys(const Call& call, Fault& fault) {
  const Work work{*static_cast<const keyed::Request*>(call.result), call.batch, call.storage.seed,
                  static_cast<int64_t*>(call.matrix.data),          0,          8};
  Launcher launcher(call.runtime.stream);
  const StageRunner run{launcher, call.runtime.stream};
  send_starts(launcher, call);
  launcher.launch(find_rows, call.batch.id_count, call, work);
  work.absent >= keyed::kIsAdmitted ? keyed::admit(work, run, true) : run.stamp(work);
  launcher.launch(report_refusal, call.batch.id_count, call.runtime.stream, work);
  return launcher.finish(fault);
}

}  // namespace fj::cuda
