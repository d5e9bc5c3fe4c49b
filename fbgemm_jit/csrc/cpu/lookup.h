// The forward pass: gathers rows, and pools them.
#pragma once

#include "cpu/batch.h"
#include "cpu/columns.h"

namespace fj::cpu {

// Pools one tile of columns for some items of one feature. Tells whether every id was in range.
template <class Config, class Tile>
FJ_INLINE bool pool_tile(const Call& call, const typename Config::Rule::Step& step, int64_t f,
                         int64_t begin, int64_t end, Tile tile) {
  using Rule = typename Config::Rule;
  using Weight = typename Config::Weights::Stored;
  using Output = typename Config::Output::Stored;
  // Local copies, which no store to the output can alias.
  const Batch batch = call.batch;
  const Storage storage = call.storage;
  Feature feature = batch.features[f];
  if (Config::kWidth) feature.dim = Config::kWidth;

  const Items<Config::kPooling> items{batch};
  const Block<Output> output = items.template block<Output>(call.matrix, f);
  const auto* ids = static_cast<const typename Config::Id*>(batch.ids.data);
  const auto address = [&](int64_t p) { return RowAddress{storage, feature, ids[p]}; };
  const auto is_valid = [&](int64_t p) { return uint64_t(ids[p]) < uint64_t(feature.rows); };

  const int64_t bytes = tile.width() * sizeof(Weight);
  const int64_t distance = prefetch_distance(bytes);
  const int64_t span = prefetch_span(bytes, !Config::kWidth);
  const uintptr_t first_row =
      uintptr_t(RowAddress{storage, feature, 0}.weights<Weight>() + tile.column);
  const auto prefetch_row = [&](int64_t p) {
    prefetch(first_row + uintptr_t(ids[p]) * feature.dim * sizeof(Weight), span);
  };

  int64_t p = items.first_id(begin);
  const int64_t last = items.first_id(end) - 1;
  for (int64_t ahead = p; ahead <= lesser(p + distance - 1, last); ++ahead) prefetch_row(ahead);

  bool all_valid = true;
  for (int64_t item = begin; item < end; ++item) {
    const int64_t stop = items.first_id(item + 1);
    const int64_t length = stop - p;
    Output* out = output[item] + tile.column;
    prefetch(uintptr_t(out) + 4 * output.stride * sizeof(Output), tile.width() * sizeof(Output));
    Floats sums[Tile::kVectors] = {};
    for (; p < stop; ++p) {
      prefetch_row(lesser(p + distance, last));
      if (__builtin_expect(!is_valid(p), false)) {
        all_valid = false;
        continue;
      }
      const Weight* row = address(p).template weights<Weight>() + tile.column;
      float scale = Rule::lookup_scale(step, address(p));
      if (Config::kWeighted) scale *= batch.sample_weights[p];
      FJ_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        const Floats value = load<typename Config::Weights>(row + v * kLanes, tile.lanes(v));
        sums[v] = Config::kWeighted || Rule::kScalesLookup
                      ? multiply_add(spread(scale), value, sums[v])
                      : sums[v] + value;
      }
    }
    const float share = Config::kPooling == Pooling::mean ? 1.0f / greater(length, 1) : 1.0f;
    FJ_UNROLL
    for (int v = 0; v < Tile::kVectors; ++v) {
      store<typename Config::Output>(out + v * kLanes, sums[v] * share, tile.lanes(v));
    }
  }
  return all_valid;
}

template <class Config>
Status lookup(const Call& call, Fault& fault) {
  using Rule = typename Config::Rule;
  if (has_bad_offset(call)) return describe_fault(call.batch, fault);
  typename Rule::Step step{};
  if (Rule::kScalesLookup) step = call.storage.prepare<Rule>();
  Flag bad_id;
  const auto pool = [&](int64_t f, int64_t begin, int64_t end) __attribute__((flatten)) {
    for_each_tile<Config::kWidth>(call.batch.features[f].dim, [&](auto tile) {
      if (!pool_tile<Config>(call, step, f, begin, end, tile)) bad_id.raise();
    });
  };
  for_each_part<Config::kPooling>(call.batch, team_for(call), pool);
  return bad_id.raised && !call.batch.skip_bad_ids ? describe_fault(call.batch, fault) : kOk;
}

}  // namespace fj::cpu
