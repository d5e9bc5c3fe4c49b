// The hash tables of pruned ids: pairs of an id and its stored row, probed linearly.
#pragma once

#include "common/platform.h"

namespace fj {

// Marks an empty slot, and stands for the row of a pruned id.
constexpr int64_t kNoRow = -1;

// MurmurHash3's finalizers.
FJ_INLINE uint32_t murmur_finalize(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

FJ_INLINE uint64_t murmur_finalize(uint64_t x) {
  x = (x ^ (x >> 33)) * 0xff51afd7ed558ccdull;
  x = (x ^ (x >> 33)) * 0xc4ceb9fe1a85ec53ull;
  return x ^ (x >> 33);
}

// Entry is int32_t or int64_t, and the hash is as wide.
template <class Entry>
struct Hashmap {
  Entry* pairs;
  int64_t capacity;  // at least 1

  // The pair that holds `id`, or else the empty one that would. Null if there is neither.
  FJ_INLINE Entry* find(int64_t id) const {
    int64_t slot = sizeof(Entry) == 4 && capacity <= UINT32_MAX
                       ? murmur_finalize(uint32_t(id)) % uint32_t(capacity)
                       : murmur_finalize(uint64_t(id)) % uint64_t(capacity);
    for (int64_t left = capacity; left > 0; --left) {
      Entry* pair = pairs + 2 * slot;
      if (pair[0] == id || pair[0] == kNoRow) return pair;
      if (++slot == capacity) slot = 0;
    }
    return nullptr;
  }

  FJ_INLINE int64_t row_of(int64_t id) const {
    const Entry* pair = find(id);
    return pair && pair[0] != kNoRow ? pair[1] : kNoRow;
  }
};

}  // namespace fj
