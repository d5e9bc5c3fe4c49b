// Each row of a cached table has one of these, which tells where the row is at this moment.
#pragma once

#include "common/platform.h"

namespace fj {

// Zeros stand for a row that is in its table.
struct CacheEntry {
  uint32_t bits;

  static FJ_INLINE CacheEntry of(int64_t slot) { return {uint32_t(slot + 1) << 1}; }
  FJ_INLINE bool is_held() const { return bits; }
  FJ_INLINE int64_t slot() const { return int64_t(bits >> 1) - 1; }
  FJ_INLINE bool is_changed() const { return bits & 1; }

  FJ_INLINE void note_change() {
    if (is_held()) bits |= 1;
  }
};

}  // namespace fj
