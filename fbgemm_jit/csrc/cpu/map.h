// Calls an operation on each of its `count` items, in any order. It has this form:
//
//   struct Operation {
//     int64_t count;  // and any other fields
//     FJ_INLINE int64_t work() const;  // about how many numbers all the items move
//     FJ_INLINE Problem operator()(int64_t i) const;  // {} if all is well
//   };
//
// If its work is 0, the CPU takes the items in order, on one thread. Where items are too small to
// take singly, an operation can overload `map_quickly`.
#pragma once

#include "common/operator.h"
#include "cpu/team.h"
#include "ops/then.h"

namespace fj::cpu {

// Does some of the items from `begin`, none of which has a problem, and gives where it stopped.
// That item is then done singly, and this is called again.
template <class Operation>
FJ_INLINE int64_t map_quickly(const Operation&, int64_t begin, int64_t) {
  return begin;
}

// Reports the first item's problem, whichever thread met one first.
template <class Operation>
Status map(const Request<Team, Operation>& request, Problem& problem) {
  struct Found {
    int64_t item;
    Problem problem;
  } found[Team::kMaxSize];
  const int64_t count = request.operation.count;
  const Team team = request.runtime.for_work(request.operation.work());
  for (int64_t worker = 0; worker < team.size; ++worker) found[worker] = {count, {}};
  team.split(count, [&](int64_t begin, int64_t end, int64_t worker) {
    const Operation operation = request.operation;  // a copy, which no store can alias
    for (int64_t i = begin; i < end && (i = map_quickly(operation, i, end)) < end; ++i) {
      const Problem met = operation(i);
      if (met.check && i < found[worker].item) found[worker] = {i, met};
    }
  });
  for (int64_t worker = 1; worker < team.size; ++worker) {
    if (found[worker].item < found[0].item) found[0] = found[worker];
  }
  problem = found[0].problem;
  return problem.check ? kBadArgument : kOk;
}

template <class First, class Second>
Status map(const Request<Team, ops::Then<First, Second>>& request, Problem& problem) {
  const auto& [runtime, both] = request;
  const Status status = map(Request<Team, First>{runtime, both.first}, problem);
  return status ? status : map(Request<Team, Second>{runtime, both.second}, problem);
}

}  // namespace fj::cpu
