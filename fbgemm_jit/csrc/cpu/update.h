// The backward pass: checks the whole batch, then shares the tables out among threads.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "cpu/table_update.h"

namespace fj::cpu {

// Keeps what `State.largest` reads up to date.
template <class Rule>
void refresh_largest(const Call& call) {
  if constexpr (Rule::kLargestOf >= 0) {
    const Storage& storage = call.storage;
    if (!Rule::is_refresh_due(storage.hyperparameters + 1, double(*storage.step + 1))) return;
    const Team team = call.runtime.for_work(call.batch.total_rows);
    float largest[Team::kMaxSize];
    for (int64_t worker = 0; worker < team.size; ++worker) largest[worker] = -kInfinity;
    for_each_row_state(call.batch, storage, Rule::kLargestOf, [&](const float* values, int64_t n) {
      team.split(n, [&](int64_t begin, int64_t end, int64_t worker) {
        const float found = fold_row<rule_math::Max>(end - begin, [&](Slice at) {
          return load<float32>(values + begin + at.column, at.count);
        });
        largest[worker] = rule_math::maximum(largest[worker], found);
      });
    });
    for (int64_t worker = 1; worker < team.size; ++worker) {
      largest[0] = rule_math::maximum(largest[0], largest[worker]);
    }
    if (largest[0] != -kInfinity) *storage.states[Rule::kLargest] = largest[0];
  }
}

// malloc maps a block this large anew each time, and one thread would unmap it page by page.
inline void prefer_huge_pages([[maybe_unused]] char* block, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 16 * kHugePage) return;
  char* const start = reinterpret_cast<char*>(round_up(intptr_t(block), kHugePage));
  madvise(start, (block + bytes - start) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// The update of other tables by another rule, which a fused update may have as its `result`. It
// runs between this one's checks and its first change, so either all rules are applied or none.
struct InnerUpdate {
  int (*kernel)(const Call*, Fault*);
  Call call;

  Status run(Fault& fault) const {
    Call checked = call;
    int64_t step = *call.storage.step;  // a copy, since only the outermost update counts
    checked.storage.step = &step;
    checked.batch.skip_bad_ids = true;
    return Status(kernel(&checked, &fault));
  }
};

template <class Config>
Status update(const Call& call, Fault& fault) {
  const Batch& batch = call.batch;
  if (has_bad_offset(call) || (!batch.skip_bad_ids && has_bad_id(call))) {
    return describe_fault(batch, fault);
  }
  if (meets_unfilled_row(call)) return kFileNotReady;

  // A table stays in one core's cache if one thread does all its work. That is how most are run,
  // side by side. One that would hold the others back is run by the whole team instead.
  const Team team = team_for(call);
  const auto for_each_table = [&](auto visit) {
    for (int64_t f = 0; f < batch.feature_count; ++f) {
      if (batch.features[f].leads) visit(TableUpdate<Config>(call, f), f);
    }
  };
  int64_t total_work = 0;
  bool can_undo = true;
  for_each_table([&](const auto& table, int64_t f) {
    total_work += table.work();
    can_undo &= JournalWriter<Config>::begin(call.storage, batch.features[f], table.id_count());
  });
  if (!can_undo) return kFileNotReady;
  const auto team_of = [&](const TableUpdate<Config>& table) {
    return 2 * team.size * table.work() > total_work ? team.for_work(table.work() / 4)
                                                     : Team::alone();
  };

  // Everything that can fail comes before the first row changes.
  int64_t bytes_alone = 0, bytes_together = 0;
  for_each_table([&](const auto& table, int64_t) {
    const int64_t workers = team_of(table).size;
    int64_t& bytes = workers == 1 ? bytes_alone : bytes_together;
    bytes = greater(bytes, table.scratch_bytes(workers));
  });
  const int64_t workers = lesser(team.size, batch.feature_count);
  const int64_t scratch_bytes = greater(workers * bytes_alone, bytes_together);
  void* const memory = malloc(batch.feature_count * sizeof(int64_t) + kCacheLine + scratch_bytes);
  if (!memory) return kOutOfMemory;
  if (Config::kFused && call.result) {
    if (const Status status = static_cast<const InnerUpdate*>(call.result)->run(fault)) {
      free(memory);
      return status;
    }
  }
  int64_t* const first_slots = static_cast<int64_t*>(memory);
  char* const scratch =
      reinterpret_cast<char*>(round_up(intptr_t(first_slots + batch.feature_count), kCacheLine));
  prefer_huge_pages(scratch, scratch_bytes);

  refresh_largest<typename Config::Rule>(call);
  const auto step = call.storage.prepare<typename Config::Rule>();
  int64_t slots = 0;
  for_each_table([&](const auto& table, int64_t f) {
    first_slots[f] = slots;
    slots += table.id_count();
    const Team together = team_of(table);
    if (together.size > 1) table.run(step, together, scratch, first_slots[f]);
  });
  team.run(batch.feature_count, [&](int64_t f, int64_t worker) {
    if (!batch.features[f].leads) return;
    const TableUpdate<Config> table(call, f);
    if (table.id_count() == 0 || team_of(table).size > 1) return;
    table.run(step, Team::alone(), scratch + worker * bytes_alone, first_slots[f]);
  });
  free(memory);
  if (Config::kFused) ++*call.storage.step;
  return kOk;
}

}  // namespace fj::cpu
