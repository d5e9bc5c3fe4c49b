// A GPU has instructions for these conversions. Here they are those of a CPU that has none.
#pragma once

#include "common/formats.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half value) { return value.bits; }
inline float __half2float(__half value) { return fj::float16::decode<float, uint32_t>(value.bits); }
inline __half __float2half_rn(float value) {
  return {uint16_t(fj::float16::encode<uint32_t>(value))};
}
