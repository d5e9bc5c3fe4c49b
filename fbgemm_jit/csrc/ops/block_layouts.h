// Where the blocks of a row lie.
#pragma once

#include "ops/blocks.h"

namespace fj::ops {

struct Strided {
  uint8_t* data;
  int64_t row_stride, block_stride;

  FJ_INLINE uint8_t* at(int64_t row, int64_t index) const {
    return data + row * row_stride + index * block_stride;
  }
};

// Blocks of one size, but for the last.
struct Even {
  int64_t dim, padded_dim;
  Strided codes, scaling;

  template <class Rows>
  FJ_INLINE Block block(int64_t row, int64_t index, const Rows& rows, Problem&) const {
    const int64_t column = index * rows.block_dim;
    const int64_t count = lesser(rows.block_dim, dim - column);
    const int64_t padded = lesser(rows.block_dim, padded_dim - column);
    return {row, index, column, count, padded, codes.at(row, index), scaling.at(row, index)};
  }
};

// Evenly spaced blocks that are partly used, and whose values are joined without gaps.
struct Joined {
  int64_t dim;
  const int64_t* ends;  // the column after each block's last value
  Strided codes, scaling;

  template <class Rows>
  FJ_INLINE Block block(int64_t row, int64_t index, const Rows& rows, Problem& problem) const {
    const int64_t* end = ends + row * rows.blocks_per_row + index;
    const int64_t begin = index ? end[-1] : 0;
    const bool is_last = index == rows.blocks_per_row - 1;
    if (is_last && *end != dim) problem = {1, {row, *end, dim}};
    if (*end < begin) problem = {2, {row, index, rows.block_dim - (*end - begin), rows.block_dim}};
    const int64_t column = lesser(greater(begin, 0), dim);
    const int64_t count = greater(lesser(*end, dim) - column, 0);
    const int64_t padded = is_last ? dim - column : count;
    return {row, index, column, count, padded, codes.at(row, index), scaling.at(row, index)};
  }
};

// Blocks of any sizes, each of which is its 8-bit codes and then their scaling.
struct Segments {
  Integers offsets;
  uint8_t* data;
  int64_t row_bytes;

  template <class Rows>
  FJ_INLINE Block block(int64_t row, int64_t index, const Rows& rows, Problem& problem) const {
    constexpr int64_t kScaling = Rows::Codec::kScalingBytes;
    const int64_t begin = offsets[index], end = offsets[index + 1];
    const int64_t later = rows.blocks_per_row - 1 - index;
    uint8_t* const bytes = data + row * row_bytes;
    if ((index ? begin < index * kScaling : begin != 0) ||
        (later ? end > row_bytes - later * kScaling : end != row_bytes) || end < begin ||
        end - begin < kScaling) {
      problem = {1, {index, begin, end, row_bytes}};
      return {row, index, 0, 0, 0, bytes, bytes};
    }
    const int64_t count = end - begin - kScaling;
    return {row,   index,         begin - index * kScaling, count,
            count, bytes + begin, bytes + end - kScaling};
  }
};

}  // namespace fj::ops
