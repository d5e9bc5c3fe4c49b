// What `jagged_softmax` and `jagged_products` share.
#pragma once

#include "cuda/map.h"
#include "ops/jagged_math.h"

namespace fj::cuda {

inline void check_offsets(Launcher& launcher, const Stream& stream, const ops::Jagged& jagged) {
  const ops::CheckJagged check(jagged);
  launcher.launch(map_items<ops::CheckJagged>, check.count, stream, check);
}

// The whole grid clears the rows of `result` that lie outside all segments.
template <class Stored>
FJ_DEVICE void clear_outside(const ops::Jagged& jagged, Stored* result, int64_t width) {
  const int64_t before = jagged.start(0) * width;
  const int64_t inside = jagged.start(jagged.count) * width - before;
  const int64_t outside = jagged.rows * width - inside;
  for (int64_t i = thread_index(); i < outside; i += int64_t(gridDim.x) * kBlock) {
    result[i < before ? i : i + inside] = 0;
  }
}

}  // namespace fj::cuda
