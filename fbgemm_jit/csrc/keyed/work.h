// What the stages that turn a batch's keys into rows share. embedding/keyed/rows.py lays it out.
//
// A stage has `count(work)`, which a GPU reads on the device, and then either `visit(work, i)` for
// each item, in any order, or for running sums `term(work, i)`, `put(work, i, before, term)` and
// `finish(work, total)`. cpu/keys.h and cuda/keys.h run them.
#pragma once

#include "common/embedding.h"
#include "keyed/table.h"

namespace fj::keyed {

// Like kAbsent and kRemappedPadding, this is skipped as a row. No stage gives it one.
constexpr int64_t kLeftOut = -3;

// Beside those of Status.
enum Refusal : int { kMustGrow = 16, kTooManyKeys, kRowsInUse, kKeptOut };

// What happens to a key that has no row.
enum Absent : int64_t {
  kStays,
  kIsRefused,
  kIsAdmitted,  // once it has been seen often enough
  kIsForced,    // into a row, even of a frozen table
  // These two leave the table as it is. The key gets a row past the last, as if it were admitted,
  // or else in any case, until the loans are called in.
  kIsPreviewed,
  kIsLoaned,
};

enum Stamp : int64_t { kNoStamp, kStamp, kStampAndCount };

// All zeros at first.
struct Control {
  int64_t status, feature, amount;  // of a refusal
  int64_t has_crowded_table;
  int64_t listed;   // ids that may need a row
  int64_t flagged;  // the total of the last running sum over them
  int64_t new_rows;
};

// One for each table, all zeros at first.
struct Tally {
  int64_t lead;        // its first feature
  int64_t is_crowded;  // with more ids than `max_rows`, so that all are listed, to be counted
  int64_t distinct;
  int64_t wanted;  // the rows that it must have room for
  // Its part of `targets` has so many free rows, then unused ones, and then evicted ones.
  int64_t first_target, recycled, appended, evicted;
  int64_t found, next_hand;  // in the search for those
  uint64_t threshold;
  int64_t halves_counts;
};

constexpr int64_t kSamples = 1024;

// A call's `result`.
struct Request {
  const Table* tables;
  const Table* tables_on_host;
  int64_t table_count;
  Absent absent;
  Stamp stamp;
  int64_t now;
  int64_t held_ticks;      // a row that was used at most so long ago is not evicted
  int64_t keeps_loans;     // or else they are called in first
  int64_t gives_keys;      // for rows, in the place of all that
  const int64_t* skipped;  // if given, an id is left out where this is negative
  // A GPU tells the host here how many rows each table uses, less the ids that it has been sent.
  int64_t* reports;
  int64_t ids_sent;
  Control* control;
  Tally* tallies;
  int64_t* first_ranks;  // for each feature
  uint64_t* samples;
  int64_t* scan_sums;
  uint32_t* lists;  // kLists of them, each with room for all ids
};

enum List { kPositions, kFeatures, kLeaders, kRepeats, kRanks, kNew, kTargets, kSet, kLists = 9 };

struct Work : Request {
  Batch batch;
  const int64_t* seed;
  int64_t* rows;
  int64_t table;  // for the stages that serve only one
  int64_t lanes;  // how many threads write a new row

  // The ids that may need a row are listed by position. Of those with one key and table, the first
  // leads the others, and counts their repeats. Those that get a row have a rank, and then a place
  // in the list of new ones, beside their target.
  FJ_INLINE uint32_t* list(List which) const { return lists + which * batch.id_count; }

  FJ_INLINE int64_t key_of(int64_t listed) const { return batch.ids[list(kPositions)[listed]]; }
  FJ_INLINE int64_t& row_of(int64_t listed) const { return rows[list(kPositions)[listed]]; }
  FJ_INLINE int64_t table_of(int64_t listed) const {
    return batch.features[list(kFeatures)[listed]].table;
  }

  FJ_INLINE int64_t first_id(int64_t f) const { return Items<Pooling::none>{batch}.first_of(f); }
  FJ_INLINE int64_t feature_at(int64_t p) const {
    return Items<Pooling::none>{batch}.feature_of(p);
  }

  FJ_INLINE bool changes_tables() const { return absent == kIsAdmitted || absent == kIsForced; }
  FJ_INLINE int64_t loaned(const Table& of) const { return keeps_loans ? of.progress->loaned : 0; }
  FJ_INLINE bool leaves_absent(const Table& of) const {
    return of.is_frozen && absent != kIsForced && absent != kIsLoaned;
  }

  // Completes the row that the index gave for the key at p.
  FJ_INLINE int64_t settle(const Table& of, int64_t p, int64_t row) const {
    if (of.has_padding && batch.ids[p] == of.padding) return kRemappedPadding;
    return (skipped && skipped[p] < 0) || (row < 0 && leaves_absent(of)) ? kLeftOut : row;
  }

  FJ_INLINE int64_t key_in(const Table& of, int64_t row) const {
    return uint64_t(row) < uint64_t(of.capacity) ? of.keys[row] : of.padding;
  }

  // A stage that follows a refusal has no items.
  FJ_INLINE int64_t unless_refused(int64_t count) const { return control->status ? 0 : count; }

  // Of several at once, the first to come is reported.
  FJ_INLINE void refuse(int status, int64_t feature, int64_t amount) const {
    if (ops::atomic::replace(&control->status, int64_t(0), int64_t(status))) return;
    control->feature = feature, control->amount = amount;
  }
};

}  // namespace fj::keyed
