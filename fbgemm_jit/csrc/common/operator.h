// What ops/launch.py passes to an operator's kernel, and what it hears back.
#pragma once

#include "common/call.h"

namespace fj {

// A check that an argument's contents failed. Checks count from 1, in the order of the variant's
// `messages`, and the values fill that message in.
struct Problem {
  int64_t check;
  int64_t values[5];
};

// Every field of an Operation is 8 bytes wide: int64_t, double, a pointer, or a struct of those.
template <class Runtime, class Operation>
struct Request {
  Runtime runtime;
  Operation operation;
};

}  // namespace fj
