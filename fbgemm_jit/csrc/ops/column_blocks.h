// Copies blocks of columns from some matrices to others. ops/pooled/blocks.py has the messages.
//
// Blocks that land on the same column add up in a fixed order, and a column that none reaches is 0.
// So the reverse copy is the gradient, whatever the table holds.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum BlockCheck { kNoMemory = kOwnChecks, kWrongWidth, kNoSuchMatrix, kNoSuchColumns };

struct Matrix {
  int64_t width, stride;  // in elements
  int64_t start;          // its first column, among those of all the targets
  uint64_t address;
};

struct Matrices {
  const Matrix* each;
  int64_t count;
};

// A block as a table gives it. Each pair is for the input and then the output.
struct Entry {
  int64_t matrix[2], column[2], width;
};

// A block as a kernel takes it, in bytes but for `start` and `width`.
struct ColumnBlock {
  uint64_t from, from_stride, to, to_stride;
  int64_t start, width, order;
};

// The blocks of one matrix that `permute` lists, side by side.
struct PooledTable {
  int64_t count;
  Integers permute, offsets;
  int64_t block_count, input_width;

  FJ_INLINE Problem find(int64_t i, Span& span) const {
    const int64_t j = permute[i];
    if (uint64_t(j) >= uint64_t(block_count)) return {kIndexOutOfRange, {i, j, block_count}};
    for (int64_t k = j; k <= j + 1; ++k) {
      if (uint64_t(offsets[k]) > uint64_t(input_width)) {
        return {kOffsetOutOfRange, {k, offsets[k], input_width}};
      }
    }
    if (offsets[j + 1] < offsets[j]) return {kOffsetFalls, {j + 1, offsets[j + 1], offsets[j]}};
    return span = {offsets[j], offsets[j + 1]}, Problem{};
  }

  FJ_INLINE int64_t term(int64_t i) const {
    Span span{};
    return find(i, span), span.end - span.first;
  }

  FJ_INLINE Problem read(int64_t i, int64_t before, const Matrices* sides, Entry& entry) const {
    Span span{};
    const Problem problem = find(i, span);
    const int64_t width = span.end - span.first, room = sides[1].each->width;
    if (before >= 0 && width <= room - before) entry = {{0, 0}, {span.first, before}, width};
    return problem;
  }

  FJ_INLINE Problem check(int64_t total, const Matrices* sides) const {
    const int64_t width = sides[1].each->width;
    return total == width ? Problem{} : Problem{kWrongWidth, {total, width}};
  }
};

// For `scan`.
struct PooledWidth : PooledTable {
  int64_t* width;

  FJ_INLINE Problem put(int64_t i, int64_t, int64_t) const {
    Span span{};
    return find(i, span);
  }

  FJ_INLINE Problem finish(int64_t total) const { return *width = total, Problem{}; }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }
};

// Rows of six, which start as an `Entry` does. The links that end them are not needed.
struct ListedTable {
  int64_t count;
  Integers rows;

  FJ_INLINE int64_t term(int64_t) const { return 0; }

  FJ_INLINE Problem read(int64_t i, int64_t, const Matrices* sides, Entry& entry) const {
    const Entry given{
        {rows[6 * i], rows[6 * i + 1]}, {rows[6 * i + 2], rows[6 * i + 3]}, rows[6 * i + 4]};
    for (int64_t side = 0; side < 2; ++side) {
      const int64_t matrix = given.matrix[side], column = given.column[side];
      if (uint64_t(matrix) >= uint64_t(sides[side].count)) {
        return {kNoSuchMatrix, {i, side, matrix, sides[side].count}};
      }
      const int64_t room = sides[side].each[matrix].width;
      if (column < 0 || given.width < 0 || given.width > room - column) {
        return {kNoSuchColumns, {i, 2 + side, column, given.width, room}};
      }
    }
    return entry = given, Problem{};
  }

  FJ_INLINE Problem check(int64_t, const Matrices*) const { return {}; }
};

// For `scan`. Turns each entry into a block, and a bad one into an empty block.
template <class Table>
struct PlanBlocks {
  int64_t count;
  Table table;
  Matrices sides[2];
  int64_t reverse;
  uint64_t size;  // of an element
  ColumnBlock* blocks;

  FJ_INLINE int64_t term(int64_t i) const { return table.term(i); }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t) const {
    Entry entry{};
    const Problem problem = table.read(i, before, sides, entry);
    blocks[i] = {};
    if (!entry.width) return problem;
    // With indices that are not constants, a GPU would keep the pairs in memory.
    const Matrix input = sides[0].each[entry.matrix[0]], output = sides[1].each[entry.matrix[1]];
    const Matrix from = reverse ? output : input, to = reverse ? input : output;
    const int64_t from_column = reverse ? entry.column[1] : entry.column[0];
    const int64_t to_column = reverse ? entry.column[0] : entry.column[1];
    blocks[i] = {from.address + from_column * size,
                 from.stride * size,
                 to.address + to_column * size,
                 to.stride * size,
                 to.start + to_column,
                 entry.width,
                 i};
    return problem;
  }

  FJ_INLINE Problem finish(int64_t total) const { return table.check(total, sides); }
};

// For `column_blocks`.
template <class Table>
struct CopyBlocks {
  Table table;
  int64_t reverse, kind, size;
  int64_t rows, columns, source_count, target_count;
  int64_t* scratch;        // a GPU's: for one word, the matrices and the blocks
  const Matrix* matrices;  // in the host's memory: the sources, and then the targets

  PlanBlocks<Table> plan(const Matrix* all, ColumnBlock* blocks) const {
    const Matrices sources{all, source_count}, targets{all + source_count, target_count};
    const Matrices inputs = reverse ? targets : sources, outputs = reverse ? sources : targets;
    return {table.count, table, {inputs, outputs}, reverse, uint64_t(size), blocks};
  }
};

}  // namespace fj::ops
