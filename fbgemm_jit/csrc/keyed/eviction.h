// The stages that choose the rows which one table gives up. A sample tells how stale a row must be
// to be among its stalest sixteenth, and a hand goes round the table and takes those that are.
// A table of at most kSamples rows gives up exactly its stalest.
#pragma once

#include "common/noise.h"
#include "keyed/work.h"

namespace fj::keyed {

// Larger for a row that should go sooner, and 0 for one that may not. No two rows have the same.
FJ_INLINE uint64_t staleness(const Work& w, const Table& table, int64_t row) {
  const uint32_t age = table.ticks_ago(row, w.now);
  const uint64_t rarity = uint64_t(~table.ticks[row] & table.most_uses()) << (32 - table.use_bits);
  const bool may_go = (age > w.held_ticks) & (table.status[row] != kFree);
  return may_go ? (rarity | age) << 32 | uint32_t(row) * 0x9e3779b9u : 0;
}

FJ_INLINE int64_t sample_count(const Work& w) {
  const bool evicts = w.unless_refused(w.tallies[w.table].evicted);
  return evicts ? lesser(w.tables[w.table].progress->used, kSamples) : 0;
}

struct Sample {
  static FJ_INLINE int64_t count(const Work& w) { return sample_count(w); }

  static FJ_INLINE void visit(const Work& w, int64_t i) {
    const Table& table = w.tables[w.table];
    const int64_t used = table.progress->used, first = used * i / count(w);
    const uint64_t span = used * (i + 1) / count(w) - first;
    const int64_t row = first + ((mix(table.progress->evictions, i) >> 32) * span >> 32);
    w.samples[i] = staleness(w, table, row);
  }
};

// The value that would be at `place` if they were sorted from the largest down. It reorders them.
FJ_INLINE uint64_t select(uint64_t* values, int64_t count, int64_t place) {
  for (int64_t low = 0, high = count - 1; low < high;) {
    const uint64_t pivot = values[place];
    int64_t left = low, right = high;
    while (left <= right) {
      while (values[left] > pivot) ++left;
      while (values[right] < pivot) --right;
      if (left > right) break;
      const uint64_t value = values[left];
      values[left++] = values[right], values[right--] = value;
    }
    if (right < place) low = left;
    if (place < left) high = right;
  }
  return values[place];
}

struct ChooseThreshold {
  static FJ_INLINE int64_t count(const Work& w) { return sample_count(w) > 0; }

  static FJ_INLINE void visit(const Work& w, int64_t) {
    Tally& tally = w.tallies[w.table];
    const int64_t used = w.tables[w.table].progress->used, samples = sample_count(w);
    // With a margin, so that one round of the hand is all but sure to find enough.
    const int64_t share = greater(samples / 16, tally.evicted * samples / used * 5 / 4 + 24);
    const int64_t place = lesser(used == samples ? tally.evicted : share, samples) - 1;
    tally.threshold = select(w.samples, samples, place);
    tally.threshold += !tally.threshold;
  }
};

// The second round takes any row that may go, and that the first has left.
template <bool kIsSecond>
struct TakeStale {
  static FJ_INLINE int64_t enough(const Work& w) {
    return w.tallies[w.table].evicted - w.tallies[w.table].found;
  }

  static FJ_INLINE int64_t count(const Work& w) {
    return w.unless_refused(enough(w)) ? w.tables[w.table].progress->used : 0;
  }

  static FJ_INLINE int64_t row_at(const Work& w, int64_t i) {
    const Progress& progress = *w.tables[w.table].progress;
    return progress.hand + i - (progress.hand + i < progress.used ? 0 : progress.used);
  }

  static FJ_INLINE int64_t term(const Work& w, int64_t i) {
    const uint64_t stale = staleness(w, w.tables[w.table], row_at(w, i));
    return kIsSecond ? stale && stale < w.tallies[w.table].threshold
                     : stale >= w.tallies[w.table].threshold;
  }

  static FJ_INLINE void put(const Work& w, int64_t i, int64_t before, int64_t is_taken) {
    if (!is_taken || before >= enough(w)) return;
    Tally& tally = w.tallies[w.table];
    const int64_t first = tally.first_target + tally.recycled + tally.appended + tally.found;
    w.list(kTargets)[first + before] = uint32_t(row_at(w, i));
    if (before + 1 == enough(w)) tally.next_hand = row_at(w, i + 1);
  }

  static FJ_INLINE void finish(const Work& w, int64_t total) {
    Tally& tally = w.tallies[w.table];
    tally.found += lesser(total, enough(w));
    if (kIsSecond && enough(w)) w.refuse(kRowsInUse, tally.lead, enough(w));
  }
};

}  // namespace fj::keyed
