// Turns the codes and scalings of an ops::Rows into values.
#pragma once

#include <type_traits>

#include "cpu/blocks.h"

namespace fj::cpu {

// The codes of the vector numbered `i` in a run, each with later codes above it.
template <int kBits>
FJ_INLINE Words codes_in_run(const uint8_t* run, int i) {
  constexpr int kVectorBits = kLanes * kBits;
  if constexpr (kVectorBits >= 32) {
    return spread_codes<kBits>(run + i * kVectorBits / 8, kLanes);
  } else {  // several vectors share one load
    uint32_t word;
    memcpy(&word, run + i * kVectorBits / 32 * 4, sizeof word);
    return (Words{} + word) >> (lane_numbers() * kBits + uint32_t(i * kVectorBits % 32));
  }
}

// Two vectors, none of whose values is NaN. A lane takes two neighbours, so that nothing is
// shuffled.
template <class Codec, class Scaling>
FJ_INLINE void decode_to_bfloat16(const Codec& codec, const Scaling& scaling, const uint8_t* from,
                                  uint16_t* to) {
  constexpr int kBits = Codec::kBits;
  Words pairs;
  if constexpr (kBits == 8) {
    HalfWords halves;
    memcpy(&halves, from, sizeof halves);
    pairs = widen(halves);
  } else {
    pairs = spread_codes<2 * kBits>(from, kLanes) % (1u << 2 * kBits);
  }
  const auto rounded = [&](bool is_high) FJ_ALWAYS {
    const Words codes = is_high ? pairs >> kBits : pairs % (1u << kBits);
    const Words bits = Words(codec.template decode<Floats>(scaling, codes));
    return bits + 0x7fffu + (bits >> 16 & 1u);
  };
  const Words words =
      rounded(Codec::kHighFirst) >> 16 | (rounded(!Codec::kHighFirst) & 0xffff0000u);
  memcpy(to, &words, sizeof words);
}

template <class Rows>
FJ_INLINE void decode_block(const Rows& rows, const ops::Block block) {
  using Codec = typename Rows::Codec;
  auto* const values = rows.values_of(block);
  const auto scaling = rows.codec.read(block.scaling);
  const auto codes_at = [&](uint64_t column)
                            FJ_ALWAYS { return block.codes + column * Codec::kBits / 8; };
  const auto write = [&](int64_t column, Words codes, int count) FJ_ALWAYS {
    if constexpr (Codec::kBits < 8) codes = reorder<Codec>(codes % (1u << Codec::kBits));
    prefetch_ahead_of(values + column);
    store<typename Rows::Format>(values + column,
                                 rows.codec.template decode<Floats>(scaling, codes), count);
  };
  int64_t column = 0;
  if constexpr (std::is_same_v<typename Rows::Format, bfloat16>) {
    // Looking for NaN would be half the work, and only a block whose zero is NaN has any.
    const float zero = rows.codec.template decode<float>(scaling, 0u);
    for (; zero == zero && column + 2 * kLanes <= block.count; column += 2 * kLanes) {
      prefetch_ahead_of(values + column);
      decode_to_bfloat16(rows.codec, scaling, codes_at(column), values + column);
    }
  }
  for (; column + kRun * kLanes <= block.count; column += kRun * kLanes) {
    FJ_UNROLL
    for (int i = 0; i < kRun; ++i) {
      write(column + i * kLanes, codes_in_run<Codec::kBits>(codes_at(column), i), kLanes);
    }
  }
  for_each_slice(block.count - column, [&](Slice at) FJ_ALWAYS {
    const int64_t first = column + at.column;
    write(first, spread_codes<Codec::kBits>(codes_at(first), at.count), at.count);
  });
  for (column = block.count; column < block.padded; ++column) values[column] = 0;
}

// Gives whether all was well.
template <int kWidth, class Rows>
bool decode_blocks(const Rows& shared, int64_t begin, int64_t end) {
  const Rows rows = shared;  // a copy, which no store can alias
  Problem problem{};
  for_each_block<kWidth>(rows, begin, end, problem,
                         [&](const ops::Block& block) FJ_ALWAYS { decode_block(rows, block); });
  return !problem.check;
}

// Reports the first block's problem, whichever thread met one first.
template <class Rows>
Status decode_rows(const Request<Team, Rows>& request, Problem& problem) {
  const Rows& rows = request.operation;
  Flag failed;
  request.runtime.for_work(rows.block_count() * rows.block_dim)
      .split(rows.block_count(), [&](int64_t begin, int64_t end, int64_t) {
        with_narrow_width<kRun * kLanes>(rows, [&](auto width) {
          if (!decode_blocks<width>(rows, begin, end)) failed.raise();
        });
      });
  if (!failed.raised) return kOk;
  problem = {};
  for (int64_t i = 0; !problem.check && i < rows.block_count(); ++i) {
    rows.block(i / rows.blocks_per_row, i % rows.blocks_per_row, problem);
  }
  return problem.check ? kBadArgument : kOk;
}

}  // namespace fj::cpu
