// Turns the values of an ops::Rows into codes and scalings.
#pragma once

#include "cpu/blocks.h"

namespace fj::cpu {

template <int kCount = kLanes>
FJ_INLINE uint32_t highest_lane(Vector<uint32_t, kCount> keys) {
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  if constexpr (kCount == 4) {
    keys = higher(keys, decltype(keys){keys[2], keys[3], keys[0], keys[1]});
    return higher(keys, decltype(keys){keys[1], keys[0], keys[3], keys[2]})[0];
  } else {
    Vector<uint32_t, kCount / 2> halves[2];
    memcpy(halves, &keys, sizeof keys);
    return highest_lane<kCount / 2>(higher(halves[0], halves[1]));
  }
}

template <class Rows>
FJ_INLINE ops::Range range_of(const Rows& rows, const ops::Block& block) {
  if constexpr (Rows::Codec::kNeeds == ops::Needs::kNothing) return {};
  if (rows.ranges) return rows.given_range(block);
  const auto* values = rows.values_of(block);
  ops::Extremes<Rows::Codec::kNeeds, Words> extremes;
  for_each_slice<0>(block.count, [&](Slice at) {
    const Words bits = Words(load<typename Rows::Format>(values + at.column, at.count));
    const uint32_t count = at.count;
    extremes.add(count == kLanes ? bits : lane_numbers() < count ? bits : Words{} + bits[0]);
  });
  return extremes.range([](Words keys) { return highest_lane(keys); });
}

template <class Codec>
FJ_INLINE void write_block_codes(uint8_t* codes, Slice at, Words words) {
  uint8_t* const to = codes + uint64_t(at.column) * Codec::kBits / 8;
  if constexpr (Codec::kBits == 32) {
    store<float32>(reinterpret_cast<float*>(to), Floats(words), at.count);
  } else if constexpr (Codec::kBits == 16) {
    const HalfWords halves = __builtin_convertvector(words, HalfWords);
    if (!is_whole(at.count)) return write_part(reinterpret_cast<uint16_t*>(to), halves, at.count);
    memcpy(to, &halves, sizeof halves);
  } else {
    write_codes<Codec::kBits>(to, reorder<Codec>(words), at.count);
  }
}

template <class Rows, class Fitted>
FJ_INLINE void encode_block(const Rows& rows, const ops::Block block, const Fitted fitted) {
  using Codec = typename Rows::Codec;
  const auto* values = rows.values_of(block);
  const auto encoded = [&](int64_t column, int count) {
    return rows.codec.template encode<Words>(fitted,
                                             load<typename Rows::Format>(values + column, count));
  };
  int64_t column = 0;
  for (; column + kLanes <= block.count; column += kLanes) {
    write_block_codes<Codec>(block.codes, {column, kLanes}, encoded(column, kLanes));
  }
  for (; column < block.padded; column += kLanes) {
    const int count = int(greater(block.count - column, 0));
    write_block_codes<Codec>(block.codes, {column, int(lesser(kLanes, block.padded - column))},
                             lane_numbers() < uint32_t(count) ? encoded(column, count) : Words{});
  }
}

template <class Rows>
void encode_blocks(const Rows rows, int64_t begin, int64_t end) {
  using Codec = typename Rows::Codec;
  BlockWalk walk(rows, begin);
  Problem none{};
  for (int64_t i = begin; i < end; ++i) {
    const ops::Block block = walk.next(rows, none);
    uint8_t scaling[8];
    const auto fitted = rows.codec.fit(range_of(rows, block), block, scaling);
    if constexpr (Codec::kScalingBytes > 0) {
      if (rows.writes_scaling(block)) memcpy(block.scaling, scaling, Codec::kScalingBytes);
    }
    encode_block(rows, block, fitted);
  }
}

template <class Rows>
Status encode_rows(const Request<Team, Rows>& request, Problem&) {
  const Rows& rows = request.operation;
  request.runtime.for_work(rows.block_count() * rows.block_dim)
      .split(rows.block_count(),
             [&](int64_t begin, int64_t end, int64_t) { encode_blocks(rows, begin, end); });
  return kOk;
}

}  // namespace fj::cpu
