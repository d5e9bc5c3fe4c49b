// Touches the given rows and does nothing else: no offsets, checks, sorting or output.
#include "cpu/columns.h"
#include "cpu/team.h"

using namespace fj;
using namespace fj::cpu;

// `rows` has the address of each. Their width is WIDTH floats.
FJ_EXPORT float touch(const Team* team, float* const* rows, int64_t count, int64_t ahead,
                      int64_t writes) {
  float totals[Team::kMaxSize * kLanes] = {};
  team->for_work(count * WIDTH).split(count, [&](int64_t begin, int64_t end, int64_t worker) {
    Floats sums[divide_up(WIDTH, kLanes)] = {};
    for (int64_t i = begin; i < end; ++i) {
      prefetch(uintptr_t(rows[lesser(i + ahead, count - 1)]), WIDTH * sizeof(float));
      float* const row = rows[i];
      for_each_slice<WIDTH>(WIDTH, [&](Slice at) {
        const Floats value = load<float32>(row + at.column, at.count);
        sums[at.column / kLanes] += value;
        if (writes) store<float32>(row + at.column, -value, at.count);
      });
    }
    for (const Floats& sum : sums) totals[worker * kLanes] += fold_lanes<rule_math::Sum>(sum);
  });
  float total = 0;
  for (const float part : totals) total += part;
  return total;
}
