// The formats of 8 bits and fewer, for training, for lookups and for the quantize operators.
// As in formats.h, F is float or a vector of floats, and U holds as many uint32_t.
#pragma once

#include "common/formats.h"

namespace fj {

// Beside this number a float's last bit is worth 1, so its low bits hold a small integer.
constexpr float kIntegerLift = 0x1p23f;
constexpr uint32_t kIntegerLiftBits = 0x4b000000u;

// Uniform between -1/2 and 1/2, from the high half of `noise`.
template <class F, class U>
FJ_INLINE F dither_from(U noise) {
  return bit_cast<F>((noise >> 16 << 7) | 0x3f800040u) - 1.5f;
}

// A byte of sign, exponent and fraction, with subnormals but no infinity or NaN. Every exponent
// that it can hold, and the step between its subnormals, must be a normal float's.
struct Minifloat {
  int exponent_bits, bias;
  float largest;

  FJ_INLINE constexpr int dropped_bits() const { return 16 + exponent_bits; }
  FJ_INLINE constexpr uint32_t rebias() const { return uint32_t(127 - bias) << 23; }
  FJ_INLINE constexpr uint32_t smallest_normal_bits() const { return rebias() + (1u << 23); }

  template <class F, class U>
  FJ_INLINE F decode(U code) const {
    const U normal = ((code & 0x7fu) << dropped_bits()) + rebias();
    const F subnormal = bit_cast<F>(normal + (1u << 23)) - bit_cast<float>(smallest_normal_bits());
    const U magnitude = normal < smallest_normal_bits() ? bit_cast<U>(subnormal) : normal;
    return bit_cast<F>(magnitude | ((code & 0x80u) << 24));
  }

  // Rounds to the nearest, ties to even. Anything past `largest`, NaN included, becomes it.
  template <class U, class F>
  FJ_INLINE U encode(F value) const {
    const U bits = bit_cast<U>(value), magnitude = capped(bits), rebased = magnitude - rebias();
    const uint32_t under_half = (1u << (dropped_bits() - 1)) - 1;
    const U normal = (rebased + under_half + ((rebased >> dropped_bits()) & 1u)) >> dropped_bits();
    // Beside `lift`, a float's last bit is worth one subnormal step, so the addition rounds.
    const uint32_t lift = smallest_normal_bits() + (uint32_t(dropped_bits()) << 23);
    const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + bit_cast<float>(lift)) - lift;
    return (magnitude < smallest_normal_bits() ? subnormal : normal) | ((bits & kSignBit) >> 24);
  }

  template <class F, class U>
  FJ_INLINE F round_randomly(F value, U noise) const {
    const U bits = bit_cast<U>(value), magnitude = capped(bits);
    // Subnormals are rounded in the lowest normal binade, which has the same spacing.
    const F lift =
        bit_cast<F>(magnitude < smallest_normal_bits() ? U{} + smallest_normal_bits() : U{});
    const U lifted = bit_cast<U>(bit_cast<F>(magnitude) + lift) + (noise >> (32 - dropped_bits()));
    const F rounded = bit_cast<F>(lifted >> dropped_bits() << dropped_bits()) - lift;
    return bit_cast<F>(bit_cast<U>(rounded) | (bits & kSignBit));
  }

 private:
  template <class U>
  FJ_INLINE U capped(U bits) const {
    const uint32_t limit = bit_cast<uint32_t>(largest);
    return (bits & ~kSignBit) < limit ? bits & ~kSignBit : U{} + limit;
  }
};

// The FP8 of quantized tables.
template <int kExponentBits, int kBias>
struct float8 : Unscaled<uint8_t> {
  template <class F, class U>
  static FJ_INLINE F decode(U code) {
    return Minifloat{kExponentBits, kBias, 0}.decode<F>(code);
  }
};

// torch's dtype, which gives up the largest magnitude for NaN. Training saturates at the next.
struct float8_e4m3fn : Unscaled<uint8_t> {
  static FJ_INLINE constexpr Minifloat finite() { return {4, 7, 448}; }

