// Turns the codes and scalings of an ops::Rows into values.
#pragma once

#include "cpu/blocks.h"

namespace fj::cpu {

template <class Rows>
FJ_INLINE void decode_block(const Rows& rows, const ops::Block block) {
  using Codec = typename Rows::Codec;
  auto* const values = rows.values_of(block);
  const auto scaling = rows.codec.read(block.scaling);
  for_each_slice<0>(block.count, [&](Slice at) {
    const uint8_t* from = block.codes + uint64_t(at.column) * Codec::kBits / 8;
    Words codes = spread_codes<Codec::kBits>(from, at.count);
    if constexpr (Codec::kBits < 8) codes = reorder<Codec>(codes % (1u << Codec::kBits));
    store<typename Rows::Format>(values + at.column,
                                 rows.codec.template decode<Floats>(scaling, codes), at.count);
  });
  for (int64_t column = block.count; column < block.padded; ++column) values[column] = 0;
}

// Gives whether all was well.
template <class Rows>
bool decode_blocks(const Rows rows, int64_t begin, int64_t end) {
  BlockWalk walk(rows, begin);
  Problem problem{};
  for (int64_t i = begin; i < end; ++i) decode_block(rows, walk.next(rows, problem));
  return !problem.check;
}

// Reports the first block's problem, whichever thread met one first.
template <class Rows>
Status decode_rows(const Request<Team, Rows>& request, Problem& problem) {
  const Rows& rows = request.operation;
  Flag failed;
  request.runtime.for_work(rows.block_count() * rows.block_dim)
      .split(rows.block_count(), [&](int64_t begin, int64_t end, int64_t) {
        if (!decode_blocks(rows, begin, end)) failed.raise();
      });
  if (!failed.raised) return kOk;
  problem = {};
  for (BlockWalk walk(rows, 0); !problem.check && walk.row < rows.rows;) walk.next(rows, problem);
  return problem.check ? kBadArgument : kOk;
}

}  // namespace fj::cpu
