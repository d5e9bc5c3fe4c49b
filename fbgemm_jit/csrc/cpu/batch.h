// Checks a batch, and shares it out among threads.
#pragma once

#include "common/embedding.h"
#include "cpu/team.h"
#include "cpu/width.h"

namespace fj::cpu {

using Call = fj::Call<Team>;

// A long bag, or the gradient of a hot row, is summed in pieces of this many terms, which are then
// added in order. Threads can share the pieces, and the bits do not depend on how they do.
constexpr int64_t kPiece = 4096;

// Whether an id receives its bag's gradient times some factor.
template <class Config>
constexpr bool kIsScaled = Config::kWeighted || Config::kPooling == Pooling::mean;

// A width that is known at compile time is a constant in the copy. It goes field by field: GCC
// would move a whole struct through the stack, where reading it back stalls behind every earlier
// store.
template <class Width = AnyWidth>
FJ_INLINE Feature copy_feature(const Feature& f) {
  const int64_t dim = Width::kIsExact ? Width::kMost : f.dim;
  return {f.table,     f.rows,        dim,          f.first_weight, f.row_stride, f.first_element,
          f.first_row, f.column,      f.own_column, f.leads,        f.next,       f.sums,
          f.padding,   f.counts_uses, f.max_norm,   f.norm_type};
}

inline Team team_for(const Call& call) {
  const Batch& batch = call.batch;
  return call.runtime.for_work((batch.id_count + batch.bag_count) * (batch.max_dim + 16));
}

// Tells whether test(value, i) holds anywhere in [begin, end), without a branch for each value.
template <class Test>
inline bool any_of(Integers values, int64_t begin, int64_t end, const Test& test) {
  const auto scan = [&](const auto* typed) {
    constexpr int kBlock = 32;  // compilers make vectors of a loop whose length they know
    int64_t found = 0, i = begin;
    for (; i + kBlock <= end; i += kBlock) {
      for (int j = 0; j < kBlock; ++j) found |= test(typed + i + j);
    }
    for (; i < end; ++i) found |= test(typed + i);
    return found != 0;
  };
  return values.wide ? scan(static_cast<const int64_t*>(values.data))
                     : scan(static_cast<const int32_t*>(values.data));
}

// Whether the offsets run from 0 to the last id, with at least `kLeast` ids in each bag.
template <int kLeast>
bool bags_have_at_least(const Call& call) {
  const Batch& batch = call.batch;
  Flag bad{batch.offsets[0] != 0 || batch.offsets[batch.bag_count] != batch.id_count};
  const auto is_short = [](auto* at) { return kLeast ? at[0] >= at[1] : at[0] > at[1]; };
  call.runtime.for_work(8 * batch.bag_count)
      .split(batch.bag_count, [&](int64_t begin, int64_t end, int64_t) {
        if (any_of(batch.offsets, begin, end, is_short)) bad.raise();
      });
  return !bad.raised;
}

inline bool has_bad_offset(const Call& call) { return !bags_have_at_least<0>(call); }

inline bool is_one_hot(const Call& call) {
  return call.batch.id_count == call.batch.bag_count && bags_have_at_least<1>(call);
}

// Calls visit(feature, first item, end item) on parts of about equal cost. The offsets are sound.
template <Pooling kPooling, class Visit>
inline void for_each_part(const Batch& batch, const Team& team, const Visit& visit) {
  const Items<kPooling> items{batch};
  const int64_t tasks = team.task_count();
  const auto first_item = [&](int64_t task) {
    const int64_t cost = (items.count() + batch.id_count) * task / tasks;
    return last_where(items.count() + 1, [&](int64_t i) { return i + items.first_id(i) <= cost; });
  };
  team.run(tasks, [&](int64_t task, int64_t) {
    int64_t item = first_item(task);
    const int64_t end = first_item(task + 1);
    for (int64_t f = items.feature_of(item); item < end; ++f) {
      const int64_t stop = lesser(end, items.first_of(f + 1));
      if (item < stop) visit(f, item, stop);
      item = stop;
    }
  });
}

// Calls visit(item, first id, end id) on the items that have any of the ids in [p, end).
template <Pooling kPooling, class Visit>
FJ_INLINE void for_each_item(const Batch& batch, int64_t p, int64_t end, const Visit& visit) {
  const Items<kPooling> items{batch};
  for (int64_t item = items.item_of(p); p < end; ++item) {
    const int64_t stop = lesser(items.first_id(item + 1), end);
    visit(item, p, stop);
    p = stop;
  }
}

inline bool has_bad_id(const Call& call) {
  const Batch& batch = call.batch;
  Flag bad;
  const Team team = call.runtime.for_work(8 * batch.id_count);
  for_each_part<Pooling::none>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
    const uint64_t rows = batch.features[f].rows;
    if (any_of(batch.ids, begin, end, [=](auto* id) { return uint64_t(*id) >= rows; })) bad.raise();
  });
  return bad.raised;
}

// Python then finds those rows their first values, and calls again. The offsets are sound.
inline bool meets_unfilled_row(const Call& call) {
  if (!kPlaced) return false;
  const Batch& batch = call.batch;
  Flag unfilled;
  const Team team = call.runtime.for_work(16 * batch.id_count);
  for_each_part<Pooling::none>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
    const TableAddresses& table = call.storage.tables[batch.features[f].table];
    const uint64_t rows = batch.features[f].rows, shift = table.block_shift;
    const auto is_unfilled = [=, filled = table.filled](auto* id) {
      const uint64_t block = uint64_t(*id) >> shift;
      return uint64_t(*id) < rows && !(filled[block / 8] >> block % 8 & 1);
    };
    if (!table.filled || !batch.features[f].dim) return;
    if (any_of(batch.ids, begin, end, is_unfilled)) unfilled.raise();
  });
  return unfilled.raised;
}

}  // namespace fj::cpu
