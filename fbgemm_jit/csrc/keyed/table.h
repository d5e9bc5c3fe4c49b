// A trained keyed table, as kernels see it. embedding/store/keyed.py owns its memory.
#pragma once

#include "common/key_index.h"

namespace fj::keyed {

enum RowStatus : uint8_t { kFree, kLive };

// What changes as a table trains, apart from its rows.
struct Progress {
  int64_t used;  // the rows from here on have never had a key
  int64_t free_count;
  int64_t hand;  // where the search for rows to evict goes on
  int64_t admissions;
  int64_t evictions;
  int64_t counted;  // keys, since the counts were last halved
  int64_t step;
  int64_t tick;    // the module's count of lookups, when it last met this table
  int64_t loaned;  // rows past `used` that stand for keys which other ranks have yet to see
};

// The rows that share a bound on their age.
constexpr int64_t kIdleBlock = 256;
// The most that a rule can have.
constexpr int kStates = 8;

// An array that the table's options do not need is null.
struct Table {
  Progress* progress;  // null for a table that is not keyed
  KeyIndex index;
  int64_t limit;     // on `used`, past which the table has to grow
  int64_t capacity;  // of the arrays with an element for each row
  int64_t* keys;
  RowStatus* status;
  uint32_t* ticks;      // the row's last lookup, above `use_bits` bits that count its lookups
  uint32_t* steps;      // the step of that lookup
  uint32_t* oldest;     // for each block of rows, a step that none of theirs is before
  uint32_t* free_rows;  // a stack
  uint32_t* counts;     // see counts.h
  int64_t count_lines;
  char* weights;
  int64_t row_bytes;
  char* states[kStates];
  int64_t state_bytes[kStates];
  int64_t dim, format;
  double lowest, highest;  // of a key's first values
  int64_t has_padding, padding;
  int64_t max_rows, min_count, max_idle_steps, use_bits;
  int64_t is_frozen;

  FJ_INLINE uint32_t most_uses() const { return (1u << use_bits) - 1; }

  FJ_INLINE uint32_t ticks_ago(int64_t row, int64_t now) const {
    return (uint32_t(now << use_bits) - (ticks[row] & ~most_uses())) >> use_bits;
  }

  // Threads that race here all write the same, and a row that is up to date is only read.
  FJ_INLINE void note_use(int64_t row, int64_t now, uint32_t step, bool counts_use) const {
    if (ticks) {
      const uint32_t old = ticks[row], tick = uint32_t(now << use_bits), uses = old & most_uses();
      if (old - uses != tick) ticks[row] = tick + uses + (counts_use && uses < most_uses());
    }
    if (steps && steps[row] != step) steps[row] = step;
  }

  // Takes its key from a live row.
  FJ_INLINE void release(int64_t row) const {
    status[row] = kFree;
    index.erase(keys[row]);
    // `State.largest` reads these in all rows.
    for (int i = 0; i < kStates && states[i]; ++i) {
      if (state_bytes[i] == 4) reinterpret_cast<float*>(states[i])[row] = 0;
    }
  }
};

}  // namespace fj::keyed
