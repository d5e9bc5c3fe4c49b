// Joins the inputs of several lookups, in int32. ops/combine.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum CombineCheck { kWideIndex = 1, kWideLength, kStrayEnd, kWideOffset, kManyBags, kNoEnd };

// Where each feature's part of a joined tensor starts, and then where the last ends.
struct Parts {
  const int64_t* starts;

  FJ_INLINE int64_t operator[](int64_t f) const { return starts[f]; }
  FJ_INLINE int64_t size(int64_t f) const { return starts[f + 1] - starts[f]; }
};

struct Features {
  int64_t count;
  Parts indices, bags, new_bags;  // bags are given by offsets or by lengths
  const Integers *given_indices, *given_bags;

  FJ_INLINE int64_t owner(Parts parts, int64_t i) const {
    return last_where(count, [&](int64_t f) { return parts[f] <= i; });
  }
};

// Writes `given[j] + shift` to `narrow[j]` for as long as it fits, and gives where it stopped.
inline int64_t narrow_quickly(Integers given, int64_t j, int64_t end, int64_t shift,
                              int32_t* narrow) {
  j = pass_runs(given, j, end, [=](const auto* run, int64_t at) {
    int32_t numbers[kRunLength];
    uint64_t bits = 0;
    for (int k = 0; k < kRunLength; ++k) {
      numbers[k] = int32_t(wrapping_add(run[k], shift));
      bits |= uint64_t(run[k]) + (shift - INT32_MIN);
    }
    prefetch_run(narrow + at);
    memcpy(narrow + at, numbers, sizeof numbers);
    return !(bits >> 32);
  });
  for (; j < end; ++j) {
    const int64_t number = wrapping_add(given[j], shift);
    if ((narrow[j] = int32_t(number)) != number) break;
  }
  return j;
}

// For `map`. What each feature uses comes first, and then what each has left over.
struct NarrowIndices {
  int64_t count;
  int32_t* narrow;
  Features features;
  Parts used;

  FJ_INLINE int64_t work() const { return count; }

  // Index j of a feature goes j places after this.
  FJ_INLINE int32_t* origin(int64_t f, int64_t j) const {
    if (j < used.size(f)) return narrow + used[f];
    return narrow + (used[features.count] + features.indices[f] - used[f + 1]);
  }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t f = features.owner(features.indices, i), j = i - features.indices[f];
    const int64_t index = features.given_indices[f][j];
    if ((origin(f, j)[j] = int32_t(index)) == index) return {};
    return {kWideIndex, {f, j, index}};
  }
};

inline int64_t map_quickly(const NarrowIndices& all, int64_t begin, int64_t end) {
  const Features& features = all.features;
  const int64_t f = features.owner(features.indices, begin), first = features.indices[f];
  const int64_t j = begin - first, used = all.used.size(f);
  const int64_t stop = lesser(end - first, j < used ? used : features.indices.size(f));
  return first + narrow_quickly(features.given_indices[f], j, stop, 0, all.origin(f, j));
}

// Writes a feature's bags from `begin` on: the `given` ones plus `shift`, and then `padding`.
inline int64_t pad_quickly(const Features& features, int64_t f, int64_t begin, int64_t end,
                           int64_t given, int64_t shift, int32_t padding, int32_t* result) {
  const int64_t first = features.new_bags[f], stop = lesser(end, features.new_bags[f + 1]);
  int64_t i = first + narrow_quickly(features.given_bags[f], begin - first,
                                     lesser(stop - first, given), shift, result + first);
  if (i < first + given) return i;
  for (; i < stop; ++i) result[i] = padding;
  return i;
}

// For `map`.
struct PadLengths {
  int64_t count;
  Features features;
  int32_t* new_lengths;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t f = features.owner(features.new_bags, i), bag = i - features.new_bags[f];
    const int64_t length = bag < features.bags.size(f) ? features.given_bags[f][bag] : 0;
    return (new_lengths[i] = int32_t(length)) == length ? Problem{}
                                                        : Problem{kWideLength, {f, bag, length}};
  }
};

