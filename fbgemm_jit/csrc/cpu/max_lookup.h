// The forward pass that keeps the largest of each column in a bag, and tells which id had it.
#pragma once

#include "common/fp8_bias.h"
#include "cpu/batch.h"
#include "cpu/columns.h"

namespace fj::cpu {

// Tells whether every id was in range.
template <class Config>
__attribute__((flatten)) bool pool_maxima(const Call& call, const typename Config::Rule::Step step,
                                          int64_t f, int64_t begin, int64_t end) {
  using Weights = typename Config::Weights;
  using Weight = typename Weights::Stored;
  using Output = typename Config::Output::Stored;
  // Local copies, which no store can alias.
  const Batch batch = call.batch;
  const Storage storage = call.storage;
  const Feature feature = copy_feature<typename Config::Width>(batch.features[f]);
  const auto* const ids = static_cast<const typename Config::Id*>(batch.ids.data);
  const Items<Pooling::max> items{batch};
  const float unit = bias_factor(Weights{}, storage);
  const int64_t ahead = prefetch_distance(feature.dim * Weights::kBits / 8);
  const auto is_padding = [&](int64_t p) { return Config::kPadded && feature.is_padding(ids[p]); };

  bool all_valid = true;
  for (int64_t bag = begin; bag < end; ++bag) {
    int64_t first = items.first_id(bag), stop = items.first_id(bag + 1);
    const int64_t fetched = lesser(stop + ahead, batch.id_count);
    for (int64_t p = first + (bag == begin ? 0 : ahead); p < fetched; ++p) {
      if (is_padding(p)) continue;
      const uintptr_t row = RowAddress{storage, feature, ids[p]}.likely_weights<Weight>();
      prefetch_row<Weights, typename Config::Width>(row, feature.dim);
    }
    while (first < stop && is_padding(first)) ++first;
    while (first < stop && is_padding(stop - 1)) --stop;

    Output* const output = items.block<Output>(call.matrix, f, bag)[bag];
    const int64_t element = output - static_cast<Output*>(call.matrix.data);
    for_each_tile<typename Config::Width, 2, 4>(feature.dim, [&](auto tile) {
      constexpr int kVectors = decltype(tile)::kVectors;
      Floats best[kVectors];
      Words winners[kVectors];
      FJ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        best[v] = spread(first < stop ? -kInfinity : 0);
        winners[v] = Words{} + uint32_t(first < stop ? first : batch.id_count);
      }
      const auto offer = [&](int v, int64_t p, Floats value) {
        const auto wins = displaces(value, best[v]);
        best[v] = wins ? value : best[v];
        winners[v] = wins ? Words{} + uint32_t(p) : winners[v];
      };
      for (int64_t p = first; p < stop; ++p) {
        if (is_padding(p)) continue;
        const RowAddress address{storage, feature, ids[p]};
        if (__builtin_expect(uint64_t(address.row) >= uint64_t(feature.rows), false)) {
          all_valid = false;
          FJ_UNROLL
          for (int v = 0; v < kVectors; ++v) offer(v, p, Floats{});
          continue;
        }
        const RowReader<Weights> row(address.weights<Weight>(), feature.dim);
        const float scale = Config::Rule::lookup_scale(step, address);
        FJ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats value = row(tile.column + v * kLanes, tile.lanes(v));
          offer(v, p, Config::Rule::kScalesLookup ? value * scale : value);
        }
      }
      FJ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t column = tile.column + v * kLanes;
        store<typename Config::Output>(output + column, best[v] * unit, tile.lanes(v));
        if (!call.result) continue;
        uint32_t positions[kLanes];
        memcpy(positions, &winners[v], sizeof positions);
        int64_t* const to = static_cast<int64_t*>(call.result) + element + column;
        for (int i = 0; i < tile.lanes(v); ++i) to[i] = batch.winner(positions[i], column + i);
      }
    });
  }
  return all_valid;
}

template <class Config>
Status max_lookup(const Call& call, Fault& fault) {
  using Rule = typename Config::Rule;
  const Batch& batch = call.batch;
  if (has_bad_offset(call)) return describe_fault(batch, fault);
  if (meets_unfilled_row(call)) return kFileNotReady;
  typename Rule::Step step{};
  if (Rule::kScalesLookup) step = call.storage.prepare<Rule>();
  Flag bad_id;
  for_each_part<Pooling::max>(batch, team_for(call), [&](int64_t f, int64_t begin, int64_t end) {
    if (batch.features[f].dim && !pool_maxima<Config>(call, step, f, begin, end)) bad_id.raise();
  });
  return bad_id.raised && !batch.skip_bad_ids ? describe_fault(batch, fault) : kOk;
}

}  // namespace fj::cpu
