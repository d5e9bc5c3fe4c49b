// A stable counting sort of ids by rank. A CPU's thread, or a GPU's warp, takes a tile of
// consecutive bags. Its ids of one rank are also consecutive in the result, so it needs one cursor
// for each rank.
#pragma once

#include "ops/bucket_rule.h"

namespace fj::ops {

// The last one runs to the end, so that no id is left out whatever the lengths are.
struct BagOffsets {
  int64_t bag_count, id_count;
  int64_t* offsets;

  FJ_INLINE Span bag(int64_t j) const {
    return {offsets[j], j + 1 < bag_count ? offsets[j + 1] : id_count};
  }
};

struct Tiles : BagOffsets {
  int64_t count, tile_size, features, ranks;
  const int64_t* first_bags;  // of each feature, or null if they have equally many
  const BucketRule* rules;
  int64_t* cursors;  // [ranks, count]

  FJ_INLINE int64_t work() const { return 8 * id_count + ranks * bag_count; }

  FJ_INLINE Span bags_of(int64_t tile) const {
    return {tile * tile_size, lesser((tile + 1) * tile_size, bag_count)};
  }

  // The feature of a bag, which is known to be `among` these.
  FJ_INLINE int64_t feature_of(int64_t bag, Span among) const {
    const int64_t batch_size = bag_count / features;
    return among.first + last_where(among.end - among.first, [&](int64_t i) {
             const int64_t t = among.first + i;
             return (first_bags ? first_bags[t] : t * batch_size) <= bag;
           });
  }

  FJ_INLINE Span features_of(Span bags) const {
    return {feature_of(bags.first, {0, features}), feature_of(bags.end - 1, {0, features}) + 1};
  }

  // Calls visit(feature, bags, rule) on the parts of a tile.
  template <class Visit>
  FJ_INLINE void for_each_feature(int64_t tile, const Visit& visit) const {
    const int64_t batch_size = bag_count / features;
    const auto start = [&](int64_t t) { return first_bags ? first_bags[t] : t * batch_size; };
    Span rest = bags_of(tile);
    for (int64_t t = feature_of(rest.first, {0, features}); rest.first < rest.end; ++t) {
      const int64_t next = t + 1 < features ? greater(start(t + 1), rest.first) : rest.end;
      const Span bags{rest.first, lesser(next, rest.end)};
      rules[t].simplify([&](const auto& rule) { visit(t, bags, rule); });
      rest.first = next;
    }
  }
};

// For `map`. Leaves in each cursor the number of ids that it will place.
template <class Id, class Length>
struct CountBuckets : Tiles {
  const Id* ids;
  Length* lengths;

  FJ_INLINE Problem operator()(int64_t tile) const {
    const Span own = bags_of(tile);
    for (int64_t r = 0; r < ranks; ++r) {
      for (int64_t j = own.first; j < own.end; ++j) lengths[r * bag_count + j] = 0;
    }
    for_each_feature(tile, [&](int64_t, Span bags, const auto& shared) {
      const auto rule = shared;  // a copy, which no store can alias
      for (int64_t j = bags.first; j < bags.end; ++j) {
        const Span span = bag(j);
        for (int64_t i = span.first; i < span.end; ++i) {
          ++lengths[rule(ids[i], ranks).rank * bag_count + j];
        }
      }
    });
    for (int64_t r = 0; r < ranks; ++r) {
      int64_t total = 0;
      for (int64_t j = own.first; j < own.end; ++j) total += lengths[r * bag_count + j];
      cursors[r * count + tile] = total;
    }
    return {};
  }
};

// For `scan`.
struct StartCursors {
  int64_t count;
  int64_t* cursors;

  FJ_INLINE int64_t term(int64_t i) const { return cursors[i]; }
  FJ_INLINE Problem put(int64_t i, int64_t before, int64_t) const {
    cursors[i] = before;
    return {};
  }
  FJ_INLINE Problem finish(int64_t) const { return {}; }
};

template <class Id>
struct BucketContents {
  const Id* ids;
  Id* new_ids;
  int64_t keeps_ids;
  // All that follow may be null.
  const uint8_t* feature_keeps_ids;
  Id *positions, *places, *id_ranks;
  const char* weights;
  char* new_weights;
  int64_t weight_bytes;

  FJ_INLINE bool keeps(int64_t feature) const {
    return feature_keeps_ids ? feature_keeps_ids[feature] : keeps_ids;
  }

