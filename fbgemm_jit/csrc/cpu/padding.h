// Takes the padding out of a batch, so that a kernel neither fetches, counts nor sorts it.
#pragma once

#include <stdlib.h>

#include "cpu/batch.h"

namespace fj::cpu {

// Where each id has its own row of the matrix, padding keeps its place as an id that is skipped.
template <class Id>
void mark_padding(const Batch& batch, const Team& team, Id* marked) {
  for_each_part<Pooling::none>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
    const Id* const ids = static_cast<const Id*>(batch.ids.data);
    const int64_t padding = batch.features[f].padding;
    for (int64_t p = begin; p < end; ++p) marked[p] = ids[p] == padding ? -1 : ids[p];
  });
}

// Neither loop over the ids has a branch that depends on them.
template <class Id>
void drop_padding(const Batch& batch, const Team& team, int64_t* offsets, Id* kept,
                  float* weights) {
  const Id* const ids = static_cast<const Id*>(batch.ids.data);
  for_each_part<Pooling::sum>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
    const Integers given = batch.offsets;
    const Feature feature = copy_feature(batch.features[f]);
    for (int64_t bag = begin, p = given[begin]; bag < end; ++bag) {
      const int64_t stop = given[bag + 1];
      offsets[bag + 1] = feature.count_unpadded(ids, p, stop);
      p = stop;
    }
  });
  offsets[0] = 0;
  for (int64_t bag = 0; bag < batch.bag_count; ++bag) offsets[bag + 1] += offsets[bag];
  if (offsets[batch.bag_count] == batch.id_count) return;
  for_each_part<Pooling::sum>(batch, team, [&](int64_t f, int64_t begin, int64_t end) {
    const int64_t padding = batch.features[f].padding;
    const int64_t first = batch.offsets[begin], start = offsets[begin], stop = offsets[end];
    const auto keep = [=](auto* to, const auto* from) {
      if (padding == kNoPadding) {
        memcpy(to + start, from + first, (stop - start) * sizeof *to);
        return;
      }
      for (int64_t p = first, n = start; n < stop; ++p) {
        const bool stays = ids[p] != padding;
        to[n] = from[p];
        n += stays;
      }
    };
    keep(kept, ids);
    if (batch.sample_weights) keep(weights, batch.sample_weights);
  });
}

template <class Config>
Status without_padding(const Call& call, Fault& fault, Status (*kernel)(const Call&, Fault&)) {
  const Batch& batch = call.batch;
  const bool marks = Config::kPooling == Pooling::none || is_one_hot(call);
  if (has_bad_offset(call) || (marks && !batch.skip_bad_ids && has_bad_id(call))) {
    return describe_fault(batch, fault);
  }
  const int64_t words = batch.bag_count + 1 + batch.id_count;
  const int64_t floats = batch.sample_weights ? batch.id_count : 0;
  auto* const offsets = static_cast<int64_t*>(malloc(8 * words + 4 * floats));
  if (!offsets) return kOutOfMemory;
  void* const ids = offsets + batch.bag_count + 1;
  float* const weights = floats ? reinterpret_cast<float*>(offsets + words) : nullptr;

  const Team team = call.runtime.for_work(8 * (batch.id_count + batch.bag_count));
  const auto rewrite = [&](auto* typed) {
    marks ? mark_padding(batch, team, typed) : drop_padding(batch, team, offsets, typed, weights);
  };
  batch.ids.wide ? rewrite(static_cast<int64_t*>(ids)) : rewrite(static_cast<int32_t*>(ids));
  Call own = call;
  if (marks) {
    own.batch.ids.data = ids, own.batch.skip_bad_ids = true;
  } else if (offsets[batch.bag_count] < batch.id_count) {
    own.batch.ids.data = ids, own.batch.id_count = offsets[batch.bag_count];
    own.batch.offsets = {offsets, true}, own.batch.sample_weights = weights;
  }
  const Status status = kernel(own, fault);
  free(offsets);
  // At its position in the batch as it was given.
  return status == kBadId ? describe_fault(batch, fault) : status;
}

}  // namespace fj::cpu
