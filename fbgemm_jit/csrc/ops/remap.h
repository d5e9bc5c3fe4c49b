// Replaces ids by their rows in tables that are pruned during training.
// ops/pruning/training.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum RemapCheck { kNoSuchId = kOwnChecks, kWideAddress };

// The ids that are remapped, counted from feature to feature. The host has checked its arrays.
struct FeatureIds {
  int64_t count, features;
  const int64_t* starts;  // of each feature, in that count
  const int64_t* shifts;  // from that count to a position in `ids`
  const int64_t* tables;
  Integers ids, addresses;
  int64_t* entries;  // each id's place in `addresses`, or -1

  FJ_INLINE int64_t work() const { return 16 * count; }

  FJ_INLINE int64_t feature_of(int64_t i) const {
    return last_where(features, [&](int64_t f) { return starts[f] <= i; });
  }
};

// For `map`.
struct FindEntries : FeatureIds {
  CheckOffsets table_ends;

  FJ_INLINE int64_t first_entry(int64_t t) const {
    return lesser(greater(table_ends.offsets[t], 0), table_ends.most);
  }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t f = feature_of(i), id = ids[i + shifts[f]], t = tables[f];
    const int64_t first = first_entry(t), size = first_entry(t + 1) - first;
    entries[i] = -1;
    if (id < 0 || id >= size) return {kNoSuchId, {f, id, t, size}};
    entries[i] = first + id;
    if (ids.wide || addresses[first + id] == int32_t(addresses[first + id])) return {};
    return {kWideAddress, {first + id, addresses[first + id]}};
  }
};

// For `map`.
struct WriteAddresses : FeatureIds {
  FJ_INLINE Problem operator()(int64_t i) const {
    ids.set(i + shifts[feature_of(i)], entries[i] < 0 ? 0 : addresses[entries[i]]);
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
