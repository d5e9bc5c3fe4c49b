// Every intrinsic, over the compiler's vector extensions as the generic level.
#pragma once

// FJ_X86 takes two spellings of an instruction. GCC's own spares it immintrin.h, which it takes
// longer to read than a kernel takes to compile. Any other compiler or release gets the standard
// one.
#if defined(__AVX2__) && !defined(__clang__) && __GNUC__ >= 10 && __GNUC__ <= 16
#define FJ_X86(intrinsic, builtin) __builtin_ia32_##builtin
#elif defined(__AVX2__)
#include <immintrin.h>
#define FJ_X86(intrinsic, builtin) intrinsic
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
using Shorts = Vector<short>;
using Chars = Vector<char, 16>;
constexpr uint16_t kAll = 0xffff;
constexpr int kCurrentRounding = 4;

FJ_INLINE uint16_t mask(int count) { return uint16_t((1u << count) - 1); }

// A masked move waits for every cache line under its vector, so few floats take a narrower one.
FJ_INLINE int lanes_reached(int n) { return n > 8 ? 16 : n > 4 ? 8 : 4; }
using Floats4 = Vector<float, 4>;
using Floats8 = Vector<float, 8>;
FJ_INLINE Floats read_part(const float* from, int n) {
  if (n > 8) {
    return FJ_X86(_mm512_maskz_loadu_ps(mask(n), from), loadups512_mask(from, Floats{}, mask(n)));
  }
  if (n > 4) {
    const Floats8 half =
        FJ_X86(_mm256_maskz_loadu_ps(mask(n), from), loadups256_mask(from, Floats8{}, mask(n)));
    return FJ_X86(_mm512_zextps256_ps512(half),
                  insertf32x8_mask(Floats{}, half, 0, Floats{}, kAll));
  }
  const Floats4 quarter =
      FJ_X86(_mm_maskz_loadu_ps(mask(n), from), loadups128_mask(from, Floats4{}, mask(n)));
  return FJ_X86(_mm512_zextps128_ps512(quarter),
                insertf32x4_mask(Floats{}, quarter, 0, Floats{}, kAll));
}
FJ_INLINE void write_part(float* to, Floats v, int n) {
  if (n > 8) return FJ_X86(_mm512_mask_storeu_ps(to, mask(n), v), storeups512_mask(to, v, mask(n)));
  const Floats8 half{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]};
  if (n > 4)
    return FJ_X86(_mm256_mask_storeu_ps(to, mask(n), half), storeups256_mask(to, half, mask(n)));
  const Floats4 quarter{v[0], v[1], v[2], v[3]};
  FJ_X86(_mm_mask_storeu_ps(to, mask(n), quarter), storeups128_mask(to, quarter, mask(n)));
}
FJ_INLINE HalfWords read_part(const uint16_t* from, int n) {
  return HalfWords(FJ_X86(_mm256_maskz_loadu_epi16(mask(n), from),
                          loaddquhi256_mask((const short*)from, Shorts{}, mask(n))));
}
FJ_INLINE void write_part(uint16_t* to, HalfWords v, int n) {
  FJ_X86(_mm256_mask_storeu_epi16(to, mask(n), __m256i(v)),
         storedquhi256_mask((short*)to, Shorts(v), mask(n)));
}
FJ_INLINE Bytes read_part(const uint8_t* from, int n) {
  return Bytes(FJ_X86(_mm_maskz_loadu_epi8(mask(n), from),
                      loaddquqi128_mask((const char*)from, Chars{}, mask(n))));
}
FJ_INLINE void write_part(uint8_t* to, Bytes v, int n) {
  FJ_X86(_mm_mask_storeu_epi8(to, mask(n), __m128i(v)),
         storedquqi128_mask((char*)to, Chars(v), mask(n)));
}
// The intrinsics with a full mask, since GCC warns of its own plain ones.
FJ_INLINE Words widen(HalfWords v) {
  return Words(FJ_X86(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(v)),
                      pmovzxwd512_mask(Shorts(v), Vector<int>{}, kAll)));
}
FJ_INLINE Words widen(Bytes v) {
  return Words(FJ_X86(_mm512_maskz_cvtepu8_epi32(kAll, __m128i(v)),
                      pmovzxbd512_mask(Chars(v), Vector<int>{}, kAll)));
}
FJ_INLINE Bytes narrow(Words v) {
  return Bytes(FJ_X86(_mm512_maskz_cvtepi32_epi8(kAll, __m512i(v)),
                      pmovdb512_mask(Vector<int>(v), Chars{}, kAll)));
}
// One permutation both masks the low bits and converts them.
template <int kBits>
FJ_INLINE Floats low_bits(Words v) {
  const Floats values =
      __builtin_convertvector(Vector<int32_t>(lane_numbers() % (1u << kBits)), Floats);
  return FJ_X86(_mm512_maskz_permutexvar_ps(kAll, __m512i(v), values),
                permvarsf512_mask(values, Vector<int>(v), Floats{}, kAll));
}
FJ_INLINE Floats from_float16(HalfWords v) {
  return FJ_X86(_mm512_maskz_cvtph_ps(kAll, __m256i(v)),
                vcvtph2ps512_mask(Shorts(v), Floats{}, kAll, kCurrentRounding));
}
FJ_INLINE HalfWords to_float16(Floats v) {
  return HalfWords(
      FJ_X86(_mm512_maskz_cvtps_ph(kAll, v, 0), vcvtps2ph512_mask(v, 0, Shorts{}, kAll)));
}
FJ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return FJ_X86(_mm512_fmadd_ps(a, b, c), vfmaddps512_mask(a, b, c, kAll, kCurrentRounding));
}
FJ_INLINE Floats square_root(Floats v) {
  return FJ_X86(_mm512_maskz_sqrt_ps(kAll, v), sqrtps512_mask(v, Floats{}, kAll, kCurrentRounding));
}