inline int64_t map_quickly(const PadLengths& all, int64_t begin, int64_t end) {
  const int64_t f = all.features.owner(all.features.new_bags, begin);
  return pad_quickly(all.features, f, begin, end, all.features.bags.size(f), 0, 0, all.new_lengths);
}

struct CombineLengths {
  int64_t index_count;
  int32_t* indices;
  Features features;
  int64_t bag_count;
  int32_t* new_lengths;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(NarrowIndices{index_count, indices, features, features.indices});
    steps.map(PadLengths{bag_count, features, new_lengths});
  }
};

struct GivenOffsets {
  Features features;
  const uint8_t* has_end;
  int64_t trims;  // whether a feature uses only the indices before its closing offset
  int64_t* used;  // the running sums of what each feature uses

  FJ_INLINE int64_t bag_count(int64_t f) const { return features.bags.size(f) - (has_end[f] != 0); }
  FJ_INLINE int64_t offset(int64_t f, int64_t bag) const { return features.given_bags[f][bag]; }
};

// For `scan`.
struct UsedIndices : GivenOffsets {
  int64_t count;

  FJ_INLINE int64_t end(int64_t f) const {
    return trims && bag_count(f) >= 0 ? offset(f, bag_count(f)) : features.indices.size(f);
  }

  FJ_INLINE int64_t term(int64_t f) const {
    return lesser(greater(end(f), 0), features.indices.size(f));
  }

  FJ_INLINE Problem put(int64_t f, int64_t before, int64_t term) const {
    used[f] = before;
    const int64_t bags = bag_count(f), room = features.new_bags.size(f);
    if (bags < 0) return {kNoEnd, {f}};
    if (bags > room) return {kManyBags, {f, bags, room}};
    if (term != end(f)) return {kStrayEnd, {f, bags, end(f), features.indices.size(f)}};
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const { return used[count] = total, Problem{}; }
};

// For `map`.
struct ShiftOffsets : GivenOffsets {
  int64_t count;
  int32_t* new_offsets;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    if (i == count - 1) return new_offsets[i] = i ? int32_t(used[features.count]) : 0, Problem{};
    const int64_t f = features.owner(features.new_bags, i), bag = i - features.new_bags[f];
    const int64_t given = !bag ? 0 : bag < bag_count(f) ? offset(f, bag) : used[f + 1] - used[f];
    const int64_t shifted = wrapping_add(used[f], given);
    if ((new_offsets[i] = int32_t(shifted)) == shifted) return {};
    return {kWideOffset, {f, bag, given, used[f]}};
  }
};

inline int64_t map_quickly(const ShiftOffsets& all, int64_t begin, int64_t end) {
  const int64_t f = all.features.owner(all.features.new_bags, begin);
  if (begin == all.features.new_bags[f]) return begin;
  return pad_quickly(all.features, f, begin, end, all.bag_count(f), all.used[f],
                     int32_t(all.used[f + 1]), all.new_offsets);
}

// For `gather`. What each feature uses.
struct UsedParts {
  int64_t count;
  Parts given, used;

  FJ_INLINE int64_t start(int64_t f) const { return used[f]; }
  FJ_INLINE Span source(int64_t f) const { return {given[f], given[f + 1]}; }
};

struct CombineOffsets {
  int64_t index_count;
  int32_t* indices;
  GivenOffsets given;
  int64_t bag_count;
  int32_t* new_offsets;
  Transfer trimmed_weights;

  template <class Steps>
  void operator()(Steps& steps) const {
    const Features& features = given.features;
    steps.scan(UsedIndices{given, features.count});
    steps.map(NarrowIndices{index_count, indices, features, {given.used}});
    steps.map(ShiftOffsets{given, bag_count + 1, new_offsets});
    steps.gather(UsedParts{features.count, features.indices, {given.used}}, trimmed_weights);
  }
};

}  // namespace fj::ops
