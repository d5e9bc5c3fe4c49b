// The maps from the ids of pruned tables to their stored rows: arrays, or hash tables.
#pragma once

#include "common/hashmap.h"
#include "ops/checks.h"
#include "ops/then.h"

#define FJ_RARELY(condition) __builtin_expect(bool(condition), 0)
// Inlined among the rare paths, a short loop loses its registers to them under GCC.
#ifdef __CUDACC__
#define FJ_HOT_LOOP FJ_INLINE
#else
#define FJ_HOT_LOOP __attribute__((noinline))
#endif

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

template <class T>
FJ_INLINE T* typed(const Integers& array) {
  return static_cast<T*>(const_cast<void*>(array.data));
}

// Cuts `total` things into `count` ranges.
struct Ranges {
  Integers offsets;
  int64_t count, total;

  // Only if they must `cover` the things do the offsets have to start at 0 and end at the total.
  FJ_INLINE Problem check(int64_t i, bool cover, PruningCheck kind) const {
    const auto most = [&](int64_t i) { return cover && i == 0 ? 0 : total; };
    const int64_t offset = offsets[i], before = i ? greater(offsets[i - 1], 0) : 0;
    if (!FJ_RARELY(i == 0 || i == count || offset < before || offset > total)) return {};
    // An offset that is too large takes the blame, and not the good one after it.
    const int64_t least = cover && i == count ? total : before > most(i - 1) ? 0 : before;
    if (least <= offset && offset <= most(i)) return {};
    return {kind, {i, offset, total}};
  }
};

struct CheckIdOffsets {
  int64_t count;  // of the offsets of both
  Ranges maps, bags;

  FJ_INLINE int64_t work() const { return count; }
  FJ_INLINE Problem operator()(int64_t i) const {
    if (i <= maps.count) return maps.check(i, false, kMapOffset);
    return bags.check(i - maps.count - 1, true, kBagOffset);
  }
};

inline int64_t map_quickly(const CheckIdOffsets& check, int64_t begin, int64_t end) {
  const int64_t first = check.maps.count + 1;
  if (begin < first) return begin;
  const CheckOffsets bags{check.bags.count, check.bags.offsets, check.bags.total, nullptr};
  return first + map_quickly(bags, begin - first, lesser(end - first, bags.count));
}

// One table's map. With no entries, it keeps every id.
template <class Entry, bool kHashed>
struct Map {
  Entry* entries;
  int64_t size;

  // Bad offsets, which are reported elsewhere, give an empty map.
  FJ_INLINE Map(const Integers& all, const Ranges& maps, int64_t table) {
    const uint64_t start = maps.offsets[table], end = maps.offsets[table + 1];
    const bool is_valid = start <= end && end <= uint64_t(maps.total);
    entries = typed<Entry>(all) + (is_valid ? start << kHashed : 0);
    size = is_valid ? end - start : 0;
  }

  FJ_INLINE Hashmap<Entry> hashmap() const { return {entries, size}; }

  // Gives the check that fails, or 0.
  template <class Id>
  FJ_INLINE int64_t look_up(Id id, int64_t& row) const {
    row = id;
    if (FJ_RARELY(kHashed ? id < 0 || !size : uint64_t(id) >= uint64_t(size))) {
      return id < kNoRow ? kNegativeId : id >= 0 && size ? kIdPastMap : int64_t(0);
    }
    row = kHashed ? hashmap().row_of(id) : entries[id];
    return row == Id(row) ? int64_t(0) : kRowTooWide;
  }
};

// An item is `span` neighbouring ids.
template <bool kHashed, bool kByTable>
struct LookUp {
  int64_t count, span, id_count;
  Ranges maps;
  Integers entries, ids, rows;
  Integers owners;  // each id's table if kByTable, or else the offsets of the bags
  int64_t bags_per_table;

