// Turns a batch's keys into rows, ahead of a lookup or an update. They go to the call's matrix.
#pragma once

#include "cpu/batch.h"
#include "cpu/find_keys.h"
#include "cpu/scan.h"
#include "keyed/admission.h"

namespace fj::cpu {

using keyed::Work;

// Each task works on a copy of the Work, which no store can alias.
struct StageRunner {
  const Team& team;

  template <class Stage>
  void each(const Work& work, int64_t) const {
    const int64_t count = Stage::count(work);
    team.for_work(24 * count).split(count, [&](int64_t begin, int64_t end, int64_t) {
      const Work own = work;
      for (int64_t i = begin; i < end; ++i) Stage::visit(own, i);
    });
  }

  template <class Stage>
  void scan(const Work& work, int64_t) const {
    cpu::scan(team, keyed::AsScan<Stage>{Stage::count(work), work});
  }

  template <class Stage>
  void scan_until_enough(const Work work, int64_t) const {
    constexpr int64_t kBlock = 64;
    const int64_t count = Stage::count(work), enough = Stage::enough(work);
    int64_t total = 0;
    for (int64_t first = 0; first < count && total < enough; first += kBlock) {
      uint64_t terms = 0;  // gathered first, since a branch on each would often be mispredicted
      for (int64_t i = 0; i < lesser(kBlock, count - first); ++i) {
        terms |= uint64_t(Stage::term(work, first + i)) << i;
      }
      for (; terms; terms &= terms - 1)
        Stage::put(work, first + __builtin_ctzll(terms), total++, 1);
    }
    Stage::finish(work, total);
  }

  template <class Visit>
  void each_part(const Work& work, const Visit& visit) const {
    const Team some = team.for_work(24 * work.batch.id_count);
    for_each_part<Pooling::none>(work.batch, some, [&](int64_t f, int64_t begin, int64_t end) {
      visit(f, work.tables[work.batch.features[f].table], begin, end);
    });
  }

  void stamp(const Work& work) const {
    if (!work.stamp || work.control->status) return;
    each_part(work, [&](int64_t, const keyed::Table& shared, int64_t begin, int64_t end) {
      if (!shared.ticks && !shared.steps) return;
      const keyed::Table table = shared;
      const int64_t *const rows = work.rows, now = work.now;
      const uint32_t step = uint32_t(table.progress->step);
      const bool counts = work.stamp == keyed::kStampAndCount;
      for (int64_t p = begin; p < end; ++p) {
        const int64_t coming = greater(rows[lesser(p + 96, end - 1)], 0);
        if (table.ticks) fetch_soon(table.ticks + coming);
        if (table.steps) fetch_soon(table.steps + coming);
        if (rows[p] >= 0) table.note_use(rows[p], now, step, counts);
      }
    });
  }
};

// Tells whether any of these keys is absent.
inline bool find_rows(const Work& work, const keyed::Table& table, int64_t begin, int64_t end) {
  const auto find = [&](const auto* keys) {
    return find_keys(table.index, keys + begin, end - begin, work.rows + begin) > 0;
  };
  const Integers ids = work.batch.ids;
  bool has_absent = ids.wide ? find(static_cast<const int64_t*>(ids.data))
                             : find(static_cast<const int32_t*>(ids.data));
  if (work.skipped || (has_absent && (table.has_padding || work.leaves_absent(table)))) {
    const Work own = work;
    const keyed::Table copy = table;
    has_absent = false;
    for (int64_t p = begin; p < end; ++p) {
      has_absent |= (own.rows[p] = own.settle(copy, p, own.rows[p])) == kAbsent;
    }
  }
  return has_absent;
}

inline int keys(const Call& call, Fault& fault) {
  if (has_bad_offset(call)) return describe_fault(call.batch, fault);
  const Work work{*static_cast<const keyed::Request*>(call.result), call.batch, call.storage.seed,
                  static_cast<int64_t*>(call.matrix.data),          0,          1};
  const StageRunner run{call.runtime};
  Flag bad_id, absent;
  run.each_part(work, [&](int64_t f, const keyed::Table& table, int64_t begin, int64_t end) {
    const Integers ids = work.batch.ids;
    int64_t* const rows = work.rows;
    if (!table.progress) {
      const uint64_t count = work.batch.features[f].rows;
      bool is_bad = false;
      for (int64_t p = begin; p < end; ++p) {
        is_bad |= uint64_t(ids[p]) >= count;
        rows[p] = uint64_t(ids[p]) < count ? ids[p] : keyed::kLeftOut;
      }
      if (is_bad && !work.batch.skip_bad_ids) bad_id.raise();
    } else if (work.gives_keys) {
      for (int64_t p = begin; p < end; ++p) rows[p] = work.key_in(table, ids[p]);
    } else if (find_rows(work, table, begin, end)) {
      absent.raise();
      if (work.absent == keyed::kIsRefused) work.refuse(keyed::kKeptOut, f, 0);
    }
  });
  if (bad_id.raised) return describe_fault(call.batch, fault);
  work.absent >= keyed::kIsAdmitted ? keyed::admit(work, run, absent.raised) : run.stamp(work);
  fault = {work.control->feature, 0, work.control->amount, 0, 0, 0};
  return int(work.control->status);
}

}  // namespace fj::cpu
