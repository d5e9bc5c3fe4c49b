// The maps from the ids of pruned tables to their stored rows: arrays, or hash tables.
#pragma once

#include "common/hashmap.h"
#include "ops/then.h"

namespace fj::ops {

// ops/pruning/maps.py has their messages.
enum PruningCheck : int64_t {
  kBagOffset = 1,
  kMapOffset,
  kNegativeId,
  kIdPastMap,
  kRowTooWide,
  kTableNumber,
  kIdNotStorable,
  kRowNotStorable,
  kMapIsFull,
};

FJ_INLINE bool fits(int64_t value, const Integers& array) {
  return array.wide || value == int32_t(value);
}

// Cuts `total` things into `count` ranges.
struct Ranges {
  Integers offsets;
  int64_t count, total;

  // Only if they must `cover` the things do the offsets have to start at 0 and end at the total.
  FJ_INLINE Problem check(int64_t i, bool cover, PruningCheck kind) const {
    const int64_t offset = offsets[i];
    const int64_t least = cover && i == count ? total : i ? greater(offsets[i - 1], 0) : 0;
    const int64_t most = cover && i == 0 ? 0 : total;
    if (least <= offset && offset <= most) return {};
    // Blames an offset that is too large, and not the good one after it.
    const int64_t blamed = i && offsets[i - 1] > total ? i - 1 : i;
    return {kind, {blamed, offsets[blamed], total}};
  }

  FJ_INLINE int64_t clamped(int64_t i) const { return lesser(greater(offsets[i], 0), total); }
};

struct CheckOffsets {
  int64_t count;  // of the offsets of both
  Ranges maps, bags;

  FJ_INLINE int64_t work() const { return count; }
  FJ_INLINE Problem operator()(int64_t i) const {
    if (i <= maps.count) return maps.check(i, false, kMapOffset);
    return bags.check(i - maps.count - 1, true, kBagOffset);
  }
};

// One table's map. With no entries, it keeps every id.
template <bool kHashed>
struct Map {
  Integers entries;
  int64_t table, start, size;

  FJ_INLINE Map(const Integers& entries, const Ranges& maps, int64_t table)
      : entries(entries),
        table(table),
        start(maps.clamped(table)),
        size(greater(maps.clamped(table + 1) - start, 0)) {}

  template <class Entry>
  FJ_INLINE Hashmap<Entry> hashmap() const {
    return {static_cast<Entry*>(const_cast<void*>(entries.data)) + 2 * start, size};
  }

  // Writes rows[p], which is -1 if there is a problem.
  FJ_INLINE void look_up(const Integers& ids, int64_t p, const Integers& rows,
                         Problem& first) const {
    const int64_t id = ids[p];
    int64_t row = id, failed = 0;
    if (id < 0) {
      if (id != kNoRow) failed = kNegativeId;
    } else if (size && kHashed) {
      row = entries.wide ? hashmap<int64_t>().row_of(id) : hashmap<int32_t>().row_of(id);
    } else if (id < size) {
      row = entries[start + id];
    } else if (size) {
      failed = kIdPastMap;
    }
    if (!failed && !fits(row, rows)) failed = kRowTooWide;
    if (failed && !first.check) first = {failed, {p, id, table, size, row}};
    rows.set(p, failed ? kNoRow : row);
  }
};

// An item is `span` neighbouring ids, which share the search for their table.
template <bool kHashed>
struct LookUpBags {
  int64_t count, span, bags_per_table;
  Ranges maps, bags;
  Integers entries, ids, rows;

  FJ_INLINE int64_t work() const { return 8 * bags.total; }
  FJ_INLINE Problem operator()(int64_t i) const {
    Problem problem{};
    int64_t p = i * span;
    const int64_t end = lesser(p + span, bags.total);
    const auto start_of = [&](int64_t table) { return bags.offsets[table * bags_per_table]; };
    for (int64_t t = last_where(maps.count, [&](int64_t t) { return start_of(t) <= p; }); p < end;
         ++t) {
      const Map<kHashed> map(entries, maps, t);
      const int64_t stop = t + 1 == maps.count ? end : lesser(start_of(t + 1), end);
      for (; p < stop; ++p) map.look_up(ids, p, rows, problem);
    }
    return problem;
  }
};

struct LookUpRows {
  int64_t count;
  Ranges maps;
  Integers entries, tables, ids, rows;

  FJ_INLINE int64_t work() const { return 8 * count; }
  FJ_INLINE Problem operator()(int64_t p) const {
    const int64_t table = tables[p];
    if (uint64_t(table) >= uint64_t(maps.count)) {
      rows.set(p, kNoRow);
      return {kTableNumber, {p, table, maps.count}};
    }
    Problem problem{};
    Map<false>(entries, maps, table).look_up(ids, p, rows, problem);
    return problem;
  }
};

// One item, since where a pair lands depends on those before it.
struct HashmapInsert {
  int64_t count, bags_per_table;
  CheckOffsets offsets;
  Integers entries, ids, rows;
  void* replaced;  // room for a pair for each id

  FJ_INLINE int64_t work() const { return 0; }
  FJ_INLINE Problem operator()(int64_t) const {
    for (int64_t i = 0; i < offsets.count; ++i) {
      if (const Problem problem = offsets(i); problem.check) return problem;
    }
    return entries.wide ? insert_all<int64_t>() : insert_all<int32_t>();
  }

  FJ_INLINE int64_t start_of(int64_t table) const {
    return offsets.bags.offsets[table * bags_per_table];
  }

  template <class Entry>
  FJ_INLINE Problem insert_all() const {
    for (int64_t t = 0; t < offsets.maps.count; ++t) {
      const auto map = Map<true>(entries, offsets.maps, t).hashmap<Entry>();
      for (int64_t p = start_of(t), end = start_of(t + 1); map.capacity && p < end; ++p) {
        const int64_t id = ids[p], row = rows[p];
        if (row == kNoRow) continue;
        Entry* pair = nullptr;
        const int64_t failed = id < 0 || id != Entry(id)      ? kIdNotStorable
                               : row < 0 || row != Entry(row) ? kRowNotStorable
                               : (pair = map.find(id))        ? int64_t(0)
                                                              : kMapIsFull;
        if (failed) {
          undo<Entry>(t, p);
          return {failed, {p, id, t, map.capacity, row}};
        }
        memcpy(static_cast<Entry*>(replaced) + 2 * p, pair, 2 * sizeof(Entry));
        pair[0] = Entry(id), pair[1] = Entry(row);
      }
    }
    return {};
  }

  // Backwards, so that each id is found as its own insertion left it.
  template <class Entry>
  FJ_INLINE void undo(int64_t table, int64_t end) const {
    for (; table >= 0; end = start_of(table--)) {
      const auto map = Map<true>(entries, offsets.maps, table).hashmap<Entry>();
      for (int64_t p = end - 1; map.capacity && p >= start_of(table); --p) {
        if (rows[p] == kNoRow) continue;
        memcpy(map.find(ids[p]), static_cast<Entry*>(replaced) + 2 * p, 2 * sizeof(Entry));
      }
    }
  }
};

using ArrayLookup = Then<CheckOffsets, LookUpBags<false>>;
using HashmapLookup = Then<CheckOffsets, LookUpBags<true>>;
using ArrayLookupByTable = Then<CheckOffsets, LookUpRows>;

}  // namespace fj::ops
