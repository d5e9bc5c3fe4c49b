// Runs `Softmax` of ops/jagged_math.h. A block takes up to a warp's width of one segment's columns,
// and its threads share out the rows, so that narrow rows too are read without gaps.
#pragma once

#include "common/rule_math.h"
#include "cuda/jagged.h"

namespace fj::cuda {

// Over the threads that have the same one of the block's `columns`, always in the same order.
template <class Fold, class Real>
FJ_DEVICE Real fold_column(Real value, int columns, Real* shared) {
  __syncthreads();
  shared[threadIdx.x] = value;
  for (int half = kBlock / 2; half >= columns; half /= 2) {
    __syncthreads();
    if (int(threadIdx.x) < half) {
      shared[threadIdx.x] = value = Fold::combine(value, shared[threadIdx.x + half]);
    }
  }
  __syncthreads();
  return shared[threadIdx.x % columns];
}

template <class Format>
FJ_KERNEL void softmax_columns(const ops::Softmax<Format> op, const int columns) {
  using Real = ops::Real<Format>;
  __shared__ Real shared[kBlock];
  clear_outside(op.jagged, op.result, op.width);
  if (!op.jagged.count) return;
  const int64_t panels = divide_up(op.width, columns);
  const ops::Segment segment = op.jagged[blockIdx.x / panels];
  const int64_t column = blockIdx.x % panels * columns + threadIdx.x % columns;
  const int64_t first = (segment.first + threadIdx.x / columns) * op.width + column;
  const int64_t step = kBlock / columns * op.width;
  const int64_t top = segment.first * op.width, width = column < op.width ? op.width : 0;
  const int64_t cut = top + segment.kept * width, end = top + segment.length * width;
  const auto value = [&](int64_t at) { return ops::widened(Format{}, op.values[at]); };
  const auto grad = [&](int64_t at) { return ops::widened(Format{}, op.grad[at]); };

  Real peak = -kInfinity, sum = 0;
  if (op.grad) {
    for (int64_t at = first; at < cut; at += step) sum += grad(at) * value(at);
  } else {
    for (int64_t at = first; at < cut; at += step) peak = rule_math::maximum(peak, value(at));
    peak = fold_column<rule_math::Max>(peak, columns, shared);
    for (int64_t at = first; at < cut; at += step) sum += rule_math::exp(value(at) - peak);
  }
  sum = fold_column<rule_math::Sum>(sum, columns, shared);
  for (int64_t at = first; at < end; at += step) {
    Real result = 0;
    if (at < cut) {
      result = op.grad ? (grad(at) - sum) * value(at) : rule_math::exp(value(at) - peak) / sum;
    }
    op.result[at] = ops::narrowed(Format{}, result);
  }
}

template <class Format>
Status jagged_softmax(const Request<Stream, ops::Softmax<Format>>& request, Problem& problem) {
  const auto& [stream, op] = request;
  Launcher launcher(stream);
  check_offsets(launcher, stream, op.jagged);
  int columns = 1;
  while (columns < lesser(op.width, kWarp)) columns *= 2;
  if (op.jagged.rows && op.width) {
    const int64_t blocks = op.jagged.count * divide_up(op.width, columns);
    launcher.launch(softmax_columns<Format>, blocks * kBlock, op, columns);
  }
  return launcher.finish(problem);
}

}  // namespace fj::cuda
