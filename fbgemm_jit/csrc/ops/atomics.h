// Atomic operations on integers, for either device. They order no other access.
#pragma once

#include "common/call.h"

namespace fj::ops::atomic {

FJ_INLINE int64_t load(const int64_t* at) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile int64_t*>(at);
#else
  return __atomic_load_n(at, __ATOMIC_RELAXED);
#endif
}

// This and the following give what was there before.
FJ_INLINE int64_t replace(int64_t* at, int64_t expected, int64_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(reinterpret_cast<unsigned long long*>(at), expected, value);
#else
  __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

FJ_INLINE uint32_t replace(uint32_t* at, uint32_t expected, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(at, expected, value);
#else
  __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

template <class T>
FJ_INLINE T raise(T* at, T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    return atomicMax(reinterpret_cast<long long*>(at), static_cast<long long>(value));
  } else {
    return atomicMax(at, value);
  }
#else
  T old = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (old < value &&
         !__atomic_compare_exchange_n(at, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
#endif
}

template <class T>
FJ_INLINE T add(T* at, T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(at), value);
  } else {
    return atomicAdd(at, value);
  }
#else
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
#endif
}

template <class T>
FJ_INLINE T* element(Integers array, int64_t i) {
  return static_cast<T*>(const_cast<void*>(array.data)) + i;
}

FJ_INLINE int64_t raise(Integers array, int64_t i, int64_t value) {
  return array.wide ? raise(element<int64_t>(array, i), value)
                    : raise(element<int32_t>(array, i), int32_t(value));
}

FJ_INLINE int64_t add(Integers array, int64_t i, int64_t value) {
  return array.wide ? add(element<int64_t>(array, i), value)
                    : add(element<int32_t>(array, i), int32_t(value));
}

}  // namespace fj::ops::atomic
