// Finds, inserts or erases the keys of a vector, for embedding/store/key_index.py.
#pragma once

#include "common/key_index.h"
#include "common/operator.h"

namespace fj::ops {

struct UseKeyIndex {
  enum Action : int64_t { kFind, kInsert, kErase, kCopy };

  int64_t count;
  Action action;
  KeyIndex index;
  const int64_t* keys;  // or the buckets to copy, which goes through both indexes in order
  // Inserting reads these. Without them, it counts rows from 0. It passes over negative ones.
  int64_t* rows;

  FJ_INLINE int64_t work() const { return 64 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    if (action == kCopy) return copy(reinterpret_cast<const fj::Bucket*>(keys)[i]);
    index.fetch_home(keys[lesser(i + 32, count - 1)]);
    index.fetch_rest(keys[lesser(i + 16, count - 1)], action != kInsert);
    if (action != kInsert) {
      rows[i] = action == kFind ? index.find(keys[i]) : index.erase(keys[i]);
      return {};
    }
    const int64_t row = rows ? rows[i] : i;
    return {row >= 0 && !index.insert(keys[i], row), {}};
  }

  FJ_INLINE Problem copy(const fj::Bucket& from) const {
    bool fits = true;
    for (int i = 0; i < fj::Bucket::kSlots; ++i) {
      if (from.rows[i]) fits &= index.insert(from.keys[i], from.rows[i] - 1);
    }
    return {!fits, {}};
  }
};

}  // namespace fj::ops
