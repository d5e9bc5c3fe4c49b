// Moves a vector of floats from and to memory in any format. Neither way touches a byte past the
// `count` values. A scaled format gives and takes its codes, as floats.
#pragma once

#include "cpu/simd.h"

namespace fj::cpu {

// Whether a plain load or store should move these `count` lanes.
FJ_INLINE bool is_whole(int count) {
  return (!kMasksAreFree || __builtin_constant_p(count)) && count == kLanes;
}

// The bytes of `count` codes, followed by zeros.
template <int kBits>
FJ_INLINE Bytes read_codes(const uint8_t* from, int count) {
  if (!is_whole(count)) return read_part(from, int(unsigned(count) * kBits / 8));
  constexpr int kBytes = kLanes * kBits / 8;
  if constexpr (kBytes == sizeof(Bytes)) {
    Bytes bytes;
    memcpy(&bytes, from, kBytes);
    return bytes;
  } else {
    uint64_t word = 0;
    memcpy(&word, from, kBytes);
    return Bytes(Vector<uint64_t, 2>{word});
  }
}

// Each lane gets its code in the low bits, with later codes above it.
template <int kBits>
FJ_INLINE Words spread_codes(const uint8_t* from, int count) {
  if constexpr (kBits == 8) return widen(read_codes<8>(from, count));
  uint32_t words[2] = {};
  if (is_whole(count)) {
    if constexpr (kLanes * kBits == 16) {
      // Both halves of each lane get it, as that too can be spread straight from memory.
      uint16_t half;
      memcpy(&half, from, sizeof half);
      return Words(Vector<uint16_t, 2 * kLanes>{} + half) >> lane_numbers() * kBits;
    }
    // Word by word, so that each is spread straight from memory.
    memcpy(words, from, lesser(4, kLanes * kBits / 8));
    if constexpr (kLanes * kBits == 64) memcpy(words + 1, from + 4, 4);
  } else {
    const auto read = Vector<uint32_t, 4>(read_codes<kBits>(from, count));
    words[0] = read[0], words[1] = read[1];
  }
  const Words bit = lane_numbers() * kBits;
  if constexpr (kLanes * kBits <= 32) return (Words{} + words[0]) >> bit;
  return (bit < 32u ? Words{} + words[0] : Words{} + words[1]) >> bit % 32;
}

// Joins neighbouring codes until they fill bytes.
template <int kBits>
FJ_INLINE Bytes join_codes(Bytes codes) {
  if constexpr (kBits == 8) {
    return codes;
  } else {
    const auto pairs = Vector<uint16_t, 8>(codes);
    const auto joined = __builtin_convertvector(pairs | pairs >> (8 - kBits), Vector<uint8_t, 8>);
    return join_codes<2 * kBits>(Bytes(Vector<uint64_t, 2>{bit_cast<uint64_t>(joined)}));
  }
}

template <int kBits>
FJ_INLINE void write_codes(uint8_t* to, Words codes, int count = kLanes) {
  const Bytes bytes = join_codes<kBits>(narrow(codes));
  if (!is_whole(count)) return write_part(to, bytes, int(unsigned(count) * kBits / 8));
  memcpy(to, &bytes, kLanes * kBits / 8);
}

template <class Format>
FJ_INLINE Floats decode(Format, Words v) {
  return Format::template decode<Floats>(v);
}
// The same as the codec's own, in fewer instructions.
template <int kBits>
FJ_INLINE Floats decode(Codes<kBits>, Words v) {
  if constexpr (kBits < 8) return low_bits<kBits>(v);
  return __builtin_convertvector(Vector<int32_t>(v), Floats);
}
FJ_INLINE Floats decode(float32, Floats v) { return v; }
FJ_INLINE Floats decode(float16, HalfWords v) { return from_float16(v); }
FJ_INLINE Floats decode(bfloat16, HalfWords v) { return bfloat16::decode<Floats>(widen(v)); }
FJ_INLINE Floats encode(float32, Floats v) { return v; }
FJ_INLINE HalfWords encode(float16, Floats v) { return to_float16(v); }
FJ_INLINE HalfWords encode(bfloat16, Floats v) {
  return __builtin_convertvector(bfloat16::encode<Words>(v), HalfWords);
}

template <class Format>
FJ_INLINE Floats load(const typename Format::Stored* from, int count = kLanes) {
  if constexpr (Format::kIsScaled) {
    return load<Codes<Format::kBits>>(from, count);
  } else if constexpr (Format::kBits <= 8) {
    return decode(Format{}, spread_codes<Format::kBits>(from, count));
  } else {
    if (!is_whole(count)) return decode(Format{}, read_part(from, count));
    decltype(read_part(from, count)) stored;
    memcpy(&stored, from, sizeof stored);
    return decode(Format{}, stored);
  }
}

// The values of one row, whatever its format.
template <class Format>
class RowReader {
 public:
  FJ_INLINE RowReader(const typename Format::Stored* row, int64_t dim) : row_(row) {
    if constexpr (Format::kIsScaled) {
      const uint8_t* from = row + Format::scaling_offset(dim);
      if constexpr (Format::kScalingBytes == 4) {
        uint32_t halves;
        memcpy(&halves, from, sizeof halves);
        scaling = from_float16(HalfWords(Vector<uint32_t, kLanes / 2>{halves}));
      } else {
        uint64_t floats;
        memcpy(&floats, from, sizeof floats);
        scaling = Floats(Vector<uint64_t, kLanes / 2>{} + floats);
      }
    }
  }

  FJ_INLINE Floats unscaled(int64_t column, int count) const {
    return load<Format>(at_column<Format>(row_, column), count);
  }

  FJ_INLINE Floats operator()(int64_t column, int count) const {
    if constexpr (!Format::kIsScaled) return unscaled(column, count);
    return multiply_add(spread(scaling[kScale]), unscaled(column, count), spread(scaling[kBias]));
  }

  // As a vector, the two are converted, weighted and summed together.
  static constexpr int kScale = 0, kBias = 1;
  Floats scaling{};

 private:
  const typename Format::Stored* row_;
};

// Rounds to the nearest value of the format.
template <class Format>
FJ_INLINE void store(typename Format::Stored* to, Floats value, int count = kLanes) {
  if constexpr (Format::kBits <= 8) {
    write_codes<Format::kBits>(to, Format::template encode<Words>(value), count);
  } else {
    const auto stored = encode(Format{}, value);
    if (!is_whole(count)) return write_part(to, stored, count);
    memcpy(to, &stored, sizeof stored);
  }
}

}  // namespace fj::cpu
