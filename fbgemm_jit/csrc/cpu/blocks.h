// What `encode_rows` and `decode_rows` share.
#pragma once

#include "cpu/columns.h"
#include "cpu/team.h"
#include "ops/blocks.h"

namespace fj::cpu {

// Gives the blocks in order, from the one numbered `first`.
template <class Rows>
struct BlockWalk {
  int64_t row, index;

  BlockWalk(const Rows& rows, int64_t first)
      : row(first / rows.blocks_per_row), index(first % rows.blocks_per_row) {}

  FJ_INLINE ops::Block next(const Rows& rows, Problem& problem) {
    const ops::Block block = rows.block(row, index, problem);
    if (++index == rows.blocks_per_row) index = 0, ++row;
    return block;
  }
};

// Between the order of columns and the order in which a codec stores them.
template <class Codec>
FJ_INLINE Words reorder(Words codes) {
  if constexpr (!Codec::kHighFirst) return codes;
  const auto pairs = Vector<uint64_t, kLanes / 2>(codes);
  return Words(pairs << 32 | pairs >> 32);
}

}  // namespace fj::cpu
