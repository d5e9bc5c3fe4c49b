// What `encode_rows` and `decode_rows` share.
#pragma once

#include <type_traits>

#include "cpu/columns.h"
#include "cpu/team.h"
#include "ops/block_layouts.h"

namespace fj::cpu {

// Wide rows go this many vectors at a time, whose 8-bit codes fill one.
constexpr int kRun = 4;

// Calls visit(width) with the width as a constant if rows with a scale and a bias are whole vectors
// up to kWidth, and otherwise with 0. Loops over so narrow a row cost more than its values do.
template <int kWidth, class Rows, class Visit>
FJ_INLINE void with_narrow_width(const Rows& rows, const Visit& visit) {
  constexpr bool kIsEven = std::is_same_v<decltype(rows.layout), ops::Even>;
  if constexpr (kWidth > 0 && kIsEven && Rows::Codec::kNeeds == ops::Needs::kRange) {
    if (rows.blocks_per_row == 1 && rows.layout.dim == kWidth && rows.layout.padded_dim == kWidth) {
      return visit(std::integral_constant<int, kWidth>());
    }
    with_narrow_width<kWidth - kLanes>(rows, visit);
  } else {
    visit(std::integral_constant<int, 0>());
  }
}

// Calls visit(block) for the blocks numbered from `begin` to `end`. kWidth is as above.
template <int kWidth, class Rows, class Visit>
FJ_INLINE void for_each_block(const Rows& rows, int64_t begin, int64_t end, Problem& problem,
                              const Visit& visit) {
  // In a loop of its own, the usual case has its widths worked out only once.
  if (kWidth || rows.blocks_per_row == 1) {
    for (int64_t row = begin; row < end; ++row) {
      ops::Block block = rows.block(row, 0, problem);
      if constexpr (kWidth > 0) block.count = block.padded = kWidth;
      visit(block);
    }
    return;
  }
  int64_t row = begin / rows.blocks_per_row, index = begin % rows.blocks_per_row;
  for (int64_t i = begin; i < end; ++i) {
    visit(rows.block(row, index, problem));
    if (++index == rows.blocks_per_row) index = 0, ++row;
  }
}

// Asks for a line that will be written soon. Left to the hardware, stores wait for their lines.
FJ_INLINE void prefetch_ahead_of(const void* written) {
  prefetch<Level::first>(uintptr_t(written) + 4096, 1);
}

// Between the order of columns and the order in which a codec stores them.
template <class Codec>
FJ_INLINE Words reorder(Words codes) {
  if constexpr (!Codec::kHighFirst) return codes;
  const auto pairs = Vector<uint64_t, kLanes / 2>(codes);
  return Words(pairs << 32 | pairs >> 32);
}

}  // namespace fj::cpu
