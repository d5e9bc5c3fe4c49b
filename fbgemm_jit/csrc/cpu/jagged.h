// What `jagged_softmax` and `jagged_products` share.
#pragma once

#include "cpu/load_store.h"
#include "cpu/map.h"
#include "ops/jagged_math.h"

namespace fj::cpu {

// Neighbouring numbers of a row, which are worked on together.
template <class Format>
struct Lanes {
  using Stored = typename Format::Stored;
  using Values = Floats;
  static constexpr int kCount = kLanes;

  static FJ_INLINE Floats read(const Stored* from, int count) { return load<Format>(from, count); }
  static FJ_INLINE void write(Stored* to, Floats v, int count) { store<Format>(to, v, count); }
};

template <>
struct Lanes<ops::float64> {
  using Values = double;
  static constexpr int kCount = 1;

  static FJ_INLINE double read(const double* from, int) { return *from; }
  static FJ_INLINE void write(double* to, double value, int) { *to = value; }
};

FJ_INLINE double multiply_add(double a, double b, double c) { return a * b + c; }

template <class Stored>
FJ_INLINE void clear(Stored* first, int64_t count) {
  if (count > 0) memset(first, 0, count * sizeof(Stored));
}

// Checks the offsets, and clears the rows of `result` that lie outside all segments.
template <class Stored>
Status prepare(const Team& team, const ops::Jagged& jagged, Stored* result, int64_t width,
               Problem& problem) {
  if (map(Request<Team, ops::CheckJagged>{team, ops::CheckJagged(jagged)}, problem)) {
    return kBadArgument;
  }
  const int64_t end = jagged.start(jagged.count);
  clear(result, jagged.start(0) * width);
  clear(result + end * width, (jagged.rows - end) * width);
  return kOk;
}

}  // namespace fj::cpu
