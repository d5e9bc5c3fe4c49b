// The codecs of `encode_rows` and `decode_rows`, over F and U as in common/codecs.h. ops/codecs.py
// packs their fields. Each has this form, or the half of it that is used:
//
//   auto fit(Range, const Block&, uint8_t* scaling) const;  // writes the scaling
//   U encode<U>(fitted, F value) const;
//   auto read(const uint8_t* scaling) const;
//   F decode<F>(what_was_read, U code) const;
#pragma once

#include "common/noise.h"
#include "ops/block_layouts.h"
#ifndef __CUDACC__
#include "cpu/load_store.h"
#endif

namespace fj::ops {

// With one rounding on every target, whatever that costs.
FJ_INLINE float scale_and_shift(float code, Scaling by) {
  return FJ_MATH(fmaf)(code, by.scale, by.bias);
}
#ifndef __CUDACC__
FJ_INLINE cpu::Floats scale_and_shift(cpu::Floats code, Scaling by) {
#if defined(__AVX2__) || defined(FJ_NEON)
  return cpu::multiply_add(code, cpu::spread(by.scale), cpu::spread(by.bias));
#else
  return cpu::map_lanes([&](int lane) { return scale_and_shift(code[lane], by); });
#endif
}
#endif

template <int kCodeBits, int kScaling, Needs kWhat>
struct BlockCodec {
  static constexpr int kBits = kCodeBits, kScalingBytes = kScaling;
  static constexpr Needs kNeeds = kWhat;
  // Whether the first of two 4-bit codes has a byte's high half.
  static constexpr bool kHighFirst = false;
};

template <class Format>
struct Affine : BlockCodec<Format::kBits, Format::kScalingBytes, Needs::kRange> {
  template <class U, class F>
  FJ_INLINE U encode(const Fit& fit, F value) const {
    return Format::template encode<U>(fit.unrounded_code(value));
  }

  FJ_INLINE Scaling read(const uint8_t* scaling) const { return Format::read_scaling(scaling); }

  template <class F, class U>
  FJ_INLINE F decode(Scaling scaling, U code) const {
    return scale_and_shift(Format::template decode<F>(code), scaling);
  }

#ifndef __CUDACC__
  template <class F>
  FJ_INLINE F decode(Scaling scaling, cpu::Words code) const {
    return scale_and_shift(cpu::decode(Codes<8>{}, code), scaling);
  }
#endif
};

struct Fused8 : Affine<uint8> {
  double epsilon;

  FJ_INLINE Fit fit(Range range, const Block&, uint8_t* scaling) const {
    const Fit fitted = uint8::fit(range.lowest, range.highest, float(epsilon));
    return uint8::write_scaling(scaling, fitted), fitted;
  }
};

template <int kBits>
struct NBit : Affine<nbit<kBits>> {
  FJ_INLINE Fit fit(Range range, const Block&, uint8_t* scaling) const {
    const Fit fitted = nbit<kBits>::fit(range.lowest, range.highest);
    return nbit<kBits>::write_scaling(scaling, fitted), fitted;
  }
};

struct MinifloatFields {
  int64_t exponent_bits, bias;
  double largest;

  FJ_INLINE Minifloat get() const { return {int(exponent_bits), int(bias), float(largest)}; }
};

struct Hfp8 : BlockCodec<8, 0, Needs::kNothing> {
  MinifloatFields format;

  FJ_INLINE Minifloat fit(Range, const Block&, uint8_t*) const { return format.get(); }
  FJ_INLINE Minifloat read(const uint8_t*) const { return format.get(); }

  template <class U, class F>
  FJ_INLINE U encode(const Minifloat& minifloat, F value) const {
    return minifloat.encode<U>(value);
  }

  template <class F, class U>
  FJ_INLINE F decode(const Minifloat& minifloat, U code) const {
    return minifloat.decode<F>(code);
  }
};

// The scaling is a float32 factor and an int32 marker. A row's last marker counts its block's
// padding, and the others are minus their distance from the block `marker_origin`.
struct ScaledFp8 : BlockCodec<8, 8, Needs::kMagnitude> {
  MinifloatFields format;
  double least_magnitude;
  int64_t last_block, padding, marker_origin;

  struct Fitted {
    Minifloat minifloat;
    float factor;
  };

  FJ_INLINE Fitted fit(Range range, const Block& block, uint8_t* scaling) const {
    const float least = float(least_magnitude);
    const float magnitude = range.highest < least ? least : range.highest;
    const float factor = float(format.largest) / (1e-20f + magnitude);
    const auto marker = int32_t(block.index == last_block ? padding : block.index - marker_origin);
    memcpy(scaling, &factor, 4);
    memcpy(scaling + 4, &marker, 4);
    return {format.get(), factor};
  }

  template <class U, class F>
  FJ_INLINE U encode(const Fitted& fitted, F value) const {
    return fitted.minifloat.encode<U>(value * fitted.factor);
  }

  FJ_INLINE Fitted read(const uint8_t* scaling) const {
    float factor;
    memcpy(&factor, scaling, 4);
    return {format.get(), factor};
  }

