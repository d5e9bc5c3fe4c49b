// Touches the cache lines of some rows and does nothing else: no offsets, checks, sorting or
// output. ROW_BYTES is a constant, since a loop over a row's lines is far slower unless unrolled.
#include "cpu/simd.h"
#include "cpu/team.h"

using namespace fj;
using namespace fj::cpu;

static_assert(ROW_BYTES % kCacheLine == 0);

// With `writes`, each line is stored again as it was. The result keeps the loads from being
// dropped.
FJ_EXPORT uint32_t touch(const Team* team, const uintptr_t* rows, int64_t count, int64_t ahead,
                         int64_t writes) {
  uint32_t result = 0;
  team->for_work(64 * count)
      .split(count, [&, rows, count, ahead, writes](int64_t i, int64_t end, int64_t) {
        Words seen{};
        for (; i < end; ++i) {
          Words* const row = reinterpret_cast<Words*>(rows[i]);
          prefetch<Level::second>(rows[lesser(i + ahead, count - 1)], ROW_BYTES);
          if (writes) prefetch<Level::first>(rows[lesser(i + 2, count - 1)], ROW_BYTES);
          FJ_UNROLL
          for (size_t at = 0; at < ROW_BYTES / sizeof(Words); ++at) {
            const Words words = row[at];
            seen ^= words;
            if (writes) static_cast<volatile Words*>(row)[at] = words;
          }
        }
        for (int lane = 0; lane < kLanes; ++lane)
          __atomic_fetch_xor(&result, seen[lane], __ATOMIC_RELAXED);
      });
  return result;
}