  FJ_INLINE int64_t work() const { return (kHashed ? 16 : 2) * id_count; }
  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t begin = i * span, end = lesser(begin + span, id_count);
    const auto by_entry = [&](auto id) {
      using Id = decltype(id);
      return entries.wide ? look_up<Id, int64_t>(begin, end) : look_up<Id, int32_t>(begin, end);
    };
    return ids.wide ? by_entry(int64_t()) : by_entry(int32_t());
  }

  // Stops at a problem. Only a GPU's caller sees the rows then, and there an item is one id.
  template <class Id, class Entry>
  FJ_INLINE Problem look_up(int64_t begin, int64_t end) const {
    const int64_t p = look_up_until_bad<Id, Entry>(begin, end);
    if (p == end) return {};
    rows.set(p, kNoRow);
    const int64_t t = table_of(p);
    if (uint64_t(t) >= uint64_t(maps.count)) return {kTableNumber, {p, t, maps.count}};
    const Map<Entry, kHashed> map(entries, maps, t);
    int64_t row;
    const int64_t failed = map.look_up(Id(ids[p]), row);
    return {failed, {p, ids[p], t, map.size, row}};
  }

  template <class Id, class Entry>
  FJ_HOT_LOOP int64_t look_up_until_bad(int64_t p, int64_t end) const {
    const LookUp self = *this;  // a copy, which no store can alias
    while (p < end) {
      const int64_t t = self.table_of(p);
      if (FJ_RARELY(uint64_t(t) >= uint64_t(self.maps.count))) return p;
      const Map<Entry, kHashed> map(self.entries, self.maps, t);
      const int64_t stop = kByTable || t + 1 == maps.count ? end : lesser(start_of(t + 1), end);
      do {
        if (!kHashed && !kByTable)
          prefetch_at(map.entries, typed<Id>(self.ids)[lesser(p + 32, self.id_count - 1)]);
        int64_t row;
        if (FJ_RARELY(map.look_up(typed<Id>(self.ids)[p], row))) return p;
        typed<Id>(self.rows)[p] = Id(row);
      } while (++p < stop && (!kByTable || self.owners[p] == t));
    }
    return end;
  }

  FJ_INLINE int64_t table_of(int64_t p) const {
    return kByTable ? owners[p]
                    : last_where(maps.count, [&](int64_t t) { return start_of(t) <= p; });
  }

  FJ_INLINE int64_t start_of(int64_t table) const { return owners[table * bags_per_table]; }
};

// One item, since where a pair lands depends on those before it.
struct HashmapInsert {
  int64_t count, bags_per_table;
  CheckIdOffsets offsets;
  Integers entries, ids, rows;
  void* changes;  // room for a `Change` for each id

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
    struct Change {
      Entry *pair, before[2];
    }* const log = static_cast<Change*>(changes);
    int64_t logged = 0;
    for (int64_t t = 0; t < offsets.maps.count; ++t) {
      const auto map = Map<Entry, true>(entries, offsets.maps, t).hashmap();
      for (int64_t p = start_of(t), end = start_of(t + 1); map.capacity && p < end; ++p) {
        const int64_t id = ids[p], row = rows[p];
        if (row == kNoRow) continue;
        Entry* pair = nullptr;
        const int64_t failed = id < 0 || id != Entry(id)      ? kIdNotStorable
                               : row < 0 || row != Entry(row) ? kRowNotStorable
                               : (pair = map.find(id))        ? int64_t(0)
                                                              : kMapIsFull;
        if (failed) {
          while (logged--) memcpy(log[logged].pair, log[logged].before, 2 * sizeof(Entry));
          return {failed, {p, id, t, map.capacity, row}};
        }
        log[logged++] = {pair, {pair[0], pair[1]}};
        pair[0] = Entry(id), pair[1] = Entry(row);
      }
    }
    return {};
  }
};

using ArrayLookup = Then<CheckIdOffsets, LookUp<false, false>>;
using HashmapLookup = Then<CheckIdOffsets, LookUp<true, false>>;
using ArrayLookupByTable = Then<CheckIdOffsets, LookUp<false, true>>;

}  // namespace fj::ops
