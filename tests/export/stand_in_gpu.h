// Takes the place of csrc/host/gpu.h, so that a library sends CPU tensors to its CUDA kernels.
#pragma once

#include <dlfcn.h>

#include "host/tensor.h"

namespace fj::host::gpu {

inline bool serves(Device) { return true; }
inline int ordinal(Device) { return 0; }
inline int capability(Device) { return 86; }
inline void* current_stream(Device) { return dlsym(RTLD_DEFAULT, "stand_in_stream"); }
inline void wait(Device, void*) {}
inline Tensor host_visible(int64_t count) { return Tensor::empty({count}, kInt64, kCpu); }

struct MadeCurrent {
  explicit MadeCurrent(Device) {}
};

}  // namespace fj::host::gpu
