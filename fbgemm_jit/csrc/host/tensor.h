// torch's tensors, through the C functions of its stable ABI. Its C++ wrappers would allocate twice
// as often, and they leak each string that an operator takes.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/stable/c/shim.h>

#include <utility>

#include "common/call.h"
#include "host/errors.h"
#include "host/huge_pages.h"

// Since torch 2.13.
extern "C" __attribute__((weak)) const char* torch_exception_get_what_without_backtrace();

namespace fj::host {

inline void succeed(AOTITorchError status) {
  const auto cause = torch_exception_get_what_without_backtrace;
  if (status) fail("{}", cause ? cause() : "torch refused a call, and has logged why");
}

// Gives what such a function writes through its last argument.
template <class Result, class... Parameters, class... Arguments>
Result ask(AOTITorchError (*function)(Parameters...), Arguments... arguments) {
  Result result{};
  return succeed(function(arguments..., &result)), result;
}

struct Dtype {
  int32_t code;

  bool operator==(Dtype other) const { return code == other.code; }
  bool operator!=(Dtype other) const { return code != other.code; }
  int64_t size() const { return aoti_torch_dtype_element_size(code); }
};

#define FJ_DTYPE(name) \
  Dtype { aoti_torch_dtype_##name() }
inline const Dtype kInt32 = FJ_DTYPE(int32), kInt64 = FJ_DTYPE(int64), kUint8 = FJ_DTYPE(uint8);
inline const Dtype kFloat32 = FJ_DTYPE(float32), kFloat64 = FJ_DTYPE(float64);
#define FJ_NAMED(name) {FJ_DTYPE(name), "torch." #name}
inline const std::pair<Dtype, Text> kDtypeNames[] = {
    FJ_NAMED(int8),      FJ_NAMED(int16),      FJ_NAMED(int32),         FJ_NAMED(int64),
    FJ_NAMED(uint8),     FJ_NAMED(uint16),     FJ_NAMED(uint32),        FJ_NAMED(uint64),
    FJ_NAMED(float16),   FJ_NAMED(bfloat16),   FJ_NAMED(float32),       FJ_NAMED(float64),
    FJ_NAMED(complex64), FJ_NAMED(complex128), FJ_NAMED(float8_e4m3fn), FJ_NAMED(float8_e5m2),
    FJ_NAMED(bool)};

inline std::string spelled(Dtype dtype) {
  for (const auto& [known, name] : kDtypeNames) {
    if (known == dtype) return std::string(name);
  }
  return "of torch's dtype number " + spelled(dtype.code);
}

inline Dtype dtype_named(Text name) {
  for (const auto& [dtype, known] : kDtypeNames) {
    if (known == name) return dtype;
  }
  fail("there is no dtype {}", name);
}

inline bool is_floating(Dtype dtype) {
  return dtype == kFloat32 || spelled(dtype).find("float") != Text::npos;
}

struct Device {
  int32_t type, index;

  bool operator==(Device other) const { return type == other.type && index == other.index; }
  bool operator!=(Device other) const { return !(*this == other); }
};

inline const Device kCpu{aoti_torch_device_type_cpu(), -1};

inline std::string spelled(Device device) {
  if (device.type == aoti_torch_device_type_cuda()) return "cuda:" + spelled(device.index);
  return device.type == kCpu.type ? "cpu" : "torch's device type " + spelled(device.type);
}

// Owns one reference. It is false if it stands for None.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept : handle_(other.release()) {}
  Tensor& operator=(Tensor other) { return std::swap(handle_, other.handle_), *this; }
  ~Tensor() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }

  template <class... Parameters, class... Arguments>
  static Tensor made_by(AOTITorchError (*function)(Parameters...), Arguments... arguments) {
    return Tensor(ask<AtenTensorHandle>(function, arguments...));
  }

