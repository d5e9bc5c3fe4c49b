// What `encode_rows` and `decode_rows` share.
#pragma once

#include "cpu/columns.h"
#include "cpu/team.h"
#include "ops/blocks.h"

// GCC would leave a large lambda out of line, and what it captures in memory.
#define FJ_ALWAYS __attribute__((always_inline))

namespace fj::cpu {

// Calls visit(block) for the blocks numbered from `begin` to `end`.
template <class Rows, class Visit>
FJ_INLINE void for_each_block(const Rows& rows, int64_t begin, int64_t end, Problem& problem,
                              const Visit& visit) {
  // In a loop of its own, the usual case has its widths worked out only once.
  if (rows.blocks_per_row == 1) {
    for (int64_t row = begin; row < end; ++row) visit(rows.block(row, 0, problem));
    return;
  }
  int64_t row = begin / rows.blocks_per_row, index = begin % rows.blocks_per_row;
  for (int64_t i = begin; i < end; ++i) {
    visit(rows.block(row, index, problem));
    if (++index == rows.blocks_per_row) index = 0, ++row;
  }
}

// Wide rows go this many vectors at a time, whose 8-bit codes fill one.
constexpr int kRun = 4;

// Between the order of columns and the order in which a codec stores them.
template <class Codec>
FJ_INLINE Words reorder(Words codes) {
  if constexpr (!Codec::kHighFirst) return codes;
  const auto pairs = Vector<uint64_t, kLanes / 2>(codes);
  return Words(pairs << 32 | pairs >> 32);
}

}  // namespace fj::cpu
