// Copies one level of a jagged tensor to or from its dense form. ops/jagged/levels.py describes it.
#pragma once

#include "ops/segments.h"

namespace fj::ops {

struct CopyLevel {
  const char* source;
  int64_t segments;
  Integers offsets;
  int64_t jagged_rows;
  int64_t slots, length;  // the dense side's segments, and the rows in each
  int64_t to_dense, row_bytes;
  uint64_t fill;
  const int64_t* sources;  // for each of the target's segments, or null if they pair off in order
  char* target;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(CheckOffsets{segments + 1, offsets, jagged_rows, nullptr});
    if (!row_bytes) return;
    const Bounds jagged{offsets, 1}, dense{{}, length};
    if (to_dense) {
      steps.gather(SegmentMoves{slots, dense, jagged, segments, {sources, true}, {}},
                   {source, jagged_rows, target, slots * length, row_bytes, fill});
    } else {
      steps.gather(SegmentMoves{segments, jagged, dense, slots, {sources, true}, {}},
                   {source, slots * length, target, jagged_rows, row_bytes, fill});
    }
  }
};

}  // namespace fj::ops
