// Positions within segments, and permutations. ops/sparse/ranges.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum RangeCheck {
  kFirstOffsetNotZero = kOwnChecks,
  kWrongLastOffset,
  kRepeatedIndex,
  kSegmentGrows
};

// For `map`. The offsets have to rise from exactly 0 to exactly `most`.
struct CheckClosedOffsets : CheckOffsets {
  FJ_INLINE Problem operator()(int64_t i) const {
    const Problem problem = CheckOffsets::operator()(i);
    if (i == 0 && offsets[i]) return {kFirstOffsetNotZero, {offsets[i]}};
    if (i == count - 1 && offsets[i] != most) return {kWrongLastOffset, {most, offsets[i]}};
    return problem;
  }
};

inline int64_t map_quickly(const CheckClosedOffsets& check, int64_t begin, int64_t end) {
  return map_quickly(static_cast<const CheckOffsets&>(check), begin, lesser(end, check.count - 1));
}

// For `map`, on chunks of the result. Each segment counts up from its entry of `firsts`, or from 0.
struct CountUp {
  int64_t count, chunk_size, size, segments;
  const int64_t *starts, *firsts;
  Integers result;

  FJ_INLINE int64_t work() const { return 2 * size; }

  FJ_INLINE Problem operator()(int64_t chunk) const {
    void* numbers = const_cast<void*>(result.data);
    result.wide ? fill(chunk, static_cast<uint64_t*>(numbers))
                : fill(chunk, static_cast<uint32_t*>(numbers));
    return {};
  }

  // In whole blocks where the chunk has room, since the surplus is overwritten by what follows.
  template <class Number>
  FJ_INLINE void fill(int64_t chunk, Number* numbers) const {
    constexpr int kBlock = 16;
    int64_t at = chunk * chunk_size;
    const int64_t end = lesser(at + chunk_size, size);
    for (; at < end && (!segments || at < starts[0]); ++at) numbers[at] = 0;
    int64_t i = last_where(segments, [&](int64_t i) { return starts[i] <= at; });
    for (; at < end; ++i) {
      const int64_t stop = i + 1 < segments ? lesser(starts[i + 1], end) : end;
      const int64_t shift = (firsts ? firsts[i] : 0) - starts[i];
      const int64_t next = greater(at, stop);
      for (; at < stop && at + kBlock <= end; at += kBlock) {
        const Number first = Number(wrapping_add(at, shift));
        for (int k = 0; k < kBlock; ++k) numbers[at + k] = first + k;
      }
      for (; at < stop; ++at) numbers[at] = Number(wrapping_add(at, shift));
      at = next;
    }
  }
};

// For `map`. Finds where each segment of the output starts in the input.
struct FindFirsts {
  int64_t count;
  Integers indices;
  int64_t segments;
  const int64_t *from, *to;
  int64_t* firsts;

  FJ_INLINE int64_t work() const { return 4 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t j = indices[i];
    const bool fits = uint64_t(j) < uint64_t(segments);
    firsts[i] = fits ? from[j] : 0;
    if (!fits) return {kIndexOutOfRange, {i, j, segments}};
    const int64_t wanted = to[i + 1] - to[i], held = from[j + 1] - from[j];
    return wanted <= held ? Problem{} : Problem{kSegmentGrows, {i, wanted, j, held}};
  }
};

// Of two indices that are the same, one finds afterwards that the other has its place.
struct Invert {
  int64_t count;
  Integers indices, inverse;
  int64_t verifies;  // 0 for the first step

  FJ_INLINE int64_t work() const { return 4 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t j = indices[i];
    if (uint64_t(j) >= uint64_t(count)) return {kIndexOutOfRange, {i, j, count}};
    if (!verifies) inverse.set(j, i);
    if (!verifies || inverse[j] == i) return {};
    return {kRepeatedIndex, {lesser(i, inverse[j]), greater(i, inverse[j]), j}};
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(*this);
    steps.map(Invert{count, indices, inverse, true});
  }
};

// For `map` on a CPU, as one item. It has a problem with any input that is wrong, and leaves the
// message to `Invert`. With the first index placed last, one zero is left only if none repeats.
template <class Int>
struct InvertDirectly {
  int64_t count, size;
  const Int* indices;
  Int* inverse;

  FJ_INLINE int64_t work() const { return 0; }

  FJ_INLINE Problem operator()(int64_t) const {
    constexpr int64_t kAhead = 16;
    memset(inverse, 0, size * sizeof(Int));
    for (int64_t i = size - 1; i >= 0; --i) {
      const uint64_t j = indices[i];
      if (j >= uint64_t(size)) return {kIndexOutOfRange, {}};
      // Stores finish in order, so each would otherwise wait for its own line.
      prefetch_at(inverse, indices[greater(i - kAhead, 0)]);
      inverse[j] = Int(i);
    }
    Int zeros[kRunLength]{}, total = 0;
    int64_t at = 0;
    for (; at + kRunLength <= size; at += kRunLength) {
      for (int k = 0; k < kRunLength; ++k) zeros[k] += !inverse[at + k];
    }
    for (; at < size; ++at) total += !inverse[at];
    for (const Int some : zeros) total += some;
    return {total == 1 ? 0 : int64_t(kRepeatedIndex), {}};
  }
};

}  // namespace fj::ops
