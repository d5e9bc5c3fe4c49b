// Runs several primitives in one call. cpu/steps.h has the form of an operation.
#pragma once

#include "cuda/gather.h"
#include "cuda/map.h"
#include "cuda/scan.h"

namespace fj::cuda {

struct StreamWithScratch {
  Stream stream;
  int64_t* scratch;
};

struct Steps {
  const StreamWithScratch& runtime;
  Launcher launcher{runtime.stream};

  template <class Operation>
  void map(const Operation& operation) {
    if (operation.count) {
      launcher.launch(map_items<Operation>, operation.count, runtime.stream, operation);
    }
  }

  template <class Operation>
  void scan(const Operation& operation) {
    cuda::scan(launcher, runtime.stream, operation, runtime.scratch);
  }

  template <class Layout>
  void gather(const Layout& layout, const Transfer& rows) {
    cuda::gather(launcher, layout, rows);
  }
};

template <class Operation>
Status steps(const Request<StreamWithScratch, Operation>& request, Problem& problem) {
  Steps steps{request.runtime};
  request.operation(steps);
  return steps.launcher.finish(problem);
}

}  // namespace fj::cuda
