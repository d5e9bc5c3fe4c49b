// One row, its gradient and its state, as an emitted optimizer sees them.
#pragma once

#include "common/narrow_states.h"
#include "common/noise.h"
#include "common/slots.h"
#include "cpu/columns.h"

namespace fj::cpu {

// Elements that hold step numbers, or are computed from them.
struct Doubles {
  double lanes[kLanes];
};

FJ_INLINE double lane_of(double value, int) { return value; }
FJ_INLINE double lane_of(Floats values, int lane) { return values[lane]; }
FJ_INLINE double lane_of(const Doubles& values, int lane) { return values.lanes[lane]; }

// Whether a row is too long to prefetch at once, which would leave memory idle while the rule runs.
// The rule then fetches a later row a line at a time, as it writes its own.
template <class Config>
FJ_INLINE bool fetches_as_it_goes(int64_t dim) {
  return !Config::Width::kMost && !Config::kSparse && dim > 128;
}

// Calls visit(format, address) on a row's weights, and on each state that has a value for each.
template <class Config, class Visit>
FJ_INLINE void for_each_array(const RowAddress& address, const Visit& visit) {
  using Weights = typename Config::Weights;
  visit(Weights{}, uintptr_t(address.weights<typename Weights::Stored>()));
  FJ_UNROLL
  for (int i = 0; i < kMaxStates; ++i) {
    if (!(Config::Rule::kElementStates >> i & 1)) continue;
    if (is_narrow<typename Config::Rule>(i)) {
      visit(bfloat16{}, uintptr_t(narrow_element_state(address, i)));
    } else {
      visit(float32{}, uintptr_t(address.element_state(i)));
    }
  }
}

template <class Config>
struct RuleRow {
  using Rule = typename Config::Rule;
  using Weights = typename Config::Weights;

  RowAddress address, later;
  typename Weights::Stored* weights;
  Floats* summed_gradient;
  uint32_t noise_key;
  RowReader<Weights> old_row{weights, address.feature.dim};

  FJ_INLINE float dim() const { return float(address.feature.dim); }
  FJ_INLINE float row_state(int i) const { return read_row_state<Rule>(address, i); }
  FJ_INLINE void set_row_state(int i, float value) const {
    write_row_state<Rule>(address, i, value);
  }

  FJ_INLINE Floats element(float value) const { return spread(value); }
  FJ_INLINE Floats element(const Doubles& values) const {
    return map_lanes([&](int lane) { return float(values.lanes[lane]); });
  }

  template <class Function, class... Operands>
  FJ_INLINE Doubles in_double(const Function& function, const Operands&... operands) const {
    Doubles result;
    for (int i = 0; i < kLanes; ++i) result.lanes[i] = function(lane_of(operands, i)...);
    return result;
  }

  FJ_INLINE Floats gradient(Slice at) const { return summed_gradient[at.vector]; }
  FJ_INLINE Floats weight(Slice at) const { return old_row(at.column, at.count); }

  FJ_INLINE Floats element_state(int i, Slice at) const {
    if (is_narrow<Rule>(i))
      return load<bfloat16>(narrow_element_state(address, i) + at.column, at.count);
    return load<float32>(address.element_state(i) + at.column, at.count);
  }

  FJ_INLINE void set_element_state(int i, Slice at, Floats value) const {
    if (is_narrow<Rule>(i))
      return store<bfloat16>(narrow_element_state(address, i) + at.column, value, at.count);
    store<float32>(address.element_state(i) + at.column, value, at.count);
  }

  // Scaled values wait for their scaling, in the place of the gradient, which has had its last use.
  FJ_INLINE void set_weight(Slice at, Floats value) const {
    if constexpr (Weights::kIsScaled) {
      summed_gradient[at.vector] = value;
    } else {
      round_and_store(at, value);
    }
  }

  template <class Fold, class Term>
  FJ_INLINE float fold(Fold, const Term& term) const {
    return fold_row<Fold, typename Config::Width>(address.feature.dim, term);
  }

