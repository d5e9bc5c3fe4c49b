// Divides a block of scratch memory, so that one piece of code both sizes it and lays it out.
#pragma once

#include "cpu/simd.h"

namespace fj::cpu {

// Hands out a block's parts, each on cache lines of its own. Without a block, it only counts.
struct Arena {
  char* block = nullptr;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* const part = reinterpret_cast<T*>(uintptr_t(block) + used);
    used += round_up(count * sizeof(T), kCacheLine);
    return part;
  }
};

}  // namespace fj::cpu