  template <class F, class U>
  FJ_INLINE F decode(const Fitted& fitted, U code) const {
    return fitted.minifloat.decode<F>(code) / fitted.factor;
  }
};

// A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, times a power of two. The two dialects differ
// in the order of codes, and in whether it is the encoder or the decoder that drops a zero's sign.
template <bool kIsHighFirst>
struct Mx4 : BlockCodec<4, 1, Needs::kMagnitude> {
  static constexpr bool kHighFirst = kIsHighFirst;
  // From a float's exponent and first fraction bit to the code, for 1 and above.
  static constexpr uint32_t kRebias = 126 << 1;
  static constexpr uint32_t kQuarter = 0x3e800000u, kHalf = 0x3f000000u;
  static constexpr uint32_t kThreeQuarters = 0x3f400000u, kOne = 0x3f800000u, kSix = 0x40c00000u;

  // Added to the bits of the largest magnitude, so that its exponent may round up.
  int64_t nudge;
  const int64_t* seed;  // if there is one, a random nudge takes its place

  FJ_INLINE float fit(Range range, const Block& block, uint8_t* scaling) const {
    const uint32_t bits = bit_cast<uint32_t>(range.highest);
    if (bits >= kInfinityBits) return *scaling = 255, 0.0f;
    const uint32_t added = seed ? random_bits(block) >> 10 : uint32_t(nudge);
    const uint32_t exponent = (bits + added) >> 23;
    const uint32_t power = exponent < 2 ? 0 : exponent > 254 ? 252 : exponent - 2;
    return *scaling = uint8_t(power), bit_cast<float>((254 - power) << 23);
  }

  // Ties go away from zero.
  template <class U, class F>
  FJ_INLINE U encode(float inverse, F value) const {
    const U bits = bit_cast<U>(value * inverse), magnitude = bits & ~kSignBit;
    const U raised = magnitude > kOne ? magnitude : U{} + kOne;
    const U normal = (((raised < kSix ? raised : U{} + kSix) + (1u << 21)) >> 22) - kRebias;
    const U sign = bits >> 31 << 3;
    const U nonzero = (magnitude < kThreeQuarters ? U{} + 1u : normal) | sign;
    return magnitude < kQuarter ? (kHighFirst ? U{} : sign) : nonzero;
  }

  FJ_INLINE float read(const uint8_t* scaling) const {
    return bit_cast<float>(*scaling ? uint32_t(*scaling) << 23 : 1u << 22);
  }

  template <class F, class U>
  FJ_INLINE F decode(float power, U code) const {
    const U index = code & 7u, sign = code >> 3 << 31;
    const U nonzero = (index == 1u ? U{} + kHalf : (index + kRebias) << 22) | sign;
    return bit_cast<F>(index == 0u ? (kHighFirst ? sign : U{}) : nonzero) * power;
  }

 private:
  FJ_INLINE uint32_t random_bits(const Block& block) const {
    return uint32_t(mix(mix(*seed, block.row), block.index));
  }
};

// bfloat16 whose ties go away from zero.
struct Bfloat16Away : BlockCodec<16, 0, Needs::kNothing> {
  FJ_INLINE int fit(Range, const Block&, uint8_t*) const { return 0; }

  template <class U, class F>
  FJ_INLINE U encode(int, F value) const {
    const U bits = bit_cast<U>(value);
    return (value != value ? bits | 0x400000u : bits + 0x8000u) >> 16;
  }
};

// The codes are floats again, rounded to a step that the block's largest exponent sets. A value
// below 2^(1 - bias) loses one more bit for each binade by which it is.
struct Msfp : BlockCodec<32, 0, Needs::kMagnitude> {
  int64_t fraction_bits, bias;
  double largest;

  // Gives the exponent field of the floats whose last bit is worth a step.
  FJ_INLINE uint32_t fit(Range range, const Block&, uint8_t*) const {
    return (bit_cast<uint32_t>(range.highest) >> 23) + 23 - uint32_t(fraction_bits);
  }

  template <class U, class F>
  FJ_INLINE U encode(uint32_t step_field, F value) const {
    const U bits = bit_cast<U>(value), magnitude = bits & ~kSignBit;
    const U field = magnitude >> 23, own_field = field == 0u ? U{} + 1u : field;
    const U significand = magnitude - ((own_field - 1u) << 23);
    // Binades count from that of the smallest subnormal.
    const U subnormal_binade = (bit_cast<U>(Codes<8>::decode<F>(significand)) >> 23) - 127u;
    const U binade = field == 0u ? subnormal_binade : field + 22u;
    const uint32_t first_full = uint32_t(150 - bias);
    const U coarse_field = (binade < first_full ? first_full - binade : U{}) + step_field;
    const U wanted = coarse_field > own_field ? coarse_field - own_field : U{};
    const U dropped = wanted < 25u ? wanted : U{} + 25u;
    const U to_even = (((U{} + 1u) << dropped) - 1u + ((significand >> dropped) & 1u)) >> 1;
    const U kept = (significand + to_even) >> dropped << dropped;
    const U rounded = kept == 0u ? U{} : magnitude - significand + kept;
    const uint32_t limit = bit_cast<uint32_t>(float(largest));
    const U capped = (rounded < limit ? rounded : U{} + limit) | (bits & kSignBit);
    return magnitude > kInfinityBits ? bits : capped;
  }
};

}  // namespace fj::ops