  template <class Visit>
  FJ_INLINE void for_each(const Visit& visit) const {
    const int64_t dim = address.feature.dim;
    for_each_slice<typename Config::Width>(dim, [&](Slice at) FJ_ALWAYS {
      if (fetches_as_it_goes<Config>(dim)) {
        for_each_array<Config>(later, [&](auto format, uintptr_t row) FJ_ALWAYS {
          prefetch(row + at.column * format.kBits / 8, 1);
        });
      }
      visit(at);
    });
    if constexpr (Weights::kIsScaled) {
      const auto value = [&](Slice at) { return summed_gradient[at.vector]; };
      const Fit fit = Weights::fit(-fold(rule_math::Max{}, [&](Slice at) { return -value(at); }),
                                   fold(rule_math::Max{}, value));
      for_each_slice<typename Config::Width>(
          dim, [&](Slice at) { round_and_store(at, fit.unrounded_code(value(at))); });
      Weights::write_scaling(weights + Weights::scaling_offset(dim), fit);
    }
  }

  FJ_INLINE void round_and_store(Slice at, Floats value) const {
    if constexpr (Config::kStochasticRounding) {
      const Words noise = column_noise(noise_key, lane_numbers() + uint32_t(at.column));
      value = Weights::round_randomly(value, noise);
    }
    store<Weights>(weights + at.column, value, at.count);
  }
};

// The squared norm of a row, once it is multiplied by the second hyperparameter.
template <class Config, class Read>
FJ_INLINE float scaled_squares(const Storage& storage, int64_t dim, const Read& read) {
  const Floats factor = spread(float(storage.hyperparameters[1]));
  return fold_row<rule_math::Sum, typename Config::Width>(dim, [&](Slice at) {
    const Floats value = read(at) * factor;
    return value * value;
  });
}

// Hands a row's summed gradient to the rule. A sparse gradient's goes to the slot of `position`.
template <class Config>
FJ_INLINE void use_gradient(const Call& call, const typename Config::Rule::Step& step,
                            const RowAddress& address, int64_t later_row, Floats* total,
                            uint32_t noise_key, int64_t position) {
  using Weight = typename Config::Weights::Stored;
  Weight* weights = nullptr;
  if constexpr (Config::kSparse) {
    const int64_t slot = slot_of(call.batch, address, position), dim = address.feature.dim;
    if constexpr (Config::kSquares) {
      const auto sum = [&](Slice at) { return total[at.vector]; };
      static_cast<float*>(call.result)[slot] = scaled_squares<Config>(address.storage, dim, sum);
      return;
    }
    weights = static_cast<Weight*>(address.storage.weights) + slot * call.batch.max_dim;
    static_cast<Extent*>(call.result)[slot] = {address.first_element(), dim};
  } else {
    weights = address.weights<Weight>();
    address.note_change();
  }
  const RowAddress later{address.storage, address.feature, later_row};
  Config::Rule::update(step, RuleRow<Config>{address, later, weights, total, noise_key});
}

// Of the row that the rule gets as its `later` one, this may leave it all but the last lines.
template <class Config, Level kInto, bool kIsLater = false>
FJ_INLINE void prefetch_rule_row(const RowAddress& address) {
  const int64_t dim = address.feature.dim;
  for_each_array<Config>(address, [&](auto format, uintptr_t row) FJ_ALWAYS {
    if (kIsLater && fetches_as_it_goes<Config>(dim)) {
      prefetch<kInto>(row + dim * format.kBits / 8 + format.kScalingBytes - 1, 1);
    } else {
      prefetch_row<decltype(format), typename Config::Width, kInto>(row, dim);
    }
  });
  FJ_UNROLL
  for (int i = 0; i < kMaxStates; ++i) {
    if (!(Config::Rule::kRowStates >> i & 1)) continue;
    const bool narrow = is_narrow<typename Config::Rule>(i);
    prefetch<kInto>(
        narrow ? uintptr_t(narrow_row_state(address, i)) : uintptr_t(&address.row_state(i)), 1);
  }
}

// Fetches the rows that come too early for a loop to fetch them ahead. row_at(i) gives one.
template <class Config, class RowAt>
FJ_INLINE void prefetch_first_rows(const Storage& storage, const Feature& table, int64_t count,
                                   const RowAt& row_at) {
  for (int64_t i = 0; !Config::kSparse && i < count; ++i) {
    prefetch_rule_row<Config, Level::second>({storage, table, row_at(i)});
  }
}

}  // namespace fj::cpu
