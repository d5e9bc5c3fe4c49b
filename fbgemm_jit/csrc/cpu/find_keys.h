// Finds many keys on one thread, with their buckets prefetched and no branch that depends on a key.
#pragma once

#include "common/key_index.h"
#include "cpu/simd.h"

namespace fj::cpu {

// `Bucket::row_of`, in a third of the instructions where the processor has masks.
FJ_INLINE int64_t row_in(const Bucket& bucket, int64_t key) {
#if defined(__AVX512F__)
  Vector<long long, 8> line;
  memcpy(&line, &bucket, sizeof line);
  const auto wanted = decltype(line){} + key;
  const unsigned equal =
      FJ_X86(_mm512_cmpeq_epi64_mask(line, wanted), cmpq512_mask(line, wanted, 0, 0xff));
  const unsigned held = FJ_X86(_mm512_test_epi32_mask(line, line),
                               ptestmd512(Vector<int>(line), Vector<int>(line), 0xffff));
  const unsigned found = equal & held >> 10 & 31;
  // With no match this reads `passed`, and drops it.
  const uint32_t row = reinterpret_cast<const uint32_t*>(&bucket)[10 + __builtin_ctz(found | 32)];
  return int64_t(row & -uint32_t(found != 0)) - 1;
#else
  return bucket.row_of(key);
#endif
}

// Gives each key its row, or kAbsent, and counts those that are absent.
template <class Key, class Row>
int64_t find_keys(const KeyIndex index, const Key* keys, int64_t count, Row* rows) {
  // So far ahead, since in a skewed batch only a few of those keys miss the cache.
  constexpr int kBlock = 1024, kAhead = 128;
  // A key that is not in its first bucket waits in `later` for the next to arrive.
  struct Search {
    uint32_t position, bucket;
  } later[kBlock + 1];
  uint32_t homes[kBlock + kAhead];
  const auto fetch = [&](int64_t bucket) { fetch_soon(index.buckets + bucket); };
  const auto home_of = [&](int64_t p) { return uint32_t(index.home(KeyIndex::hash(keys[p]))); };
  for (int64_t p = 0; p < lesser(count, kAhead); ++p) fetch(home_of(p));

  int64_t absent = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int size = int(lesser(kBlock, count - first));
    if (first + kBlock + kAhead <= count) {  // a fixed size, which compilers turn into vectors
      for (int i = 0; i < kBlock + kAhead; ++i) homes[i] = home_of(first + i);
    } else {
      for (int i = 0; i < size + kAhead; ++i) homes[i] = home_of(lesser(first + i, count - 1));
    }
    int waiting = 0;
    for (int i = 0; i < size; ++i) {
      fetch(homes[i + kAhead]);
      const int64_t row = row_in(index.buckets[homes[i]], keys[first + i]);
      rows[first + i] = Row(row);
      later[waiting] = {uint32_t(i), homes[i]};
      waiting += row < 0;
    }
    absent += waiting;
    for (int64_t left = index.bucket_count - 1; waiting && left; --left) {
      int going = 0;
      for (int w = 0; w < waiting; ++w) {
        const auto [i, bucket] = later[w];
        const bool goes_on = index.was_passed(bucket, KeyIndex::hash(keys[first + i]));
        later[going] = {i, uint32_t(index.after(bucket))};
        fetch(goes_on ? later[going].bucket : bucket);
        going += goes_on;
      }
      waiting = 0;
      for (int w = 0; w < going; ++w) {
        const Search search = later[w];
        const int64_t row = row_in(index.buckets[search.bucket], keys[first + search.position]);
        rows[first + search.position] = Row(row);
        later[waiting] = search;
        waiting += row < 0;
      }
      absent -= going - waiting;
    }
  }
  return absent;
}

}  // namespace fj::cpu
