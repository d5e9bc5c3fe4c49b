// Two operations that `map` runs in one call, so that the first one's problem is the one reported.
// A GPU runs the second whatever the first has met, so the second must be safe on any input.
#pragma once

#include "common/operator.h"

namespace fj::ops {

template <class First, class Second>
struct Then {
  First first;
  Second second;
};

}  // namespace fj::ops
