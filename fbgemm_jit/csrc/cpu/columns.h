// Walks across a row, in vectors or in tiles of them, and fetches rows ahead of their use.
#pragma once

#include "cpu/load_store.h"
#include "cpu/width.h"

namespace fj::cpu {

// The columns that one vector of a row holds.
struct Slice {
  int64_t column;
  int count;
  int64_t vector = column / kLanes;
};

template <class Width = AnyWidth, class Visit>
FJ_INLINE void for_each_slice(int64_t dim, const Visit& visit) {
  if constexpr (Width::kMost > 0) {
    constexpr int kWhole = Width::kSure / kLanes;
    FJ_UNROLL
    for (int v = 0; v < kWhole; ++v) visit(Slice{v * kLanes, kLanes, v});
    FJ_UNROLL
    for (int v = kWhole; v < Width::kVectors; ++v) {
      const int64_t rest = (Width::kIsExact ? Width::kMost : dim) - v * kLanes;
      if (v == kWhole || rest > 0) visit(Slice{v * kLanes, int(lesser(rest, kLanes)), v});
    }
  } else {
    const int64_t whole = uint64_t(dim) / kLanes, rest = uint64_t(dim) % kLanes;
    for (int64_t v = 0; v < whole; ++v) visit(Slice{v * kLanes, kLanes, v});
    if (rest) visit(Slice{whole * kLanes, int(rest), whole});
  }
}

template <class Fold, class Width = AnyWidth, class Term>
FJ_INLINE float fold_row(int64_t dim, const Term& term) {
  Floats total = spread(Fold::kIdentity);
  for_each_slice<Width>(dim, [&](Slice at) {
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

// Compiles `visit` once for each size of tile that the width may call for.
template <int kMinVectors, int kMaxVectors, class Visit>
FJ_INLINE void visit_tile(int64_t column, int64_t width, const Visit& visit) {
  if constexpr (kMaxVectors > kMinVectors) {
    if (width <= (kMaxVectors - 1) * kLanes) {
      return visit_tile<kMinVectors, kMaxVectors - 1>(column, width, visit);
    }
  }
  visit(Tile<kMaxVectors>{column, int(width - (kMaxVectors - 1) * kLanes)});
}

// A tile has up to kMaxKnownVectors or, if the width may be any, up to kMaxVectors.
template <class Width, int kMaxVectors, int kMaxKnownVectors = 16, class Visit>
FJ_INLINE void for_each_tile(int64_t dim, const Visit& visit) {
  constexpr int kSpan = (Width::kMost ? kMaxKnownVectors : kMaxVectors) * kLanes;
  if constexpr (Width::kMost > 0) {
    constexpr int kLast = Width::kSure / kSpan * kSpan;
    FJ_UNROLL
    for (int column = 0; column < kLast; column += kSpan) {
      visit(Tile<kMaxKnownVectors>{column, kLanes});
    }
    visit_tile<(Width::kSure - kLast) / kLanes + 1, Width::kVectors - kLast / kLanes>(
        kLast, (Width::kIsExact ? Width::kMost : dim) - kLast, visit);
  } else {
    for (int64_t column = 0; column < dim; column += kSpan) {
      visit_tile<1, kMaxVectors>(column, lesser(kSpan, dim - column), visit);
    }
  }
}

constexpr int64_t kMaxPrefetchDistance = 64;

// How many rows ahead to prefetch: enough to cover a slow walk of the page tables, and few enough
// to stay in the second-level cache.
FJ_INLINE int64_t prefetch_distance(int64_t row_bytes) {
  return lesser(kMaxPrefetchDistance, greater(4, 65536 / greater(row_bytes, 1)));
}

// Fetches some vectors of a row, and its scaling. The address may be any at all.
template <class Format, class Width, Level kInto = Level::second>
FJ_INLINE void prefetch_columns(uintptr_t row, int64_t dim, int64_t column, int64_t vectors,
                                int last_lanes) {
  constexpr bool kFillsVectors = Width::kIsExact && Width::kMost >= kLanes;
  constexpr int64_t kEach = kLanes * Format::kBits / 8;
  // A masked load waits for all the lines under its vector, so those are fetched too.
  const int64_t last = Format::kBits == 32               ? sizeof(float) * lanes_reached(last_lanes)
                       : kMasksAreFree && !kFillsVectors ? greater(kEach, sizeof(Bytes))
                                                         : kEach;
  const int64_t begin = column ? Format::kHeadBytes + uint64_t(column) * Format::kBits / 8 : 0;
  const int64_t before_last = (column ? 0 : Format::kHeadBytes) + (vectors - 1) * kEach;
  prefetch<kInto>(row + begin, before_last + (Format::kBits == 32 ? 1 : last));
  // A row reaches into one more line, unless rows tile the lines.
  if (!kFillsVectors || Format::kIsScaled) prefetch<kInto>(row + begin + before_last + last - 1, 1);
  if constexpr (Format::kIsScaled) {
    if (column || !Format::kHeadBytes) prefetch<kInto>(row + Format::scaling_offset(dim), 1);
  }
}

template <class Format, class Width, Level kInto = Level::second>
FJ_INLINE void prefetch_row(uintptr_t row, int64_t dim) {
  const int64_t vectors = Width::vectors(dim);
  prefetch_columns<Format, Width, kInto>(row, dim, 0, vectors, dim - (vectors - 1) * kLanes);
}

}  // namespace fj::cpu
