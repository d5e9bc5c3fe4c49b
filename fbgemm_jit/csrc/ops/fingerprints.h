// Hashes each row's bytes, so that embedding/deltas/ can tell which rows have changed.
#pragma once

#include "common/noise.h"
#include "common/operator.h"

namespace fj::ops {

struct FingerprintRows {
  int64_t count;
  const uint8_t* rows;
  int64_t row_bytes;
  int64_t salt;
  const int64_t* keys;  // of the rows, or null
  int64_t* fingerprints;

  FJ_INLINE int64_t work() const { return count * (row_bytes + 16); }

  // It is a sum with a term for each word, and is never 0.
  FJ_INLINE Problem operator()(int64_t i) const {
    const uint8_t* const row = rows + i * row_bytes;
    const int64_t words = row_bytes / 8;
    const auto term = [=](int64_t w) {
      uint64_t word;
      memcpy(&word, row + 8 * w, 8);
      return mix(word, w);
    };
    uint64_t sum = 0, rest = 0, lanes[8] = {};
    int64_t w = 0;
    for (; w + 8 <= words; w += 8) {  // a fixed size, which compilers turn into vectors
#ifndef __CUDACC__
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(row) + 8 * w + 2048));
#endif
      for (int lane = 0; lane < 8; ++lane) lanes[lane] += term(w + lane);
    }
    for (const uint64_t lane : lanes) sum += lane;
    for (; w < words; ++w) sum += term(w);
    for (int64_t at = 8 * words; at < row_bytes; ++at) rest = rest << 8 | row[at];
    sum += mix(rest, words) + mix(keys ? keys[i] : 0, words + 1);
    fingerprints[i] = int64_t(mix(sum, salt) | 1);
    return {};
  }
};

}  // namespace fj::ops
