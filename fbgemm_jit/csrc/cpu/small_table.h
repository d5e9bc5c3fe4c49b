// The backward pass for a small table whose rows are used many times each. It needs no sort: every
// row gets a sum. The additions come in the same order as after a sort, so the bits are the same.
#pragma once

#include "cpu/batch.h"
#include "cpu/rule_row.h"

namespace fj::cpu {

template <class Config>
class SmallTableUpdate {
  static constexpr int kWidth = Config::kWidth;

 public:
  static bool suits(const Feature& table, int64_t id_count) {
    constexpr int64_t kCacheBytes = 4 << 20;
    return !Config::Rule::kPerOccurrence && !Config::kSparse && id_count >= 2 * table.rows &&
           scratch_bytes(table) <= kCacheBytes;
  }

  static int64_t scratch_bytes(const Feature& table) {
    return round_up(sum_bytes(table) + table.rows, kCacheLine);
  }

  // `lead` is the table's first feature.
  __attribute__((flatten, noinline)) static void run(const Call& call, int64_t lead,
                                                     const typename Config::Rule::Step step,
                                                     char* scratch) {
    const Storage storage = call.storage;
    const Feature table = copy_feature<kWidth>(call.batch.features[lead]);
    memset(scratch, 0, scratch_bytes(table));
    Floats* const sums = reinterpret_cast<Floats*>(scratch);
    bool* const is_used = reinterpret_cast<bool*>(scratch + sum_bytes(table));
    for (int64_t f = lead; f >= 0; f = call.batch.features[f].next) {
      add_feature(call, f, table, sums, is_used);
    }
    const uint64_t noise_key = table_noise_key(*storage.seed, *storage.step, table.table);
    for (int64_t row = 0; row < table.rows; ++row) {
      prefetch_rule_row<Config>({storage, table, lesser(row + 16, table.rows - 1)});
      if (!is_used[row]) continue;
      const RowAddress address{storage, table, row};
      auto* weights = address.weights<typename Config::Weights::Stored>();
      address.note_change();
      const uint32_t row_key = row_noise_key(noise_key, uint32_t(row), 0);
      Config::Rule::update(step,
                           RuleRow<Config>{address, weights, sums + row * vectors(table), row_key});
    }
  }

 private:
  static FJ_INLINE int64_t vectors(const Feature& table) { return divide_up(table.dim, kLanes); }
  static int64_t sum_bytes(const Feature& table) {
    return table.rows * vectors(table) * sizeof(Floats);
  }

  static FJ_INLINE void add_feature(const Call& call, int64_t f, const Feature& table, Floats* sums,
                                    bool* is_used) {
    using Gradient = const typename Config::Output::Stored;
    const Batch batch = call.batch;
    const Items<Config::kPooling> items{batch};
    const Block<Gradient> gradients = items.template block<Gradient>(call.matrix, f);
    const Floats bound = spread(call.storage.max_gradient());
    const int64_t first = items.first_of(f), end = items.first_of(f + 1);
    const int64_t last = items.first_id(end) - 1, stride = vectors(table);
    for_each_tile<kWidth, 2>(table.dim, [&](auto tile) {
      constexpr int kVectors = decltype(tile)::kVectors;
      Floats* const tile_sums = sums + tile.column / kLanes;
      for (int64_t item = first, p = items.first_id(first); item < end; ++item) {
        Gradient* from = gradients[item] + tile.column;
        prefetch(uintptr_t(from) + 4 * gradients.stride * sizeof(Gradient),
                 tile.width() * sizeof(Gradient));
        Floats gradient[kVectors];
        FJ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          gradient[v] = rule_math::clip(
              load<typename Config::Output>(from + v * kLanes, tile.lanes(v)), bound);
        }
        const int64_t stop = items.first_id(item + 1);
        const float share = items.share(stop - p);
        for (; p < stop; ++p) {
          const uintptr_t ahead = batch.ids[lesser(p + 16, last)];
          prefetch(uintptr_t(tile_sums) + ahead * stride * sizeof(Floats), sizeof gradient);
          const int64_t row = batch.ids[p];
          if (uint64_t(row) >= uint64_t(table.rows)) continue;
          is_used[row] = true;
          const float scale = Config::kWeighted ? batch.sample_weights[p] * share : share;
          Floats* sum = tile_sums + row * stride;
          FJ_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sum[v] = kIsScaled<Config> ? multiply_add(spread(scale), gradient[v], sum[v])
                                       : sum[v] + gradient[v];
          }
        }
      }
    });
  }
};

}  // namespace fj::cpu
