// Runs several primitives in one call. An operation has this form:
//
//   struct Operation {
//     // any fields
//     template <class Steps>
//     void operator()(Steps& steps) const;  // calls steps.map, steps.scan and steps.gather
//   };
//
// The CPU stops at the first problem. A GPU runs on, so each step must be safe on any input, and
// the operation itself, which runs on the host, must not read a tensor.
#pragma once

#include "cpu/gather.h"
#include "cpu/map.h"
#include "cpu/scan.h"

namespace fj::cpu {

struct Steps {
  const Team& team;
  Problem& problem;

  template <class Operation>
  void map(const Operation& operation) {
    if (!problem.check) cpu::map(Request<Team, Operation>{team, operation}, problem);
  }

  template <class Operation>
  void scan(const Operation& operation) {
    if (!problem.check) problem = cpu::scan(team, operation);
  }

  template <class Layout>
  void gather(const Layout& layout, const Transfer& rows) {
    if (!problem.check) cpu::gather(team, layout, rows);
  }
};

template <class Operation>
Status steps(const Request<Team, Operation>& request, Problem& problem) {
  Steps steps{request.runtime, problem = {}};
  request.operation(steps);
  return problem.check ? kBadArgument : kOk;
}

}  // namespace fj::cpu
