// Helps the overloads of `map_quickly`, which cpu/map.h describes, to use a CPU's vectors.
#pragma once

#include "common/operator.h"

namespace fj::ops {

// The length of a run is fixed, so that compilers use vectors even at -O2.
constexpr int kRunLength = 32;

// Asks a CPU for the line of `numbers[i]`. Any `i` is safe.
template <class Number>
FJ_INLINE void prefetch_at([[maybe_unused]] const Number* numbers, [[maybe_unused]] uint64_t i) {
#ifndef __CUDACC__
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(numbers) + i * sizeof(Number)));
#endif
}

// Asks for the lines that a later run will need. The hardware does so too late.
template <class Number>
FJ_INLINE void prefetch_run([[maybe_unused]] const Number* run) {
#ifndef __CUDACC__
  constexpr int kAhead = 2048 / sizeof(Number), kLine = 64 / sizeof(Number);
#pragma GCC unroll 4
  for (int k = 0; k < kRunLength; k += kLine) prefetch_at(run, kAhead + k);
#endif
}

// Calls test(typed numbers from i on, i) on whole runs until one fails, and gives where it stopped.
template <class Test>
int64_t pass_runs(Integers numbers, int64_t i, int64_t end, const Test& test) {
  const auto as = [&](const auto* typed) {
    int64_t at = i;
    for (; end - at >= kRunLength; at += kRunLength) {
      prefetch_run(typed + at);
      if (!test(typed + at, at)) break;
    }
    return at;
  };
  return numbers.wide ? as(static_cast<const int64_t*>(numbers.data))
                      : as(static_cast<const int32_t*>(numbers.data));
}

}  // namespace fj::ops
