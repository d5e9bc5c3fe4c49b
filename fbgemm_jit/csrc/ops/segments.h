// Copies and selections of segments of rows. ops/segments.py describes them.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

// Segment i starts at every `step`th offset or, if there are none, at every `step`th row.
struct Bounds {
  Integers offsets;
  int64_t step;

  FJ_INLINE int64_t operator[](int64_t i) const {
    return offsets.data ? offsets[i * step] : i * step;
  }
};

// For `gather`.
struct SegmentMoves {
  int64_t count;
  Bounds to, from;
  int64_t source_count;
  Integers indices, skips;  // or null

  FJ_INLINE int64_t start(int64_t i) const { return to[i]; }

  FJ_INLINE Span source(int64_t i) const {
    const int64_t j = indices.data ? indices[i] : i;
    if (uint64_t(j) >= uint64_t(source_count)) return {0, 0};
    return {wrapping_add(from[j], skips.data ? skips[i] : 0), from.step ? from[j + 1] : INT64_MAX};
  }
};

struct CopySegments {
  SegmentMoves segments;
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.gather(segments, rows);
  }
};

struct SelectRows {
  ChosenRows chosen;
  Transfer rows;
  int64_t checks_indices;

  template <class Steps>
  void operator()(Steps& steps) const {
    const ChosenRows& c = chosen;
    if (checks_indices) steps.map(CheckIndices{c.count, c.indices, rows.source_rows, nullptr});
    steps.gather(chosen, rows);
  }
};

// For `scan`, on items of `group` consecutive lengths. It suits a CPU, and writes fewer offsets.
struct ItemOffsets {
  int64_t count, group;
  OffsetsOf all;

  // Negative, if a length is or their sum overflows.
  template <class Length>
  FJ_INLINE int64_t sum(const Length* lengths) const {
    constexpr int64_t kBlock = 64;  // fixed, so that compilers use vectors even at -O2
    uint64_t total = 0, bits = 0;
    int64_t at = 0;
    for (; at + kBlock <= group; at += kBlock) {
      for (int64_t k = 0; k < kBlock; ++k) total += lengths[at + k], bits |= lengths[at + k];
    }
    if ((bits | group) >> 31) total = at = 0;
    for (; at < group; ++at) {
      if (lengths[at] < 0 || (total += lengths[at]) >> 63) return -1;
    }
    return total;
  }

  FJ_INLINE int64_t term(int64_t j) const {
    return all.lengths.wide ? sum(static_cast<const int64_t*>(all.lengths.data) + j * group)
                            : sum(static_cast<const int32_t*>(all.lengths.data) + j * group);
  }

  FJ_INLINE Problem put(int64_t j, int64_t before, int64_t term) const {
    all.offsets.set(j * group, all.capped(before));
    if ((term | wrapping_add(before, term)) >= 0) return {};
    for (int64_t i = j * group; i < (j + 1) * group; ++i) {
      const Problem problem = all.put(i, before, all.term(i));
      if (problem.check) return problem;
      before = wrapping_add(before, all.term(i));
    }
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const { return all.finish(total); }
};

// For `gather`, and for `scan` while `offsets` holds the sizes.
struct Chosen {
  int64_t count;
  int64_t *firsts, *offsets;
  int64_t hint;  // or -1

  FJ_INLINE int64_t term(int64_t i) const { return offsets[i]; }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t) const {
    offsets[i] = before;
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const {
    offsets[count] = total;
    return hint < 0 || hint == total ? Problem{} : Problem{kWrongHint, {hint, total}};
  }

  FJ_INLINE int64_t start(int64_t i) const { return offsets[i]; }
  FJ_INLINE Span source(int64_t i) const { return {firsts[i], INT64_MAX}; }
};

// For `map`. Finds where each chosen item lies, and its size.
struct Choose : Chosen {
  Integers indices;
  int64_t items, group;
  const int64_t* old_offsets;
  Integers new_lengths;

