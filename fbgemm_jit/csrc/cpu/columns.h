// Walks across a row, whose width is kWidth or, if that is 0, known only at run time.
#pragma once

#include "cpu/load_store.h"

namespace fj::cpu {

// The columns that one vector holds.
struct Slice {
  int64_t column;
  int count;
};

template <int kWidth, class Visit>
FJ_INLINE void for_each_slice(int64_t dim, const Visit& visit) {
  if constexpr (kWidth > 0) {
    FJ_UNROLL
    for (int column = 0; column < kWidth; column += kLanes) {
      visit(Slice{column, int(lesser(kLanes, kWidth))});
    }
  } else {
    int64_t column = 0;
    for (; column + kLanes <= dim; column += kLanes) visit(Slice{column, kLanes});
    if (column < dim) visit(Slice{column, int(dim - column)});
  }
}

template <class Fold, int kWidth, class Term>
FJ_INLINE float fold_row(int64_t dim, const Term& term) {
  Floats total = spread(Fold::kIdentity);
  for_each_slice<kWidth>(dim, [&](Slice at) {
    const Floats folded = Fold::combine(total, term(at));
    total = at.count == kLanes ? folded : lane_numbers() < uint32_t(at.count) ? folded : total;
  });
  return fold_lanes<Fold>(total);
}

// Columns that are summed together in registers. Only the last vector may be partly filled.
template <int kCount>
struct Tile {
  static constexpr int kVectors = kCount;
  int64_t column;
  int last_lanes;

  FJ_INLINE int lanes(int vector) const { return vector == kCount - 1 ? last_lanes : kLanes; }
  FJ_INLINE int64_t width() const { return (kCount - 1) * kLanes + last_lanes; }
};

template <int kMaxVectors, class Visit>
FJ_INLINE void visit_tile(int64_t column, int64_t width, const Visit& visit) {
  if constexpr (kMaxVectors > 1) {
    if (width <= (kMaxVectors - 1) * kLanes) {
      return visit_tile<kMaxVectors - 1>(column, width, visit);
    }
  }
  visit(Tile<kMaxVectors>{column, int(width - (kMaxVectors - 1) * kLanes)});
}

// An unknown width compiles `visit` once for each size of tile, up to kMaxVectors.
template <int kWidth, int kMaxVectors, int kMaxFixedVectors = 16, class Visit>
FJ_INLINE void for_each_tile(int64_t dim, const Visit& visit) {
  constexpr int kSpan = kWidth ? lesser(kWidth, kMaxFixedVectors * kLanes) : kMaxVectors * kLanes;
  if constexpr (kWidth > 0) {
    static_assert((kWidth & (kWidth - 1)) == 0, "a fixed width is a power of two");
    FJ_UNROLL
    for (int column = 0; column < kWidth; column += kSpan) {
      visit(Tile<divide_up(kSpan, kLanes)>{column, int(lesser(kLanes, kWidth))});
    }
  } else {
    for (int64_t column = 0; column < dim; column += kSpan) {
      visit_tile<kMaxVectors>(column, lesser(kSpan, dim - column), visit);
    }
  }
}

// How many rows ahead to prefetch, so that about as many cache lines are always on their way.
FJ_INLINE int64_t prefetch_distance(int64_t row_bytes) {
  return lesser(64, greater(4, 8192 / greater(row_bytes, 1)));
}

// A masked load waits for the lines of its whole vector, so those are fetched too. A row reaches
// into one more line, unless rows tile the lines.
template <class Format, int kWidth, Level kInto>
FJ_INLINE void prefetch_vectors(uintptr_t address, int64_t vectors, int64_t bytes_before = 0) {
  constexpr int64_t kEach = kLanes * Format::kBits / 8;
  constexpr int64_t kLast =
      kMasksAreFree && kWidth < kLanes ? greater(kEach, sizeof(Bytes)) : kEach;
  const int64_t bytes = bytes_before + (vectors - 1) * kEach + kLast;
  prefetch<kInto>(address, bytes);
  if (kWidth < kLanes || Format::kIsScaled) prefetch<kInto>(address + bytes - 1, 1);
}

// Fetches some vectors of a row, and its scaling. The address may be any at all.
template <class Format, int kWidth, Level kInto = Level::second>
FJ_INLINE void prefetch_columns(uintptr_t row, int64_t dim, int64_t column, int64_t vectors) {
  const int64_t begin = column ? Format::kHeadBytes + uint64_t(column) * Format::kBits / 8 : 0;
  prefetch_vectors<Format, kWidth, kInto>(row + begin, vectors, column ? 0 : Format::kHeadBytes);
  if constexpr (Format::kIsScaled) {
    if (column || !Format::kHeadBytes) prefetch<kInto>(row + Format::scaling_offset(dim), 1);
  }
}

}  // namespace fj::cpu
