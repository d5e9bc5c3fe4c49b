// Runs `Softmax` of ops/jagged_math.h. A segment is crossed row by row, while it is in the cache.
#pragma once

#include "cpu/jagged.h"

namespace fj::cpu {

// For x <= 0, to about the last bit. What would be subnormal, and so slow, is 0.
FJ_INLINE Floats exponential(Floats x) {
  constexpr float kLeast = -87.0f, kRounder = 0x1.8p23f + 127;
  const Floats bounded = x < kLeast ? spread(kLeast) : x;
  // x = n ln 2 + r, and the sum's low bits are the exponent field of 2^n.
  const Floats rounded = multiply_add(bounded, spread(1.44269504f), spread(kRounder));
  const Floats n = rounded - kRounder;
  Floats r = multiply_add(n, spread(-0.693359375f), bounded);
  r = multiply_add(n, spread(2.12194440e-4f), r);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = spread(1 / 5040.f);
  FJ_UNROLL
  for (const float term : kTaylor) series = multiply_add(series, r, spread(term));
  return x < kLeast ? Floats{} : series * Floats(Words(rounded) << 23);
}

FJ_INLINE double exponential(double x) { return rule_math::exp(x); }

constexpr int kPanelVectors = 32;

// Some columns of a segment. Each lane has a column to itself.
template <int kCount>
struct Panel {
  int64_t first, rows, width, columns;

  FJ_INLINE int vectors() const { return int(divide_up(columns, kCount)); }

  // Calls visit(position, which vector of the row, how many lanes).
  template <class Visit>
  FJ_INLINE void each(const Visit& visit) const {
    const int whole = int(columns / kCount), rest = int(columns % kCount);
    for (int64_t row = 0, at = first; row < rows; ++row, at += width) {
      for (int v = 0; v < whole; ++v) visit(at + v * kCount, v, kCount);
      if (rest) visit(at + whole * kCount, whole, rest);
    }
  }

  template <class Fold, class Values>
  static FJ_INLINE Values used(Values values, int) {
    return values;
  }

  template <class Fold, class Values>
  static FJ_INLINE Values by_column(Values values) {
    return values;
  }
};

// A segment that has only one column, which all lanes share.
struct SingleColumn {
  int64_t first, rows;

  FJ_INLINE int vectors() const { return 1; }

  template <class Visit>
  FJ_INLINE void each(const Visit& visit) const {
    int64_t row = 0;
    for (; row + kLanes <= rows; row += kLanes) visit(first + row, 0, kLanes);
    if (row < rows) visit(first + row, 0, int(rows - row));
  }

  template <class Fold>
  static FJ_INLINE Floats used(Floats values, int count) {
    return lane_numbers() < uint32_t(count) ? values : spread(Fold::kIdentity);
  }

  template <class Fold>
  static FJ_INLINE Floats by_column(Floats values) {
    return spread(fold_lanes<Fold>(values));
  }
};

// It may drop a NaN, which the sum then spreads.
struct Highest : rule_math::Max {
  template <class T>
  static FJ_INLINE T combine(T a, T b) {
    return a > b ? a : b;
  }
};

// Folds term(position, vector, lanes) down each column.
template <class Fold, class Part, class Values, class Term>
FJ_INLINE void fold_columns(const Part& part, Values* folds, const Term& term) {
  for (int v = 0; v < part.vectors(); ++v) folds[v] = Fold::kIdentity - Values{};
  part.each([&](int64_t at, int v, int n) __attribute__((always_inline)) {
    folds[v] = Fold::combine(folds[v], Part::template used<Fold>(term(at, v, n), n));
  });
  for (int v = 0; v < part.vectors(); ++v) folds[v] = Part::template by_column<Fold>(folds[v]);
}

#define FJ_VISIT [&](int64_t at, [[maybe_unused]] int v, int n) __attribute__((always_inline))

// The arguments are copies, which no store can alias.
template <class Format, class Part>
void softmax_part(const ops::Softmax<Format> op, const Part part) {
  using L = Lanes<Format>;
  typename L::Values peaks[kPanelVectors], sums[kPanelVectors];
  const auto value = FJ_VISIT { return L::read(op.values + at, n); };
  if (op.grad) {
    const auto grad = FJ_VISIT { return L::read(op.grad + at, n); };
    const auto product = FJ_VISIT { return grad(at, v, n) * value(at, v, n); };
    fold_columns<rule_math::Sum>(part, sums, product);
    return part.each(
        FJ_VISIT { L::write(op.result + at, (grad(at, v, n) - sums[v]) * value(at, v, n), n); });
  }
  // A 16-bit result would round the powers twice, so there they are worked out again.
  constexpr bool kKeepsPowers = Format::kBits >= 32;
  const auto power = FJ_VISIT { return exponential(value(at, v, n) - peaks[v]); };
  const auto kept_power = FJ_VISIT {
    // The rows that come next arrive while these keep the arithmetic busy.
    const int64_t ahead = (at + part.rows * op.width) * sizeof *op.values;
    prefetch(uintptr_t(op.values) + ahead, 1), prefetch(uintptr_t(op.result) + ahead, 1);
    const auto powers = power(at, v, n);
    if constexpr (kKeepsPowers) L::write(op.result + at, powers, n);
    return powers;
  };
  fold_columns<Highest>(part, peaks, value);
  fold_columns<rule_math::Sum>(part, sums, kept_power);
  for (int v = 0; v < part.vectors(); ++v) sums[v] = 1 / sums[v];
  part.each(FJ_VISIT {
    const auto powers = kKeepsPowers ? L::read(op.result + at, n) : power(at, v, n);
    L::write(op.result + at, powers * sums[v], n);
  });
}

#undef FJ_VISIT

template <class Format>
Status jagged_softmax(const Request<Team, ops::Softmax<Format>>& request, Problem& problem) {
  constexpr int kCount = Lanes<Format>::kCount, kColumns = kPanelVectors * kCount;
  const ops::Softmax<Format>& op = request.operation;
  if (prepare(request.runtime, op.jagged, op.result, op.width, problem)) return kBadArgument;
  if (!op.jagged.rows) return kOk;
  const Team team = request.runtime.for_work(4 * op.jagged.rows * op.width);
  team.split(op.jagged.count, [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin; i < end; ++i) {
      const auto [row, kept, length] = op.jagged[i];
      clear(op.result + (row + kept) * op.width, (length - kept) * op.width);
      if constexpr (kCount > 1) {
        if (op.width == 1) {
          softmax_part(op, SingleColumn{row, kept});
          continue;
        }
      }
      for (int64_t column = 0; kept && column < op.width; column += kColumns) {
        const int64_t columns = lesser(op.width - column, kColumns);
        softmax_part(op, Panel<kCount>{row * op.width + column, kept, op.width, columns});
      }
    }
  });
  return kOk;
}

}  // namespace fj::cpu
