// Finds, inserts or erases the keys of a vector, for embedding/store/key_index.py.
#pragma once

#include "common/key_index.h"
#include "common/operator.h"

namespace fj::ops {

struct UseKeyIndex {
  enum Action : int64_t { kFind, kInsert, kErase };

  int64_t count;
  Action action;
  KeyIndex index;
  const int64_t* keys;
  // Inserting reads these. Without them, it counts rows from 0. It passes over negative ones.
  int64_t* rows;

  FJ_INLINE int64_t work() const { return 64 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
#ifndef __CUDACC__
    __builtin_prefetch(index.buckets + index.home(KeyIndex::hash(keys[lesser(i + 24, count - 1)])));
#endif
    if (action != kInsert) {
      rows[i] = action == kFind ? index.find(keys[i]) : index.erase(keys[i]);
      return {};
    }
    const int64_t row = rows ? rows[i] : i;
    return {row >= 0 && !index.insert(keys[i], row), {}};
  }
};

}  // namespace fj::ops
