// Takes the same positions from the batch of every key. ops/jagged/picks.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum PickCheck { kWrongEnd = kOwnChecks, kWrongLength, kEndOverflows };

// Offsets, which may lack their leading 0.
struct Cuts {
  Integers values;
  int64_t lacks_zero;

  FJ_INLINE int64_t operator[](int64_t i) const {
    return i < lacks_zero ? 0 : values[i - lacks_zero];
  }
};

// For `gather` and `scan`. Target segment (key, k) is source segment (key, indices[k]).
struct Picks {
  int64_t count, keys, batch_size, index_count;
  Integers indices;
  Cuts from, to;
  int64_t source_rows;

  // Or -1, for a bad index.
  FJ_INLINE int64_t segment(int64_t i) const {
    const int64_t key = i < index_count ? 0 : i / index_count;
    const int64_t index = indices[i - key * index_count];
    return uint64_t(index) < uint64_t(batch_size) ? key * batch_size + index : -1;
  }

  FJ_INLINE Span rows_of(int64_t segment) const {
    if (segment < 0 || uint64_t(from[segment]) > uint64_t(source_rows)) return {0, 0};
    return {from[segment], greater(from[segment], lesser(from[segment + 1], source_rows))};
  }

  FJ_INLINE int64_t start(int64_t i) const { return to[i]; }

  FJ_INLINE Span source(int64_t i) const { return rows_of(segment(i)); }

  FJ_INLINE int64_t term(int64_t i) const {
    const Span span = source(i);
    return span.end - span.first;
  }

  template <class Steps>
  void check_source(Steps& steps) const {
    const int64_t offset_count = keys * batch_size + 1 - from.lacks_zero;
    steps.map(CheckOffsets{offset_count, from.values, source_rows, nullptr});
    steps.map(CheckIndices{index_count, indices, batch_size, nullptr});
  }
};

// Checks the target's offsets, which the caller has worked out. They may cut a segment short.
struct CheckPicks : Picks {
  int64_t hint;  // or -1

  FJ_INLINE int64_t work() const { return 4 * count; }

  // The item after the last segment is the total.
  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t first = to[i];
    if (i == keys * index_count) {
      return hint < 0 || hint == first ? Problem{} : Problem{kWrongHint, {hint, first}};
    }
    const int64_t end = to[i + 1];
    const bool fits = end >= first && uint64_t(end) - uint64_t(first) <= uint64_t(term(i));
    return fits ? Problem{} : Problem{kWrongEnd, {i, end, term(i), first}};
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    check_source(steps);
    CheckPicks with_total = *this;
    ++with_total.count;
    steps.map(with_total);
  }
};

// Works out the target's offsets and lengths. `lengths` may cut a segment short.
struct PlanPicks : Picks {
  Integers lengths, new_lengths;
  int64_t hint;  // or -1

  FJ_INLINE int64_t term(int64_t i) const {
    const int64_t j = segment(i);
    return j < 0 ? 0 : lesser(greater(lengths[j], 0), Picks::term(i));
  }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const {
    to.values.set(i, before);
    new_lengths.set(i, term);
    const int64_t j = segment(i);
    if (j < 0 || lengths[j] == term) return {};
    return {kWrongLength, {j, lengths[j], Picks::term(i)}};
  }

  FJ_INLINE Problem finish(int64_t total) const {
    to.values.set(count, total);
    if (total > largest(to.values)) return {kEndOverflows, {total}};
    return hint < 0 || hint == total ? Problem{} : Problem{kWrongHint, {hint, total}};
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    check_source(steps);
    steps.scan(*this);
  }
};

struct CopyPicks {
  Picks picks;
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.gather(picks, rows);
  }
};

}  // namespace fj::ops
