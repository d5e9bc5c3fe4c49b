// Sends the host's numbers in a kernel's arguments: nothing waits, and a CUDA graph keeps a copy.
#pragma once

#include "common/operator.h"

namespace fj::ops {

// For `map`.
struct Parcel {
  static constexpr int64_t kCapacity = 256;
  int64_t count;
  Integers target;
  int64_t first, values[kCapacity];

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    return target.set(first + i, values[i]), Problem{};
  }
};

struct Upload {
  int64_t count;
  const void* values;  // int64_t, in the host's memory
  Integers target;

  template <class Steps>
  void operator()(Steps& steps) const {
    for (int64_t first = 0; first < count; first += Parcel::kCapacity) {
      Parcel parcel{lesser(Parcel::kCapacity, count - first), target, first, {}};
      memcpy(parcel.values, static_cast<const char*>(values) + 8 * first, 8 * parcel.count);
      steps.map(parcel);
    }
  }
};

}  // namespace fj::ops
