// Turns the values of an ops::Rows into codes and scalings. A block of one span is read only once.
#pragma once

#include "cuda/blocks.h"

namespace fj::cuda {

template <class Rows, int kPack = kValuesPerPack<Rows>>
FJ_KERNEL void encode_blocks(const Stream, const Rows rows, const BlockGroup<kPack> group) {
  using Codec = typename Rows::Codec;
  if (group.block_number() >= rows.block_count()) return;
  Problem none{};
  const ops::Block block = group.block(rows, none);
  const auto* const values = rows.values_of(block);

  ValuePack<Rows> held[kPacksInFlight];
  const auto read_span = [&](int64_t first) {
    const int count = group.in_span(block.count, first);
    FJ_UNROLL
    for (int i = 0; i < kPacksInFlight; ++i) {
      held[i] = {};
      held[i].read(values + first + group.column(i), count - group.column(i));
    }
  };
  const auto value = [&](int i, int j) { return decode(typename Rows::Format{}, held[i].get(j)); };

  ops::Range range{};
  bool is_held = false;
  if constexpr (Codec::kNeeds != ops::Needs::kNothing) {
    if (rows.ranges) {
      range = rows.given_range(block);
    } else {
      ops::Extremes<Codec::kNeeds, uint32_t> extremes;
      // Backwards, so as to end with the first span held.
      const int64_t last = (block.count - 1) & -int64_t(group.span());
      FJ_NO_UNROLL
      for (int64_t first = last; first >= 0; first -= group.span()) {
        read_span(first);
        FJ_UNROLL
        for (int i = 0; i < kPacksInFlight; ++i) {
          const int count = group.in_span(block.count, first) - group.column(i);
          if (count <= 0) break;
          FJ_UNROLL
          for (int j = 0; j < kPack; ++j) {
            if (j < count) extremes.add(__float_as_uint(value(i, j)));
          }
        }
      }
      range = extremes.range([&](uint32_t key) { return group.highest(key); });
      is_held = true;
    }
  }

  ScalingPack<Rows> scaling;
  const auto fitted = rows.codec.fit(range, block, reinterpret_cast<uint8_t*>(scaling.words));
  if constexpr (Codec::kScalingBytes > 0) {
    if (group.lane() == 0 && rows.writes_scaling(block)) scaling.write(block.scaling);
  }

  FJ_NO_UNROLL
  for (int64_t first = 0; first < block.padded; first += group.span(), is_held = false) {
    if (!is_held) read_span(first);
    uint8_t* const to = block.codes + uint64_t(first) * Codec::kBits / 8;
    FJ_UNROLL
    for (int i = 0; i < kPacksInFlight; ++i) {
      const int count = group.in_span(block.count, first) - group.column(i);
      const int padded = group.in_span(block.padded, first) - group.column(i);
      if (padded <= 0) break;
      CodePack<Rows> codes;
      FJ_UNROLL
      for (int j = 0; j < kPack; ++j) {
        const uint32_t code = rows.codec.template encode<uint32_t>(fitted, value(i, j));
        codes.set(j ^ Codec::kHighFirst, j < count ? code : 0);
      }
      codes.write(to + unsigned(group.column(i)) * Codec::kBits / 8, padded);
    }
  }
}

template <class Rows>
Status encode_rows(const Request<Stream, Rows>& request, Problem& problem) {
  return launch_blocks(encode_blocks<Rows>, request, problem);
}

}  // namespace fj::cuda