#else

constexpr bool kMasksAreFree = false;
FJ_INLINE int lanes_reached(int) { return kLanes; }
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

using Shorts = Vector<short>;

FJ_INLINE Vector<int> mask(int count) { return lane_numbers() < uint32_t(count); }
FJ_INLINE Floats read_part(const float* from, int n) {
  return FJ_X86(_mm256_maskload_ps(from, __m256i(mask(n))),
                maskloadps256((const Floats*)from, mask(n)));
}
FJ_INLINE void write_part(float* to, Floats v, int n) {
  FJ_X86(_mm256_maskstore_ps(to, __m256i(mask(n)), v), maskstoreps256((Floats*)to, mask(n), v));
}
FJ_INLINE Words widen(HalfWords v) {
  return Words(FJ_X86(_mm256_cvtepu16_epi32(__m128i(v)), pmovzxwd256(Shorts(v))));
}
FJ_INLINE Words widen(Bytes v) {
  return Words(FJ_X86(_mm256_cvtepu8_epi32(__m128i(v)), pmovzxbd256(Vector<char, 16>(v))));
}
FJ_INLINE Bytes narrow(Words v) {
  Vector<int, 4> halves[2];
  memcpy(halves, &v, sizeof v);
  const auto shorts = FJ_X86(_mm_packus_epi32(__m128i(halves[0]), __m128i(halves[1])),
                             packusdw128(halves[0], halves[1]));
  return Bytes(FJ_X86(_mm_packus_epi16(shorts, __m128i{}), packuswb128(shorts, Shorts{})));
}
FJ_INLINE Floats from_float16(HalfWords v) {
  return FJ_X86(_mm256_cvtph_ps(__m128i(v)), vcvtph2ps256(Shorts(v)));
}
FJ_INLINE HalfWords to_float16(Floats v) {
  return HalfWords(FJ_X86(_mm256_cvtps_ph(v, 0), vcvtps2ph256(v, 0)));
}
FJ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return FJ_X86(_mm256_fmadd_ps(a, b, c), vfmaddps256(a, b, c));
}
FJ_INLINE Floats square_root(Floats v) { return FJ_X86(_mm256_sqrt_ps(v), sqrtps256(v)); }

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
  return map_lanes([&](int lane) { return rule_math::sqrt(v[lane]); });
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

// The second level can have more lines on their way from memory than the first. The numbers are
// those of __builtin_prefetch.
enum class Level { first = 3, second = 2 };

// Harmless on any address. GCC drops a call that only prefetches, so its callers are FJ_INLINE too.
template <Level kInto = Level::second>
FJ_INLINE void prefetch(uintptr_t address, int64_t bytes) {
  // A chain of lines, since a short loop of prefetches is far slower on some processors.
  for (;; address += 8 * kCacheLine, bytes -= 8 * kCacheLine) {
    FJ_UNROLL
    for (int64_t at = 0; at < 8 * kCacheLine; at += kCacheLine) {
      if (at >= bytes) return;
      __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, int(kInto));
    }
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