  FJ_INLINE int64_t work() const { return 8 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t j = indices[i];
    const bool fits = uint64_t(j) < uint64_t(items);
    const int64_t first = fits ? old_offsets[j * group] : 0;
    const int64_t size = fits ? greater(old_offsets[(j + 1) * group] - first, 0) : 0;
    firsts[i] = first, offsets[i] = size;
    if (group == 1) new_lengths.set(i, size);
    return fits ? Problem{} : Problem{kIndexOutOfRange, {i, j, items}};
  }
};

// Selects `count` of the `items`, each of which is `group` consecutive segments. Without a hint it
// takes two calls: one that `plans`, and one that copies once the result has been allocated.
struct SelectSegments {
  int64_t count;
  Integers indices;
  int64_t items, group;
  Integers lengths;
  char* new_lengths;
  int64_t rows, hint;
  int64_t* scratch;  // ends with the size of the result
  int64_t plans;
  Transfer values, weights;

  // A CPU plans a modest selection of single segments in two plain loops, unless anything is wrong.
  // A lone thread does so at any size whose sums cannot overflow.
  template <class Steps>
  bool plans_quickly([[maybe_unused]] const Steps& steps,
                     [[maybe_unused]] const Chosen& chosen) const {
#ifdef __CUDACC__
    return false;
#else
    if (group != 1 || (items | count) >> (steps.team.size == 1 ? 31 : 16)) return false;
    const auto with_lengths = [&](auto length) {
      return indices.wide ? plan_as<decltype(length), int64_t>(chosen)
                          : plan_as<decltype(length), int32_t>(chosen);
    };
    return lengths.wide ? with_lengths(int64_t()) : with_lengths(int32_t());
#endif
  }

  template <class Length, class Index>
  bool plan_as(const Chosen chosen) const {
    const SelectSegments self = *this;  // a copy, which no store can alias
    const Length* old = static_cast<const Length*>(lengths.data);
    uint64_t total = 0, bits = 0;
    for (int64_t j = 0; j < self.items; ++j)
      self.scratch[j] = total, total += old[j], bits |= old[j];
    if (bits >> 31 || total > uint64_t(rows)) return false;
    total = 0;
    for (int64_t i = 0; i < self.count; ++i) {
      const uint64_t j = static_cast<const Index*>(self.indices.data)[i];
      if (j >= uint64_t(self.items)) return false;
      chosen.firsts[i] = self.scratch[j], chosen.offsets[i] = total;
      total += reinterpret_cast<Length*>(self.new_lengths)[i] = old[j];
    }
    return !chosen.finish(total).check;
  }

  // So many bytes stay in a cache, and need neither threads nor prefetching.
  static constexpr int64_t kSmall = 1 << 18;

  // A short segment goes as one block if there is room. What follows overwrites the surplus.
  static void copy_small(const Chosen chosen, const Transfer rows) {
    constexpr int64_t kBlock = 128;
    for (int64_t i = 0; rows.target_rows && i < chosen.count; ++i) {
      const int64_t from = chosen.firsts[i], to = chosen.offsets[i], size = rows.row_bytes;
      const int64_t bytes = (chosen.offsets[i + 1] - to) * size;
      const int64_t room = lesser(rows.source_rows - from, rows.target_rows - to) * size;
      bytes <= kBlock&& kBlock <= room
          ? memcpy(rows.target + to * size, rows.source + from * size, kBlock)
          : memcpy(rows.target + to * size, rows.source + from * size, bytes);
    }
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    int64_t* firsts = scratch + items * group + 1;
    const Chosen chosen{count, firsts, firsts + count, hint};
    const bool is_sound = plans && plans_quickly(steps, chosen);
    if (is_sound && (values.source_rows + hint) * (values.row_bytes + weights.row_bytes) < kSmall) {
      return copy_small(chosen, values), copy_small(chosen, weights);
    }
    if (plans && !is_sound) {
      const OffsetsOf all{items * group, lengths, {scratch, true}, 0, rows};
#ifdef __CUDACC__
      steps.scan(all);
#else
      group > 1 ? steps.scan(ItemOffsets{items, group, all}) : steps.scan(all);
#endif
      steps.map(Choose{chosen, indices, items, group, scratch, {new_lengths, lengths.wide}});
      steps.scan(chosen);
    }
    if (plans && count && group > 1) {
      const char* source = static_cast<const char*>(lengths.data);
      steps.gather(ChosenRows{count, indices},
                   {source, items, new_lengths, count, group * (lengths.wide ? 8 : 4), 0});
    }
    steps.gather(chosen, values);
    steps.gather(chosen, weights);
  }
};

}  // namespace fj::ops
