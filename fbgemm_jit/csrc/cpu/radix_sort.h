// A stable sort of records by their `row`, least significant digit first.
#pragma once

#include "cpu/team.h"

namespace fj::cpu {

constexpr int kMaxDigitBits = 14;
constexpr int64_t kSortCounters = 1 << kMaxDigitBits;

inline int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

// Sorts `records`, which may trade places with `spare` on the way. `counters` has room for
// kSortCounters for each thread of the team.
template <class Record>
void radix_sort(Record*& records, Record*& spare, int64_t count, uint32_t largest_row,
                const Team& team, uint32_t* counters) {
  const int bits = bit_width(largest_row);
  // Few records do not pay for many buckets.
  const int passes = divide_up(bits, lesser(kMaxDigitBits, greater(7, bit_width(count) - 2)));
  const int64_t pieces = team.size;
  for (int pass = 0, shift = 0; pass < passes; ++pass) {
    const int digit_bits = divide_up(bits - shift, passes - pass);
    const uint32_t mask = (1u << digit_bits) - 1;
    const auto each_record = [&](auto visit) {
      team.run(pieces, [&, shift, mask](int64_t piece, int64_t) {
        uint32_t* own = counters + piece * kSortCounters;
        const Record* end = records + count * (piece + 1) / pieces;
        const auto local_visit = visit;
        const uint32_t local_shift = shift, local_mask = mask;
        for (const Record* at = records + count * piece / pieces; at < end; ++at) {
          local_visit(*at, own[(at->row >> local_shift) & local_mask]);
        }
      });
    };
    for (int64_t piece = 0; piece < pieces; ++piece) {
      memset(counters + piece * kSortCounters, 0, sizeof(uint32_t) << digit_bits);
    }
    each_record([](const Record&, uint32_t& counter) { ++counter; });
    uint32_t total = 0;
    for (uint32_t digit = 0; digit <= mask; ++digit) {
      for (int64_t piece = 0; piece < pieces; ++piece) {
        uint32_t& counter = counters[piece * kSortCounters + digit];
        const uint32_t size = counter;
        counter = total;
        total += size;
      }
    }
    Record* const sorted = spare;
    each_record([sorted](const Record& record, uint32_t& next) { sorted[next++] = record; });
    spare = records;
    records = sorted;
    shift += digit_bits;
  }
}

}  // namespace fj::cpu
