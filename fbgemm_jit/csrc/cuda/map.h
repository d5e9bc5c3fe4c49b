// Calls an operation on each of its items, a thread to each. cpu/map.h has its form.
#pragma once

#include "common/operator.h"
#include "cuda/launcher.h"
#include "ops/then.h"

namespace fj::cuda {

template <class Operation>
FJ_KERNEL void map_items(const Stream stream, const Operation operation) {
  if (thread_index() >= operation.count) return;
  const Problem problem = operation(thread_index());
  if (problem.check) stream.report(problem);
}

template <class Operation>
Status map(const Request<Stream, Operation>& request, Problem& problem) {
  Launcher launcher(request.runtime);
  launcher.launch(map_items<Operation>, request.operation.count, request.runtime,
                  request.operation);
  return launcher.finish(problem);
}

template <class First, class Second>
Status map(const Request<Stream, ops::Then<First, Second>>& request, Problem& problem) {
  const auto& [runtime, both] = request;
  const Status status = map(Request<Stream, First>{runtime, both.first}, problem);
  return status ? status : map(Request<Stream, Second>{runtime, both.second}, problem);
}

}  // namespace fj::cuda
