// Every intrinsic, over the compiler's vector extensions as the generic level.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(FJ_NEON)
#include <arm_neon.h>
#endif

#include "common/codecs.h"
#include "common/rule_math.h"

#define FJ_UNROLL _Pragma("GCC unroll 16")

namespace fj::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int64_t kCacheLine = 64;

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using HalfWords = Vector<uint16_t>;
// Room for a vector's worth of codes on every level.
using Bytes = Vector<uint8_t, 16>;

FJ_INLINE Floats spread(float value) { return value - Floats{}; }

FJ_INLINE Words lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Words numbers;
  memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

template <class Function>
FJ_INLINE Floats map_lanes(Function function) {
  Floats result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(lane);
  return result;
}

// Moves the first `count` lanes, and touches no memory past them. The other lanes read as zero.
template <class V, class T>
FJ_INLINE V read_lanes(const T* from, int count) {
  V vector{};
  for (int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
}

template <class V, class T>
FJ_INLINE void write_lanes(T* to, V vector, int count) {
  for (int lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

#if defined(__AVX512F__)

constexpr bool kMasksAreFree = true;
FJ_INLINE __mmask16 mask(int count) { return __mmask16((1u << count) - 1); }
FJ_INLINE Floats read_part(const float* from, int n) {
  return _mm512_maskz_loadu_ps(mask(n), from);
}
FJ_INLINE void write_part(float* to, Floats v, int n) { _mm512_mask_storeu_ps(to, mask(n), v); }
FJ_INLINE HalfWords read_part(const uint16_t* from, int n) {
  return HalfWords(_mm256_maskz_loadu_epi16(mask(n), from));
}
FJ_INLINE void write_part(uint16_t* to, HalfWords v, int n) {
  _mm256_mask_storeu_epi16(to, mask(n), __m256i(v));
}
FJ_INLINE Bytes read_part(const uint8_t* from, int n) {
  return Bytes(_mm_maskz_loadu_epi8(mask(n), from));
}
FJ_INLINE void write_part(uint8_t* to, Bytes v, int n) {
  _mm_mask_storeu_epi8(to, mask(n), __m128i(v));
}
// The forms with a full mask, since GCC warns of its own plain ones.
FJ_INLINE Words widen(HalfWords v) { return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(v))); }
FJ_INLINE Words widen(Bytes v) { return Words(_mm512_maskz_cvtepu8_epi32(-1, __m128i(v))); }
FJ_INLINE Bytes narrow(Words v) { return Bytes(_mm512_maskz_cvtepi32_epi8(-1, __m512i(v))); }
// One permutation both masks the low bits and converts them.
template <int kBits>
FJ_INLINE Floats low_bits(Words v) {
  const Floats values =
      __builtin_convertvector(Vector<int32_t>(lane_numbers() % (1u << kBits)), Floats);
  return _mm512_maskz_permutexvar_ps(-1, __m512i(v), values);
}
FJ_INLINE Floats from_float16(HalfWords v) { return _mm512_maskz_cvtph_ps(-1, __m256i(v)); }
FJ_INLINE HalfWords to_float16(Floats v) { return HalfWords(_mm512_maskz_cvtps_ph(-1, v, 0)); }
FJ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FJ_INLINE Floats square_root(Floats v) { return _mm512_maskz_sqrt_ps(-1, v); }

#else

constexpr bool kMasksAreFree = false;
// Up to 8 bytes, as pieces that overlap: a vector that is put together in memory stalls its load.
FJ_INLINE uint64_t read_word(const uint8_t* from, int n) {
  if (n >= 4) {
    uint32_t first, last;
    memcpy(&first, from, 4), memcpy(&last, from + n - 4, 4);
    return first | uint64_t(last) << 8 * (n - 4);
  }
  return n > 0 ? from[0] | from[n / 2] << 8 * (n / 2) | from[n - 1] << 8 * (n - 1) : 0;
}
FJ_INLINE Bytes read_part(const uint8_t* from, int n) {
  return Bytes(Vector<uint64_t, 2>{read_word(from, n)});
}
FJ_INLINE HalfWords read_part(const uint16_t* from, int n) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  const Vector<uint64_t, 2> words{read_word(bytes, 2 * int(lesser(n, 4))),
                                  n > 4 ? read_word(bytes + 8, 2 * n - 8) : 0};
  HalfWords halves;
  memcpy(&halves, &words, sizeof halves);
  return halves;
}
FJ_INLINE void write_part(uint16_t* to, HalfWords v, int n) { write_lanes(to, v, n); }
FJ_INLINE void write_part(uint8_t* to, Bytes v, int n) { write_lanes(to, v, n); }
template <int kBits>
FJ_INLINE Floats low_bits(Words v) {
  return __builtin_convertvector(Vector<int32_t>(v % (1u << kBits)), Floats);
}

