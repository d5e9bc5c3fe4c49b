// Launches kernels on torch's stream, and reports their faults without making the host wait.
#pragma once

#include <cuda_runtime.h>

#include "common/embedding.h"

#define FJ_DEVICE __device__ __forceinline__
#define FJ_KERNEL __global__ __launch_bounds__(kBlock, 4)
#define FJ_UNROLL _Pragma("unroll")
#define FJ_NO_UNROLL _Pragma("unroll 1")

namespace fj::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 128;

// In host memory that the device can write. The host watches `status`, which is written last.
struct Report {
  int64_t status;
  Fault fault;
};

struct Occurrence;

// Starts as zeros, and is followed by room for the rule's values for this step.
struct Control {
  int64_t step;  // before this update
  int32_t failed;

  template <class Rule>
  FJ_DEVICE typename Rule::Step& step_values() {
    return *reinterpret_cast<typename Rule::Step*>(this + 1);
  }
};

// The working memory of an update. embedding/cuda.py allocates it, and sorts between the stages.
struct Scratch {
  int64_t is_sorted;
  Integers keys;         // each id's row among the rows of all tables
  const int64_t* order;  // where each sorted key came from
  Occurrence* listed;
  Occurrence* sorted;
  float* partial_sums;
  Control* control;
};

struct Runtime {
  cudaStream_t stream;
  int64_t device;
  int32_t* report_is_taken;
  Report* report;
  int64_t total_dim;
  const FeatureStart* host_starts;  // what batch.starts is to hold
  Scratch scratch;
};

using Call = fj::Call<Runtime>;

FJ_DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }

// The whole grid shares this check, so each thread knows only of its own part.
FJ_DEVICE bool sees_bad_offset(const Batch& batch) {
  bool bad = false;
  for (int64_t i = thread_index(); i <= batch.bag_count; i += int64_t(gridDim.x) * kBlock) {
    bad |= batch.is_bad_offset(i);
  }
  return bad;
}

FJ_DEVICE bool rows_are_stale(const Call& call) {
  return call.lookup_step && *call.lookup_step != *call.storage.step;
}

// Until the host has read a report, later faults make none.
FJ_DEVICE void report_fault(const Call& call) {
  if (atomicExch(call.runtime.report_is_taken, 1)) return;
  Report& report = *call.runtime.report;
  const Status status =
      rows_are_stale(call) ? kStaleRows : describe_fault(call.batch, report.fault);
  __threadfence_system();
  *static_cast<volatile int64_t*>(&report.status) = status;
}

// Kernel arguments carry these to the device, so that a CUDA graph keeps its own copy.
struct SomeStarts {
  static constexpr int64_t kCount = kBlock;
  FeatureStart values[kCount];
};

static FJ_KERNEL void copy_starts(const __grid_constant__ SomeStarts from, FeatureStart* to,
                                  int64_t count) {
  if (threadIdx.x < count) to[threadIdx.x] = from.values[threadIdx.x];
}

// Launches until one launch fails.
class Launcher {
 public:
  explicit Launcher(const Call& call)
      : call_(call), error_(cudaSetDevice(int(call.runtime.device))) {}

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t threads, const Arguments&... arguments) {
    if (error_ != cudaSuccess) return;
    cudaLaunchConfig_t config{};
    // Too large a grid has to be refused, not to wrap around.
    config.gridDim = dim3(unsigned(lesser(greater(divide_up(threads, kBlock), 1), UINT32_MAX)));
    config.blockDim = dim3(kBlock);
    config.stream = call_.runtime.stream;
    error_ = cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  void send_starts() {
    const int64_t total = call_.batch.starts ? call_.batch.feature_count + 1 : 0;
    for (int64_t first = 0; first < total; first += SomeStarts::kCount) {
      const int64_t count = lesser(SomeStarts::kCount, total - first);
      SomeStarts some{};
      memcpy(some.values, call_.runtime.host_starts + first, count * sizeof(FeatureStart));
      launch(copy_starts, count, some, const_cast<FeatureStart*>(call_.batch.starts) + first,
             count);
    }
  }

  Status finish(Fault& fault) const {
    if (error_ == cudaSuccess) return kOk;
    fault.value = intptr_t(cudaGetErrorString(error_));
    return kDeviceError;
  }

 private:
  const Call& call_;
  cudaError_t error_;
};

}  // namespace fj::cuda
