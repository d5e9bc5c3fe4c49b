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

// Writes a copy in int64.
inline void check_offsets(Text name, const Tensor& offsets, int64_t most, int64_t* safe) {
  run("CheckOffsets", offsets.device(),
      ops::CheckOffsets{offsets.numel(), offsets.integers(), most, safe}, {{"offsets", name}});
}

inline Tensor segment_sum_csr(int64_t batch_size, Tensor& csr_seg, Tensor& values) {
  const Device device = values.device();
  dense("values", values, device, kAnyDims, kNumbers);
  flat("csr_seg", csr_seg, device);
  offsets_vector("csr_seg", csr_seg, device);
  require(batch_size >= 0, "batch_size is {}, but cannot be negative", batch_size);
  const int64_t count = csr_seg.numel() - 1, size = values.numel();
  if (!count) return values.new_empty({0});
  Tensor bounds = Tensor::empty({count + 1}, kInt64, device);
  check_offsets("csr_seg", csr_seg, batch_size ? size / batch_size : INT64_MAX,
                bounds.data<int64_t>());
  if (device == kCpu) {
    for (int64_t i = 0, *each = bounds.data<int64_t>(); i <= count; ++i) each[i] *= batch_size;
  } else {
    bounds = aten("aten::mul", "Tensor", bounds.alias(), Tensor::of_words(&batch_size, 1, device));
  }
  if (!kIntegers.has(values.dtype())) {
    const auto none = std::nullopt;
    return aten("aten::segment_reduce", "", values.flattened().to(kFloat64), Text("sum"), none,
                none, MaybeTensor(bounds.alias()), int64_t(0), /*unsafe=*/int64_t(1), none)
        .to(values.dtype());
  }
  Tensor sums = values.new_empty({count});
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
  check_offsets("offsets", offsets, range_size, starts.words);
  Tensor result = offsets.new_empty({range_size});
  const int64_t chunk = gpu::serves(device) ? 4 : 1024;
  run("CountUp", device,
      ops::CountUp{divide_up(range_size, chunk), chunk, range_size, segments, starts.words, nullptr,
                   result.integers()});
  return result;
}

}  // namespace fj::host
