// The bookkeeping of FBGEMM's batched embeddings: which feature and sample each bag or lookup
// belongs to. ops/tbe/infos.py has the messages.
#pragma once

#include "ops/checks.h"
#include "ops/then.h"

namespace fj::ops {

enum InfoCheck {
  kWrongPartitionEnd = kOwnChecks,
  kInfoOverflows,
  kBadRankOffset,
  kOutputOverflows,
  kNoSuchFeature,
  kBadKey,
  kTooManyRuns
};

// For `map`. They have to rise from exactly 0 to exactly `most`.
struct CheckPartition : CheckOffsets {
  FJ_INLINE Problem operator()(int64_t i) const {
    if (i == 0 && offsets[i] != 0) return {kWrongPartitionEnd, {i, offsets[i], 0}};
    if (i == count - 1 && offsets[i] != most) return {kWrongPartitionEnd, {i, offsets[i], most}};
    return CheckOffsets::operator()(i);
  }
};

// A feature and a sample in 32 bits, of which the sample has the lowest.
struct InfoWords {
  int64_t bits;

  FJ_INLINE int32_t pack(int64_t t, int64_t b) const { return (uint64_t(t) << bits) + b; }
  FJ_INLINE int64_t feature(int64_t word) const { return int64_t(uint32_t(word)) >> bits; }

  FJ_INLINE Problem check(int64_t t, int64_t b) const {
    return t >> (32 - bits) || b >> bits ? Problem{kInfoOverflows, {t, b, bits}} : Problem{};
  }
};

struct VariableBatches {
  int64_t features, ranks, bags;
  Integers first_bags, rank_offsets, output_offsets;
  Integers column_offsets;  // or null, if each feature has `width` columns
  int64_t width;
  InfoWords words;
  int64_t* row_offsets;
  int32_t* infos;

  FJ_INLINE int64_t first_bag(int64_t t) const { return lesser(greater(first_bags[t], 0), bags); }
  FJ_INLINE int64_t first_sample(int64_t t, int64_t r) const {
    return rank_offsets[t * (ranks + 1) + r];
  }
};

// For `map`, over the entries of `rank_offsets`.
struct CheckRanks : VariableBatches {
  int64_t count;

  FJ_INLINE int64_t work() const { return 8 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t t = i / (ranks + 1), r = i % (ranks + 1), offset = rank_offsets[i];
    const int64_t batch = first_bag(t + 1) - first_bag(t);
    const int64_t previous = r ? greater(rank_offsets[i - 1], 0) : 0;
    const int64_t least = r == ranks ? batch : previous, most = r ? batch : 0;
    if (offset < least || offset > most) return {kBadRankOffset, {t, r, offset, least, most}};
    return {};
  }
};

// For `map`.
struct DescribeBags : VariableBatches {
  int64_t count;

  FJ_INLINE int64_t work() const { return 16 * count; }

  FJ_INLINE Problem operator()(int64_t bag) const {
    const int64_t t = last_where(features, [&](int64_t f) { return first_bags[f] <= bag; });
    const int64_t b = bag - first_bag(t);
    const int64_t r = last_where(ranks, [&](int64_t rank) { return first_sample(t, rank) <= b; });
    const int64_t row = b - lesser(greater(first_sample(t, r), 0), b);
    const int64_t from = column_offsets.data ? column_offsets[t] : 0;
    const int64_t to = column_offsets.data ? column_offsets[t + 1] : width;
    const int64_t start = output_offsets[r * features + t];
    // A caller that wants only the info words gives any numbers, such as widths of -1.
    const __int128 place = start + row * (__int128(to) - from);
    const bool fits = (row_offsets[bag] = int64_t(place)) == place;
    infos[bag] = words.pack(t, b);
    return fits ? words.check(t, b) : Problem{kOutputOverflows, {t, r, start, from, to}};
  }
};

struct DescribeBatches {
  VariableBatches all;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(CheckPartition{{all.features + 1, all.first_bags, all.bags, nullptr}});
    steps.map(CheckRanks{all, all.features * (all.ranks + 1)});
    steps.map(DescribeBags{all, all.bags});
  }
};

// For `map`. Gives each lookup its row among those of all tables, and a tag for its origin.
struct KeyLookups {
  enum Tag { kInfoWord, kPosition, kPositionInFeature };

  int64_t count, features, bags, batch;
  Integers first_rows, indices, offsets;
  Integers bag_infos;  // or null, if each feature has `batch` bags
  InfoWords words;
  int64_t last_key, tag;
  Integers keys, tags;
  int64_t* sort_keys;

  FJ_INLINE int64_t work() const { return 16 * count; }

  FJ_INLINE Problem operator()(int64_t p) const {
    keys.set(p, 0), tags.set(p, 0), sort_keys[p] = 0;
    const int64_t bag = last_where(bags, [&](int64_t i) { return offsets[i] <= p; });
    const int64_t t = bag_infos.data ? words.feature(bag_infos[bag]) : bag / batch;
    if (t >= features) return {kNoSuchFeature, {bag, t, features}};
    const int64_t index = indices[p], first = first_rows[t];
    if (index < -1 || first < 0 || index > last_key - first) {
      return {kBadKey, {p, index, t, first, last_key}};
    }
    const int64_t key = first + index;
    // As a sort by the low bits would, this puts -1 last.
    keys.set(p, key), sort_keys[p] = key ^ INT64_MIN;
    if (tag != kInfoWord) {
      const int64_t start = tag == kPosition ? 0 : lesser(greater(offsets[bag], 0), p);
      tags.set(p, (p - start) * features + t);
      return {};
    }
    tags.set(p, bag_infos.data ? bag_infos[bag] : words.pack(t, bag % batch));
    return bag_infos.data ? Problem{} : words.check(t, bag % batch);
  }
};

using CheckAndKeyLookups = Then<CheckPartition, KeyLookups>;

// For `scan`. Lists the first `room` runs of equal keys.
struct FindRuns {
  int64_t count;
  Integers keys, distinct;
  int64_t room;
  int32_t *starts, *total;

  FJ_INLINE int64_t term(int64_t i) const { return i == 0 || keys[i] != keys[i - 1]; }

  FJ_INLINE Problem put(int64_t i, int64_t run, int64_t is_first) const {
    if (is_first && run < room) distinct.set(run, keys[i]), starts[run] = int32_t(i);
    return {};
  }

  FJ_INLINE Problem finish(int64_t runs) const {
    *total = int32_t(lesser(runs, room));
    return runs > room ? Problem{kTooManyRuns, {room, runs}} : Problem{};
  }

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.scan(*this);
  }
};

}  // namespace fj::ops
