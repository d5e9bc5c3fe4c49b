// Calls `Visitor::visit(call, feature, its number, position)`, which tells whether an id is valid.
#pragma once

#include "cpu/batch.h"

namespace fj::cpu {

// Visits a run of one feature's ids. A visitor may specialize it, to take many at a time.
template <class Visitor>
struct Run {
  static FJ_INLINE bool visit(const Call& call, int64_t f, int64_t begin, int64_t end) {
    // Local copies, which no store can alias.
    const Call own = call;
    const Feature feature = copy_feature(call.batch.features[f]);
    bool all_valid = true;
    for (int64_t p = begin; p < end; ++p) all_valid &= Visitor::visit(own, feature, f, p);
    return all_valid;
  }
};

template <class Visitor>
Status each_id(const Call& call, Fault& fault) {
  if (has_bad_offset(call)) return describe_fault(call.batch, fault);
  Flag bad_id;
  const Team team = call.runtime.for_work(32 * call.batch.id_count);
  for_each_part<Pooling::none>(call.batch, team, [&](int64_t f, int64_t begin, int64_t end) {
    if (!Run<Visitor>::visit(call, f, begin, end)) bad_id.raise();
  });
  return bad_id.raised && !call.batch.skip_bad_ids ? describe_fault(call.batch, fault) : kOk;
}

}  // namespace fj::cpu
