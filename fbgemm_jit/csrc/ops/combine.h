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

  FJ_INLINE int64_t owner(Parts parts, int64_t i) const {
    return last_where(count, [&](int64_t f) { return parts[f] <= i; });
  }
};

// For `map`.
struct NarrowIndices {
  int64_t count;
  const int64_t* wide;
  int32_t* narrow;
  Features features;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t index = wide[i];
    if ((narrow[i] = int32_t(index)) == index) return {};
    const int64_t f = features.owner(features.indices, i);
    return {kWideIndex, {f, i - features.indices[f], index}};
  }
};

// For `map`.
struct PadLengths {
  int64_t count;
  Features features;
  Integers lengths;
  int32_t* new_lengths;

  FJ_INLINE int64_t work() const { return 8 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t f = features.owner(features.new_bags, i), bag = i - features.new_bags[f];
    const int64_t length = bag < features.bags.size(f) ? lengths[features.bags[f] + bag] : 0;
    return (new_lengths[i] = int32_t(length)) == length ? Problem{}
                                                        : Problem{kWideLength, {f, bag, length}};
  }
};

struct CombineLengths {
  NarrowIndices indices;
  int64_t bag_count;
  Integers lengths;
  int32_t* new_lengths;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(indices);
    steps.map(PadLengths{bag_count, indices.features, lengths, new_lengths});
  }
};

struct GivenOffsets {
  Features features;
  Integers offsets;
  const uint8_t* has_end;
  int64_t trims;  // whether a feature uses only the indices before its closing offset
  int64_t* used;  // the running sums of what each feature uses

  FJ_INLINE int64_t bag_count(int64_t f) const { return features.bags.size(f) - (has_end[f] != 0); }
  FJ_INLINE int64_t offset(int64_t f, int64_t bag) const { return offsets[features.bags[f] + bag]; }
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

  FJ_INLINE int64_t work() const { return 8 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    if (i == count - 1) return new_offsets[i] = i ? int32_t(used[features.count]) : 0, Problem{};
    const int64_t f = features.owner(features.new_bags, i), bag = i - features.new_bags[f];
    const int64_t given = !bag ? 0 : bag < bag_count(f) ? offset(f, bag) : used[f + 1] - used[f];
    const int64_t shifted = wrapping_add(used[f], given);
    if ((new_offsets[i] = int32_t(shifted)) == shifted) return {};
    return {kWideOffset, {f, bag, given, used[f]}};
  }
};

// For `gather`. What each feature uses, and then what each has left over.
struct UsedFirst {
  int64_t count;
  Features features;
  const int64_t* used;

  FJ_INLINE int64_t start(int64_t i) const {
    const int64_t f = i - features.count;
    return f < 0 ? used[i] : used[features.count] + features.indices[f] - used[f];
  }

  FJ_INLINE Span source(int64_t i) const {
    const int64_t f = i % features.count, cut = features.indices[f] + used[f + 1] - used[f];
    return i == f ? Span{features.indices[f], cut} : Span{cut, features.indices[f + 1]};
  }
};

struct CombineOffsets {
  NarrowIndices indices;
  int64_t bag_count;
  Integers offsets;
  int32_t* new_offsets;
  const uint8_t* has_end;
  int64_t trims;
  int64_t* used;
  Transfer trimmed_indices, trimmed_weights;

  template <class Steps>
  void operator()(Steps& steps) const {
    const Features& features = indices.features;
    const GivenOffsets given{features, offsets, has_end, trims, used};
    steps.map(indices);
    steps.scan(UsedIndices{given, features.count});
    steps.map(ShiftOffsets{given, bag_count + 1, new_offsets});
    steps.gather(UsedFirst{2 * features.count, features, used}, trimmed_indices);
    steps.gather(UsedFirst{features.count, features, used}, trimmed_weights);
  }
};

}  // namespace fj::ops
