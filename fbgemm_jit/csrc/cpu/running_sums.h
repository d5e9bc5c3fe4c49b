// Plain running sums, a vector at a time. cpu/scan.h takes over where these stop.
#pragma once

#include "ops/running_sums.h"

namespace fj::cpu {

// Scans some of the items from `begin`, none of which has a problem, and gives where it stopped.
template <class Operation>
int64_t scan_vectors(const Operation&, int64_t begin, int64_t, int64_t&) {
  return begin;
}

#if defined(__AVX2__) && (defined(__clang__) || __GNUC__ >= 12)

// Its base has the numbers below `kCount` as a pack.
template <int kCount, int... kLane>
struct Shuffles : Shuffles<kCount - 1, kCount - 1, kLane...> {};

template <int... kLane>
struct Shuffles<0, kLane...> {
  static constexpr int kCount = sizeof...(kLane);

  template <int kShift = 1, class V>
  static FJ_INLINE V running_sums(V v) {
    v += __builtin_shufflevector(V{}, v, (kCount + kLane - kShift)...);
    if constexpr (2 * kShift < kCount) return running_sums<2 * kShift>(v);
    return v;
  }

  template <class V>
  static FJ_INLINE V spread_last(V v) {
    return __builtin_shufflevector(v, v, (0 * kLane + kCount - 1)...);
  }
};

template <class Unsigned, class Int>
int64_t scan_lanes(const ops::RunningSums<Int> operation, int64_t begin, int64_t end,
                   int64_t& total) {
#ifdef __AVX512F__
  constexpr int kCount = 64 / sizeof(Int);
#else
  constexpr int kCount = 32 / sizeof(Int);
#endif
  constexpr uintptr_t kBytesAhead = 2048;
  typedef Unsigned Lanes __attribute__((vector_size(kCount * sizeof(Int))));
  const Int* from = operation.terms;
  Int* to = operation.sums + operation.zeros;
  Lanes carried = Lanes{} + Unsigned(total), signs{};
  int64_t i = begin;
  for (; i + kCount <= end; i += kCount) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(from + i) + kBytesAhead));
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(to + i) + kBytesAhead));
    Lanes terms;
    memcpy(&terms, from + i, sizeof terms);
    const Lanes own = Shuffles<kCount>::running_sums(terms), sums = carried + own;
    carried += Shuffles<kCount>::spread_last(own);
    signs |= ops::overflow_sign(sums - terms, terms, sums);
    memcpy(to + i, &sums, sizeof sums);
  }
  for (int lane = 0; lane < kCount; ++lane) {
    if (Int(signs[lane]) < 0) return begin;
  }
  total = Int(carried[0]);
  return i;
}

inline int64_t scan_vectors(const ops::RunningSums<int32_t>& operation, int64_t begin, int64_t end,
                            int64_t& total) {
  return scan_lanes<uint32_t>(operation, begin, end, total);
}

inline int64_t scan_vectors(const ops::RunningSums<int64_t>& operation, int64_t begin, int64_t end,
                            int64_t& total) {
  return scan_lanes<uint64_t>(operation, begin, end, total);
}

#endif

}  // namespace fj::cpu
