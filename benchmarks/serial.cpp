// Stands in for torch's threads: runs a team's work on the calling thread, and adds up its time.
#include <chrono>

#include "common/platform.h"

static double shared_seconds = 0;

FJ_EXPORT int32_t run_alone(int64_t begin, int64_t end, int64_t,
                            void (*body)(int64_t, int64_t, void*), void* job) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  body(begin, end, job);
  shared_seconds += std::chrono::duration<double>(Clock::now() - start).count();
  return 0;
}

FJ_EXPORT double seconds_so_far() { return shared_seconds; }