  // Writes all but the id itself. Its bag starts at `first`.
  FJ_INLINE void put_beside(int64_t i, int64_t place, int64_t first, uint64_t rank) const {
    if (positions) positions[place] = Id(i - first);
    if (places) places[i] = Id(place);
    if (id_ranks) id_ranks[i] = Id(rank);
    if ((uintptr_t(weights) | weight_bytes) % 4)
      return move_weight<uint8_t>(i, place, weight_bytes);
    if (weight_bytes == 4) return move_weight<uint32_t>(i, place, 1);
    move_weight<uint32_t>(i, place, weight_bytes / 4);
  }

  template <class Word>
  FJ_INLINE void move_weight(int64_t from, int64_t to, int64_t words) const {
    for (int64_t k = 0; k < words; ++k) {
      reinterpret_cast<Word*>(new_weights)[to * words + k] =
          reinterpret_cast<const Word*>(weights)[from * words + k];
    }
  }
};

// For `map`.
template <class Id>
struct FillBuckets : Tiles, BucketContents<Id> {
  FJ_INLINE Problem operator()(int64_t tile) const {
    const BucketContents<Id>& c = *this;
    const bool is_plain = !c.positions && !c.places && !c.weight_bytes;
    int64_t* const own_cursors = cursors + tile;
    for_each_feature(tile, [&](int64_t t, Span bags, const auto& shared) {
      const auto rule = shared;  // a copy, which no store can alias
      const bool keeps = c.keeps(t);
      for (int64_t j = bags.first; j < bags.end; ++j) {
        const Span span = bag(j);
        for (int64_t i = span.first; i < span.end; ++i) {
          const Id id = c.ids[i];
          const Bucket bucket = rule(id, ranks);
          const int64_t place = own_cursors[bucket.rank * count]++;
          // Bags overlap if the sum of their lengths has wrapped around.
          if (place >= id_count) continue;
          c.new_ids[place] = keeps ? id : Id(bucket.id);
          if (!is_plain) c.put_beside(i, place, span.first, bucket.rank);
        }
      }
    });
    return {};
  }
};

// Both types are unsigned.
template <class Id, class Length>
struct Bucketize {
  BucketSettings settings;
  const int64_t* first_bags;
  int64_t bag_count, id_count, tile_size;
  const Length* lengths;
  Length* new_lengths;
  int64_t* scratch;  // for the rules, the offsets and the cursors
  BucketContents<Id> contents;

  template <class Steps>
  void operator()(Steps& steps) const {
    static_assert(sizeof(BucketRule) == 9 * 8, "ops/sparse/bucketize.py leaves so much room");
    const int64_t features = settings.features, ranks = settings.ranks;
    BucketRule* rules = reinterpret_cast<BucketRule*>(scratch);
    int64_t* offsets = reinterpret_cast<int64_t*>(rules + features);
    int64_t* cursors = offsets + bag_count + 1;
    const BagOffsets bags{bag_count, id_count, offsets};
    const int64_t count = divide_up(bag_count, tile_size);
    const Tiles tiles{bags, count, tile_size, features, ranks, first_bags, rules, cursors};

    steps.map(MakeRules{settings, features, rules});
    const Integers either{lengths, sizeof(Length) == 8};
    steps.scan(OffsetsOf{bag_count, either, {offsets, true}, id_count, id_count});
    steps.map(CountBuckets<Id, Length>{tiles, contents.ids, new_lengths});
    steps.scan(StartCursors{ranks * count, cursors});
    steps.map(FillBuckets<Id>{tiles, contents});
  }
};

// For `map`, on bags. Finds where ids went from their ranks.
struct FindPlaces : BagOffsets {
  int64_t count, ranks;
  int64_t tile_size;  // for a GPU
  Integers id_ranks, places;
  const int64_t* new_offsets;
  int64_t* cursors;  // a copy of those

  FJ_INLINE int64_t work() const { return 4 * id_count; }

  FJ_INLINE Problem operator()(int64_t j) const {
    Problem problem{};
    const Span span = bag(j);
    for (int64_t i = span.first; i < span.end; ++i) {
      const int64_t bucket = safe_rank(i) * count + j;
      const Problem met = put(i, bucket, cursors[bucket]++);
      if (met.check && !problem.check) problem = met;
    }
    return problem;
  }

  FJ_INLINE int64_t safe_rank(int64_t i) const {
    return uint64_t(id_ranks[i]) < uint64_t(ranks) ? id_ranks[i] : 0;
  }

  FJ_INLINE Problem put(int64_t i, int64_t bucket, int64_t place) const {
    const int64_t rank = id_ranks[i];
    places.set(i, lesser(place, id_count - 1));
    if (uint64_t(rank) >= uint64_t(ranks)) return {kIndexOutOfRange, {i, rank, ranks}};
    if (place < new_offsets[bucket + 1]) return {};
    return {kBucketOverflows, {bucket, new_offsets[bucket + 1] - new_offsets[bucket]}};
  }
};

}  // namespace fj::ops
