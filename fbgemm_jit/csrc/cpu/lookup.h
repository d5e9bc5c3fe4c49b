// The forward pass: gathers rows, and pools them.
#pragma once

#include <stdlib.h>

#include "common/fp8_bias.h"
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
  static constexpr int kVectors =
      Config::Width::kMost && (Weights::kBits > 8 || kLanes == 16) ? 16 : 8;

  const Batch batch;
  const Storage storage;
  const Matrix matrix;
  const typename Rule::Step step;
  const float unit = bias_factor(Weights{}, storage);
  bool saw_bad_id = false, saw_long_bag = false;

  // Keeps one table in the cache at a time. The items are those of one block.
  FJ_INLINE void pool_feature(int64_t f, int64_t begin, int64_t end) {
    if (batch.features[f].dim == 0) return;
    const Items<Config::kPooling> items{batch};
    const Feature feature = copy_feature<typename Config::Width>(batch.features[f]);
    const Block<Output> output = items.template block<Output>(matrix, f, begin);
    const int64_t end_id = items.first_id(end);
    // Rows of several tiles go a bag at a time, so that they stay in the cache between tiles.
    const int64_t group = feature.dim <= kVectors * kLanes ? end - begin : 1;
    for (int64_t first = begin; first < end; first += group) {
      for_each_tile<typename Config::Width, kVectors, kVectors>(feature.dim, [&](auto tile) {
        const int64_t ahead = prefetch_distance(feature.dim * Weights::kBits / 8);
        int64_t p = items.first_id(first);
        if (first == begin) {
          for (int64_t i = p; i < lesser(p + ahead, end_id); ++i) prefetch_tile(feature, i, tile);
        }
        for (int64_t item = first; item < first + group; ++item) {
          const int64_t stop = items.first_id(item + 1);
          if (Items<Config::kPooling>::kPooled && __builtin_expect(stop - p > kPiece, false)) {
            saw_long_bag = true;
          } else {
            pool_bag(feature, p, stop, lesser(ahead, end_id - stop), output[item],
                     4 * output.stride, tile);
          }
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
        const Feature feature = copy_feature<typename Config::Width>(batch.features[f]);
        for_each_tile<typename Config::Width, 2>(feature.dim, [&](auto tile) {
          pool_bag(feature, bag, bag + 1, ahead, out + feature.column, kOutputAhead, tile);
        });
      }
    }
  }

  FJ_INLINE void sum_piece(int64_t f, int64_t p, int64_t stop, float* sums) {
    const Feature feature = copy_feature<typename Config::Width>(batch.features[f]);
    // Few sizes of tile, which are quick to compile.
    for_each_tile<typename Config::Width, 2, kVectors>(feature.dim, [&](auto tile) {
      const int64_t ahead = prefetch_distance(tile.width() * Weights::kBits / 8);
      pool<float32>(feature, p, stop, ahead, sums + tile.column, 1, tile);
    });
  }

  FJ_INLINE int64_t id(int64_t p) const {
    return static_cast<const typename Config::Id*>(batch.ids.data)[p];
  }

  template <class Tile>
  FJ_INLINE void prefetch_tile(const Feature& feature, int64_t p, Tile tile) const {
    const uintptr_t row = RowAddress{storage, feature, id(p)}.likely_weights<Weight>();
    prefetch_columns<Weights, typename Config::Width>(row, feature.dim, tile.column, Tile::kVectors,
                                                      tile.last_lanes);
  }

  // Pools one tile of the ids in [p, stop), and prefetches the rows and the output that lie ahead.
  template <class Tile>
  FJ_INLINE void pool_bag(const Feature& feature, int64_t p, int64_t stop, int64_t ids_ahead,
                          Output* out, int64_t output_ahead, Tile tile) {
    const float share = Items<Config::kPooling>::share(feature, stop - p);
    out += tile.column;
    prefetch(uintptr_t(out) + output_ahead * sizeof(Output), tile.width() * sizeof(Output));
    if constexpr (Config::kCopies) {
      copy_row(feature, p, ids_ahead, out, tile);
    } else {
      pool<typename Config::Output>(feature, p, stop, ids_ahead, out, share, tile);
    }
  }

  template <class Tile>
  FJ_INLINE void copy_row(const Feature& feature, int64_t p, int64_t ids_ahead, Output* out,
                          Tile tile) {
    prefetch_tile(feature, lesser(p + ids_ahead, batch.id_count - 1), tile);
    const RowAddress address{storage, feature, id(p)};
    if (__builtin_expect(uint64_t(address.row) >= uint64_t(feature.rows), false)) {
      saw_bad_id = true;
      memset(out, 0, tile.width() * sizeof(Output));
      return;
    }
    const Weight* row = address.weights<Weight>() + tile.column;
    FJ_UNROLL
    for (int v = 0; v < Tile::kVectors; ++v) {
      if (is_whole(tile.lanes(v))) {
        memcpy(out + v * kLanes, row + v * kLanes, kLanes * sizeof(Weight));
      } else {
        write_part(out + v * kLanes, read_part(row + v * kLanes, tile.lanes(v)), tile.lanes(v));
      }
    }
  }

  template <class Format, class Tile>
  FJ_INLINE void pool(const Feature& feature, int64_t p, int64_t stop, int64_t ids_ahead,
                      typename Format::Stored* out, float share, Tile tile) {
    Floats sums[Tile::kVectors] = {};
    Floats scalings{};
    ids_ahead = lesser(ids_ahead, batch.id_count - stop);
    for (; p < stop; ++p) {
      prefetch_tile(feature, p + ids_ahead, tile);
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
        if constexpr (!Items<Config::kPooling>::kPooled && !Weights::kIsScaled) {
          sums[v] = Rule::kScalesLookup ? value * scale : value;  // 0 + -0 would lose the sign
        } else {
          sums[v] = Config::kWeighted || Rule::kScalesLookup || Weights::kIsScaled
                        ? multiply_add(spread(scale), value, sums[v])
                        : sums[v] + value;
        }
      }
    }
    FJ_UNROLL
    for (int v = 0; v < Tile::kVectors; ++v) {
      if (Weights::kIsScaled) sums[v] += scalings[Reader::kBias];
      store<Format>(out + v * kLanes, sums[v] * (share * unit), tile.lanes(v));
    }
  }
};

