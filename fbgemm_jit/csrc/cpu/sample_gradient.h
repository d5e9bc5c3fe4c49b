// The gradient of per-sample weights: each id's row times the gradient of its bag.
#pragma once

#include "cpu/batch.h"
#include "cpu/columns.h"

namespace fj::cpu {

template <class Config>
__attribute__((flatten)) void dot_with_rows(const Call& call,
                                            const typename Config::Rule::Step& step, int64_t f,
                                            int64_t begin, int64_t end) {
  using Weights = typename Config::Weights;
  using Weight = typename Weights::Stored;
  using Gradient = const typename Config::Output::Stored;
  const Batch batch = call.batch;
  const Storage storage = call.storage;
  const Feature feature = copy_feature<typename Config::Width>(batch.features[f]);

  const Block<Gradient> gradients =
      Items<Config::kPooling>{batch}.template block<Gradient>(call.matrix, f, 0);
  const Floats bound = spread(storage.max_gradient());
  const int64_t distance = prefetch_distance(feature.dim * sizeof(Weight));
  const int64_t last = end - 1;
  const auto is_valid = [&](int64_t id) {
    return uint64_t(id) < uint64_t(feature.rows) && !(Config::kPadded && feature.is_padding(id));
  };

  const Items<Config::kPooling> items{batch};
  for_each_item<Config::kPooling>(batch, begin, end, [&](int64_t bag, int64_t start, int64_t stop) {
    const int64_t first = items.first_id(bag), length = items.length(bag);
    const float share = items.share(
        feature,
        Config::kPadded ? feature.count_unpadded(batch.ids, first, first + length) : length);
    Gradient* gradient = items.row(call.matrix, f, gradients, bag);
    for (int64_t p = start; p < stop; ++p) {
      const RowAddress ahead{storage, feature, batch.ids[lesser(p + distance, last)]};
      if (is_valid(ahead.row)) {
        prefetch_row<Weights, typename Config::Width>(uintptr_t(ahead.weights<Weight>()),
                                                      feature.dim);
      }
      const RowAddress address{storage, feature, batch.ids[p]};
      float dot = 0;
      if (is_valid(address.row)) {
        const RowReader<Weights> row(address.weights<Weight>(), feature.dim);
        dot = fold_row<rule_math::Sum, typename Config::Width>(feature.dim, [&](Slice at) {
          const Floats g = load<typename Config::Output>(gradient + at.column, at.count);
          return rule_math::clip(g, bound) * row(at.column, at.count);
        });
        dot *= share * Config::Rule::lookup_scale(step, address);
      }
      static_cast<float*>(call.result)[p] = dot;
    }
  });
}

template <class Config>
Status sample_gradient(const Call& call, Fault& fault) {
  if (*call.lookup_step != *call.storage.step) return kStaleRows;
  if (has_bad_offset(call)) return describe_fault(call.batch, fault);
  if (meets_unfilled_row(call)) return kFileNotReady;
  const auto step = call.storage.prepare<typename Config::Rule>();
  for_each_part<Pooling::none>(call.batch, team_for(call),
                               [&](int64_t f, int64_t begin, int64_t end) {
                                 dot_with_rows<Config>(call, step, f, begin, end);
                               });
  return kOk;
}

}  // namespace fj::cpu
