// Gives rows to a batch's absent keys. Which key gets which row follows from the batch's order
// alone. A row is marked free while it changes hands, so a table is whole between any two stores.
#pragma once

#include "common/operator.h"
#include "keyed/counts.h"
#include "keyed/distinct.h"
#include "keyed/eviction.h"
#include "keyed/first_values.h"

namespace fj::keyed {

struct CountKeys : EachListed {
  static FJ_INLINE void visit(const Work& w, int64_t j) {
    const int64_t ahead = lesser(j + 16, w.control->listed - 1);
    const Table &table = w.tables[w.table_of(j)], &coming = w.tables[w.table_of(ahead)];
    if (coming.counts) fetch_soon(Count(coming, w.key_of(ahead)).line);
    if (table.counts && w.list(kNew)[j] && w.row_of(j) == kAbsent) {
      Count(table, w.key_of(j)).add(1 + w.list(kRepeats)[j]);
    }
  }
};

struct FlagAdmitted : EachListed {
  static FJ_INLINE void visit(const Work& w, int64_t j) {
    const Table& table = w.tables[w.table_of(j)];
    bool is_admitted = w.list(kNew)[j] && w.row_of(j) == kAbsent;
    if (is_admitted && table.counts && (w.absent == kIsAdmitted || w.absent == kIsPreviewed)) {
      const int64_t uncounted = w.absent == kIsPreviewed ? 1 + w.list(kRepeats)[j] : 0;
      is_admitted = Count(table, w.key_of(j)).read() + uncounted >= table.min_count;
    }
    w.list(kNew)[j] = is_admitted;
  }
};

struct ShareOut : EachFeature {
  static FJ_INLINE void visit(const Work& w, int64_t lead) {
    const Table* table = led_by(w, lead);
    if (!table) return;
    Tally& tally = w.tallies[w.batch.features[lead].table];
    const int64_t admitted = tally.appended = count_flagged(w, lead);
    tally.first_target = ops::atomic::add(&w.control->new_rows, admitted);
    if (!w.changes_tables()) return;
    tally.recycled = lesser(admitted, table->progress->free_count);
    tally.appended = lesser(admitted - tally.recycled, table->max_rows - table->progress->used);
    tally.evicted = admitted - tally.recycled - tally.appended;
    // Only the limit of all tables can stop one that has no `max_rows`.
    if (tally.evicted && !table->ticks) w.refuse(kTooManyKeys, lead, admitted);
  }
};

struct Assign : EachListed {
  static FJ_INLINE void visit(const Work& w, int64_t j) {
    if (w.list(kRanks)[j] % 2 == 0) return;
    const Table& table = w.tables[w.table_of(j)];
    const Tally& tally = w.tallies[w.table_of(j)];
    const int64_t rank = w.list(kRanks)[j] / 2 - w.first_ranks[w.list(kFeatures)[j]];
    uint32_t& target = w.list(kTargets)[tally.first_target + rank];
    if (rank < tally.recycled) {
      target = table.free_rows[table.progress->free_count - 1 - rank];
    } else if (rank < tally.recycled + tally.appended) {
      target = uint32_t(table.progress->used + w.loaned(table) + rank - tally.recycled);
    }
    w.list(kNew)[tally.first_target + rank] = uint32_t(j);
    w.row_of(j) = target;
  }
};

struct EachNew {
  static FJ_INLINE int64_t count(const Work& w) { return w.unless_refused(w.control->new_rows); }

  static FJ_INLINE const Table& table_of(const Work& w, int64_t i) {
    return w.tables[w.table_of(w.list(kNew)[i])];
  }

  static FJ_INLINE int64_t ahead_of(const Work& w, int64_t i, int64_t distance) {
    return lesser(i + distance, w.control->new_rows - 1);
  }
};

struct Evict : EachNew {
  static FJ_INLINE void visit(const Work& w, int64_t i) {
    const uint32_t* const targets = w.list(kTargets);
    const Table& table = table_of(w, i);
    // A table's new rows lie together, so those ahead are nearly always its own.
    const auto key_ahead = [&](int64_t by) {
      return table.keys + lesser(targets[ahead_of(w, i, by)], table.capacity - 1);
    };
    fetch_soon(key_ahead(48));
    if (table.status[targets[i]] == kFree) return;
    table.index.fetch_home(*key_ahead(32));
    table.index.fetch_rest(*key_ahead(16), true);
    table.release(targets[i]);
  }
};

// Comes before the rows are written, while the buckets that were searched may still be cached.
struct Insert : EachNew {
  static FJ_INLINE void visit(const Work& w, int64_t i) {
    const KeyIndex index = table_of(w, i).index;
    index.fetch_home(w.key_of(w.list(kNew)[ahead_of(w, i, 32)]));
    index.fetch_rest(w.key_of(w.list(kNew)[ahead_of(w, i, 16)]), false);
    index.insert(w.key_of(w.list(kNew)[i]), w.list(kTargets)[i]);
  }
};

struct StartRows : EachNew {
  static FJ_INLINE int64_t count(const Work& w) { return EachNew::count(w) * w.lanes; }

