// The forward pass: gathers rows, and pools them.
#pragma once

#include "cpu/batch.h"
#include "cpu/columns.h"

namespace fj::cpu {

// Made afresh by each task: a local's fields stay in registers, as no store can alias them.
template <class Config>
struct Pooler {
  using Rule = typename Config::Rule;
  using Weights = typename Config::Weights;
  using Reader = RowReader<Weights>;
  using Weight = typename Weights::Stored;
  using Output = typename Config::Output::Stored;

  // How many vectors are summed at once. Decoding needs registers too, and only AVX-512 has 32.
  static constexpr int kVectors = Config::kWidth && (Weights::kBits > 8 || kLanes == 16) ? 16 : 8;

  const Batch batch;
  const Storage storage;
  const Matrix matrix;
  const typename Rule::Step step;
  bool saw_bad_id = false;

  // Keeps one table in the cache at a time.
  FJ_INLINE void pool_feature(int64_t f, int64_t begin, int64_t end) {
    if (batch.features[f].dim == 0) return;
    const Items<Config::kPooling> items{batch};
    const Feature feature = copy_feature<Config::kWidth>(batch.features[f]);
    const Block<Output> output = items.template block<Output>(matrix, f);
    const int64_t ids = items.first_id(end) - items.first_id(begin);
    // Rows of several tiles go a bag at a time, so that they stay in the cache between tiles.
    const int64_t group = feature.dim <= kVectors * kLanes ? end - begin : 1;
    for (int64_t first = begin; first < end; first += group) {
      for_each_tile<Config::kWidth, kVectors, kVectors>(feature.dim, [&](auto tile) {
        const int64_t ahead = prefetch_distance(tile.width() * Weights::kBits / 8);
        int64_t p = items.first_id(first);
        if (first == begin) {
          for (int64_t i = p; i < p + lesser(ahead, ids); ++i) prefetch_row(feature, i, tile);
        }
        for (int64_t item = first; item < first + group; ++item) {
          const int64_t stop = items.first_id(item + 1);
          pool_bag(feature, p, stop, ahead, output[item], 4 * output.stride, tile);
          p = stop;
        }
      });
    }
  }

  // With one id in every bag, scattered writes would cost as much as the rows do. So this goes in
  // the output's order, which needs no offsets.
  FJ_INLINE void copy_samples(int64_t begin, int64_t end) {
    constexpr int64_t kOutputAhead = 32 * kCacheLine / sizeof(Output);
    const int64_t ahead =
        divide_up(prefetch_distance(batch.max_dim * Weights::kBits / 8), batch.feature_count);
    for (int64_t sample = begin; sample < end; ++sample) {
      Output* out = static_cast<Output*>(matrix.data) + sample * matrix.stride;
      for (int64_t f = 0, bag = sample; f < batch.feature_count; ++f, bag += batch.batch_size) {
        if (batch.features[f].dim == 0) continue;
        const Feature feature = copy_feature<Config::kWidth>(batch.features[f]);
        for_each_tile<Config::kWidth, 2>(feature.dim, [&](auto tile) {
          pool_bag(feature, bag, bag + 1, ahead, out + feature.column, kOutputAhead, tile);
        });
      }
    }
  }

  FJ_INLINE int64_t id(int64_t p) const {
    return static_cast<const typename Config::Id*>(batch.ids.data)[p];
  }

  template <class Tile>
  FJ_INLINE void prefetch_row(const Feature& feature, int64_t p, Tile tile) const {
    const uintptr_t row = RowAddress{storage, feature, id(p)}.likely_weights<Weight>();
    prefetch_columns<Weights, Config::kWidth>(row, feature.dim, tile.column, tile.width());
  }

  // Pools one tile of the ids in [p, stop), and prefetches the rows and the output that lie ahead.
  template <class Tile>
  FJ_INLINE void pool_bag(const Feature& feature, int64_t p, int64_t stop, int64_t ids_ahead,
                          Output* out, int64_t output_ahead, Tile tile) {
    const float share = Items<Config::kPooling>::share(stop - p);
    out += tile.column;
    prefetch(uintptr_t(out) + output_ahead * sizeof(Output), tile.width() * sizeof(Output));
    Floats sums[Tile::kVectors] = {};
    Floats scalings{};
    ids_ahead = lesser(ids_ahead, batch.id_count - stop);
    for (; p < stop; ++p) {
      prefetch_row(feature, p + ids_ahead, tile);
      const RowAddress address{storage, feature, id(p)};
      if (__builtin_expect(uint64_t(address.row) >= uint64_t(feature.rows), false)) {
        saw_bad_id = true;
        continue;
      }
      const Reader row(address.weights<Weight>(), feature.dim);
      float scale = Rule::lookup_scale(step, address);
      if (Config::kWeighted) scale *= batch.sample_weights[p];
      if constexpr (Weights::kIsScaled) {
        const Floats scaling = row.scaling * scale;
        scalings += scaling, scale = scaling[Reader::kScale];
      }
      FJ_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        const Floats value = row.unscaled(tile.column + v * kLanes, tile.lanes(v));
        sums[v] = Config::kWeighted || Rule::kScalesLookup || Weights::kIsScaled
                      ? multiply_add(spread(scale), value, sums[v])
                      : sums[v] + value;
      }
    }
    FJ_UNROLL
    for (int v = 0; v < Tile::kVectors; ++v) {
      if (Weights::kIsScaled) sums[v] += scalings[Reader::kBias];
      store<typename Config::Output>(out + v * kLanes, sums[v] * share, tile.lanes(v));
    }
  }
};

template <class Config>
Status lookup(const Call& call, Fault& fault) {
  using Rule = typename Config::Rule;
  const Batch& batch = call.batch;
  const bool by_sample = Config::kPooling != Pooling::none && !batch.starts && is_one_hot(call);
  if (!by_sample && has_bad_offset(call)) return describe_fault(batch, fault);
  if (meets_unfilled_row(call)) return kUnfilledRow;
  typename Rule::Step step{};
  if (Rule::kScalesLookup) step = call.storage.prepare<Rule>();

  Flag bad_id;
  const auto with_pooler = [&](auto work) __attribute__((flatten)) {
    Pooler<Config> pooler{batch, call.storage, call.matrix, step};
    work(pooler);
    if (pooler.saw_bad_id) bad_id.raise();
  };
  const Team team = team_for(call);
  if (by_sample) {
    team.split(batch.batch_size, [&](int64_t begin, int64_t end, int64_t) {
      with_pooler([&](auto& pooler) { pooler.copy_samples(begin, end); });
    });
  } else {
    for_each_part<Config::kPooling>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
      with_pooler([&](auto& pooler) { pooler.pool_feature(f, begin, end); });
    });
  }
  return bad_id.raised && !batch.skip_bad_ids ? describe_fault(batch, fault) : kOk;
}

}  // namespace fj::cpu
