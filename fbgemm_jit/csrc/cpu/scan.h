// Running sums, which wrap around. An operation has this form:
//
//   struct Operation {
//     int64_t count;  // and any other fields
//     FJ_INLINE int64_t term(int64_t i) const;  // may be called twice
//     FJ_INLINE Problem put(int64_t i, int64_t before, int64_t term) const;
//     FJ_INLINE Problem finish(int64_t total) const;
//   };
#pragma once

#include "common/operator.h"
#include "common/transfer.h"
#include "cpu/running_sums.h"
#include "cpu/team.h"

namespace fj::cpu {

// The operation is a copy, which no store can alias.
template <class Operation>
Problem scan_part(const Operation operation, int64_t begin, int64_t end, int64_t& total) {
  begin = scan_vectors(operation, begin, end, total);
  int64_t sum = total;
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) {
    const int64_t term = operation.term(i);
    const Problem met = operation.put(i, sum, term);
    if (__builtin_expect(met.check, 0)) return met;
    sum = wrapping_add(sum, term);
  }
  total = sum;
  return {};
}

// In blocks of a fixed size, which compilers turn into vectors even at -O2.
template <class Operation>
int64_t sum_part(const Operation operation, int64_t begin, int64_t end) {
  constexpr int64_t kBlock = 256;
  uint64_t sum = 0;
  for (; begin + kBlock <= end; begin += kBlock) {
    for (int64_t k = 0; k < kBlock; ++k) sum += operation.term(begin + k);
  }
  for (; begin < end; ++begin) sum += operation.term(begin);
  return sum;
}

// Gives the first item's problem.
template <class Operation>
Problem scan(const Team& all, const Operation& operation) {
  // Threads wake twice and read twice, which pays only on a long scan.
  const Team team = all.for_work(operation.count / 2);
  // The first part is scanned while the others are summed, and the last needs no sum.
  const int64_t parts = team.size == 1 ? 1 : team.size + 1;
  const auto start = [&](int64_t part) { return operation.count * part / parts; };
  int64_t sums[Team::kMaxSize + 1];
  Problem problems[Team::kMaxSize + 1];
  team.run(team.size, [&](int64_t part, int64_t) {
    int64_t sum = 0;
    if (part == 0) {
      problems[0] = scan_part(operation, 0, start(1), sum);
    } else {
      sum = sum_part(operation, start(part), start(part + 1));
    }
    sums[part] = sum;
  });
  if (problems[0].check) return problems[0];
  for (int64_t part = 1; part < team.size; ++part) {
    sums[part] = wrapping_add(sums[part - 1], sums[part]);
  }
  team.run(parts - 1, [&](int64_t before, int64_t) {
    problems[before + 1] = scan_part(operation, start(before + 1), start(before + 2), sums[before]);
  });
  for (int64_t part = 1; part < parts; ++part) {
    if (problems[part].check) return problems[part];
  }
  return operation.finish(sums[team.size - 1]);
}

}  // namespace fj::cpu
