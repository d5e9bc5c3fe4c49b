// The stages that list a batch's absent keys, and find the distinct ones of each table.
#pragma once

#include "keyed/work.h"

namespace fj::keyed {

struct EachFeature {
  static FJ_INLINE int64_t count(const Work& w) { return w.unless_refused(w.batch.feature_count); }

  // Null unless this is the first feature of a keyed table.
  static FJ_INLINE const Table* led_by(const Work& w, int64_t f) {
    const Table& table = w.tables[w.batch.features[f].table];
    return w.batch.features[f].leads && table.progress ? &table : nullptr;
  }
};

struct EachListed {
  static FJ_INLINE int64_t count(const Work& w) { return w.unless_refused(w.control->listed); }
};

struct FindCrowded : EachFeature {
  static FJ_INLINE void visit(const Work& w, int64_t lead) {
    const Table* table = led_by(w, lead);
    if (!table) return;
    int64_t ids = 0;
    for (int64_t f = lead; f >= 0; f = w.batch.features[f].next) {
      ids += w.first_id(f + 1) - w.first_id(f);
    }
    Tally& tally = w.tallies[w.batch.features[lead].table];
    tally.lead = lead;
    if (table->ticks && ids > table->max_rows && !w.leaves_absent(*table)) {
      tally.is_crowded = w.control->has_crowded_table = true;
    }
  }
};

struct ListAbsent {
  static FJ_INLINE int64_t count(const Work& w) { return w.unless_refused(w.batch.id_count); }

  static FJ_INLINE int64_t term(const Work& w, int64_t p) {
    if (!w.control->has_crowded_table || w.rows[p] < 0) return w.rows[p] == kAbsent;
    return w.tallies[w.batch.features[w.feature_at(p)].table].is_crowded;
  }

  static FJ_INLINE void put(const Work& w, int64_t p, int64_t before, int64_t is_listed) {
    if (is_listed) w.list(kPositions)[before] = uint32_t(p);
  }

  static FJ_INLINE void finish(const Work& w, int64_t total) { w.control->listed = total; }
};

struct PrepareSet : EachListed {
  static FJ_INLINE void visit(const Work& w, int64_t j) {
    w.list(kFeatures)[j] = uint32_t(w.feature_at(w.list(kPositions)[j]));
    w.list(kSet)[2 * j] = w.list(kSet)[2 * j + 1] = w.list(kRepeats)[j] = 0;
  }
};

// A slot of the set holds the complement of a place in the list, so the first one is the largest.
struct FillSet : EachListed {
  static FJ_INLINE uint64_t home(const Work& w, int64_t j) {
    const uint64_t hash = KeyIndex::hash(w.key_of(j)) + w.table_of(j) * 0x9e3779b97f4a7c15ull;
    return (hash >> 32) * uint64_t(2 * w.control->listed) >> 32;
  }

  static FJ_INLINE void visit(const Work& w, int64_t j) {
    const uint64_t size = 2 * w.control->listed;
    uint32_t *const set = w.list(kSet), own = ~uint32_t(j);
    fetch_soon(set + home(w, lesser(j + 16, w.control->listed - 1)));
    for (uint64_t slot = home(w, j);; slot = slot + 1 < size ? slot + 1 : 0) {
      uint32_t held = *static_cast<volatile uint32_t*>(set + slot);
      if (!held) held = ops::atomic::replace(set + slot, 0u, own);
      if (held && (w.key_of(~held) != w.key_of(j) || w.table_of(~held) != w.table_of(j))) continue;
      if (held && held < own) ops::atomic::raise(set + slot, own);
      w.list(kLeaders)[j] = uint32_t(slot);
      return;
    }
  }
};

struct FindLeaders : EachListed {
  static FJ_INLINE void visit(const Work& w, int64_t j) {
    const uint32_t leader = w.list(kLeaders)[j] = ~w.list(kSet)[w.list(kLeaders)[j]];
    w.list(kNew)[j] = leader == j;
    // Counts end at 255, so a hot key need not make threads wait for each other.
    uint32_t* const repeats = w.list(kRepeats) + leader;
    if (leader != j && w.tables[w.table_of(j)].counts &&
        *static_cast<volatile uint32_t*>(repeats) < 255) {
      ops::atomic::add(repeats, 1u);
    }
  }
};

// Numbers the listed ids that have a flag. The flags are in kNew, until that is needed.
struct RankFlagged : EachListed {
  static FJ_INLINE int64_t term(const Work& w, int64_t j) { return w.list(kNew)[j]; }

  static FJ_INLINE void put(const Work& w, int64_t j, int64_t before, int64_t is_flagged) {
    w.list(kRanks)[j] = uint32_t(2 * before + is_flagged);
  }

  static FJ_INLINE void finish(const Work& w, int64_t total) { w.control->flagged = total; }
};

// Counts the flagged ids of a table, and notes how each feature's ranks become the table's own.
FJ_INLINE int64_t count_flagged(const Work& w, int64_t lead) {
  const auto before = [&](int64_t f) {
    const auto is_earlier = [&](int64_t j) { return w.list(kFeatures)[j - 1] < f; };
    const int64_t j = last_where(w.control->listed + 1, is_earlier);
    return j < w.control->listed ? int64_t(w.list(kRanks)[j] / 2) : w.control->flagged;
  };
  int64_t total = 0;
  for (int64_t f = lead; f >= 0; f = w.batch.features[f].next) {
    w.first_ranks[f] = before(f) - total;
    total = before(f + 1) - w.first_ranks[f];
  }
  return total;
}

// The last check before anything changes.
struct CheckRoom : EachFeature {
  static FJ_INLINE void visit(const Work& w, int64_t lead) {
    const Table* table = led_by(w, lead);
    if (!table) return;
    Tally& tally = w.tallies[w.batch.features[lead].table];
    const int64_t distinct = tally.distinct = count_flagged(w, lead);
    if (tally.is_crowded && distinct > table->max_rows && w.absent != kIsLoaned) {
      return w.refuse(kTooManyKeys, lead, distinct);
    }
    const Progress& progress = *table->progress;
    const bool changes = w.changes_tables();
    const int64_t more = changes ? distinct - progress.free_count : distinct + w.loaned(*table);
    if (more <= 0 || progress.used + more <= (changes ? table->limit : table->capacity)) return;
    tally.wanted = progress.used + more;
    w.refuse(kMustGrow, lead, tally.wanted);
  }
};

}  // namespace fj::keyed
