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
struct Segments {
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
  Segments segments;
  Transfer rows;
  int64_t checks_offsets, checks_indices;

  template <class Steps>
  void operator()(Steps& steps) const {
    const Segments& s = segments;
    if (checks_offsets) {
      steps.map(s.from.offsets.data
                    ? CheckOffsets{s.source_count + 1, s.from.offsets, rows.source_rows, nullptr}
                    : CheckOffsets{s.count + 1, s.to.offsets, rows.target_rows, nullptr});
    }
    if (checks_indices) steps.map(CheckIndices{s.count, s.indices, s.source_count, nullptr});
    steps.gather(segments, rows);
  }
};

// `count` of the `items`, each of which is `group` consecutive segments.
struct Selection {
  int64_t count;
  Integers indices;
  int64_t items, group;
  int64_t* offsets;  // of all segments, and then of the chosen items

  FJ_INLINE int64_t* new_offsets() const { return offsets + items * group + 1; }
};

// For `scan`.
struct ChosenOffsets : Selection {
  int64_t hint;  // or -1

  FJ_INLINE int64_t term(int64_t i) const {
    const int64_t j = indices[i];
    if (uint64_t(j) >= uint64_t(items)) return 0;
    return greater(offsets[(j + 1) * group] - offsets[j * group], 0);
  }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t) const {
    new_offsets()[i] = before;
    if (uint64_t(indices[i]) >= uint64_t(items)) return {kIndexOutOfRange, {i, indices[i], items}};
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const {
    new_offsets()[count] = total;
    return hint < 0 || hint == total ? Problem{} : Problem{kWrongHint, {hint, total}};
  }
};

// Finds where the chosen items lie and where they go, and copies their lengths.
struct PlanSelection {
  Selection selection;
  Integers lengths;
  char* new_lengths;
  int64_t rows, hint;

  template <class Steps>
  void operator()(Steps& steps) const {
    const auto& [count, indices, items, group, offsets] = selection;
    steps.scan(OffsetsOf{items * group, lengths, {offsets, true}, 0, rows});
    steps.scan(ChosenOffsets{selection, hint});
    const char* source = static_cast<const char*>(lengths.data);
    steps.gather(Segments{count, {{}, 1}, {{}, 1}, items, indices, {}},
                 {source, items, new_lengths, count, group * (lengths.wide ? 8 : 4), 0});
  }
};

struct CopySelection {
  Selection selection;
  Transfer values, weights;

  template <class Steps>
  void operator()(Steps& steps) const {
    const auto& [count, indices, items, group, offsets] = selection;
    const Bounds to{{selection.new_offsets(), true}, 1}, from{{offsets, true}, group};
    const Segments segments{count, to, from, group ? items : 0, indices, {}};
    steps.gather(segments, values);
    steps.gather(segments, weights);
  }
};

}  // namespace fj::ops
