// Plain running sums, a vector at a time. cpu/scan.h takes over where these stop.
#pragma once

#include "ops/running_sums.h"

namespace fj::cpu {

// Scans some of the items from `begin`, none of which has a problem, and gives where it stopped.
template <class Operation>
int64_t scan_vectors(const Operation&, int64_t begin, int64_t, int64_t&) {
  return begin;
}

#if defined(__AVX2__) && defined(__has_builtin)
#if __has_builtin(__builtin_shufflevector)

template <class Int>
struct EightOf {
  typedef Int Type __attribute__((vector_size(8 * sizeof(Int))));
};

template <class Unsigned, class Int>
int64_t scan_eights(const ops::RunningSums<Int> operation, int64_t begin, int64_t end,
                    int64_t& total) {
  using Eight = typename EightOf<Unsigned>::Type;
  const Eight zero{};
  Eight carried = zero + Unsigned(total), signs{};
  int64_t i = begin;
  for (; i + 8 <= end; i += 8) {
    Eight terms;
    memcpy(&terms, operation.terms + i, sizeof terms);
    Eight own = terms + __builtin_shufflevector(terms, zero, 8, 0, 1, 2, 8, 4, 5, 6);
    own += __builtin_shufflevector(own, zero, 8, 8, 0, 1, 8, 8, 4, 5);
    own += __builtin_shufflevector(own, zero, 8, 8, 8, 8, 3, 3, 3, 3);
    const Eight sums = carried + own;
    carried += __builtin_shufflevector(own, own, 7, 7, 7, 7, 7, 7, 7, 7);
    signs |= ops::overflow_sign(sums - terms, terms, sums);
    memcpy(operation.sums + operation.zeros + i, &sums, sizeof sums);
  }
  for (int lane = 0; lane < 8; ++lane) {
    if (Int(signs[lane]) < 0) return begin;
  }
  total = Int(carried[0]);
  return i;
}

inline int64_t scan_vectors(const ops::RunningSums<int32_t>& operation, int64_t begin, int64_t end,
                            int64_t& total) {
  return scan_eights<uint32_t>(operation, begin, end, total);
}

#ifdef __AVX512F__
inline int64_t scan_vectors(const ops::RunningSums<int64_t>& operation, int64_t begin, int64_t end,
                            int64_t& total) {
  return scan_eights<uint64_t>(operation, begin, end, total);
}
#endif

#endif
#endif

}  // namespace fj::cpu
