// The lookup of FBGEMM's quantized module, with its bounds modes and its pruning.
// compat/inference/lookup.py has the other side.
#pragma once

#include "host/lookup.h"
#include "ops/bounds.h"
#include "ops/pruning.h"

namespace fj::host {

enum BoundsMode { kFatal, kWarning, kIgnore, kNoCheck };

// Raises on offsets or indices out of range, or else repairs them in place. Counts the repairs.
inline int64_t check_bounds(Tensor& rows, const Tensor& indices, const Tensor& offsets,
                            BoundsMode mode) {
  if (mode == kNoCheck) return 0;
  const Device device = offsets.device();
  vector("rows_per_table", rows, device);
  const int64_t features = rows.numel(), bags = offsets.numel() - 1;
  const int64_t batch = features ? bags / features : 0;
  require(bags == features * batch,
          "offsets has {} entries, but needs one more than a multiple of the {} of rows_per_table",
          bags + 1, features);
  // Not the module's own counter, which the threads share.
  const Scratch faults(1, device);
  run("CheckBounds", device,
      ops::CheckBounds{{features,
                        bags,
                        batch,
                        indices.numel(),
                        rows.integers(),
                        {},
                        mode == kFatal,
                        indices.integers(),
                        offsets.integers(),
                        {faults.words, true}}});
  return faults.read(0);
}

// Gives each id's stored row, or -1. The offsets are sound.
template <bool kHashed>
Tensor stored_rows(const Tables& tables, const Tensor& ids, const Tensor& offsets, Tensor& entries,
                   Tensor& map_offsets) {
  const Device device = ids.device();
  kHashed ? dense("hash_table", entries, device, 2, kIntegers)
          : flat("index_remappings", entries, device);
  if (kHashed && entries.sizes()[1] != 2) {
    fail("hash_table must have 2 columns, but has shape {}", entries.shape());
  }
  const Text name = kHashed ? "hash_table_offsets" : "index_remappings_offsets";
  flat(name, map_offsets, device);
  const int64_t table_count = tables.record["table_count"].integer(), count = ids.numel();
  check_length(name, map_offsets, table_count + 1, "one more than there are tables");
  const ops::Ranges all_maps{map_offsets.integers(), table_count, entries.sizes()[0]};
  ops::Ranges maps = all_maps;
  Integers owners = offsets.integers();
  int64_t bags = (offsets.numel() - 1) / tables.features;
  Tensor own_maps, own_starts;
  if (const Record shared = tables.record["tables_of_features"]; !shared.bytes.empty()) {
    // The kernel takes neighbouring maps. So each feature gets its table's, and between two
    // features lies a map that has no ids.
    Shape ends, starts;
    for (int64_t i = 0; i < 2 * tables.features; ++i) {
      ends.push_back(shared.words()[i / 2] + i % 2), starts.push_back((i + 1) / 2 * bags);
    }
    const auto pick = [&](const Tensor& source, const Shape& positions) {
      return aten("aten::index_select", "", source.alias(), int64_t(0),
                  Tensor::of_words(positions.data(), positions.size(), device));
    };
    own_maps = pick(map_offsets, ends), own_starts = pick(offsets, starts);
    maps = {own_maps.integers(), 2 * tables.features - 1, all_maps.total};
    owners = own_starts.integers(), bags = 1;
  }
  Tensor rows = ids.new_empty({count});
  const int64_t span = gpu::serves(device) ? 1 : 1024;
  run(kHashed ? "HashmapLookup" : "ArrayLookup", device,
      ops::Then<ops::CheckIdOffsets, ops::LookUp<kHashed, false>>{
          {table_count + 1, all_maps, {}},
          {divide_up(count, span), span, count, maps, entries.integers(), ids.integers(),
           rows.integers(), owners, bags}});
  return rows;
}

// FBGEMM also takes a vector as one column.
inline void flatten_column(Tensor& tensor) {
  bool is_column = tensor.dim() > 1;
  for (int64_t axis = 1; axis < tensor.dim(); ++axis) is_column &= tensor.sizes()[axis] == 1;
  if (is_column) tensor = tensor.flattened();
}

// Sets the module's count of repairs, with no write in the usual case.
inline void report_repairs(int64_t faults, Tensor& warning, Device device) {
  dense("warning", warning, device, kAnyDims, kIntegers);
  require(warning.numel(), "warning is empty, but has to hold the count of faults");
  if (device != kCpu || warning.integers()[0] != faults) {
    warning.flattened().copy_from(Tensor::of_words(&faults, 1, kCpu));
  }
  if (!faults) return;
  const std::string text = spelled(faults) +
                           " indices or offsets were out of range, and have been repaired; "
                           "BoundsCheckMode.FATAL tells which";
  aoti_torch_warn(__func__, __FILE__, __LINE__, text.c_str());
}

// The arguments are the fields of `Call`.
inline Tensor nbit_module_lookup(Tensor& weights, Tensor& given_indices, Tensor& given_offsets,
                                 MaybeTensor& samples, Tensor& warning, Tensor& rows,
                                 Tensor& original_rows, Tensor& array, Tensor& array_offsets,
                                 Tensor& hash_table, Tensor& hash_offsets, String& text,
                                 Shape& options, int64_t bounds_mode, optional<Tensors>&,
                                 MaybeTensor& handle) {
  if (!handle) handle = rows.alias();
  Tables& tables = find_tables(text.text(), options, handle);
  const Device device = weights.device();
  check_storage("indices", given_indices);
  check_storage("offsets", given_offsets);
  Tensor indices = given_indices.to(device), offsets = given_offsets.to(device);
  if (!kIntegers.has(offsets.dtype())) offsets = offsets.to(indices.dtype());
  if (bounds_mode == kNoCheck) {  // FBGEMM then reads what it needs, whatever the shapes
    if (samples && samples.dim() && samples.sizes()[0] > indices.numel()) {
      samples = samples.narrow(0, 0, indices.numel());
    }
    if (!offsets.numel()) offsets = offsets.flattened().padded({0, 1});
    flatten_column(indices), flatten_column(offsets);
  }
  if (samples && !(tables.is_pooled && samples.numel())) samples = {};
  if (samples) {
    check_storage("per_sample_weights", samples);
    const bool is_float = is_floating(samples.dtype());
    samples = samples.to(device, is_float ? kFloat32 : samples.dtype());
    if (is_float) flatten_column(samples);
  }
  const Tensor none;
  const Tensors no_files;
  const optional<Shape> no_sizes;
  const Inputs inputs{indices, offsets, samples, no_sizes, weights, none, none, no_files, true};
  check_batch(tables, inputs);

  // The last three are FBGEMM's second CUDA version of the first three, in reverse.
  require(uint64_t(bounds_mode) <= 6, "bounds_check_mode is {}, but must be from 0 to 6",
          bounds_mode);
  auto mode = BoundsMode(lesser(bounds_mode, 6 - bounds_mode));
  const bool is_pruned = array.numel() || hash_table.numel();
  Tensor& id_counts = is_pruned ? original_rows : rows;
  const int64_t faults = check_bounds(id_counts, indices, offsets, mode);
  if (mode == kWarning) report_repairs(faults, warning, device);
  for (auto [given, used] : {std::tie(given_indices, indices), std::tie(given_offsets, offsets)}) {
    if (faults && given.device() == device && !given.is_contiguous() &&
        given.dtype() == used.dtype())
      given.copy_from(used);
  }

  // FBGEMM passes over the ids before the first bag and after the last.
  const int64_t ids = indices.numel(), bags = offsets.numel() - 1;
  const bool is_on_host = device == kCpu;
  const int64_t first = is_on_host ? offsets.integers()[0] : 0;
  const int64_t end = is_on_host ? offsets.integers()[bags] : ids;
  const bool has_strays = (first || end != ids) && 0 <= first && first <= end && end <= ids;
  if (has_strays) {
    indices = indices.narrow(0, first, end - first);
    if (samples) samples = samples.narrow(0, first, end - first);
    offsets = Tensor::made_by(aoti_torch_clone, offsets.get());
    const Integers each = offsets.integers();
    for (int64_t i = 0; i <= bags; ++i) each.set(i, wrapping_add(each[i], -first));
  }
  if (mode == kNoCheck && is_on_host) check_bounds(id_counts, indices, offsets, mode = kFatal);
  if (is_pruned) {
    indices = array.numel() ? stored_rows<false>(tables, indices, offsets, array, array_offsets)
                            : stored_rows<true>(tables, indices, offsets, hash_table, hash_offsets);
    check_bounds(rows, indices, offsets, mode);
  }
  Tensor output = look_up(tables, inputs);
  if (has_strays && !tables.is_pooled) return output.padded({0, 0, first, ids - end});
  return output;
}

}  // namespace fj::host
