// Cuts or pads every bag to one length, from its lengths, in a single call.
#pragma once

#include "ops/segments.h"

namespace fj::ops {

struct PackSegments {
  int64_t count;
  Integers lengths;
  int64_t* offsets;
  int64_t max_length;
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(OffsetsOf{count, lengths, {offsets, true}, 0, rows.source_rows});
    steps.gather(SegmentMoves{count, {{}, max_length}, {{offsets, true}, 1}, count, {}, {}}, rows);
  }
};

}  // namespace fj::ops
