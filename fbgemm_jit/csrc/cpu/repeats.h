// Tells the ids that a batch has once from those that it may have again, in less time than a sort.
#pragma once

#include "cpu/arena.h"
#include "cpu/batch.h"
#include "cpu/columns.h"

namespace fj::cpu {

// The uses of one table, in two lists that keep the batch's order. Each row that may recur gets a
// slot, and the slots are numbered from 0.
class Repeats {
 public:
  struct Use {
    uint32_t target;    // a row among the singles, and a slot among the repeats
    uint32_t position;  // in the batch's ids
  };
  // Each list ends with this many uses of target 0 that lie past every id.
  static constexpr int64_t kTail = kMaxPrefetchDistance + 1;

  Use *singles = nullptr, *repeats = nullptr;
  int64_t single_count = 0, slot_count = 0;

  // Where rows recur this often, each is its own slot, and there are no lists.
  static bool is_dense(int64_t rows, int64_t ids) { return ids >= 2 * rows; }
  FJ_INLINE bool is_dense() const { return is_dense(rows_, ids_); }

  // The filter has a bit for each row, or else 16 to 32 for each id.
  static int64_t filter_words(int64_t rows, int64_t ids) {
    return lesser(divide_up(rows, 32), int64_t(1) << bit_width(ids / 2));
  }

  Repeats(int64_t rows, int64_t ids, int64_t most_slots, Arena& arena)
      : rows_(rows), ids_(ids), most_slots_(most_slots) {
    if (is_dense()) return;
    singles = arena.take<Use>(ids + kTail);
    repeats = arena.take<Use>(ids + kTail);
    filter_ = arena.take<Word>(filter_words(rows, ids));
    entries_ = arena.take<Entry>(int64_t(1) << entry_bits(most_slots));
    slot_rows_ = arena.take<uint32_t>(most_slots);
  }

  // Lists the valid ids of the table whose first feature is `lead`. More slots than
  // `cheap_slots` pay only if each has several uses. Where they do not, or run out, no row gets
  // one, and only the positions of `repeats` hold.
  void find(const Batch& batch, int64_t lead, int64_t cheap_slots) {
    if (is_dense()) {
      slot_count = rows_;
      return;
    }
    const int64_t count = separate(list(batch, lead, singles));
    slot_count = assign_slots(count, lesser(most_slots_, greater(cheap_slots, count / 4)));
    for (int64_t i = 0; i < kTail; ++i) {
      singles[single_count + i] = repeats[count + i] = {0, UINT32_MAX};
    }
  }

  FJ_INLINE int64_t row_of(int64_t slot) const { return is_dense() ? slot : slot_rows_[slot]; }

 private:
  struct Word {
    uint32_t once, twice;
  };
  struct Entry {
    uint32_t row, slot;
  };
  static constexpr uint32_t kGolden = 0x9e3779b1, kFree = UINT32_MAX;

  static int entry_bits(int64_t slots) { return bit_width(slots) + 1; }

  static int64_t list(const Batch& batch, int64_t lead, Use* to) {
    constexpr int kBlock = 16;
    const Items<Pooling::none> ids{batch};
    const uint64_t rows = batch.features[lead].rows;
    int64_t count = 0;
    for (int64_t f = lead; f >= 0; f = batch.features[f].next) {
      const auto scan = [&, begin = ids.first_of(f), end = ids.first_of(f + 1)](const auto* id) {
        for (int64_t p = begin; p < end;) {
          // A block of valid ids goes as vectors.
          const int64_t stop = lesser(p + kBlock, end);
          if (stop - p == kBlock) {
            uint64_t block[kBlock], bad = 0;
            for (int i = 0; i < kBlock; ++i) {
              block[i] = uint64_t(p + i) << 32 | uint32_t(id[p + i]);
              bad |= uint64_t(id[p + i]) | (rows - 1 - uint64_t(id[p + i]));
            }
            memcpy(to + count, block, sizeof block);
            if (int64_t(bad) >= 0) p += kBlock, count += kBlock;
          }
          for (; p < stop; ++p) {
            to[count] = {uint32_t(id[p]), uint32_t(p)};
            count += uint64_t(id[p]) < rows;
          }
        }
      };
      batch.ids.wide ? scan(static_cast<const int64_t*>(batch.ids.data))
                     : scan(static_cast<const int32_t*>(batch.ids.data));
    }
    return count;
  }

  // Moves to `repeats` the uses whose bit in the filter is met twice, and gives their number. Two
  // rows may share a bit, which costs them slots and nothing else.
  int64_t separate(int64_t count) {
    const int64_t words = filter_words(rows_, ids_);
    const bool is_exact = 32 * words >= rows_;
    const uint32_t factor = is_exact ? 1 : kGolden, shift = is_exact ? 0 : 28 - bit_width(words);
    Word* const filter = filter_;
    Use *const all = singles, *single = singles, *repeat = repeats;
    memset(filter, 0, words * sizeof(Word));
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t at = all[i].target * factor >> shift, bit = 1u << at % 32;
      Word& word = filter[at / 32];
      word.twice |= word.once & bit;
      word.once |= bit;
    }
    for (int64_t i = 0; i < count; ++i) {
      const Use use = all[i];
      const uint32_t at = use.target * factor >> shift;
      const int64_t recurs = filter[at / 32].twice >> at % 32 & 1;
      *single = *repeat = use;
      single += 1 - recurs, repeat += recurs;
    }
    single_count = single - all;
    return repeat - repeats;
  }

  // Gives the number of slots, or 0 if that would be too many or take too long.
  int64_t assign_slots(int64_t count, int64_t most) {
    const int bits = entry_bits(lesser(count, most));
    const uint32_t mask = (1u << bits) - 1;
    Entry* const entries = entries_;
    memset(entries, 0xff, sizeof(Entry) << bits);
    int64_t slots = 0, probes_left = 4 * count + 64;  // so that no pattern of ids takes long
    for (Use *use = repeats, *end = use + count; use < end; ++use) {
      const uint32_t row = use->target;
      uint32_t at = row * 0xc2b2ae35u >> (32 - bits);
      while (entries[at].row != row) {
        if (entries[at].row == kFree) {
          if (slots == most) return 0;
          entries[at] = {row, uint32_t(slots)};
          slot_rows_[slots++] = row;
        } else if (at = (at + 1) & mask; !--probes_left) {
          return 0;
        }
      }
      use->target = entries[at].slot;
    }
    return slots;
  }

  int64_t rows_, ids_, most_slots_;
  Word* filter_ = nullptr;
  Entry* entries_ = nullptr;
  uint32_t* slot_rows_ = nullptr;
};

}  // namespace fj::cpu
