// Checks of lengths, offsets and indices. Each can also write a copy that is safe to use whatever
// it has met, since a GPU reports only later. ops/segments.py has the messages.
#pragma once

#include "common/operator.h"
#include "common/transfer.h"
#include "ops/runs.h"

namespace fj::ops {

// An operation that uses these numbers its own checks from kOwnChecks.
enum SharedCheck {
  kNegativeLength = 1,
  kSumOverflows,
  kWrongSum,
  kOffsetOutOfRange,
  kOffsetFalls,
  kIndexOutOfRange,
  kWrongHint,
  kOwnChecks
};

FJ_INLINE int64_t largest(Integers values) { return values.wide ? INT64_MAX : INT32_MAX; }

// For `scan`. The sum has to be from `least` to `most`, and no offset is written past `most`.
struct OffsetsOf {
  int64_t count;
  Integers lengths, offsets;
  int64_t least, most;

  FJ_INLINE int64_t term(int64_t i) const { return greater(lengths[i], 0); }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const {
    offsets.set(i, capped(before));
    if (term == 0 && lengths[i]) return {kNegativeLength, {i, lengths[i]}};
    // Only the first sum that is too large has a sound one before it.
    const uint64_t room = largest(offsets);
    if (uint64_t(before) + term > room && uint64_t(before) <= room) {
      return {kSumOverflows, {i, term, offsets.wide ? 64 : 32}};
    }
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const {
    offsets.set(count, capped(total));
    if (total >= least && total <= most) return {};
    return {kWrongSum, {total, total < least ? least : most}};
  }

  FJ_INLINE int64_t capped(int64_t sum) const {
    return uint64_t(sum) > uint64_t(most) ? most : sum;
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }
};

// For `map`. They have to rise from no less than 0 to no more than `most`.
struct CheckOffsets {
  int64_t count;
  Integers offsets;
  int64_t most;
  int64_t* safe;  // or null

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t offset = offsets[i];
    if (safe) safe[i] = lesser(greater(offset, 0), most);
    if (uint64_t(offset) > uint64_t(most)) return {kOffsetOutOfRange, {i, offset, most}};
    const int64_t previous = offsets[greater(i - 1, 0)];
    if (offset < previous && previous <= most) return {kOffsetFalls, {i, offset, previous}};
    return {};
  }
};

inline int64_t map_quickly(const CheckOffsets& check, int64_t begin, int64_t end) {
  if (!begin) return begin;
  return pass_runs(check.offsets, begin, end, [check](const auto* given, int64_t i) {
    auto signs = given[-1];
    for (int k = 0; k < kRunLength; ++k) {
      signs |= given[k] | decltype(signs)(uint64_t(given[k]) - uint64_t(given[k - 1]));
    }
    if (check.safe) {
      int64_t copies[kRunLength];
      for (int k = 0; k < kRunLength; ++k) copies[k] = given[k];
      memcpy(check.safe + i, copies, sizeof copies);
    }
    return signs >= 0 && given[kRunLength - 1] <= check.most;
  });
}

// For `map`. They have to be from 0 to below `size`.
struct CheckIndices {
  int64_t count;
  Integers indices;
  int64_t size;
  int64_t* safe;  // or null

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t index = indices[i];
    const bool fits = uint64_t(index) < uint64_t(size);
    if (safe) safe[i] = fits ? index : 0;
    return fits ? Problem{} : Problem{kIndexOutOfRange, {i, index, size}};
  }
};

}  // namespace fj::ops
