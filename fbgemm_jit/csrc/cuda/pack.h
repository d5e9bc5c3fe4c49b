// The neighbouring columns that one thread moves at a time, in up to 16 bytes per access.
// Python picks a pack size that divides every width and every address.
#pragma once

#include <cuda_fp16.h>

#include "common/formats.h"
#include "common/rule_math.h"
#include "cuda/runtime.h"

namespace fj::cuda {

template <int kCount>
struct Floats {
  float values[kCount];

  FJ_DEVICE float& operator[](int i) { return values[i]; }
  FJ_DEVICE float operator[](int i) const { return values[i]; }
};

FJ_DEVICE float decode(float32, uint32_t code) { return __uint_as_float(code); }
FJ_DEVICE float decode(float16, uint32_t code) { return __half2float(__ushort_as_half(code)); }
FJ_DEVICE float decode(bfloat16, uint32_t code) { return bfloat16::decode<float>(code); }
FJ_DEVICE uint32_t encode(float32, float value) { return __float_as_uint(value); }
FJ_DEVICE uint32_t encode(float16, float value) { return __half_as_ushort(__float2half_rn(value)); }
FJ_DEVICE uint32_t encode(bfloat16, float value) { return bfloat16::encode<uint32_t>(value); }

// A pack as memory holds it. It stays in whole words until it is used, since a read that is taken
// apart at once has to be waited for before the next one starts.
template <class Format, int kCount>
struct Pack {
  using Stored = typename Format::Stored;
  static constexpr int kBytes = kCount * sizeof(Stored), kWords = divide_up(kBytes, 4);
  static constexpr int kPerWord = 4 / sizeof(Stored), kBits = 8 * sizeof(Stored);

  uint32_t words[kWords];

  FJ_DEVICE void read(const Stored* from) {
    if constexpr (kBytes >= 16) {
      FJ_UNROLL
      for (int i = 0; i < kWords; i += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
      }
    } else if constexpr (kBytes == 8) {
      const uint2 two = *reinterpret_cast<const uint2*>(from);
      words[0] = two.x, words[1] = two.y;
    } else {
      words[0] = kBytes == 4 ? *reinterpret_cast<const uint32_t*>(from)
                             : *reinterpret_cast<const uint16_t*>(from);
    }
  }

  FJ_DEVICE float operator[](int i) const {
    return decode(Format{}, words[i / kPerWord] >> (i % kPerWord * kBits) & (~0u >> (32 - kBits)));
  }
};

// Rounds to the nearest value of the format. The compiler would split a plain store up.
template <class Format, int kCount>
FJ_DEVICE void store(typename Format::Stored* to, const Floats<kCount>& values) {
  using Packed = Pack<Format, kCount>;
  uint32_t words[Packed::kWords] = {};
  FJ_UNROLL
  for (int i = 0; i < kCount; ++i) {
    words[i / Packed::kPerWord] |= encode(Format{}, values[i])
                                   << (i % Packed::kPerWord * Packed::kBits);
  }
  if constexpr (Packed::kBytes >= 16) {
    FJ_UNROLL
    for (int i = 0; i < Packed::kWords; i += 4) {
      __stwb(reinterpret_cast<uint4*>(to) + i / 4,
             uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  } else if constexpr (Packed::kBytes == 8) {
    __stwb(reinterpret_cast<uint2*>(to), uint2{words[0], words[1]});
  } else if constexpr (Packed::kBytes == 4) {
    *reinterpret_cast<uint32_t*>(to) = words[0];
  } else {
    *to = uint16_t(words[0]);
  }
}

// The lanes of a warp that share a row. kWidth is the widest row, or 0 if that is past what a
// warp keeps in registers. The lanes then cross the row one span at a time.
template <int kWidth, int kPack>
struct Group {
  static constexpr int kLanes = kWidth ? lesser(kWarp, kWidth / kPack) : kWarp;
  static constexpr int kPacksPerLane = kWidth ? kWidth / kPack / kLanes : 2;
  static constexpr int kSpan = kLanes * kPacksPerLane * kPack;

  static FJ_DEVICE int lane() { return threadIdx.x % kLanes; }

  // Of a lane's i-th pack, in the span that starts at `first`.
  static FJ_DEVICE int column(int first, int i) { return first + (i * kLanes + lane()) * kPack; }

  static FJ_DEVICE unsigned mask() {
    return (0xffffffffu >> (kWarp - kLanes)) << (threadIdx.x % kWarp - lane());
  }

  // Gives every lane the same result, always folded in the same order.
  template <class Fold>
  static FJ_DEVICE float fold(float value) {
    FJ_UNROLL
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value = Fold::combine(value, __shfl_xor_sync(mask(), value, distance));
    }
    return value;
  }
};

}  // namespace fj::cuda
