// A stable sort of records by their `row`, least significant digit first.
#pragma once

#include "cpu/team.h"

namespace fj::cpu {

constexpr int kMaxDigitBits = 14;
constexpr int64_t kSortCounters = 1 << kMaxDigitBits;

// Turns each thread's count of each digit into the position of its first such record.
inline void counts_to_starts(uint32_t* counters, int64_t digits, const Team& team) {
  const Team adders = team.for_work(4 * digits * team.size);
  uint32_t totals[Team::kMaxSize + 1];
  const auto each_counter = [&](int64_t part, auto visit) {
    const int64_t end = digits * (part + 1) / adders.size;
    for (int64_t d = digits * part / adders.size; d < end; ++d) {
      for (int64_t piece = 0; piece < team.size; ++piece)
        visit(counters[piece * kSortCounters + d]);
    }
  };
  adders.run(adders.size - 1, [&](int64_t part, int64_t) {
    uint32_t total = 0;
    each_counter(part, [&](uint32_t counter) { total += counter; });
    totals[part + 1] = total;
  });
  totals[0] = 0;
  for (int64_t part = 1; part < adders.size; ++part) totals[part] += totals[part - 1];
  adders.run(adders.size, [&](int64_t part, int64_t) {
    uint32_t total = totals[part];
    each_counter(part, [&](uint32_t& counter) {
      const uint32_t size = counter;
      counter = total, total += size;
    });
  });
}

// Sorts `records`, which may trade places with `spare` on the way. `counters` has room for
// kSortCounters for each thread of the team.
template <class Record>
void radix_sort(Record*& records, Record*& spare, int64_t count, uint32_t largest_row,
                const Team& team, uint32_t* counters) {
  const int bits = bit_width(largest_row);
  // Few records do not pay for many buckets.
  const int64_t pieces = team.size;
  const int most_bits = lesser(kMaxDigitBits, greater(7, bit_width(count / pieces) - 2));
  const int passes = divide_up(bits, most_bits);
  for (int pass = 0, shift = 0; pass < passes; ++pass) {
    const int digit_bits = divide_up(bits - shift, passes - pass);
    const uint32_t mask = (1u << digit_bits) - 1;
    const auto each_record = [&](bool restarts, auto visit) {
      team.run(pieces, [&, shift, mask](int64_t piece, int64_t) {
        uint32_t* own = counters + piece * kSortCounters;
        if (restarts) memset(own, 0, sizeof(uint32_t) << digit_bits);
        const Record* end = records + count * (piece + 1) / pieces;
        const auto local_visit = visit;
        const uint32_t local_shift = shift, local_mask = mask;
        for (const Record* at = records + count * piece / pieces; at < end; ++at) {
          local_visit(*at, own[(at->row >> local_shift) & local_mask]);
        }
      });
    };
    each_record(true, [](const Record&, uint32_t& counter) { ++counter; });
    counts_to_starts(counters, int64_t(mask) + 1, team);
    Record* const sorted = spare;
    each_record(false, [sorted](const Record& record, uint32_t& next) { sorted[next++] = record; });
    spare = records;
    records = sorted;
    shift += digit_bits;
  }
}

}  // namespace fj::cpu