// Pools the bags that `pool_feature` has left. sum_piece(feature, first id, end id, sums) does one.
template <class Config, class SumPiece>
Status pool_long_bags(const Call& call, const Team& team, const SumPiece& sum_piece) {
  struct Piece {
    int64_t feature, bag, begin, end;
  };
  const Batch& batch = call.batch;
  const Items<Config::kPooling> items{batch};
  const int64_t most = 2 * divide_up(batch.id_count, kPiece), stride = batch.max_dim;
  auto* const pieces = static_cast<Piece*>(malloc(most * (sizeof(Piece) + stride * sizeof(float))));
  if (!pieces) return kOutOfMemory;
  float* const sums = reinterpret_cast<float*>(pieces + most);

  int64_t count = 0;
  for (int64_t p = 0; p < batch.id_count; p += kPiece) {  // which steps into every long bag
    const int64_t bag = items.item_of(p), f = items.feature_of(bag), end = items.first_id(bag + 1);
    const bool is_listed = count && pieces[count - 1].bag == bag;
    if (is_listed || items.length(bag) <= kPiece || !batch.features[f].dim) continue;
    for (int64_t begin = items.first_id(bag); begin < end; begin += kPiece) {
      pieces[count++] = {f, bag, begin, lesser(begin + kPiece, end)};
    }
  }
  team.run(count, [&](int64_t i, int64_t) {
    sum_piece(pieces[i].feature, pieces[i].begin, pieces[i].end, sums + i * stride);
  });
  team.run(count, [&](int64_t first, int64_t) {
    const int64_t f = pieces[first].feature, bag = pieces[first].bag, length = items.length(bag);
    if (pieces[first].begin != items.first_id(bag)) return;
    auto* const out =
        items.template block<typename Config::Output::Stored>(call.matrix, f, bag)[bag];
    for_each_slice(batch.features[f].dim, [&](Slice at) {
      Floats total{};
      for (int64_t i = first; i < first + divide_up(length, kPiece); ++i) {
        total += load<float32>(sums + i * stride + at.column, at.count);
      }
      store<typename Config::Output>(out + at.column,
                                     total * items.share(batch.features[f], length), at.count);
    });
  });
  free(pieces);
  return kOk;
}

template <class Config>
Status lookup(const Call& call, Fault& fault) {
  using Rule = typename Config::Rule;
  const Batch& batch = call.batch;
  const bool by_sample = Config::kPooling != Pooling::none && !batch.starts && is_one_hot(call);
  if (!by_sample && has_bad_offset(call)) return describe_fault(batch, fault);
  if (meets_unfilled_row(call)) return kFileNotReady;
  typename Rule::Step step{};
  if (Rule::kScalesLookup) step = call.storage.prepare<Rule>();

  Flag bad_id, long_bag;
  const auto with_pooler = [&](auto work) __attribute__((flatten)) {
    Pooler<Config> pooler{batch, call.storage, call.matrix, step};
    work(pooler);
    if (pooler.saw_bad_id) bad_id.raise();
    if (pooler.saw_long_bag) long_bag.raise();
  };
  const Team team = team_for(call);
  if (by_sample) {
    team.split(batch.batch_size, [&](int64_t begin, int64_t end, int64_t) {
      with_pooler([&](auto& pooler) { pooler.copy_samples(begin, end); });
    });
  } else {
    for_each_part<Config::kPooling>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
      const Items<Config::kPooling> items{batch};
      with_pooler([&](auto& pooler) {
        for (int64_t stop; begin < end; begin = stop) {
          stop = items.has_ranks() ? lesser(items.start_of_block(f, begin)[1].bag, end) : end;
          pooler.pool_feature(f, begin, stop);
        }
      });
    });
  }
  if constexpr (Items<Config::kPooling>::kPooled) {
    const auto sum_piece = [&](int64_t f, int64_t begin, int64_t end, float* sums) {
      with_pooler([&](auto& pooler) { pooler.sum_piece(f, begin, end, sums); });
    };
    if (long_bag.raised && pool_long_bags<Config>(call, team, sum_piece)) return kOutOfMemory;
  }
  return bad_id.raised && !batch.skip_bad_ids ? describe_fault(batch, fault) : kOk;
}

}  // namespace fj::cpu
