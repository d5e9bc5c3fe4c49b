// Turns the ids of pruned and of keyed tables into stored rows, ahead of a lookup. The weights of
// its call are the pruned tables' maps, a feature's `row_stride` is the size of its map, and the
// rows go to the matrix.
#pragma once

#include "common/embedding.h"
#include "common/hashmap.h"
#include "common/key_index.h"

namespace fj {

template <class Entry, bool kHashed>
struct Remapping {
  // Tells whether the id at position p was in range. A table with no map keeps its ids.
  template <class Call>
  static FJ_INLINE bool visit(const Call& call, const Feature& feature, int64_t, int64_t p) {
    const int64_t id = call.batch.ids[p], size = feature.row_stride;
    const bool is_valid = uint64_t(id) < uint64_t(feature.rows);
    const Entry* map = RowAddress{call.storage, feature, 0}.weights<Entry>();
    int64_t row = is_valid ? id : kNoRow;
    if (is_valid && size) row = kHashed ? Hashmap<const Entry>{map, size}.row_of(id) : map[id];
    if (feature.is_padding(id)) row = kRemappedPadding;
    static_cast<Entry*>(call.matrix.data)[p] = Entry(row);
    return is_valid;
  }
};

// What finds the rows of a served keyed table. embedding/store/served_keys.py lists these.
struct ServedKeys {
  KeyIndex index;
  int64_t rows;     // that the table has room for
  int64_t padding;  // a key, if the feature has any padding
  int64_t is_in_file;

  // The index may be damaged, or of a table that has grown since the call took its rows.
  FJ_INLINE int64_t checked(const Feature& feature, int64_t key, int64_t row) const {
    const bool is_padding = (key == padding) & (feature.padding != kNoPadding);
    return is_padding ? kRemappedPadding : uint64_t(row) < uint64_t(rows) ? row : kNoRow;
  }
};

// A keyed table's features have negative `rows`, and the result has a ServedKeys for each table.
template <class Entry, bool kHashed>
struct KeyedRemapping {
  template <class Call>
  static FJ_INLINE bool visit(const Call& call, const Feature& feature, int64_t f, int64_t p) {
    if (feature.rows >= 0) return Remapping<Entry, kHashed>::visit(call, feature, f, p);
    const ServedKeys& table = static_cast<const ServedKeys*>(call.result)[feature.table];
    const int64_t key = call.batch.ids[p];
    const int64_t row = table.checked(feature, key, table.index.find(key));
    static_cast<Entry*>(call.matrix.data)[p] = Entry(row);
    return true;
  }
};

}  // namespace fj
