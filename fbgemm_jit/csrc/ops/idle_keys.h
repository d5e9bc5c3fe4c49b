// Counts a step of a keyed table, and frees the rows that have been idle for too long. It scans
// only the blocks of rows whose bound says that one of them may have been.
#pragma once

#include "common/operator.h"
#include "keyed/table.h"

namespace fj::ops {

struct EvictIdle {
  int64_t count;  // of blocks
  const keyed::Table* table;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }

  FJ_INLINE uint32_t idle_since(uint32_t step) const {
    return uint32_t(table->progress->step) - step;
  }
  FJ_INLINE bool is_due(uint32_t step) const { return idle_since(step) >= table->max_idle_steps; }

  FJ_INLINE int64_t end_of(int64_t block) const {
    return lesser((block + 1) * keyed::kIdleBlock, table->progress->used);
  }

  FJ_INLINE int64_t term(int64_t block) const {
    if (!is_due(table->oldest[block])) return 0;
    int64_t idle = 0;
    for (int64_t row = block * keyed::kIdleBlock, end = end_of(block); row < end; ++row) {
      idle += (table->status[row] != keyed::kFree) & is_due(table->steps[row]);
    }
    return idle;
  }

  FJ_INLINE Problem put(int64_t block, int64_t before, int64_t) const {
    if (!is_due(table->oldest[block])) return {};
    int64_t longest = 0;
    for (int64_t row = block * keyed::kIdleBlock, end = end_of(block); row < end; ++row) {
      if (table->status[row] == keyed::kFree) continue;
      if (is_due(table->steps[row])) {
        table->release(row);
        table->free_rows[table->progress->free_count + before++] = uint32_t(row);
      } else {
        longest = greater(longest, idle_since(table->steps[row]));
      }
    }
    table->oldest[block] = uint32_t(table->progress->step - longest);
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const {
    keyed::Progress& progress = *table->progress;
    progress.free_count += total, progress.evictions += total, ++progress.step;
    return {};
  }
};

}  // namespace fj::ops
