// A stable counting sort of ids by rank. One thread takes a tile of consecutive bags, whose ids of
// one rank are also consecutive in the result, so a tile needs just one cursor for each rank.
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

  // Calls visit(feature, bags) on the parts of a tile.
  template <class Visit>
  FJ_INLINE void for_each_feature(int64_t tile, const Visit& visit) const {
    const int64_t batch_size = bag_count / features;
    const auto start = [&](int64_t t) { return first_bags ? first_bags[t] : t * batch_size; };
    Span rest = bags_of(tile);
    int64_t t = last_where(features, [&](int64_t t) { return start(t) <= rest.first; });
    for (; rest.first < rest.end; ++t) {
      const int64_t next = t + 1 < features ? greater(start(t + 1), rest.first) : rest.end;
      visit(t, Span{rest.first, lesser(next, rest.end)});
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
    for_each_feature(tile, [&](int64_t t, Span bags) {
      const BucketRule rule = rules[t];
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
    const bool in_words = (uintptr_t(c.weights) | c.weight_bytes) % 4 == 0;
    int64_t* const own_cursors = cursors + tile;
    for_each_feature(tile, [&](int64_t t, Span bags) {
      const BucketRule rule = rules[t];
      const bool keeps = c.feature_keeps_ids ? c.feature_keeps_ids[t] : c.keeps_ids;
      for (int64_t j = bags.first; j < bags.end; ++j) {
        const Span span = bag(j);
        for (int64_t i = span.first; i < span.end; ++i) {
          const Id id = c.ids[i];
          const Bucket bucket = rule(id, ranks);
          const int64_t place = own_cursors[bucket.rank * count]++;
          // Bags overlap if the sum of their lengths has wrapped around.
          if (place >= id_count) continue;
          c.new_ids[place] = keeps ? id : Id(bucket.id);
          if (is_plain) continue;
          if (c.positions) c.positions[place] = Id(i - span.first);
          if (c.places) c.places[i] = Id(place);
          if (c.id_ranks) c.id_ranks[i] = Id(bucket.rank);
          if (in_words && c.weight_bytes == 4) {
            c.template move_weight<uint32_t>(i, place, 1);
          } else if (in_words) {
            c.template move_weight<uint32_t>(i, place, c.weight_bytes / 4);
          } else {
            c.template move_weight<uint8_t>(i, place, c.weight_bytes);
          }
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
  Integers id_ranks, places;
  const int64_t* new_offsets;
  int64_t* cursors;  // a copy of those

  FJ_INLINE int64_t work() const { return 4 * id_count; }

  FJ_INLINE Problem operator()(int64_t j) const {
    Problem problem{};
    const Span span = bag(j);
    for (int64_t i = span.first; i < span.end; ++i) {
      const int64_t rank = id_ranks[i];
      const bool exists = uint64_t(rank) < uint64_t(ranks);
      const int64_t bucket = exists ? rank * count + j : j, place = cursors[bucket]++;
      places.set(i, lesser(place, id_count - 1));
      if (problem.check) continue;
      if (!exists) {
        problem = {kIndexOutOfRange, {i, rank, ranks}};
      } else if (place >= new_offsets[bucket + 1]) {
        problem = {kBucketOverflows, {bucket, new_offsets[bucket + 1] - new_offsets[bucket]}};
      }
    }
    return problem;
  }
};

}  // namespace fj::ops
