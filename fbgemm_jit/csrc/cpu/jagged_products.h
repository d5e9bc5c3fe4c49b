// Runs `Products` of ops/jagged_math.h, a tile of sums at a time, which stays in registers.
#pragma once

#include "cpu/jagged.h"

namespace fj::cpu {

constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kBandRows = 16 * kTileRows;

template <class Format>
struct BandProduct {
  using L = Lanes<Format>;
  using Values = typename L::Values;

  ops::Band<typename Format::Stored> band;
  int64_t width, a_row, a_column, b_row, c_row;

  // Takes the columns from `column` on, in tiles that narrow towards the edge.
  template <int kVectors = kTileVectors>
  FJ_INLINE void columns_from(int64_t column) const {
    for (; column + kVectors * L::kCount <= width; column += kVectors * L::kCount) {
      rows_from<kVectors, true>(0, column);
    }
    if constexpr (kVectors > 1) {
      columns_from<kVectors / 2>(column);
    } else if (column < width) {
      rows_from<1, false>(0, column);
    }
  }

  template <int kVectors, bool kIsWhole, int kRows = kTileRows>
  FJ_INLINE void rows_from(int64_t row, int64_t column) const {
    for (; row + kRows <= band.kept; row += kRows) tile<kRows, kVectors, kIsWhole>(row, column);
    if constexpr (kRows > 1) rows_from<kVectors, kIsWhole, (kRows + 1) / 2>(row, column);
  }

  template <int kRows, int kVectors, bool kIsWhole>
  __attribute__((noinline)) void tile(int64_t row, int64_t column) const {
    const int count = kIsWhole ? L::kCount : int(width - column);
    const auto* a = band.a + row * a_row;
    const auto* b = band.b + column;
    Values sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < band.depth; ++k, a += a_column, b += b_row) {
      Values right[kVectors];
      FJ_UNROLL
      for (int v = 0; v < kVectors; ++v) right[v] = L::read(b + v * L::kCount, count);
      FJ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Values left = ops::widened(Format{}, a[r * a_row]) - Values{};
        FJ_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(left, right[v], sums[r][v]);
      }
    }
    const int64_t step = c_row;
    auto* c = band.c + row * step + column;
    FJ_UNROLL
    for (int r = 0; r < kRows; ++r, c += step) {
      FJ_UNROLL
      for (int v = 0; v < kVectors; ++v) L::write(c + v * L::kCount, sums[r][v], count);
    }
  }
};

template <class Format>
Status jagged_products(const Request<Team, ops::Products<Format>>& request, Problem& problem) {
  const ops::Products<Format>& op = request.operation;
  const int64_t row_width = op.sums_rows ? 0 : op.c_row();
  if (prepare(request.runtime, op.jagged, op.result, row_width, problem)) return kBadArgument;
  const int64_t bands = op.template band_count<kBandRows>();
  if (!bands) return kOk;
  // Several multiplications take as long as moving one number.
  const int64_t work =
      (op.jagged.rows + op.jagged.count) * op.heads * op.x_width * divide_up(op.width, 8);
  request.runtime.for_work(work).split(bands, [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin, segment = -1; i < end; ++i) {
      const auto band = op.template band<kBandRows>(i, segment);
      BandProduct<Format>{band, op.width, op.a_row(), op.a_column(), op.b_row(), op.c_row()}
          .columns_from(0);
      for (int64_t row = band.kept; row < band.rows; ++row) {
        clear(band.c + row * op.c_row(), op.width);
      }
    }
  });
  return kOk;
}

}  // namespace fj::cpu
