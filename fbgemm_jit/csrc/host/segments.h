// The operators that copy segments of rows: those of ops/sparse/permute.py, ops/jagged/keyed.py and
// ops/jagged/dense.py that inference needs.
#pragma once

#include <math.h>
#include <stdio.h>

#include "host/checks.h"
#include "host/kernels.h"
#include "host/stack.h"
#include "ops/padding.h"
#include "ops/picks.h"

namespace fj::host {

// Gives -1 for none.
inline int64_t checked_hint(Text name, optional<int64_t> hint, int64_t source_rows) {
  if (!hint) return -1;
  require(*hint >= 0, "{} is {}, but cannot be negative", name, *hint);
  require(!*hint || source_rows, "{} is {}, but there are no rows to choose", name, *hint);
  return *hint;
}

inline Transfer transfer(const Tensor& source, const Tensor& target) {
  if (!source || !target.numel()) return {};
  const int64_t rows = target.sizes()[0];
  return {source.data(), source.sizes()[0], target.data(), rows, target.bytes() / rows, 0};
}

// Flattens values whose lengths count elements, as FBGEMM does. They must then cover them all.
inline void as_elements(Tensor& values, const Tensor& lengths) {
  if (values.dim() == 1) return;
  const int64_t count = lengths.numel(), size = values.numel();
  const Scratch offsets(count + 1, values.device());
  run("OffsetsOf", values.device(),
      ops::OffsetsOf{count, lengths.integers(), {offsets.words, true}, size, size},
      {{"lengths", "lengths"},
       {"limit", "the number of elements in values (jagged_index_select moves rows)"}});
  values = values.flattened();
}

using Permuted = std::tuple<Tensor, Tensor, MaybeTensor>;

// The checked `lengths` are so many items of `group` segments each.
inline Permuted select_segments(const Tensor& permute, const Tensor& lengths, int64_t items,
                                int64_t group, bool gives_matrix, Tensor& values, Tensor& weights,
                                optional<int64_t> hint) {
  const Device device = values.device();
  rows("values", values, device);
  as_elements(values, lengths);
  Text limit = "the length of values";
  if (weights) rows("weights", weights, device);
  if (weights && weights.sizes()[0] < values.numel()) {
    if (weights.numel() == values.numel()) {
      weights = weights.flattened();
    } else {
      values = values.narrow(0, 0, weights.sizes()[0]), limit = "the length of weights";
    }
  }
  const int64_t count = permute.numel(), words = lengths.numel() + 2 * count + 2;
  int64_t size;
  require(!__builtin_mul_overflow(count, group, &size), "the size of the lengths overflows");
  Tensor new_lengths = gives_matrix ? lengths.new_empty({count, group}) : lengths.new_empty({size});
  const Scratch scratch(words, device);
  ops::SelectSegments select{};
  select.count = count, select.indices = permute.integers(), select.items = items;
  select.group = group, select.lengths = lengths.integers();
  select.new_lengths = new_lengths.data();
  select.rows = values.sizes()[0], select.scratch = scratch.words, select.plans = true;
  select.hint = checked_hint("permuted_lengths_sum", hint, select.rows);
  const auto run_select = [&] {
    run("SelectSegments", device, select,
        {{"indices", "permute"},
         {"lengths", "lengths"},
         {"hint", "permuted_lengths_sum"},
         {"limit", limit}});
  };
  if (!hint) run_select(), select.hint = scratch.read(words - 1), select.plans = false;
  Tensor new_values = values.new_rows(select.hint);
  Tensor new_weights = weights ? weights.new_rows(select.hint) : Tensor();
  select.values = transfer(values, new_values), select.weights = transfer(weights, new_weights);
  run_select();
  return {std::move(new_lengths), std::move(new_values), std::move(new_weights)};
}

inline Permuted permute_1D_sparse_data(Tensor& permute, Tensor& lengths, Tensor& values,
                                       MaybeTensor& weights, optional<int64_t> hint) {
  flat("permute", permute, values.device());
  dense("lengths", lengths, values.device(), kAnyDims, kIntegers);
  return select_segments(permute, lengths, lengths.numel(), 1, false, values, weights, hint);
}

inline Permuted permute_2D_sparse_data(Tensor& permute, Tensor& lengths, Tensor& values,
                                       MaybeTensor& weights, optional<int64_t> hint) {
  flat("permute", permute, values.device());
  dense("lengths", lengths, values.device(), 2, kIntegers);
  const int64_t* sizes = lengths.sizes();
  return select_segments(permute, lengths, sizes[0], sizes[1], true, values, weights, hint);
}

inline Permuted permute_2D_sparse_data_input1D(Tensor& permute, Tensor& lengths, Tensor& values,
                                               int64_t stride, MaybeTensor& weights,
                                               optional<int64_t> hint) {
  flat("lengths", lengths, values.device());
  const int64_t bags = lengths.numel(), features = bags / greater(stride, 1);
  require(stride >= 0 && features * stride == bags,
          "stride is {}, but must divide the {} entries of lengths", stride, bags);
  // With no bags, nothing tells how many features there are to choose from.
  if (!stride) permute = permute.new_empty({0});
  flat("permute", permute, values.device());
  return select_segments(permute, lengths, features, stride, false, values, weights, hint);
}

inline Tensors keyed_jagged_index_select_dim1(Tensor& values, Tensor& lengths, Tensor& offsets,
                                              Tensor& indices, int64_t batch_size,
                                              MaybeTensor& weights, optional<int64_t> hint) {
  const Device device = values.device();
  rows("values", values, device);
  vector("lengths", lengths, device);
  vector("offsets", offsets, device);
  vector("indices", indices, device);
  const int64_t segments = lengths.numel(), keys = segments / greater(batch_size, 1);
  check_length("offsets", offsets, segments + 1, "one more than lengths");
  if (weights) {
    rows("weights", weights, device);
    check_length("weights", weights, values.sizes()[0], "one for each of values");
  }
  require(batch_size >= 0 && keys * batch_size == segments,
          "batch_size is {}, which does not divide the {} segments into keys", batch_size,
          segments);
  const int64_t count = keys * indices.numel(), rows = values.sizes()[0];
  const Scratch ends(count + 1, device);
  const ops::Cuts from{offsets.integers(), false}, to{{ends.words, true}, false};
  const ops::Picks picks{count, keys, batch_size, indices.numel(), indices.integers(),
                         from,  to,   rows};
  Tensor new_lengths = lengths.new_empty({count});
  const Text name = "selected_lengths_sum";
  run("PlanPicks", device,
      ops::PlanPicks{picks, lengths.integers(), new_lengths.integers(),
                     checked_hint(name, hint, rows)},
      {{"indices", "indices"}, {"offsets", "offsets"}, {"hint", name}});
  const auto copy = [&, total = hint ? *hint : ends.read(count)](const Tensor& source) {
    Tensor target = source.new_rows(total);
    return run("CopyPicks", device, ops::CopyPicks{picks, transfer(source, target)}),
           target.alias();
  };
  Tensors results;
  results.push_back(copy(values));
  results.push_back(std::move(new_lengths));
  if (weights) results.push_back(copy(weights));
  return results;
}

// As Python prints it.
inline std::string spelled_float(double number) {
  char text[32];
  for (int digits = 15; digits <= 17; ++digits) {
    if (snprintf(text, sizeof text, "%.*g", digits, number), atof(text) == number) break;
  }
  return text + std::string(strpbrk(text, ".en") ? "" : ".0");
}

// Eight bytes of it, in this dtype.
inline uint64_t fill_pattern(double fill, Dtype dtype) {
  if (!bit_cast<uint64_t>(fill)) return 0;
  const std::string name = spelled(dtype), number = spelled_float(fill);
  require(name.find("complex") == Text::npos, "the padding value is {}, but for {} must be 0",
          number, name);
  const int64_t count = 8 / dtype.size();
  if (name.find("int") != Text::npos) {
    const bool is_signed = name.find("uint") == Text::npos;
    const double end = ldexp(1, 64 / count - is_signed);
    if (count == 1 && fill == end) return UINT64_MAX >> is_signed;  // which a double rounds up
    require(trunc(fill) >= -end * is_signed && fill < end,
            "the padding value is {}, which {} cannot hold", number, name);
  }
  const Tensor exact = Tensor::empty({count}, kFloat64, kCpu);
  for (int64_t i = 0; i < count; ++i) exact.data<double>()[i] = fill;
  return *exact.to(dtype).data<uint64_t>();
}

inline Tensor jagged_to_padded_dense(Tensor& values, Tensors& offsets, Shape& max_lengths,
                                     double padding_value) {
  const Device device = values.device();
  const int64_t levels = offsets.size();
  const auto name = [](int64_t i) { return "offsets[" + spelled(i) + "]"; };
  require(levels, "offsets is an empty list, but needs a tensor for each level");
  check_not_emptied("offsets", offsets);
  for (int64_t i = 0; i < levels; ++i) offsets_vector(name(i), offsets[i], device);
  require(max_lengths.size() == offsets.size(), "max_lengths is {}, but offsets has {} levels",
          max_lengths, levels);
  for (const int64_t length : max_lengths) {
    require(length >= 0, "max_lengths has {}, but a length cannot be negative", length);
  }
  rows("values", values, device);
  int64_t slots = offsets[0].numel() - 1;
  Shape shape = values.shape();
  shape[0] = slots, shape.insert(shape.begin() + 1, max_lengths.begin(), max_lengths.end());
  Tensor result = values.new_empty(shape);
  // For each of the dense form's segments at a level, the jagged one that it holds, or -1.
  Tensor sources;
  const auto copy = [&](int64_t i, const Tensor& source, Tensor& target, Text limit,
                        uint64_t fill) {
    const int64_t row_bytes = target.bytes() / greater(slots * max_lengths[i], 1);
    run("CopyLevel", device,
        ops::CopyLevel{source.data(), offsets[i].numel() - 1, offsets[i].integers(),
                       source.sizes()[0], slots, max_lengths[i], true, row_bytes, fill,
                       sources.data<int64_t>(), target.data()},
        {{"offsets", name(i)}, {"limit", limit}});
  };
  for (int64_t i = 0; i + 1 < levels; ++i) {
    Shape numbers(offsets[i + 1].numel() - 1);
    for (size_t j = 0; j < numbers.size(); ++j) numbers[j] = j;
    Tensor chosen = Tensor::empty({slots, max_lengths[i]}, kInt64, device);
    copy(i, Tensor::of_words(numbers.data(), numbers.size(), device), chosen,
         "the number of segments in " + name(i + 1), -1);
    slots = chosen.numel(), sources = std::move(chosen);
  }
  copy(levels - 1, values, result, "the length of values",
       fill_pattern(padding_value, values.dtype()));
  return result;
}

}  // namespace fj::host
