// Passes arguments and results between torch's dispatcher and plain C++ functions.
#pragma once

#include <memory>
#include <optional>
#include <tuple>

#include "host/tensor.h"

namespace fj::host {

using std::optional;
using Tensors = std::vector<Tensor>;
// A `Tensor?` of a schema.
struct MaybeTensor : Tensor {
  MaybeTensor(Tensor tensor = {}) : Tensor(std::move(tensor)) {}
};

// A `str` of a schema.
struct String {
  struct Delete {
    void operator()(StringHandle handle) const { torch_delete_string(handle); }
  };
  std::unique_ptr<StringOpaque, Delete> handle;

  Text text() const {
    return {ask<const char*>(torch_string_c_str, handle.get()),
            ask<size_t>(torch_string_length, handle.get())};
  }
};

// Each `take` becomes the owner of what the value refers to.
inline void take(StableIValue value, int64_t& number) { number = value; }
inline void take(StableIValue value, double& number) { number = bit_cast<double>(value); }
inline void take(StableIValue value, bool& flag) { flag = value & 0xff; }
inline void take(StableIValue value, Tensor& tensor) { tensor = Tensor(AtenTensorHandle(value)); }
inline void take(StableIValue value, String& string) { string.handle.reset(StringHandle(value)); }

inline void take(StableIValue value, Device& device) {
  device = int32_t(value >> 32) == kCpu.type ? kCpu : Device{int32_t(value >> 32), int32_t(value)};
}

template <class T>
void take(StableIValue value, std::vector<T>& items) {
  const auto list = StableListHandle(value);
  items.resize(ask<size_t>(torch_list_size, list));
  for (size_t i = 0; i < items.size(); ++i) {
    take(ask<StableIValue>(torch_list_get_item, list, i), items[i]);
  }
  torch_delete_list(list);
}

inline StableIValue unboxed(StableIValue value) {
  return *std::unique_ptr<StableIValue>(reinterpret_cast<StableIValue*>(value));
}

template <class T>
void take(StableIValue value, optional<T>& item) {
  if (value) take(unboxed(value), item.emplace());
}

inline void take(StableIValue value, MaybeTensor& tensor) {
  if (value) take(unboxed(value), static_cast<Tensor&>(tensor));
}

// And each `give` hands it over.
inline StableIValue give(int64_t number) { return number; }
inline StableIValue give(std::nullopt_t) { return 0; }
inline StableIValue give(Tensor tensor) { return StableIValue(tensor.release()); }

inline StableIValue give(Text text) {
  return StableIValue(ask<StringHandle>(torch_new_string_handle, text.data(), text.size()));
}

inline StableIValue give(MaybeTensor tensor) {
  return tensor ? StableIValue(new StableIValue(give(Tensor(tensor.release())))) : 0;
}

inline StableIValue give(Tensors tensors) {
  const auto list = ask<StableListHandle>(torch_new_list_reserve_size, tensors.size());
  for (Tensor& tensor : tensors) torch_list_push_back(list, give(std::move(tensor)));
  return StableIValue(list);
}

template <class Result>
void give_results(StableIValue* stack, Result result) {
  *stack = give(std::move(result));
}

template <class... Results>
void give_results(StableIValue* stack, std::tuple<Results...> results) {
  std::apply([&](Results&... each) { ((*stack++ = give(std::move(each))), ...); }, results);
}

template <class Result, class... Parameters>
void call(Result (*function)(Parameters...), StableIValue* stack, uint64_t count) {
  require(count == sizeof...(Parameters), "the library and this operator's schema differ");
  std::tuple<std::decay_t<Parameters>...> arguments;
  auto call_with = [&, next = stack](auto&... each) mutable {
    (take(*next++, each), ...);
    give_results(stack, function(each...));
  };
  std::apply(call_with, arguments);
}

// The form in which torch calls an operator.
template <auto kFunction>
void boxed(StableIValue* stack, uint64_t count, uint64_t) {
  call(kFunction, stack, count);
}

// Calls one of torch's operators that gives a tensor, with all of its arguments.
template <class... Arguments>
Tensor aten(const char* name, const char* overload, Arguments... arguments) {
  StableIValue stack[] = {give(std::move(arguments))...};
  succeed(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION));
  return Tensor(AtenTensorHandle(stack[0]));
}

}  // namespace fj::host
