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

// For `map` on a CPU, where it is ten times as quick as running sums. It has a problem with any
// input that is wrong or could overflow, and leaves the rest to those.
template <class Int>
struct DirectSums {
  int64_t count, batch_size, batches;
  Integers offsets;
  const Int* terms;
  Int* sums;

  FJ_INLINE int64_t work() const { return batches * batch_size / 4; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const uint64_t first = offsets[i], last = offsets[i + 1];
    if (first > last || last > uint64_t(batches)) return {kSegmentOverflows, {}};
    // With 25 bits in each term, a block's sum fits in 32.
    Int bits = 0;
    uint64_t sum = 0;
    int64_t at = first * batch_size;
    const int64_t end = last * batch_size, size = end - at;
    for (; at + 128 <= end; at += 128) sum += add_up<128>(terms + at, bits);
    for (; at + 16 <= end; at += 16) sum += add_up<16>(terms + at, bits);
    for (; at < end; ++at) sum += add_up<1>(terms + at, bits);
    sums[i] = Int(sum);
    const bool fits = !((uint64_t(bits) >> 25) | (size >> 31)) && sums[i] == int64_t(sum);
    return {fits ? 0 : int64_t(kSegmentOverflows), {}};
  }

  // The count is fixed, so that compilers use vectors even at -O2.
  template <int kCount>
  static FJ_INLINE uint32_t add_up(const Int* some, Int& bits) {
    uint32_t sum = 0;
    for (int k = 0; k < kCount; ++k) sum += uint32_t(some[k]), bits |= some[k];
    return sum;
  }
};

}  // namespace fj::ops
