// Numbers rows and finds their slots, for FBGEMM's cache operators. Both are for `map`.
#pragma once

#include "ops/cache_policy.h"

namespace fj::ops {

// The row's slot, or -1.
FJ_INLINE int64_t slot_of(const int64_t* tags, int64_t sets, int64_t ways, int64_t row) {
  if (row < 0) return -1;
  const int64_t first = set_of(row, sets) * ways, way = way_of(tags + first, ways, row);
  return way < 0 ? -1 : first + way;
}

struct FindSlots {
  int64_t count;
  Integers rows;
  int64_t invalid_row;
  const int64_t* used;  // if given, how many of the rows count
  const int64_t* tags;
  int64_t sets, ways;
  int32_t* slots;

  FJ_INLINE int64_t work() const { return count * (8 + ways); }

  FJ_INLINE Problem operator()(int64_t i) const {
    const bool is_wanted = rows[i] != invalid_row && (!used || i < *used);
    return slots[i] = is_wanted ? slot_of(tags, sets, ways, rows[i]) : -1, Problem{};
  }
};

// A pruned id, or one whose feature has no first row, gets the number past the last row.
struct LinearizeIds {
  int64_t count;
  Integers ids, first_rows;
  int64_t feature_count;
  const int64_t* features;  // each id's, or null
  const int64_t* starts;    // or else where each feature's ids start
  int64_t first_position;
  Integers rows;

  FJ_INLINE int64_t work() const { return 8 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const auto has_begun = [&](int64_t f) { return starts[f] - i <= first_position; };
    const int64_t first = first_rows[features ? features[i] : last_where(feature_count, has_begun)];
    const uint64_t row =
        first < 0 || ids[i] < 0 ? first_rows[feature_count] : uint64_t(first) + ids[i];
    const bool fits = row <= uint64_t(rows.wide ? INT64_MAX : INT32_MAX);
    rows.set(i, fits ? row : first_rows[feature_count]);
    return fits ? Problem{} : Problem{1, {i, ids[i], int64_t(row), rows.wide ? 64 : 32}};
  }
};

}  // namespace fj::ops