#if defined(__AVX2__)

FJ_INLINE __m256i mask(int count) { return __m256i(lane_numbers() < uint32_t(count)); }
FJ_INLINE Floats read_part(const float* from, int n) { return _mm256_maskload_ps(from, mask(n)); }
FJ_INLINE void write_part(float* to, Floats v, int n) { _mm256_maskstore_ps(to, mask(n), v); }
FJ_INLINE Words widen(HalfWords v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
FJ_INLINE Words widen(Bytes v) { return Words(_mm256_cvtepu8_epi32(__m128i(v))); }
FJ_INLINE Bytes narrow(Words v) {
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  return Bytes(_mm_packus_epi16(halves, __m128i{}));
}
FJ_INLINE Floats from_float16(HalfWords v) { return _mm256_cvtph_ps(__m128i(v)); }
FJ_INLINE HalfWords to_float16(Floats v) { return HalfWords(_mm256_cvtps_ph(v, 0)); }
FJ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FJ_INLINE Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }

#else

FJ_INLINE Floats read_part(const float* from, int n) { return read_lanes<Floats>(from, n); }
FJ_INLINE void write_part(float* to, Floats v, int n) { write_lanes(to, v, n); }

#if defined(FJ_NEON)

FJ_INLINE Words widen(HalfWords v) { return Words(vmovl_u16(uint16x4_t(v))); }
FJ_INLINE Words widen(Bytes v) {
  return widen(HalfWords(vget_low_u16(vmovl_u8(vget_low_u8(uint8x16_t(v))))));
}
FJ_INLINE Bytes narrow(Words v) {
  const uint16x8_t halves = vcombine_u16(vmovn_u32(uint32x4_t(v)), uint16x4_t{});
  return Bytes(vcombine_u8(vmovn_u16(halves), uint8x8_t{}));
}
FJ_INLINE Floats from_float16(HalfWords v) { return vcvt_f32_f16(float16x4_t(v)); }
FJ_INLINE HalfWords to_float16(Floats v) { return HalfWords(vcvt_f16_f32(v)); }
FJ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FJ_INLINE Floats square_root(Floats v) { return vsqrtq_f32(v); }

#else

FJ_INLINE Words widen(HalfWords v) { return __builtin_convertvector(v, Words); }
FJ_INLINE Words widen(Bytes v) { return Words{v[0], v[1], v[2], v[3]}; }
FJ_INLINE Bytes narrow(Words v) { return Bytes(Words{v[0] | v[1] << 8 | v[2] << 16 | v[3] << 24}); }
FJ_INLINE Floats from_float16(HalfWords v) { return float16::decode<Floats>(widen(v)); }
FJ_INLINE HalfWords to_float16(Floats v) {
  return __builtin_convertvector(float16::encode<Words>(v), HalfWords);
}
FJ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
FJ_INLINE Floats square_root(Floats v) {
  return map_lanes([&](int lane) { return sqrtf(v[lane]); });
}

#endif
#endif
#endif

// Folds the lanes by halves, so always in the same order.
template <class Fold, int kCount = kLanes, class V>
FJ_INLINE float fold_lanes(V vector) {
  if constexpr (kCount == 4) {
    return Fold::combine(Fold::combine(vector[0], vector[2]), Fold::combine(vector[1], vector[3]));
  } else {
    Vector<float, kCount / 2> halves[2];
    memcpy(halves, &vector, sizeof vector);
    return fold_lanes<Fold, kCount / 2>(Fold::combine(halves[0], halves[1]));
  }
}

// Harmless on any address.
FJ_INLINE void prefetch(uintptr_t address, int64_t bytes) {
  FJ_UNROLL
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + at));
  }
}

}  // namespace fj::cpu

namespace fj::rule_math {

#define FJ_BY_LANE(name)                                            \
  FJ_INLINE cpu::Floats name(cpu::Floats a) {                       \
    return cpu::map_lanes([&](int lane) { return name(a[lane]); }); \
  }
FJ_BY_LANE(cbrt)
FJ_BY_LANE(exp)
FJ_BY_LANE(log)
FJ_BY_LANE(tanh)
FJ_BY_LANE(floor)
#undef FJ_BY_LANE

FJ_INLINE cpu::Floats sqrt(cpu::Floats a) { return cpu::square_root(a); }
FJ_INLINE cpu::Floats pow(cpu::Floats a, cpu::Floats b) {
  return cpu::map_lanes([&](int lane) { return pow(a[lane], b[lane]); });
}

}  // namespace fj::rule_math
