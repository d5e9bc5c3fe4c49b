// What differs between a host compiler and nvcc, and a few helpers that spare us the C++ library.
#pragma once

#include <stdint.h>
#include <string.h>

// FJ_MATH names a function of math.h, which is slow to read.
#ifdef __CUDACC__
#include <math.h>
#define FJ_MATH(name) ::name
#define FJ_INLINE __host__ __device__ __forceinline__
#else
#define FJ_MATH(name) __builtin_##name
#define FJ_INLINE inline __attribute__((always_inline))
#endif

// GCC would leave a large lambda out of line, and drop one that only prefetches.
#define FJ_ALWAYS __attribute__((always_inline))
#define FJ_EXPORT extern "C" __attribute__((visibility("default")))

namespace fj {

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");

template <class To, class From>
FJ_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FJ_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
FJ_INLINE constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
FJ_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
FJ_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// The last i below `count` for which test(i) holds, where it holds up to some i and not after.
// That it holds for 0 is taken for granted.
template <class Test>
FJ_INLINE int64_t last_where(int64_t count, const Test& test) {
  int64_t found = 0;
  for (; count > 1; count -= count / 2) {
    if (test(found + count / 2)) found += count / 2;
  }
  return found;
}

}  // namespace fj
