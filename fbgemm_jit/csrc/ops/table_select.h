// Selects rows from tables of different widths. ops/index_select.py has the messages.
#pragma once

#include "ops/segments.h"
#include "ops/upload.h"

namespace fj::ops {

// Widths and starts are counted in the rows of the `Transfer`, which divide every table's.
struct SelectedTable {
  int64_t first_index, rows, width, source_start, target_start;
};

// For `map`. Finds where each row of the result comes from, and where it goes.
struct LocateRows {
  int64_t count;
  Integers indices;
  int64_t table_count;
  int64_t joint_width;  // of the selections side by side, or 0 if they lie end to end
  const SelectedTable* tables;
  int64_t *from, *to;

  FJ_INLINE int64_t work() const { return 8 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const auto has_begun = [&](int64_t t) { return tables[t].first_index <= i; };
    const int64_t t = joint_width ? i % table_count : last_where(table_count, has_begun);
    const SelectedTable table = tables[t];
    const int64_t row = joint_width ? i / table_count : i - table.first_index;
    const int64_t place = table.first_index + row, index = indices[place];
    const bool fits = uint64_t(index) < uint64_t(table.rows);
    from[i] = fits ? table.source_start + index * table.width : -1;
    to[i] = table.target_start + row * (joint_width ? joint_width : table.width);
    if (i == count - 1) to[count] = to[i] + table.width;
    return fits ? Problem{} : Problem{kIndexOutOfRange, {place, index, table.rows}};
  }
};

struct SelectFromTables {
  const SelectedTable* host_tables;
  LocateRows locate;
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    constexpr int64_t kWords = sizeof(SelectedTable) / sizeof(int64_t);
    Upload{kWords * locate.table_count, host_tables, {locate.tables, true}}(steps);
    steps.map(locate);
    const Bounds to{{locate.to, true}, 1}, whole{{}, 0};
    steps.gather(SegmentMoves{locate.count, to, whole, locate.count, {}, {locate.from, true}},
                 rows);
  }
};

}  // namespace fj::ops
