// The checks of ops/checks.py, in its words. Each leaves its tensor fit for a kernel.
#pragma once

#include "host/tensor.h"

namespace fj::host {

constexpr int64_t kAnyDims = -1;

struct Dtypes {
  // For messages.
  Text names;
  std::vector<Dtype> each;

  bool has(Dtype dtype) const {
    for (const Dtype known : each) {
      if (known == dtype) return true;
    }
    return each.empty();
  }
};

inline const Dtypes kAnyDtype, kIntegers{"torch.int32 or torch.int64", {kInt32, kInt64}};
inline const Dtypes kNumbers{
    "torch.int32 or torch.int64 or torch.float32 or torch.float16 or torch.bfloat16 or "
    "torch.float64",
    {kInt32, kInt64, kFloat32, FJ_DTYPE(float16), FJ_DTYPE(bfloat16), kFloat64}};

// Storage can be freed or shrunk under a tensor, and then even torch's own reads crash.
inline void check_storage(Text name, const Tensor& tensor) {
  if (!tensor.numel()) return;
  int64_t end = ask<int64_t>(aoti_torch_get_storage_offset, tensor.get()) + 1;
  const int64_t *sizes = tensor.sizes(), *strides = tensor.strides();
  for (int64_t axis = tensor.dim(); axis--;) end += (sizes[axis] - 1) * strides[axis];
  const int64_t room = ask<int64_t>(aoti_torch_get_storage_size, tensor.get());
  require(end * tensor.dtype().size() <= room && tensor.data(),
          "the storage of {} has been freed, or is too small for its shape", name);
}

// export/lists.py refuses such a script, if export_library is given it.
inline void check_not_emptied(Text name, const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    require(ask<bool>(aoti_torch_is_defined, tensor.get()),
            "torch emptied the list {} when an earlier operator took it; pass a copy, as in "
            "list(tensors), and do not call torch.jit.freeze before saving",
            name);
  }
}

inline void make_contiguous(Text name, Tensor& tensor) {
  check_storage(name, tensor);
  if (!tensor.is_contiguous()) tensor = tensor.to(tensor.device());
}

inline void dense(Text name, Tensor& tensor, Device device, int64_t dims = kAnyDims,
                  const Dtypes& dtypes = kAnyDtype) {
  if (dims != kAnyDims && tensor.dim() != dims) {
    fail("{} must be {}-D, but has shape {}", name, dims, tensor.shape());
  }
  const Dtype dtype = tensor.dtype();
  require(dtypes.has(dtype), "{} must be {}, but is {}", name, dtypes.names, dtype);
  if (const Device given = tensor.device(); given != device) {
    require(!tensor.numel(), "{} is on {}, but must be on {}", name, given, device);
    tensor = tensor.to(device);
  }
  make_contiguous(name, tensor);
}

inline void vector(Text name, Tensor& tensor, Device device) {
  dense(name, tensor, device, 1, kIntegers);
}

// For an argument that FBGEMM reads element by element, whatever its shape.
inline void flat(Text name, Tensor& tensor, Device device) {
  dense(name, tensor, device, kAnyDims, kIntegers);
  if (tensor.dim() != 1) tensor = tensor.flattened();
}

inline void offsets_vector(Text name, Tensor& tensor, Device device) {
  vector(name, tensor, device);
  require(tensor.numel(), "{} has 0 entries, but needs at least 1", name);
}

inline void rows(Text name, Tensor& tensor, Device device) {
  require(tensor.dim(), "{} must have at least 1 dimension, but has 0", name);
  dense(name, tensor, device);
}

inline void check_length(Text name, const Tensor& tensor, int64_t length, Text reason) {
  const int64_t size = tensor.sizes()[0];
  require(size == length, "{} has {} entries, but needs {}: {}", name, size, length, reason);
}

}  // namespace fj::host