  static FJ_INLINE void visit(const Work& w, int64_t item) {
    const int64_t i = w.lanes == 1 ? item : item / w.lanes, j = w.list(kNew)[i];
    const int64_t row = w.list(kTargets)[i], key = w.key_of(j), position = w.table_of(j);
    const Table& table = w.tables[position];
    const int64_t coming = lesser(w.list(kTargets)[ahead_of(w, i, 8)], table.capacity - 1);
    for (int64_t at = 0; w.lanes == 1 && at < lesser(table.row_bytes, 512); at += 64) {
      fetch_soon(table.weights + coming * table.row_bytes + at);
    }
    const int lane = int(item - i * w.lanes);
    start_row(table, row, *w.seed, position, key, lane, int(w.lanes));
    if (lane) return;
    table.keys[row] = key;
    if (!w.changes_tables()) return;
    if (table.ticks) table.ticks[row] = uint32_t(w.now << table.use_bits) + (table.use_bits > 0);
    if (table.steps) table.steps[row] = uint32_t(table.progress->step);
#ifndef __CUDACC__
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
#endif
    table.status[row] = kLive;
  }
};

struct FollowLeaders : EachListed {
  static FJ_INLINE void visit(const Work& w, int64_t j) {
    if (w.list(kLeaders)[j] != j) w.row_of(j) = w.row_of(w.list(kLeaders)[j]);
  }
};

struct Commit {
  static FJ_INLINE int64_t count(const Work& w) { return w.unless_refused(w.table_count); }

  static FJ_INLINE void visit(const Work& w, int64_t t) {
    const Table& table = w.tables[t];
    if (!table.progress) return;
    Progress& progress = *table.progress;
    Tally& tally = w.tallies[t];
    progress.loaned = w.loaned(table) + (w.absent == kIsLoaned ? tally.appended : 0);
    if (w.changes_tables()) {
      progress.used += tally.appended, progress.free_count -= tally.recycled;
      progress.admissions += tally.recycled + tally.appended + tally.evicted;
      progress.evictions += tally.evicted, progress.tick = w.now;
      if (tally.evicted) progress.hand = tally.next_hand;
    }
    if (w.absent == kIsAdmitted && table.counts) {
      progress.counted += tally.distinct;
      tally.halves_counts = progress.counted >= kKeysPerLine * table.count_lines;
      if (tally.halves_counts) progress.counted = 0;
    }
    if (w.reports) w.reports[t] = progress.used + progress.loaned - w.ids_sent;
  }
};

struct HalveCounts {
  static FJ_INLINE int64_t count(const Work& w) {
    return w.tallies[w.table].halves_counts * w.tables[w.table].count_lines * kWordsPerLine;
  }

  static FJ_INLINE void visit(const Work& w, int64_t i) {
    uint32_t& word = w.tables[w.table].counts[i];
    if (word) word = halved(word);
  }
};

// Follows the search of the index. `run` is told at most how many items each stage has.
template <class Runner>
void admit(Work w, const Runner& run, bool may_have_absent) {
  const int64_t ids = w.batch.id_count, features = w.batch.feature_count;
  bool counts = false, evicts = false;
  for (int64_t t = 0; t < w.table_count; ++t) {
    counts |= w.tables_on_host[t].counts != nullptr, evicts |= w.tables_on_host[t].ticks != nullptr;
  }
  if (may_have_absent) {
    run.template each<FindCrowded>(w, features);
    run.template scan<ListAbsent>(w, ids);
    run.template each<PrepareSet>(w, ids);
    run.template each<FillSet>(w, ids);
    run.template each<FindLeaders>(w, ids);
    run.template scan<RankFlagged>(w, ids);
    run.template each<CheckRoom>(w, features);
  }
  run.stamp(w);
  if (may_have_absent) {
    if (counts && w.absent == kIsAdmitted) run.template each<CountKeys>(w, ids);
    if (counts || evicts) {
      run.template each<FlagAdmitted>(w, ids);
      run.template scan<RankFlagged>(w, ids);
    }
    run.template each<ShareOut>(w, features);
    for (w.table = 0; w.changes_tables() && w.table < w.table_count; ++w.table) {
      const Table& table = w.tables_on_host[w.table];
      if (!table.ticks || table.capacity < table.max_rows) continue;
      run.template each<Sample>(w, kSamples);
      run.template each<ChooseThreshold>(w, 1);
      run.template scan_until_enough<TakeStale<false>>(w, table.max_rows);
      run.template scan_until_enough<TakeStale<true>>(w, table.max_rows);
    }
    run.template each<Assign>(w, ids);
    if (evicts && w.changes_tables()) run.template each<Evict>(w, ids);
    if (w.changes_tables()) run.template each<Insert>(w, ids);
    run.template each<StartRows>(w, ids * w.lanes);
    run.template each<FollowLeaders>(w, ids);
  }
  run.template each<Commit>(w, w.table_count);
  for (w.table = 0; w.absent == kIsAdmitted && w.table < w.table_count; ++w.table) {
    const int64_t lines = w.tables_on_host[w.table].count_lines;
    if (lines) run.template each<HalveCounts>(w, lines * kWordsPerLine);
  }
}

// Gives a stage of running sums the form that cpu/scan.h and cuda/scan.h take.
template <class Stage>
struct AsScan {
  int64_t count;
  Work work;

  FJ_INLINE int64_t term(int64_t i) const {
    return i < Stage::count(work) ? Stage::term(work, i) : 0;
  }

  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const {
    if (i < Stage::count(work)) Stage::put(work, i, before, term);
    return {};
  }

  FJ_INLINE Problem finish(int64_t total) const { return Stage::finish(work, total), Problem{}; }
};

}  // namespace fj::keyed
