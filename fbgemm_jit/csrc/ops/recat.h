// Lays each rank's block of columns out after the one before. ops/pooled/recat.py has the message.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

// For `gather`. A segment is one row of one rank's block.
struct RankRows {
  int64_t count, rows, columns;
  const int64_t* offsets;  // of the ranks' columns

  FJ_INLINE int64_t start(int64_t i) const {
    if (i == count) return rows * offsets[i / rows];
    const int64_t first = offsets[i / rows];
    return rows * first + i % rows * (offsets[i / rows + 1] - first);
  }

  FJ_INLINE Span source(int64_t i) const {
    const int64_t row = i % rows * columns;
    return {row + offsets[i / rows], row + offsets[i / rows + 1]};
  }
};

// For `map`.
struct CheckFirstColumns {
  int64_t count;
  Integers given;
  const int64_t* offsets;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    return given[i] == offsets[i] ? Problem{} : Problem{1, {i, given[i], offsets[i]}};
  }
};

struct Recat {
  RankRows layout;
  Transfer transfer;
  int64_t first_column_count;
  Integers first_columns;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(CheckFirstColumns{first_column_count, first_columns, layout.offsets});
    steps.gather(layout, transfer);
  }
};

}  // namespace fj::ops
