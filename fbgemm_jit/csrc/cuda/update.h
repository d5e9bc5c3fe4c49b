// The backward pass, in two stages around torch's sort: list each id's row, then update each
// distinct row once. A fault in the first stage leaves the second with nothing to do.
#pragma once

#include "common/slots.h"
#include "cuda/device.h"
#include "cuda/rule_row.h"

namespace fj::cuda {

template <class Config>
FJ_KERNEL void list_occurrences(const Call call) {
  const Batch& batch = call.batch;
  const Scratch& scratch = call.runtime.scratch;
  const int64_t p = thread_index();
  bool bad = sees_bad_offset(batch) || (p == 0 && rows_are_stale(call));
  if (p < batch.id_count) {
    Occurrence occurrence = locate<Config>(call, p);
    if (Config::kWeighted) {
      const float bound = call.storage.max_gradient();
      occurrence.scale *= rule_math::weight_of_clipped(batch.sample_weights[p], bound);
    }
    scratch.listed[p] = occurrence;
    const Feature& feature = batch.features[occurrence.feature];
    const int64_t id = batch.ids[p];
    const bool is_valid = uint64_t(id) < uint64_t(feature.rows);
    bad |= !is_valid && !batch.skip_bad_ids;
    // An id that is skipped, or left to another pass, is listed as the row past the last.
    const bool counts = is_valid && feature.dim && !(Config::kPadded && feature.is_padding(id));
    scratch.keys.set(p, counts ? feature.first_row + id : batch.total_rows);
  }
  if (bad) atomicExch(&scratch.control->failed, 1);
  report_if(bad, call);
}

static FJ_KERNEL void arrange_occurrences(const Scratch scratch, const int64_t count) {
  const int64_t i = thread_index();
  if (i < count) scratch.sorted[i] = scratch.listed[scratch.order[i]];
}

// Keeps what `State.largest` reads up to date. It is rare enough for one block to do.
template <class Rule>
FJ_DEVICE void refresh_largest(const Call& call) {
  __shared__ float of_warp[kBlock / kWarp];
  const Storage& storage = call.storage;
  float largest = -kInfinity;
  const bool is_due = Rule::is_refresh_due(storage.hyperparameters + 1, double(*storage.step + 1));
  for_each_row_state(call.batch, storage, Rule::kLargestOf, [&](const float* values, int64_t n) {
    _Pragma("unroll 16") for (int64_t i = threadIdx.x; is_due && i < n; i += kBlock) {
      largest = rule_math::maximum(largest, values[i]);
    }
  });
  largest = Group<kWarp, 1>::fold<rule_math::Max>(largest);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = largest;
  __syncthreads();
  if (!is_due || threadIdx.x != 0) return;
  for (const float value : of_warp) largest = rule_math::maximum(largest, value);
  if (largest != -kInfinity) *storage.states[Rule::kLargest] = largest;
}

// The step advances here, on the device, so that replaying a CUDA graph advances it too.
template <class Config>
FJ_KERNEL void begin_step(const Call call) {
  using Rule = typename Config::Rule;
  Control& control = *call.runtime.scratch.control;
  if (control.failed) return;
  if constexpr (Rule::kLargestOf >= 0) refresh_largest<Rule>(call);
  if (threadIdx.x != 0) return;
  control.step_values<Rule>() = call.storage.prepare<Rule>();
  control.step = *call.storage.step;
  if (Config::kFused) ++*call.storage.step;
}

// The end of the run of equal keys that starts at `begin`. Most runs are short, so it gallops.
FJ_DEVICE uint32_t end_of_run(const Call& call, int64_t begin) {
  const Integers& keys = call.runtime.scratch.keys;
  const int64_t key = keys[begin], left = call.batch.id_count - begin;
  int64_t reach = 1;
  while (reach < left && keys[begin + reach] == key) reach *= 2;
  const int64_t last_known = begin + reach / 2;
  const auto is_same = [&](int64_t i) { return keys[last_known + i] == key; };
  return uint32_t(last_known + 1 + last_where(lesser(reach, left) - reach / 2, is_same));
}

struct alignas(16) Run {
  uint32_t begin, end, row;
  int32_t feature;
};

// A warp updates the rows whose runs start among its `share` of the sorted positions. Its lanes
// first look the runs up side by side, so that those dependent reads are waited for once, not once
// per row.
template <class Config>
FJ_KERNEL void update_rows(const Call call, const int share) {
  using Rule = typename Config::Rule;
  using Weight = typename Config::Weights::Stored;
  using Lanes = Group<Config::kWidth, Config::kPack>;
  __shared__ Run runs_of_warp[kBlock / kWarp][kWarp];

  const Batch& batch = call.batch;
  const Scratch& scratch = call.runtime.scratch;
  if (scratch.control->failed) return;
  const int lane = lane_index();
  const int64_t i = warp_index() * share + lane;
  const int64_t key = lane < share && i < batch.id_count ? scratch.keys[i] : batch.total_rows;
  const bool starts_run = key < batch.total_rows && (i == 0 || scratch.keys[i - 1] != key);
  const unsigned starters = lanes_where(starts_run);
  Run* const runs = runs_of_warp[threadIdx.x / kWarp];
  if (starts_run) {
    const int32_t f = scratch.sorted[i].feature;
    const uint32_t row = uint32_t(key - batch.features[f].first_row);
    runs[count_earlier(starters)] = Run{uint32_t(i), end_of_run(call, i), row, f};
  }
  __syncwarp();

  const typename Rule::Step step = scratch.control->step_values<Rule>();
  const float bound = call.storage.max_gradient();
  for (int r = lane / Lanes::kLanes; r < __popc(starters); r += kWarp / Lanes::kLanes) {
    const Run run = runs[r];
    const Feature feature = batch.features[run.feature];
    const RowAddress address{call.storage, feature, run.row};
    Weight* weights = address.weights<Weight>();
    if (Lanes::lane() == 0) address.note_change();
    const int64_t slot = slot_of(batch, address, run.begin);
    if constexpr (Config::kSquares) {
      const float squares =
          RuleRow<Config>(call, address, weights, bound).squares(run.begin, run.end);
      if (Lanes::lane() == 0) static_cast<float*>(call.result)[slot] = squares;
      continue;
    }
    if (Config::kSparse) {
      weights = static_cast<Weight*>(call.storage.weights) + slot * batch.max_dim;
      if (Lanes::lane() == 0) {
        static_cast<Extent*>(call.result)[slot] = {address.first_element(), feature.dim};
      }
    }
    const uint64_t noise_key =
        Config::kStochasticRounding
            ? table_noise_key(*call.storage.seed, scratch.control->step, feature.table)
            : 0;
    RuleRow<Config> row(call, address, weights, bound);
    uint32_t from = run.begin;
    do {
      const uint32_t to = Rule::kPerOccurrence ? from + 1 : run.end;
      row.update(step, from, to, row_noise_key(noise_key, run.row, from - run.begin));
      from = to;
    } while (from < run.end);
    row.finish();
  }
}

// A warp's groups take its rows one after another. So it has one position for each group, and more
// only if that leaves enough warps to fill the GPU.
template <class Config>
int positions_per_warp(const Call& call) {
  const int64_t warps = threads_to_fill(call.runtime.stream) / kWarp;
  int share = kWarp / Group<Config::kWidth, Config::kPack>::kLanes;
  while (share < kWarp && call.batch.id_count >= 2 * share * warps) share *= 2;
  return share;
}

template <class Config>
Status update(const Call& call, Fault& fault) {
  const int64_t ids = call.batch.id_count;
  Launcher launcher(call.runtime.stream);
  if (!call.runtime.scratch.is_sorted) {
    prepare_to_locate<Config>(launcher, call);
    launcher.launch(list_occurrences<Config>, ids, call);
    return launcher.finish(fault);
  }
  launcher.launch(begin_step<Config>, kBlock, call);
  launcher.launch(arrange_occurrences, ids, call.runtime.scratch, ids);
  if constexpr (!Config::Rule::kPerOccurrence) {
    constexpr int kLanes = GradientSum<Config>::Lanes::kLanes;
    for (int level = 1; node_count(call.batch, level); ++level) {
      launcher.launch(sum_nodes<Config>, node_count(call.batch, level) * kLanes, call, level);
    }
  }
  const int share = positions_per_warp<Config>(call);
  launcher.launch(update_rows<Config>, divide_up(ids, share) * kWarp, call, share);
  return launcher.finish(fault);
}

}  // namespace fj::cuda
