// Finds bad offsets and indices before a lookup, and reports or repairs them.
// ops/tbe/bounds.py has the messages.
#pragma once

#include "ops/atomics.h"
#include "ops/checks.h"

namespace fj::ops {

enum BoundsCheck { kNegativeRows = kOwnChecks, kBadEnd, kBadBag, kBadIndex };

struct Bags {
  int64_t features, bags, batch, ids;
  Integers rows;
  Integers first_bags;  // or null, if each feature has `batch` bags
  int64_t is_fatal;
  Integers indices, offsets;
  Integers warning;  // or null

  FJ_INLINE int64_t first_id(int64_t feature) const {
    if (!first_bags.data) return offsets[feature * batch];
    return offsets[lesser(greater(first_bags[feature], 0), bags)];
  }
};

// For `map`.
struct CheckFeatures : Bags {
  int64_t count;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t t) const {
    if (rows[t] < 0) return {kNegativeRows, {t, rows[t]}};
    if (!first_bags.data) return {};
    for (int64_t i = t; i <= t + 1; ++i) {
      const Problem problem = CheckOffsets{0, first_bags, bags, nullptr}(i);
      if (problem.check) return problem;
    }
    return {};
  }
};

// For `scan`, which here only counts offsets that fall. A repair depends on those before it, so one
// thread makes them all, and both devices give the same.
struct RepairOffsets : Bags {
  int64_t count;

  FJ_INLINE int64_t term(int64_t i) const { return offsets[i] > offsets[i + 1]; }
  FJ_INLINE Problem put(int64_t, int64_t, int64_t) const { return {}; }

  FJ_INLINE Problem finish(int64_t falls) const {
    if (const Problem problem = repair_end(); problem.check) return problem;
    return falls || has_bad_ends() ? repair_bags() : Problem{};
  }

  // Starts the count of faults.
  FJ_INLINE Problem repair_end() const {
    const int64_t last = offsets[bags];
    if (last != ids && is_fatal) return {kBadEnd, {last, ids}};
    if (last != ids) offsets.set(bags, ids);
    if (warning.data) warning.set(0, last != ids);
    return {};
  }

  FJ_INLINE bool has_bad_ends() const {
    return offsets[0] < 0 || (bags && offsets[bags - 1] > ids);
  }

  FJ_INLINE Problem repair_bags() const {
    int64_t faults = 0;
    for (int64_t bag = 0, start = offsets[0], end; bag < bags; ++bag, start = end) {
      end = offsets[bag + 1];
      if (start >= 0 && start <= end && end <= ids) continue;
      if (is_fatal) return {kBadBag, {bag, start, end, ids}};
      start = lesser(greater(start, 0), ids), end = greater(start, lesser(end, ids));
      offsets.set(bag, start), offsets.set(bag + 1, end), ++faults;
    }
    if (warning.data) warning.set(0, warning[0] + faults);
    return {};
  }
};

// For `map`. An item is a run of indices, whatever their bags.
struct RepairIndices : Bags {
#ifdef __CUDACC__
  static constexpr int64_t kRun = 4;
#else
  static constexpr int64_t kRun = 4096;
#endif
  static constexpr int64_t kIdsInBlock = 64;
  int64_t count;

  FJ_INLINE int64_t work() const { return ids; }

  // May raise a false alarm. It has no branch and a fixed length, so that compilers vectorize it.
  template <class Unsigned>
  FJ_INLINE bool block_is_sound(int64_t first, Unsigned last_row) const {
    const Unsigned* block = static_cast<const Unsigned*>(indices.data) + first;
    Unsigned signs = 0;
    for (int64_t i = 0; i < kIdsInBlock; ++i) signs |= (block[i] + 1) | (last_row - block[i]);
    return !(signs >> (8 * sizeof signs - 1));
  }

  FJ_INLINE int64_t skip_sound_blocks(int64_t i, int64_t end, int64_t size) const {
    if (indices.wide) {
      while (end - i >= kIdsInBlock && block_is_sound<uint64_t>(i, size - 1)) i += kIdsInBlock;
    } else {
      const uint32_t last_row = lesser(size, INT32_MAX) - 1;
      while (end - i >= kIdsInBlock && block_is_sound<uint32_t>(i, last_row)) i += kIdsInBlock;
    }
    return i;
  }

  FJ_INLINE Problem operator()(int64_t run) const {
    const int64_t begin = run * kRun, end = lesser(begin + kRun, ids);
    int64_t t = last_where(features, [&](int64_t f) { return first_id(f) <= begin; });
    int64_t faults = 0;
    for (int64_t i = greater(begin, first_id(t)); t < features && i < end; ++t) {
      const int64_t stop = lesser(greater(first_id(t + 1), i), end), size = greater(rows[t], 0);
      for (i = skip_sound_blocks(i, stop, size); i < stop; ++i) {
        const int64_t index = indices[i];
        if (index >= -1 && index < size) continue;
        if (is_fatal) return {kBadIndex, {i, index, t, size}};
        indices.set(i, 0), ++faults;
      }
    }
    if (faults && warning.data) atomic::add(warning, 0, faults);
    return {};
  }
};

struct CheckBounds {
  Bags bags;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(CheckFeatures{bags, bags.features});
    steps.scan(RepairOffsets{bags, bags.bags});
    steps.map(RepairIndices{bags, divide_up(bags.ids, RepairIndices::kRun)});
  }
};

}  // namespace fj::ops
