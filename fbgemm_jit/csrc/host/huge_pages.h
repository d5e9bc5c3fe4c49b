// Asks for huge pages, as runtime/memory.py does. This is advice, so a refusal is no error.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "common/hashmap.h"

namespace fj::host {

constexpr int64_t kHugePage = 2 << 20;

inline void advise_huge_pages(void* data, int64_t bytes, int advice = MADV_HUGEPAGE) {
  const int64_t skipped = -uintptr_t(data) % kHugePage;
  if (bytes < 2 * kHugePage) return;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) & -kHugePage, advice);
}

// libtorch loads tables into small pages, in which each random row misses the TLB. Their first
// lookup merges those pages, which takes as long as a copy.
inline void merge_pages_once(void* data, int64_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, since Linux 6.1
  constexpr uint64_t kSlots = 4096, kProbes = 16;
  static std::atomic<uint64_t> merged[kSlots];
  if (bytes < 2 * kHugePage) return;
  // A model that is loaded later may have the same address, but hardly the same first row.
  uint64_t first;
  memcpy(&first, data, sizeof first);
  const uint64_t key = murmur_finalize(murmur_finalize(first) ^ uint64_t(data));
  for (uint64_t probe = 0; probe < kProbes; ++probe) {
    std::atomic<uint64_t>& slot = merged[(key + probe) % kSlots];
    if (uint64_t none = 0; slot == 0 && slot.compare_exchange_strong(none, key)) {
      return advise_huge_pages(data, bytes), advise_huge_pages(data, bytes, kCollapse);
    }
    if (slot == key) return;
  }
}

}  // namespace fj::host
