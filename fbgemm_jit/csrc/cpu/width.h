// What a kernel knows of its rows' width when it is compiled. embedding/variants.py chooses it.
#pragma once

#include "cpu/simd.h"

namespace fj::cpu {

// Rows have `kColumns` columns or, unless kExact, up to 15 fewer. 0 columns stands for any width.
template <int kColumns, bool kExact>
struct Width {
  static constexpr int kMost = kColumns;
  static constexpr bool kIsExact = kExact;
  // Every row has more columns than this.
  static constexpr int kSure = kExact ? kColumns - 1 : kColumns - 16;
  // For an array that holds a row in registers.
  static constexpr int kVectors = kColumns ? divide_up(kColumns, kLanes) : 1;

  static FJ_INLINE int64_t vectors(int64_t dim) {
    return kColumns && kSure / kLanes + 1 == kVectors ? kVectors : uint64_t(dim - 1) / kLanes + 1;
  }
};

using AnyWidth = Width<0, false>;

}  // namespace fj::cpu
