// Has the disk read a batch's rows together. A kernel would wait for one page at a time.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "common/embedding.h"

namespace fj::cpu {

// How often this thread has waited for a page from a disk.
inline int64_t waits_for_disk() {
  rusage usage;
#ifdef RUSAGE_THREAD
  return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_majflt;
#else
  return getrusage(RUSAGE_SELF, &usage) ? 0 : usage.ru_majflt;
#endif
}

inline int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return int64_t(now.tv_sec) * 1'000'000'000 + now.tv_nsec;
}

// The position after p in a sample of about one in `stride`. Even gaps could meet the same place in
// every bag.
inline int64_t next_sampled(int64_t p, int64_t stride) {
  return p + 1 + int64_t(uint64_t(uint32_t(p + 1) * 0x9e3779b9u) * (2 * stride - 1) >> 32);
}

// Reads a sample of `count` items, and if that had to wait, asks the disk for all of them.
// walk(stride, visit) calls visit(address, bytes) on about one item in `stride`.
template <class Walk>
void read_together(int64_t count, const Walk& walk) {
  // Asking for a page that is there costs about a hundredth of a wait, so it pays once one item in
  // a hundred is on the disk. A sample of this size tends to find that.
  constexpr int64_t kMostSamples = 128, kLeastCount = 4, kRemembered = 1024;
  if (count < kLeastCount) return;
  const int64_t stride = count / lesser(2 + count / 64, kMostSamples);
  const auto touch = [](const char* at, int64_t) { (void)*static_cast<const volatile char*>(at); };
  // A small call would notice two calls to the system, so it first asks the clock.
  constexpr int64_t kSmallCount = 4096, kShortestWait = 8000;
  if (count < kSmallCount) {
    const int64_t start = nanoseconds();
    walk(2 * stride, touch);
    if (nanoseconds() - start < kShortestWait) return;
  }
  const int64_t before = waits_for_disk();
  walk(stride, touch);
  if (waits_for_disk() == before) return;

  const uintptr_t page = sysconf(_SC_PAGESIZE);
  uintptr_t asked[kRemembered] = {};  // which spares popular rows most of their calls
  walk(1, [&](const char* at, int64_t bytes) {
    for (uintptr_t start = uintptr_t(at) & -page; start < uintptr_t(at) + bytes; start += page) {
      uintptr_t& last = asked[start / page % kRemembered];
      if (last != start) madvise(reinterpret_cast<void*>(last = start), page, MADV_WILLNEED);
    }
  });
}

// Reads the rows of the tables in files, and perhaps their states. The batch is not checked yet.
inline void read_rows_together(const Batch& batch, const Storage& storage, bool with_states) {
  const Items<Pooling::none> ids{batch};
  for (int column = 0; column <= (with_states ? kMaxStates : 0); ++column) {
    const auto for_each_feature = [&](const auto& visit) {
      for (int64_t f = 0; f < batch.feature_count; ++f) {
        const TableAddresses& table = storage.tables[batch.features[f].table];
        if (!table.file_row_bytes[column] || !batch.features[f].dim) continue;
        const int64_t begin = ids.first_of(f), end = ids.first_of(f + 1);
        if (0 <= begin && begin < end && end <= batch.id_count) visit(f, table, begin, end);
      }
    };
    int64_t count = 0;
    for_each_feature(
        [&](int64_t, const auto&, int64_t begin, int64_t end) { count += end - begin; });
    read_together(count, [&](int64_t stride, const auto& visit) {
      int64_t p = stride / 2;  // from the start of the next feature
      for_each_feature([&](int64_t f, const TableAddresses& table, int64_t begin, int64_t end) {
        const void* const rows = column ? table.states[column - 1] : table.weights;
        const int64_t bytes = table.file_row_bytes[column];
        for (p += begin; p < end; p = next_sampled(p, stride)) {
          const int64_t row = batch.ids[p];
          if (row < 0 || row >= batch.features[f].rows || row == batch.features[f].padding)
            continue;
          // Reading a row that is not filled would take a page of memory for its zeros.
          if (table.is_filled(row)) visit(static_cast<const char*>(rows) + row * bytes, bytes);
        }
        p -= end;
      });
    });
  }
}

}  // namespace fj::cpu
