// Overwrites rows of quantized tables. All updates are planned before any is copied, so that a bad
// one leaves every row as it was.
#pragma once

#include "ops/then.h"

namespace fj::ops {

// ops/pruning/update.py has their messages.
enum UpdateCheck : int64_t {
  kPlacement = 1,
  kRowType,
  kWidth,
  kTableOffset,
  kUpdatedTable,
  kUpdatedRow,
  kSource,
  kCacheSlot,
  kCacheWidth,
};

// FBGEMM's numbers for where a table lives.
constexpr int64_t kManagedCaching = 2, kPlacementCount = 5;

// By FBGEMM's number for a type of row. 0 if quantized tables have no such type.
FJ_INLINE int64_t bits_per_value(int64_t type) {
  switch (type) {
    case 0:
      return 32;
    case 1:
      return 16;
    case 2:
    case 6:
      return 8;
    case 3:
      return 4;
    case 4:
      return 2;
    default:
      return 0;
  }
}

FJ_INLINE int64_t scale_and_bias_bytes(int64_t type) { return 2 <= type && type <= 4 ? 4 : 0; }

struct Bytes {
  uint8_t* data;
  int64_t size;
};

struct UpdatedTable {
  uint8_t* data;
  int64_t rows, row_bytes, is_cached;
};

struct Plan {
  int64_t* failed;  // starts as 0
  UpdatedTable* tables;
  // For each update, its row's address, and if `copies` is 2 its cache row's or null.
  uint8_t** destinations;
  int64_t copies;
  Integers table_numbers, source_offsets;

  FJ_INLINE Problem fail(const Problem& problem) const {
    *static_cast<volatile int64_t*>(failed) = 1;
    return problem;
  }
};

struct DescribeTables {
  int64_t count;
  Plan plan;
  const int64_t* by_offset;  // the tables in the order of their offsets
  Integers placements, offsets, types, dim_offsets;
  int64_t row_alignment, own_placement;
  Bytes own, other;

  FJ_INLINE int64_t work() const { return count; }
  FJ_INLINE Problem operator()(int64_t rank) const {
    const int64_t t = by_offset[rank], placement = placements[t], start = offsets[t];
    const int64_t first = dim_offsets[t], last = dim_offsets[t + 1];
    const int64_t bits = bits_per_value(types[t]);
    plan.tables[t] = {};
    if (uint64_t(placement) >= kPlacementCount) return plan.fail({kPlacement, {t, placement}});
    if (!bits) return plan.fail({kRowType, {t, types[t]}});
    if (first < 0 || last < first || last - first > INT32_MAX || (last - first) * bits % 8) {
      return plan.fail({kWidth, {t, first, last, bits}});
    }
    if (start < 0) return plan.fail({kTableOffset, {t, start}});

    // A table ends where the next in its tensor starts. Features that share one share its offset.
    const bool is_own = placement == own_placement;
    const Bytes bytes = is_own ? own : other;
    int64_t end = bytes.size;
    for (int64_t later = rank + 1; later < count; ++later) {
      const int64_t next = by_offset[later];
      if (offsets[next] > start && (placements[next] == own_placement) == is_own) {
        end = lesser(end, offsets[next]);
        break;
      }
    }
    const int64_t row_bytes =
        round_up((last - first) * bits / 8 + scale_and_bias_bytes(types[t]), row_alignment);
    if (row_bytes && start < end) {
      plan.tables[t] = {bytes.data + start, (end - start) / row_bytes, row_bytes,
                        placement == kManagedCaching};
    }
    return {};
  }
};

struct PlaceUpdates {
  int64_t count;
  Plan plan;
  int64_t table_count, source_size;
  Integers rows, cache_slots;
  uint8_t* cache;
  int64_t slot_count, slot_bytes;

  FJ_INLINE int64_t work() const { return 4 * count; }
  FJ_INLINE Problem operator()(int64_t j) const {
    const int64_t t = plan.table_numbers[j], row = rows[j], source = plan.source_offsets[j];
    if (uint64_t(t) >= uint64_t(table_count))
      return plan.fail({kUpdatedTable, {j, t, table_count}});
    const UpdatedTable table = plan.tables[t];
    if (uint64_t(row) >= uint64_t(table.rows)) {
      return plan.fail({kUpdatedRow, {j, row, t, table.rows}});
    }
    if (source < 0 || source > source_size - table.row_bytes) {
      return plan.fail({kSource, {j, source, table.row_bytes, source_size}});
    }
    plan.destinations[j * plan.copies] = table.data + row * table.row_bytes;
    if (plan.copies == 1) return {};

    const int64_t slot = table.is_cached ? cache_slots[j] : -1;
    if (slot < -1 || slot >= slot_count) return plan.fail({kCacheSlot, {j, slot, slot_count}});
    if (slot >= 0 && table.row_bytes > slot_bytes) {
      return plan.fail({kCacheWidth, {slot_bytes, t, table.row_bytes}});
    }
    plan.destinations[2 * j + 1] = slot < 0 ? nullptr : cache + slot * slot_bytes;
    return {};
  }
};

using PlanUpdates = Then<DescribeTables, PlaceUpdates>;

// The last copy to a destination has to win. The CPU makes them all, in order. A GPU is given the
// destinations sorted stably, makes only the last of each, and shares it among several lanes.
struct CopyRows {
  static constexpr int64_t kAhead = 16, kLine = 64;

  int64_t count;  // of the copies' lanes
  Plan plan;
  const uint8_t* source;
  int64_t lanes;
  const int64_t* order;  // where each sorted destination came from

  FJ_INLINE int64_t work() const { return 0; }
  FJ_INLINE Problem operator()(int64_t i) const {
    if (*plan.failed) return {};
#ifdef __CUDACC__
    const int64_t c = i / lanes, lane = i % lanes;
    uint8_t* const to = plan.destinations[c];
    if (!to || ((c + 1) * lanes < count && plan.destinations[c + 1] == to)) return {};
    const Row row = row_of(order[c]);
    const uint64_t alignment = uint64_t(to) | uint64_t(row.data) | uint64_t(row.size);
    if (alignment % 16 == 0) {
      copy<uint4>(to, row, lane);
    } else if (alignment % 4 == 0) {
      copy<uint32_t>(to, row, lane);
    } else {
      copy<uint8_t>(to, row, lane);
    }
#else
    if (const uint8_t* soon = i + kAhead < count ? plan.destinations[i + kAhead] : nullptr) {
      const int64_t size = lesser(row_of(i + kAhead).size, 8 * kLine);
      for (int64_t at = 0; at < size; at += kLine) __builtin_prefetch(soon + at, 1);
      __builtin_prefetch(soon + size - 1, 1);
    }
    const Row row = row_of(i);
    if (plan.destinations[i]) memcpy(plan.destinations[i], row.data, row.size);
#endif
    return {};
  }

  struct Row {
    const uint8_t* data;
    int64_t size;
  };

  FJ_INLINE Row row_of(int64_t copy) const {
    const int64_t j = plan.copies == 2 ? copy / 2 : copy;
    return {source + plan.source_offsets[j], plan.tables[plan.table_numbers[j]].row_bytes};
  }

  template <class Unit>
  FJ_INLINE void copy(uint8_t* to, const Row& row, int64_t lane) const {
    for (int64_t k = lane; k < row.size / int64_t(sizeof(Unit)); k += lanes) {
      reinterpret_cast<Unit*>(to)[k] = reinterpret_cast<const Unit*>(row.data)[k];
    }
  }
};

}  // namespace fj::ops
