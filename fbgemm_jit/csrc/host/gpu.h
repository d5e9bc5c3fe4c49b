// What the library asks of a GPU. It finds these functions when it first needs them, so that one
// library serves machines with and without CUDA.
#pragma once

#include <dlfcn.h>

#include "host/tensor.h"

namespace fj::host::gpu {

template <class... Parameters>
int (*find(const char* library, const char* name))(Parameters...) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* function = handle ? dlsym(handle, name) : nullptr;
  require(function, "a tensor is on a GPU, but the process has no {} with {}", library, name);
  return reinterpret_cast<int (*)(Parameters...)>(function);
}

inline bool serves(Device device) { return device != kCpu; }
inline int ordinal(Device device) { return device.index; }

// Such as 86 for sm_86.
inline int capability(Device device) {
  constexpr int kMajor = 75, kMinor = 76;
  static const auto get = find<int*, int>("libcuda.so.1", "cuDeviceGet");
  static const auto attribute = find<int*, int, int>("libcuda.so.1", "cuDeviceGetAttribute");
  int handle = 0, major = 0, minor = 0;
  const bool failed = get(&handle, device.index) || attribute(&major, kMajor, handle) ||
                      attribute(&minor, kMinor, handle);
  require(!failed, "the driver does not tell what kind of GPU {} is", device);
  return 10 * major + minor;
}

inline void* current_stream(Device device) {
  static const auto get =
      find<int32_t, void**>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  return ask<void*>(get, device.index);
}

inline void wait(Device device, void* stream) {
  static const auto wait =
      find<void*, int32_t>("libtorch_cuda.so", "torch_cuda_stream_synchronize");
  succeed(wait(stream, device.index));
}

// Words that both the host and any GPU can address.
inline Tensor host_visible(int64_t count) {
  const int64_t stride = 1;
  return Tensor::made_by(aoti_torch_empty_strided_pinned, 1, &count, &stride, kInt64.code,
                         kCpu.type, kCpu.index);
}

// Selects the device, and restores the caller's choice afterwards.
class MadeCurrent {
 public:
  explicit MadeCurrent(Device device)
      : guard_(ask<DeviceGuardHandle>(aoti_torch_create_device_guard, device.index)) {}
  MadeCurrent(const MadeCurrent&) = delete;
  ~MadeCurrent() { aoti_torch_delete_device_guard(guard_); }

 private:
  DeviceGuardHandle guard_;
};

}  // namespace fj::host::gpu
