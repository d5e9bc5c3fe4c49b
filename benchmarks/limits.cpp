// Touches the cache lines of some rows and does nothing else: no offsets, checks, sorting or
// output.
#include "cpu/simd.h"
#include "cpu/team.h"

using namespace fj;
using namespace fj::cpu;

struct Row {
  uintptr_t begin, end;

  uintptr_t first_line() const { return begin & -kCacheLine; }

  template <Level kInto>
  FJ_INLINE void fetch() const {
    for (uintptr_t at = first_line(); at < end; at += kCacheLine) prefetch<kInto>(at, 1);
  }
};

// With `writes`, each line is stored again as it was. The result keeps the loads from being
// dropped.
FJ_EXPORT uint32_t touch(const Team* team, const Row* rows, int64_t count, int64_t ahead,
                         int64_t writes) {
  uint32_t result = 0;
  team->for_work(64 * count)
      .split(count, [&, rows, count, ahead, writes](int64_t i, int64_t end, int64_t) {
        Words seen{};
        for (; i < end; ++i) {
          const Row row = rows[i];
          rows[lesser(i + ahead, count - 1)].fetch<Level::second>();
          if (writes) rows[lesser(i + 2, count - 1)].fetch<Level::first>();
          for (uintptr_t at = row.first_line(); at < row.end; at += sizeof(Words)) {
            const Words words = *reinterpret_cast<Words*>(at);
            seen ^= words;
            if (writes) *reinterpret_cast<volatile Words*>(at) = words;
          }
        }
        for (int lane = 0; lane < kLanes; ++lane)
          __atomic_fetch_xor(&result, seen[lane], __ATOMIC_RELAXED);
      });
  return result;
}
