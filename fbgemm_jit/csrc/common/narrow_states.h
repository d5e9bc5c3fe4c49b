// Optimizer states that are stored in bfloat16. They are computed in float32 like any other.
#pragma once

#include "common/embedding.h"
#include "common/formats.h"

namespace fj {

template <class Rule>
FJ_INLINE constexpr bool is_narrow(int state) {
  return Rule::kNarrowStates >> state & 1;
}

FJ_INLINE uint16_t* narrow_element_state(const RowAddress& address, int i) {
  return address.element_state<uint16_t>(i);
}

FJ_INLINE uint16_t* narrow_row_state(const RowAddress& address, int i) {
  return &address.row_state<uint16_t>(i);
}

template <class Rule>
FJ_INLINE float read_row_state(const RowAddress& address, int i) {
  if (!is_narrow<Rule>(i)) return address.row_state(i);
  return bfloat16::decode<float, uint32_t>(*narrow_row_state(address, i));
}

template <class Rule>
FJ_INLINE void write_row_state(const RowAddress& address, int i, float value) {
  if (!is_narrow<Rule>(i)) return void(address.row_state(i) = value);
  *narrow_row_state(address, i) = uint16_t(bfloat16::encode<uint32_t>(value));
}

}  // namespace fj
