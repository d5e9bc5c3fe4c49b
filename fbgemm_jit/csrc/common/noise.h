// Noise for stochastic rounding. It is a function of seed, step, table, row and column, never of an
// address or a thread, so that a run repeats bit for bit.
#pragma once

#include "common/platform.h"

namespace fj {

// Folds `word` into `key`, with the finalizer of SplitMix64.
FJ_INLINE uint64_t mix(uint64_t key, uint64_t word) {
  uint64_t x = key + (word + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

FJ_INLINE uint64_t table_noise_key(int64_t seed, int64_t step, int64_t table) {
  return mix(mix(mix(0, seed), step), table);
}

// `repeat` counts the earlier updates of the row in this step, which per-occurrence rules make.
FJ_INLINE uint32_t row_noise_key(uint64_t table_key, uint32_t row, uint32_t repeat) {
  return uint32_t(mix(table_key, uint64_t(repeat) << 32 | row));
}

// Only the high half of the result is well mixed. U is uint32_t or a vector of them.
template <class U>
FJ_INLINE U column_noise(uint32_t row_key, U column) {
  U x = column * 0x9e3779b9u + row_key;
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  return (x ^ (x >> 13)) * 0xc2b2ae35u;
}

}  // namespace fj
