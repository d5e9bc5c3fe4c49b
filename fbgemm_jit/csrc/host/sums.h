// The operators of ops/sparse/sums.py, and `offsets_range`.
#pragma once

#include "host/checks.h"
#include "host/kernels.h"
#include "host/stack.h"
#include "ops/ranges.h"
#include "ops/running_sums.h"

namespace fj::host {

// In double precision, and after a zero.
inline Tensor sums_of_floats(const Tensor& terms) {
  const Tensor sums = aten("aten::cumsum", "", terms.to(kFloat64), terms.dim() - 1, std::nullopt);
  return sums.to(terms.dtype()).padded({1, 0});
}

inline void running_sums(Text name, Device device, Integers terms, int64_t count, void* sums) {
  const auto sum_as = [&](auto number, Text kernel) {
    using Int = decltype(number);
    const auto* typed = static_cast<const Int*>(terms.data);
    run(kernel, device, ops::RunningSums<Int>{count, typed, static_cast<Int*>(sums), 1},
        {{"terms", name}});
  };
  terms.wide ? sum_as(int64_t(), "RunningSums<int64_t>")
             : sum_as(int32_t(), "RunningSums<int32_t>");
}

inline Tensor asynchronous_complete_cumsum(Tensor& t_in) {
  const Device device = t_in.device();
  dense("t_in", t_in, device, kAnyDims, kNumbers);
  const int64_t dims = t_in.dim(), count = t_in.numel();
  if (dims != 1 && dims != 2) fail("t_in must be 1-D or 2-D, but has shape {}", t_in.shape());
  if (!kIntegers.has(t_in.dtype())) return sums_of_floats(t_in);
  if (dims == 2) {
    const Tensor sums =
        aten("aten::cumsum", "", t_in.alias(), int64_t(1), std::nullopt).to(t_in.dtype());
    run("CheckSums", device, ops::CheckSums{count, t_in.integers(), sums.integers()},
        {{"terms", "t_in"}});
    return sums.padded({1, 0});
  }
  Tensor sums = t_in.new_empty({count + 1});
  running_sums("t_in", device, t_in.integers(), count, sums.data());
  return sums;
}

inline Tensor segment_sum_csr(int64_t batch_size, Tensor& csr_seg, Tensor& values) {
  const Device device = values.device();
  dense("values", values, device, kAnyDims, kNumbers);
  flat("csr_seg", csr_seg, device);
  offsets_vector("csr_seg", csr_seg, device);
  require(batch_size >= 0, "batch_size is {}, but cannot be negative", batch_size);
  const int64_t count = csr_seg.numel() - 1, size = values.numel();
  if (!count) return values.new_empty({0});
  const int64_t batches = batch_size ? size / batch_size : INT64_MAX;
  Tensor sums = values.new_empty({count});
  const auto sums_directly = [&](auto number, Text kernel) {
    using Int = decltype(number);
    const ops::DirectSums<Int> direct{
        count, batch_size, batches, csr_seg.integers(), values.data<Int>(), sums.data<Int>()};
    return !gpu::serves(device) && !attempt(kernel, device, direct).problem.check;
  };
  if (values.dtype() == kInt32 && sums_directly(int32_t(), "DirectSums<int32_t>")) return sums;
  if (values.dtype() == kInt64 && sums_directly(int64_t(), "DirectSums<int64_t>")) return sums;
  Tensor bounds = Tensor::empty({count + 1}, kInt64, device);
  run("CheckOffsets", device,
      ops::CheckOffsets{count + 1, csr_seg.integers(), batches, bounds.data<int64_t>()},
      {{"offsets", "csr_seg"}});
  bounds = aten("aten::mul", "Tensor", bounds.alias(), Tensor::of_words(&batch_size, 1, device));
  if (!kIntegers.has(values.dtype())) {
    const auto none = std::nullopt;
    return aten("aten::segment_reduce", "", values.flattened().to(kFloat64), Text("sum"), none,
                none, MaybeTensor(bounds.alias()), int64_t(0), /*unsafe=*/int64_t(1), none)
        .to(values.dtype());
  }
  const Scratch running(size + 1, device);
  running_sums("values", device, values.to(kInt64).integers(), size, running.words);
  run("SegmentSums", device,
      ops::SegmentSums{count, bounds.data<int64_t>(), running.words, sums.integers()});
  return sums;
}

inline Tensor offsets_range(Tensor& offsets, int64_t range_size) {
  const Device device = offsets.device();
  vector("offsets", offsets, device);
  const int64_t most = ops::largest(offsets.integers()), segments = offsets.numel();
  require(range_size >= 0 && range_size <= most, "range_size is {}, but must be from 0 to {}",
          range_size, most);
  const Scratch starts(segments, device);
  run("CheckOffsets", device,
      ops::CheckOffsets{segments, offsets.integers(), range_size, starts.words},
      {{"offsets", "offsets"}});
  Tensor result = offsets.new_empty({range_size});
  const int64_t chunk = gpu::serves(device) ? 4 : 1024;
  run("CountUp", device,
      ops::CountUp{divide_up(range_size, chunk), chunk, range_size, segments, starts.words, nullptr,
                   result.integers()});
  return result;
}

}  // namespace fj::host