  static Tensor empty(const int64_t* sizes, int64_t dims, Dtype dtype, Device device) {
    int64_t few[4], bytes = dtype.size();
    Shape many(dims > 4 ? dims : 0);
    int64_t* strides = dims > 4 ? many.data() : few;
    for (int64_t axis = dims, stride = 1; axis--; stride *= greater(sizes[axis], 1)) {
      if (sizes[axis] < 0 || __builtin_mul_overflow(bytes, greater(sizes[axis], 1), &bytes)) {
        fail("the size of a result of shape {} overflows", Shape(sizes, sizes + dims));
      }
      strides[axis] = stride;
    }
    Tensor tensor = made_by(aoti_torch_empty_strided, dims, sizes, strides, dtype.code, device.type,
                            device.index);
    if (bytes > kHugePage && device == kCpu) advise_huge_pages(tensor.data(), tensor.bytes());
    return tensor;
  }

  static Tensor empty(std::initializer_list<int64_t> shape, Dtype dtype, Device device) {
    return empty(shape.begin(), shape.size(), dtype, device);
  }

  static Tensor of_words(const int64_t* words, int64_t count, Device device) {
    Tensor tensor = empty({count}, kInt64, kCpu);
    if (count) memcpy(tensor.data(), words, 8 * count);
    return tensor.to(device);
  }

  explicit operator bool() const { return handle_; }
  AtenTensorHandle get() const { return handle_; }
  AtenTensorHandle release() { return std::exchange(handle_, nullptr); }
  Tensor alias() const { return made_by(aoti_torch_new_tensor_handle, handle_); }

  int64_t dim() const { return ask<int64_t>(aoti_torch_get_dim, handle_); }
  int64_t numel() const { return ask<int64_t>(aoti_torch_get_numel, handle_); }
  int64_t bytes() const { return numel() * dtype().size(); }
  const int64_t* sizes() const { return ask<int64_t*>(aoti_torch_get_sizes, handle_); }
  const int64_t* strides() const { return ask<int64_t*>(aoti_torch_get_strides, handle_); }
  Shape shape() const { return {sizes(), sizes() + dim()}; }
  Dtype dtype() const { return {ask<int32_t>(aoti_torch_get_dtype, handle_)}; }
  bool is_contiguous() const { return ask<bool>(aoti_torch_is_contiguous, handle_); }

  Device device() const {
    const int32_t type = ask<int32_t>(aoti_torch_get_device_type, handle_);
    if (type == kCpu.type) return kCpu;
    return {type, ask<int32_t>(aoti_torch_get_device_index, handle_)};
  }

  template <class T = char>
  T* data() const {
    return handle_ ? static_cast<T*>(ask<void*>(aoti_torch_get_data_ptr, handle_)) : nullptr;
  }

  Integers integers() const { return {data(), handle_ && dtype() == kInt64}; }

  Tensor new_empty(const Shape& shape) const {
    return empty(shape.data(), shape.size(), dtype(), device());
  }

  Tensor new_empty(std::initializer_list<int64_t> shape) const {
    return empty(shape, dtype(), device());
  }

  // With so many rows like its own.
  Tensor new_rows(int64_t count) const {
    if (dim() == 1) return new_empty({count});
    Shape result = shape();
    return result[0] = count, new_empty(result);
  }

  void copy_from(const Tensor& source) const {
    succeed(aoti_torch_copy_(handle_, source.handle_, false));
  }

  // It is contiguous, and a copy only if it has to be.
  Tensor to(Device where, Dtype kind) const {
    if (where == device() && kind == dtype() && is_contiguous()) return alias();
    Tensor copy = empty(sizes(), dim(), kind, where);
    return copy.copy_from(*this), std::move(copy);
  }

  Tensor to(Device where) const { return to(where, dtype()); }
  Tensor to(Dtype kind) const { return to(device(), kind); }

  Tensor narrow(int64_t axis, int64_t first, int64_t count) const {
    return made_by(aoti_torch_aten_narrow, handle_, axis, first, count);
  }

  // Of a contiguous tensor.
  Tensor flattened() const {
    const int64_t size = numel(), stride = 1;
    return made_by(aoti_torch__reinterpret_tensor, handle_, 1, &size, &stride, 0);
  }

  // Adds zeros, as `torch.constant_pad_nd` does.
  Tensor padded(std::initializer_list<int64_t> counts) const {
    return made_by(aoti_torch_aten_pad, handle_, counts.begin(), int64_t(counts.size()), "constant",
                   nullptr);
  }

 private:
  AtenTensorHandle handle_ = nullptr;
};

}  // namespace fj::host
