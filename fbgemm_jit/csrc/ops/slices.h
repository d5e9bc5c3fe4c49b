// A run of rows from every segment. ops/jagged/slices.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum SliceCheck { kStartOutOfRange = kOwnChecks, kNegativeSourceStart, kNegativeTargetStart };

// Each segment's rows from its start on.
struct Tails {
  const int64_t* offsets;  // as OffsetsOf leaves them
  Integers starts;         // or null

  FJ_INLINE int64_t start(int64_t i) const { return starts.data ? starts[i] : 0; }

  FJ_INLINE int64_t length(int64_t i) const { return greater(offsets[i + 1] - offsets[i], 0); }

  FJ_INLINE int64_t skipped(int64_t i) const { return lesser(greater(start(i), 0), length(i)); }

  FJ_INLINE int64_t first(int64_t i) const { return offsets[i] + skipped(i); }

  FJ_INLINE int64_t size(int64_t i) const { return length(i) - skipped(i); }
};

// Works out the lengths and offsets of the slices.
struct PlanSlices {
  int64_t count;
  Tails from;
  int64_t most;
  Integers new_lengths;
  int64_t* new_offsets;

  FJ_INLINE int64_t term(int64_t i) const { return lesser(from.size(i), most); }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const {
    new_offsets[i] = before;
    new_lengths.set(i, term);
    if (from.start(i) == from.skipped(i)) return {};
    return {kStartOutOfRange, {i, from.start(i), from.length(i)}};
  }

  FJ_INLINE Problem finish(int64_t total) const { return new_offsets[count] = total, Problem{}; }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }
};

// For `gather`, and for `map` to check the starts.
struct Slices {
  int64_t count;
  Tails from, to;
  int64_t most;

  FJ_INLINE int64_t start(int64_t i) const { return i < count ? to.first(i) : to.offsets[count]; }

  FJ_INLINE Span source(int64_t i) const {
    return {from.first(i), from.first(i) + lesser(most, lesser(from.size(i), to.size(i)))};
  }

  FJ_INLINE int64_t work() const { return 2 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    if (from.start(i) < 0) return {kNegativeSourceStart, {i, from.start(i)}};
    return to.start(i) < 0 ? Problem{kNegativeTargetStart, {i, to.start(i)}} : Problem{};
  }
};

struct CopySlices {
  Slices slices;
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(slices);
    steps.gather(slices, rows);
  }
};

// Lists the rows that a mask keeps, and counts those before each row.
struct PlanMasked {
  int64_t count;
  const uint8_t* mask;
  int64_t *kept_before, *rows;

  FJ_INLINE int64_t term(int64_t i) const { return mask[i] != 0; }

  // The other rows are listed from the end, since a branch on the mask is often mispredicted.
  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const {
    kept_before[i] = before;
    rows[before + ((count - 1 - i) & (term - 1))] = i;
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const { return kept_before[count] = total, Problem{}; }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }
};

}  // namespace fj::ops
