// Which rank an id goes to, and as what. ops/sparse/bucketize.py has the messages.
#pragma once

#include "ops/checks.h"

namespace fj::ops {

enum BucketCheck {
  kNegativeBlockSize = kOwnChecks,
  kNoBlocks,
  kUnevenBlocks,
  kBlocksOverflow,
  kFirstBoundaryNotZero,
  kBoundaryFalls,
  kBucketOverflows
};

using Uint128 = unsigned __int128;

// Divides by a multiplication, whose quotient is right or one too small.
struct Divisor {
  uint64_t value, reciprocal;

  struct Result {
    uint64_t quotient, remainder;
  };

  static FJ_INLINE Divisor of(uint64_t value) { return {value, value ? UINT64_MAX / value : 0}; }

  FJ_INLINE Result divide(uint64_t number) const {
    const uint64_t quotient = uint64_t(Uint128(number) * reciprocal >> 64);
    const uint64_t remainder = number - quotient * value;
    const bool is_short = remainder >= value;
    return {quotient + is_short, is_short ? remainder - value : remainder};
  }
};

struct Bucket {
  uint64_t rank, id;
};

// Deals all ids out to the ranks in turn.
struct InTurn {
  Divisor ranks;

  FJ_INLINE Bucket operator()(uint64_t id, int64_t) const {
    const Divisor::Result dealt = ranks.divide(id);
    return {dealt.remainder, dealt.quotient};
  }
};

// A feature's rule. Ids below `limit` lie in a range that belongs to one rank. The others are dealt
// out to the blocks in turn.
struct BucketRule {
  uint64_t limit;
  Divisor ids_per_rank, blocks, blocks_per_rank;
  const int64_t* boundaries;  // or null, if the ranges are even
  int64_t is_unbounded;

  FJ_INLINE Bucket operator()(uint64_t id, int64_t ranks) const {
    if (__builtin_expect(id < limit && !boundaries, 1)) {
      const Divisor::Result place = ids_per_rank.divide(id);
      return {place.quotient, place.remainder};
    }
    if (id < limit) {
      const int64_t rank = last_where(ranks, [&](int64_t r) { return boundary(r) <= id; });
      return {uint64_t(rank), id - boundary(rank)};
    }
    const Divisor::Result dealt = blocks.divide(id);
    if (!boundaries || !is_unbounded) {
      return {blocks_per_rank.divide(dealt.remainder).quotient, dealt.quotient};
    }
    // The blocks are spread evenly from the first boundary to the last.
    const Uint128 scaled = Uint128(dealt.remainder) * boundary(ranks);
    const auto has_begun = [&](int64_t r) { return Uint128(boundary(r)) * blocks.value <= scaled; };
    return {uint64_t(last_where(ranks, has_begun)), dealt.quotient};
  }

  // Calls use(rule) with the leanest function of an id and `ranks` that equals this rule.
  template <class Use>
  FJ_INLINE void simplify(const Use& use) const {
    if (!limit && !boundaries && blocks_per_rank.value == 1) return use(InTurn{blocks});
    use(*this);
  }

  FJ_INLINE uint64_t boundary(int64_t rank) const { return boundaries[rank]; }
};

struct BucketSettings {
  int64_t features, ranks;
  // Each may be null: no ranges, a block to each rank, even ranges.
  Integers block_sizes, total_blocks;
  const int64_t* boundaries;
};

// For `map`. A rule made of bad settings still gives ranks that exist.
struct MakeRules : BucketSettings {
  int64_t count;
  BucketRule* rules;

  FJ_INLINE int64_t work() const { return 64 * count; }

  FJ_INLINE Problem operator()(int64_t t) const {
    const int64_t size = block_sizes.data ? block_sizes[t] : 0;
    const int64_t blocks = total_blocks.data ? total_blocks[t] : ranks;
    BucketRule& rule = rules[t] = {0, {}, Divisor::of(ranks), Divisor::of(1), nullptr, size == 0};
    if (size < 0) return {kNegativeBlockSize, {t, size}};
    if (blocks <= 0) return {kNoBlocks, {t, blocks}};
    if (boundaries) {
      const int64_t* own = boundaries + t * (ranks + 1);
      if (own[0]) return {kFirstBoundaryNotZero, {t, own[0]}};
      for (int64_t r = 1; r <= ranks; ++r) {
        if (own[r] < own[r - 1]) return {kBoundaryFalls, {t, r, own[r], own[r - 1]}};
      }
      rule.boundaries = own;
      if (size) rule.limit = own[ranks];
      if (!size) rule.blocks = Divisor::of(blocks);
      return {};
    }
    if (blocks % ranks) return {kUnevenBlocks, {t, blocks, ranks}};
    if (Uint128(size) * uint64_t(blocks) >> 64) return {kBlocksOverflow, {t, size, blocks}};
    rule.limit = uint64_t(size) * blocks;
    rule.ids_per_rank = Divisor::of(uint64_t(size) * (blocks / ranks));
    rule.blocks = Divisor::of(blocks);
    rule.blocks_per_rank = Divisor::of(blocks / ranks);
    return {};
  }
};

}  // namespace fj::ops
