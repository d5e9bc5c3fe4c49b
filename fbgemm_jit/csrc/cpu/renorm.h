// Applies max_norm, ahead of a lookup.
#pragma once

#include "common/renorm.h"
#include "cpu/columns.h"
#include "cpu/each_id.h"

namespace fj::cpu {

template <class Config>
struct Renorm {
  using Weights = typename Config::Weights;
  using Weight = typename Weights::Stored;

  static FJ_INLINE bool visit(const Call& call, const Feature& feature, int64_t f, int64_t p) {
    const Batch& batch = call.batch;
    const RowAddress address{call.storage, feature, batch.ids[p]};
    if (!has_limit(address)) return true;
    const int64_t dim = feature.dim;
    const RowAddress ahead{call.storage, feature, batch.ids[lesser(p + 16, batch.id_count - 1)]};
    prefetch_row<Weights, AnyWidth>(ahead.likely_weights<Weight>(), dim);

    // Padding comes in runs.
    if (p > Items<Pooling::none>{batch}.first_of(f) && batch.ids[p - 1] == address.row) return true;

    Weight* const weights = address.weights<Weight>();
    const RowReader<Weights> row(weights, dim);
    const float type = float(feature.norm_type);
    const auto size = [&](Slice at) { return rule_math::abs(row(at.column, at.count)); };
    const auto power = [&](Slice at) {
      const Floats base = size(at);
      if (type == 2 || type == 1) return type == 2 ? base * base : base;
      return map_lanes([&](int lane) { return rule_math::pow(base[lane], type); });
    };
    const float total = type == kInfinity ? fold_row<rule_math::Max>(dim, size)
                                          : fold_row<rule_math::Sum>(dim, power);
    const float factor = claim_factor<Config>(call, address, total);
    if (factor == 1) return true;
    if constexpr (Weights::kIsScaled) {
      multiply_scaling<Weights>(weights, dim, factor);
    } else {
      for_each_slice(dim, [&](Slice at) {
        store<Weights>(weights + at.column, row(at.column, at.count) * factor, at.count);
      });
    }
    return true;
  }
};

template <class Config>
Status renorm(const Call& call, Fault& fault) {
  if (has_bad_offset(call) || (!call.batch.skip_bad_ids && has_bad_id(call))) {
    return describe_fault(call.batch, fault);
  }
  return each_id<Renorm<Config>>(call, fault);
}

}  // namespace fj::cpu
