// Replaces ids by their rows in tables that are pruned during training.
// ops/pruning/training.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum RemapCheck { kNoSuchId = kOwnChecks, kWideAddress };

// The ids that are remapped, counted from feature to feature. The host has checked its arrays.
// An item of `map` is a run of them.
struct FeatureIds {
  int64_t count, run_size, id_count, features;
  const int64_t* starts;  // of each feature in that count, and then the end
  const int64_t* shifts;  // from that count to a position in `ids`
  const int64_t* tables;
  Integers ids, addresses;
  int64_t* entries;  // each id's place in `addresses`, or -1

  FJ_INLINE int64_t work() const { return 8 * id_count; }

  // Calls visit(feature, ids) on the parts of a run.
  template <class Visit>
  FJ_INLINE void for_each_feature(int64_t run, const Visit& visit) const {
    const int64_t begin = run * run_size, end = lesser(begin + run_size, id_count);
    int64_t f = last_where(features, [&](int64_t i) { return starts[i] <= begin; });
    for (; starts[f] < end; ++f) {
      const Span part{greater(starts[f], begin), lesser(starts[f + 1], end)};
      if (part.first < part.end) visit(f, part);
    }
  }
};

// For `map`.
struct FindEntries : FeatureIds {
  CheckOffsets table_ends;

  FJ_INLINE int64_t first_entry(int64_t t) const {
    return lesser(greater(table_ends.offsets[t], 0), table_ends.most);
  }

  FJ_INLINE Problem operator()(int64_t run) const {
    Problem problem{};
    for_each_feature(run, [&](int64_t f, Span part) {
      const int64_t t = tables[f], shift = shifts[f];
      const int64_t first = first_entry(t), size = first_entry(t + 1) - first;
      for (int64_t i = part.first; i < part.end; ++i) {
        const int64_t id = ids[i + shift];
        const int64_t entry = entries[i] = id >= 0 && id < size ? first + id : -1;
        if (entry < 0) {
          if (!problem.check) problem = {kNoSuchId, {f, id, t, size}};
        } else if (!ids.wide && addresses[entry] != int32_t(addresses[entry])) {
          if (!problem.check) problem = {kWideAddress, {entry, addresses[entry]}};
        }
      }
    });
    return problem;
  }
};

// For `map`.
struct WriteAddresses : FeatureIds {
  FJ_INLINE Problem operator()(int64_t run) const {
    for_each_feature(run, [&](int64_t f, Span part) {
      for (int64_t i = part.first, shift = shifts[f]; i < part.end; ++i) {
        ids.set(i + shift, entries[i] < 0 ? 0 : addresses[entries[i]]);
      }
    });
    return {};
  }
};

struct RemapIds {
  FindEntries find;
  int64_t writes;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(find.table_ends);
    steps.map(find);
    if (writes) steps.map(WriteAddresses{find});
  }
};

}  // namespace fj::ops