  template <class F, class U>
  static FJ_INLINE F decode(U code) {
    return (code & 0x7fu) == 0x7fu ? bit_cast<F>(U{} + 0x7fc00000u) : finite().decode<F>(code);
  }

  template <class U, class F>
  static FJ_INLINE U encode(F value) {
    return value != value ? U{} + 0x7fu : finite().encode<U>(value);
  }

  template <class F, class U>
  static FJ_INLINE F round_randomly(F value, U noise) {
    return value != value ? value : finite().round_randomly(value, noise);
  }
};

// Whole numbers of kCodeBits bits. Within a byte, the first has the lowest bits.
template <int kCodeBits>
struct Codes : Unscaled<uint8_t> {
  static constexpr int kBits = kCodeBits;
  static constexpr float kLargest = (1 << kBits) - 1;

  template <class F, class U>
  static FJ_INLINE F decode(U code) {
    return bit_cast<F>(code | kIntegerLiftBits) - kIntegerLift;
  }

  // Clips, and rounds to the nearest, ties to even. NaN becomes 0.
  template <class U, class F>
  static FJ_INLINE U encode(F value) {
    const F positive = value > 0.0f ? value : F{};
    const F clipped = positive < kLargest ? positive : F{} + kLargest;
    return bit_cast<U>(clipped + kIntegerLift) - kIntegerLiftBits;
  }

  // For `encode` to finish.
  template <class F, class U>
  static FJ_INLINE F round_randomly(F value, U noise) {
    return value + dither_from<F>(noise);
  }
};

// A row's values are code * scale + bias.
struct Scaling {
  float scale, bias;
};

// The scaling that suits a row, and the way back from its values to codes.
struct Fit : Scaling {
  float inverse;

  template <class F>
  FJ_INLINE F unrounded_code(F value) const {
    return (value - bias) * inverse;
  }
};

// 8-bit codes with a scale and a bias in fp32. In training these follow the codes.
struct uint8 : Codes<8> {
  static constexpr bool kIsScaled = true;
  static constexpr int kScalingBytes = 8;

  // `epsilon` keeps a constant row from dividing by zero.
  static FJ_INLINE Fit fit(float lowest, float highest, float epsilon = 1e-20f) {
    const float range = highest - lowest;
    return {{range / kLargest, lowest}, kLargest / (range + epsilon)};
  }

  static FJ_INLINE int64_t scaling_offset(int64_t dim) { return dim; }

  static FJ_INLINE Scaling read_scaling(const uint8_t* from) {
    Scaling scaling;
    memcpy(&scaling, from, sizeof scaling);
    return scaling;
  }

  static FJ_INLINE void write_scaling(uint8_t* to, Scaling scaling) {
    memcpy(to, &scaling, sizeof scaling);
  }
};

// Codes with a scale and a bias in fp16. In quantized tables these come before the codes.
template <int kCodeBits>
struct nbit : Codes<kCodeBits> {
  static constexpr bool kIsScaled = true;
  static constexpr int kScalingBytes = 4, kHeadBytes = kScalingBytes;

  // The codes are fitted to the scale and the bias as they will be stored.
  static FJ_INLINE Fit fit(float lowest, float highest) {
    const float bias = as_stored(lowest);
    const float scale = as_stored((highest - bias) / nbit::kLargest);
    return scale == 0 ? Fit{{1, bias}, 1} : Fit{{scale, bias}, 1 / scale};
  }

  static FJ_INLINE int64_t scaling_offset(int64_t) { return 0; }

  static FJ_INLINE Scaling read_scaling(const uint8_t* from) {
    uint16_t halves[2];
    memcpy(halves, from, sizeof halves);
    return {widen_float16(halves[0]), widen_float16(halves[1])};
  }

  static FJ_INLINE void write_scaling(uint8_t* to, Scaling scaling) {
    const uint16_t halves[] = {narrow_to_float16(scaling.scale), narrow_to_float16(scaling.bias)};
    memcpy(to, halves, sizeof halves);
  }

 private:
  static FJ_INLINE float as_stored(float value) { return widen_float16(narrow_to_float16(value)); }
};

}  // namespace fj
