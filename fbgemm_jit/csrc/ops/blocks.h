// What `encode_rows` and `decode_rows` work on: rows that a layout cuts into blocks, each of which
// a codec turns into codes and a scaling. ops/block_codecs.h has the layouts and the codecs.
#pragma once

#include "common/codecs.h"
#include "common/operator.h"

namespace fj::ops {

// The first `count` columns are converted. The rest, up to `padded`, are written as zeros.
struct Block {
  int64_t row, index;
  int64_t column, count, padded;
  uint8_t* codes;
  uint8_t* scaling;
};

// What a codec has to know of a block's values before it can encode them.
enum class Needs { kNothing, kMagnitude, kRange };

// If only the magnitude is needed, that is `highest`.
struct Range {
  float lowest, highest;
};

// Undoes `Extremes::key_of`.
template <class F, class U>
FJ_INLINE F value_of_key(U key) {
  return bit_cast<F>(key ^ (((key >> 31) - 1u) | kSignBit));
}

// Finds a Range by comparing integers. NaN then lies beyond infinity and -0 below 0, so the order
// of the values cannot matter.
template <Needs kNeeds, class U>
struct Extremes {
  U lowest = ~U{}, highest = U{};

  static FJ_INLINE U key_of(U bits) {
    return kNeeds == Needs::kRange ? bits ^ ((0u - (bits >> 31)) | kSignBit) : bits | kSignBit;
  }

  FJ_INLINE void add(U bits) {
    const U key = key_of(bits);
    if constexpr (kNeeds == Needs::kRange) lowest = key < lowest ? key : lowest;
    highest = key > highest ? key : highest;
  }

  // highest_lane(keys) gives the highest key that any lane holds.
  template <class HighestLane>
  FJ_INLINE Range range(const HighestLane& highest_lane) const {
    return {kNeeds == Needs::kRange ? value_of_key<float>(~highest_lane(~lowest)) : 0.0f,
            value_of_key<float>(highest_lane(highest))};
  }
};

template <class CodecType, class FormatType, class Layout>
struct Rows {
  using Codec = CodecType;
  using Format = FormatType;

  int64_t rows, blocks_per_row;
  int64_t block_dim;  // of a usual block
  typename Format::Stored* values;
  int64_t values_stride;
  const Range* ranges;  // of each row, or null if the encoder is to find each block's own
  Layout layout;
  Codec codec;

  FJ_INLINE int64_t block_count() const { return rows * blocks_per_row; }

  // With a problem, the block is still safe to work on.
  FJ_INLINE Block block(int64_t row, int64_t index, Problem& problem) const {
    return layout.block(row, index, *this, problem);
  }

  FJ_INLINE typename Format::Stored* values_of(const Block& block) const {
    return values + block.row * values_stride + block.column;
  }

  FJ_INLINE Range given_range(const Block& block) const {
    if constexpr (Codec::kNeeds == Needs::kRange) return ranges[block.row];
    Extremes<Needs::kMagnitude, uint32_t> extremes;
    extremes.add(bit_cast<uint32_t>(ranges[block.row].lowest));
    extremes.add(bit_cast<uint32_t>(ranges[block.row].highest));
    return extremes.range([](uint32_t key) { return key; });
  }

  // Blocks that are given their row's range share one scaling.
  FJ_INLINE bool writes_scaling(const Block& block) const { return !ranges || block.index == 0; }
};

}  // namespace fj::ops
