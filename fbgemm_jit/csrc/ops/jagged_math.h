// Softmax and matrix products over segments of rows, as both devices see them.
#pragma once

#include "common/formats.h"
#include "ops/checks.h"

namespace fj::ops {

struct float64 : Unscaled<double> {};

// One number, in the type that sums are made in.
FJ_INLINE double widened(float64, double value) { return value; }
FJ_INLINE float widened(float32, float value) { return value; }
FJ_INLINE float widened(float16, uint16_t code) { return widen_float16(code); }
FJ_INLINE float widened(bfloat16, uint16_t code) { return bfloat16::decode<float, uint32_t>(code); }
FJ_INLINE double narrowed(float64, double value) { return value; }
FJ_INLINE float narrowed(float32, float value) { return value; }
FJ_INLINE uint16_t narrowed(float16, float value) { return narrow_to_float16(value); }
FJ_INLINE uint16_t narrowed(bfloat16, float value) { return bfloat16::encode<uint32_t>(value); }

template <class Format>
using Real = decltype(widened(Format{}, typename Format::Stored{}));

// Its first `kept` rows take part. A result's other rows are zero, like those outside all segments.
struct Segment {
  int64_t first, kept, length;
};

struct Jagged {
  int64_t count;
  Integers offsets;
  int64_t rows, max_length;
  // A GPU runs on after bad offsets. It sets this, and then takes every segment to be empty.
  int32_t* is_bad;

  FJ_INLINE int64_t start(int64_t i) const { return is_bad && *is_bad ? 0 : offsets[i]; }

  FJ_INLINE Segment operator[](int64_t i) const {
    const int64_t first = start(i), length = start(i + 1) - first;
    return {first, lesser(length, max_length), length};
  }
};

// For `map`.
struct CheckJagged : CheckOffsets {
  int32_t* is_bad;

  explicit CheckJagged(const Jagged& jagged)
      : CheckOffsets{jagged.count + 1, jagged.offsets, jagged.rows, nullptr},
        is_bad(jagged.is_bad) {}

  FJ_INLINE Problem operator()(int64_t i) const {
    const Problem problem = CheckOffsets::operator()(i);
    if (problem.check && is_bad) *is_bad = 1;
    return problem;
  }
};

// Down each column of each segment. With `grad`, it is the backward, and `values` are the softmax.
template <class Format>
struct Softmax {
  using Stored = typename Format::Stored;
  const Stored* values;
  Jagged jagged;
  int64_t width;
  const Stored* grad;
  Stored* result;
};

// A 64-bit division takes longer than a small product.
FJ_INLINE int64_t quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}

// Some rows of one product c = a b. The first `kept` are sums of `depth` terms, and the rest zero.
template <class Stored>
struct Band {
  const Stored *a, *b;
  Stored* c;
  int64_t kept, rows, depth;
};

// A matrix product for each segment and head. x is [rows, heads, x_width], and either
// y is [count, heads, x_width, width] and the result, x y, is [rows, heads, width], or if
// `sums_rows` y is [rows, heads, width] and the result, with x transposed, is [count, heads,
// x_width, width].
template <class Format>
struct Products {
  using Stored = typename Format::Stored;
  const Stored* x;
  Jagged jagged;
  int64_t sums_rows, heads, x_width, width;
  const Stored* y;
  Stored* result;

  // From one row of a, b or c to the next, and from one column of a to the next.
  FJ_INLINE int64_t a_row() const { return sums_rows ? 1 : heads * x_width; }
  FJ_INLINE int64_t b_row() const { return sums_rows ? heads * width : width; }
  FJ_INLINE int64_t c_row() const { return sums_rows ? width : heads * width; }
  FJ_INLINE int64_t a_column() const { return sums_rows ? heads * x_width : 1; }

  template <int kRows>
  FJ_INLINE int64_t band_count() const {
    if (!jagged.count || !width) return 0;
    if (sums_rows) return jagged.count * heads * divide_up(x_width, kRows);
    return (jagged.rows / kRows + jagged.count) * heads;
  }

  // Of at most kRows rows, and perhaps none. `i` keeps the segment of the band before, to spare a
  // search, and starts as -1.
  template <int kRows>
  FJ_INLINE Band<Stored> band(int64_t number, int64_t& i) const {
    if (sums_rows) {
      const int64_t bands = divide_up(x_width, kRows), matrix = quotient(number, bands);
      const int64_t top = (number - matrix * bands) * kRows, rows = lesser(x_width - top, kRows);
      const Segment segment = jagged[i = quotient(matrix, heads)];
      const int64_t first = (segment.first - i) * heads + matrix;
      Stored* c = result + (matrix * x_width + top) * width;
      return {x + first * x_width + top, y + first * width, c, rows, rows, segment.kept};
    }
    // This numbering leaves each segment enough bands, and needs no running sum of them.
    const auto first_band = [&](int64_t j) { return jagged.start(j) / kRows + j; };
    const int64_t band = quotient(number, heads), head = number - band * heads;
    const auto has_begun = [&](int64_t j) { return first_band(j) <= band; };
    i = i < 0 ? last_where(jagged.count, has_begun)
              : i + (i + 1 < jagged.count && has_begun(i + 1));
    const Segment segment = jagged[i];
    const int64_t top = (band - first_band(i)) * kRows;
    if (top < 0 || top >= segment.length) return {};
    const int64_t first = (segment.first + top) * heads + head;
    return {x + first * x_width,
            y + (i * heads + head) * x_width * width,
            result + first * width,
            lesser(greater(segment.kept - top, 0), kRows),
            lesser(segment.length - top, kRows),
            x_width};
  }
};

}  // namespace fj::ops
