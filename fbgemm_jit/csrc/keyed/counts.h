// Counts the keys that have no row yet, in a fixed amount of memory: a count-min sketch. A key has
// four bytes in one cache line, which other keys may share, and its count is the least of them.
#pragma once

#include "common/noise.h"
#include "keyed/table.h"

namespace fj::keyed {

constexpr int64_t kWordsPerLine = 16;
// All counts are halved after so many keys for each line, when about 1 key in 200 counts too much.
constexpr int64_t kKeysPerLine = 4;

struct Count {
  uint32_t* line;
  uint32_t choices;

  FJ_INLINE Count(const Table& table, int64_t key) {
    const uint64_t hash = mix(0, key);
    line = table.counts + ((hash >> 32) * table.count_lines >> 32) * kWordsPerLine;
    choices = uint32_t(hash);
  }

  FJ_INLINE uint32_t* word(int i) const { return line + 4 * i + (choices >> 4 * i & 3); }
  FJ_INLINE int shift(int i) const { return 8 * (choices >> (4 * i + 2) & 3); }

  FJ_INLINE void add(int64_t amount) const {
    for (int i = 0; i < 4; ++i) add_to_byte(word(i), shift(i), amount);
  }

  FJ_INLINE int64_t read() const {
    int64_t least = 255;
    for (int i = 0; i < 4; ++i) least = lesser(least, *word(i) >> shift(i) & 255);
    return least;
  }
};

FJ_INLINE uint32_t halved(uint32_t four_counts) { return four_counts >> 1 & 0x7f7f7f7fu; }

}  // namespace fj::keyed
