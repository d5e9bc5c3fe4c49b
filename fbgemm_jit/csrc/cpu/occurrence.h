// One use of a row: which of the table's gradients it receives, and how much of it.
#pragma once

#include "common/platform.h"

namespace fj::cpu {

template <bool kScaled>
struct Occurrence {
  uint32_t row, item;
};

template <>
struct Occurrence<true> {
  uint32_t row, item;
  float scale;
};

}  // namespace fj::cpu
