// What `gather` copies, and from where to where. A layout cuts the target into segments:
//
//   struct Layout {
//     int64_t count;
//     FJ_INLINE int64_t start(int64_t i) const;  // segment i's first target row, for i <= count
//     FJ_INLINE Span source(int64_t i) const;    // the source rows that it may take
//   };
//
// Every target row is written: those that no source row reaches get `fill`. Whatever a layout
// gives, nothing outside the two tensors is touched.
#pragma once

#include "common/call.h"

namespace fj {

struct Span {
  int64_t first, end;
};

struct Transfer {
  const char* source;
  int64_t source_rows;
  char* target;
  int64_t target_rows;
  int64_t row_bytes;
  uint64_t fill;  // one element, repeated

  // The part of it that lies in the source.
  FJ_INLINE Span within_source(Span span) const {
    if (uint64_t(span.first) > uint64_t(source_rows)) return {0, 0};
    return {span.first, greater(span.first, lesser(span.end, source_rows))};
  }
};

// The layout in which target row i is source row `indices[i]`. The target has `count` rows.
struct ChosenRows {
  int64_t count;
  Integers indices;

  FJ_INLINE int64_t start(int64_t i) const { return i; }
  FJ_INLINE Span source(int64_t i) const { return {indices[i], INT64_MAX}; }
};

// Unchecked input may overflow, which for signed integers would be undefined.
FJ_INLINE int64_t wrapping_add(int64_t a, int64_t b) { return int64_t(uint64_t(a) + uint64_t(b)); }

}  // namespace fj
