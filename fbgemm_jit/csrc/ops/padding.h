// Copies one level of a jagged tensor to or from its dense form. ops/jagged/dense.py describes it.
#pragma once

#include "ops/segments.h"

namespace fj::ops {

struct CopyLevel {
  int64_t to_dense;
  // How many segments the jagged side has, and how many the dense side, each of `length` rows.
  int64_t segments, slots, length;
  Integers offsets;
  int64_t jagged_rows;
  const int64_t* sources;  // for each of the target's segments, or null if they pair off in order
  const char* source;
  char* target;
  int64_t row_bytes;
  uint64_t fill;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(CheckOffsets{segments + 1, offsets, jagged_rows, nullptr});
    if (!row_bytes) return;
    const Bounds jagged{offsets, 1}, dense{{}, length};
    if (to_dense) {
      steps.gather(Segments{slots, dense, jagged, segments, {sources, true}, {}},
                   {source, jagged_rows, target, slots * length, row_bytes, fill});
    } else {
      steps.gather(Segments{segments, jagged, dense, slots, {sources, true}, {}},
                   {source, slots * length, target, jagged_rows, row_bytes, fill});
    }
  }
};

}  // namespace fj::ops
