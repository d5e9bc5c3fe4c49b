// A hash map from any int64 to a row. A bucket is one cache line, so most searches miss the cache
// once. Zeros are an empty map. Served files hold one, so the hash and the layout are a format.
#pragma once

#include "ops/atomics.h"

namespace fj {

// What a key without a row becomes.
constexpr int64_t kAbsent = -1;

struct alignas(8) Bucket {
  static constexpr int kSlots = 5;
  int64_t keys[kSlots];
  uint32_t rows[kSlots];  // one more than the row, or 0 in an empty slot
  // A byte for each of four classes of keys: how many found this bucket full, and went on to the
  // next. So a search knows where to stop, and erasing leaves no tombstones.
  uint32_t passed;

  FJ_INLINE uint32_t row_if(int slot, int64_t key) const {
    return rows[slot] & -uint32_t(keys[slot] == key);
  }

  FJ_INLINE int64_t row_of(int64_t key) const {
    const uint32_t found =
        row_if(0, key) | row_if(1, key) | row_if(2, key) | row_if(3, key) | row_if(4, key);
    return int64_t(found) - 1;
  }

  // A bit for each.
  FJ_INLINE unsigned empty_slots() const {
    return unsigned(!rows[0]) | !rows[1] << 1 | !rows[2] << 2 | !rows[3] << 3 | !rows[4] << 4;
  }
};

FJ_INLINE void fetch_soon([[maybe_unused]] const void* address) {
#ifndef __CUDACC__
  __builtin_prefetch(address, 0, 2);  // into the second level, which has more misses under way
#endif
}

// Adds to one of a word's bytes. One that has reached 255 stays there.
FJ_INLINE void add_to_byte(uint32_t* word, int shift, int64_t amount) {
  for (uint32_t old = *static_cast<volatile uint32_t*>(word), seen;; old = seen) {
    const int64_t count = old >> shift & 255;
    if (count == 255) return;
    const uint32_t sum = uint32_t(lesser(greater(count + amount, 0), 255));
    seen = ops::atomic::replace(word, old, (old & ~(255u << shift)) | sum << shift);
    if (seen == old) return;
  }
}

// Threads may all find, all insert or all erase at once, as long as they write distinct keys.
struct KeyIndex {
  Bucket* buckets;
  int64_t bucket_count;  // from 1 to 2^32 - 1

  // Only its high half is well mixed.
  static FJ_INLINE uint64_t hash(int64_t key) {
    uint64_t x = uint64_t(key);
    x = (x ^ (x >> 33)) * 0xff51afd7ed558ccdull;
    return (x ^ (x >> 33)) * 0xc4ceb9fe1a85ec53ull;
  }

  static FJ_INLINE int class_shift(uint64_t hash) { return int(hash >> 27 & 24); }
  FJ_INLINE int64_t home(uint64_t hash) const { return (hash >> 32) * bucket_count >> 32; }
  FJ_INLINE int64_t after(int64_t bucket) const {
    return bucket + 1 < bucket_count ? bucket + 1 : 0;
  }

  FJ_INLINE bool was_passed(int64_t bucket, uint64_t hash) const {
    return buckets[bucket].passed >> class_shift(hash) & 255;
  }

  FJ_INLINE int64_t find(int64_t key) const {
    const uint64_t hashed = hash(key);
    for (int64_t b = home(hashed), left = bucket_count; left > 0; --left, b = after(b)) {
      const int64_t row = buckets[b].row_of(key);
      if (row >= 0 || !was_passed(b, hashed)) return row;
    }
    return kAbsent;
  }

  // A CPU calls these two ahead of a write, the second once the first has had time.
  FJ_INLINE void fetch_home(int64_t key) const { fetch_soon(buckets + home(hash(key))); }

  FJ_INLINE void fetch_rest([[maybe_unused]] int64_t key, [[maybe_unused]] bool is_present) const {
#ifndef __CUDACC__
    const int64_t first = home(hash(key));
    const bool goes_on =
        is_present ? buckets[first].row_of(key) < 0 : !buckets[first].empty_slots();
    for (int i = 1; i <= 2; ++i)
      fetch_soon(buckets + lesser(first + i * goes_on, bucket_count - 1));
#endif
  }

  // The key is absent. Tells whether there was room.
  FJ_INLINE bool insert(int64_t key, int64_t row) const {
    const uint64_t hashed = hash(key);
    for (int64_t b = home(hashed), left = bucket_count; left > 0; --left, b = after(b)) {
      Bucket& bucket = buckets[b];
      for (unsigned empty = bucket.empty_slots(); empty; empty &= empty - 1) {
        const int i = lowest_bit(empty);
        if (ops::atomic::replace(bucket.rows + i, 0u, uint32_t(row + 1))) continue;
        bucket.keys[i] = key;
        return true;
      }
      add_to_byte(&bucket.passed, class_shift(hashed), 1);
    }
    return false;
  }

  // Gives the row that the key had.
  FJ_INLINE int64_t erase(int64_t key) const {
    const int64_t row = find(key);
    const uint64_t hashed = hash(key);
    for (int64_t b = home(hashed); row >= 0; b = after(b)) {
      Bucket& bucket = buckets[b];
      if (bucket.row_of(key) < 0) {
        add_to_byte(&bucket.passed, class_shift(hashed), -1);
        continue;
      }
      int slot = 0;
      for (int i = 1; i < Bucket::kSlots; ++i) {
        slot += i * (bucket.row_if(i, key) != 0);
      }
      bucket.rows[lesser(slot, Bucket::kSlots - 1)] = 0;
      break;
    }
    return row;
  }

 private:
  // Of five, from a table of two bits for each of the first four.
  static FJ_INLINE int lowest_bit(unsigned bits) {
    return bits & 15 ? 0x12131210u >> 2 * (bits & 15) & 3 : 4;
  }
};

}  // namespace fj
