// Running sums of integers of either sign. ops/sparse/sums.py has the messages.
#pragma once

#include "common/operator.h"
#include "common/transfer.h"

namespace fj::ops {

enum SumCheck { kTermOverflows = 1, kSegmentOverflows };

// Negative if adding `term` wrapped around to give `sum`. It also takes vectors.
template <class Int>
FJ_INLINE Int overflow_sign(Int before, Int term, Int sum) {
  return (before ^ sum) & (term ^ sum);
}

// For `scan`. Sum i includes term i, and is written after `zeros` zeros, of which there may be one.
template <class Int>
struct RunningSums {
  int64_t count;
  const Int* terms;
  Int* sums;
  int64_t zeros;

  FJ_INLINE int64_t term(int64_t i) const { return terms[i]; }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const {
    const Int sum = sums[zeros + i] = Int(wrapping_add(before, term));
    if (overflow_sign<Int>(before, term, sum) >= 0) return {};
    return {kTermOverflows, {i, term, 8 * sizeof(Int)}};
  }

  FJ_INLINE Problem finish(int64_t) const {
    if (zeros) sums[0] = 0;
    return {};
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }
};

// For `map`. Finds where sums that torch has made wrapped around.
struct CheckSums {
  int64_t count;
  Integers terms, sums;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t term = terms[i], sum = sums[i], before = uint64_t(sum) - uint64_t(term);
    if (sums.wide ? overflow_sign(before, term, sum) >= 0 : before == int32_t(before)) return {};
    return {kTermOverflows, {i, term, sums.wide ? 64 : 32}};
  }
};

// For `map`.
struct SegmentSums {
  int64_t count;
  const int64_t *bounds, *running_sums;
  Integers sums;

  FJ_INLINE int64_t work() const { return 4 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t before = running_sums[bounds[i]], after = running_sums[bounds[i + 1]];
    const int64_t sum = uint64_t(after) - uint64_t(before);
    sums.set(i, sum);
    if (sums[i] == sum && overflow_sign(before, sum, after) >= 0) return {};
    return {kSegmentOverflows, {bounds[i], bounds[i + 1], sums.wide ? 64 : 32}};
  }
};

}  // namespace fj::ops
