// The lookup of quantized tables, with the checks of embedding/checks.py and the messages of
// embedding/faults.py.
#pragma once

#include "host/placed.h"
#include "ops/block_codecs.h"

namespace fj::host {

struct Inputs {
  Tensor &indices, &offsets, &samples;
  const optional<Shape>& batch_sizes;
  const Tensor &weights, &fp8_exponent, &remapping;
  const Tensors& files;
  bool skips_bad_ids;
};

inline void check_integers(const Tensor& tensor, Text name, Device device) {
  const Dtype dtype = tensor.dtype();
  require(kIntegers.has(dtype), "{} must be {}, not {}", name, kIntegers.names, dtype);
  if (tensor.dim() != 1) fail("{} must have one dimension, but has shape {}", name, tensor.shape());
  require(tensor.device() == device, "{} is on {}, but the tables are on {}", name, tensor.device(),
          device);
}

// Checks all of a batch but its contents. Gives the array of `FeatureStart`, if it needs one.
inline Shape check_batch(const Tables& tables, const Inputs& in) {
  const Device device = in.weights.device();
  require(in.weights.dtype() == kUint8, "the tables' weights must be torch.uint8, not {}",
          in.weights.dtype());
  check_integers(in.indices, "indices", device);
  check_integers(in.offsets, "offsets", device);
  const int64_t ids = in.indices.numel(), bags = in.offsets.numel() - 1;
  if (const Tensor& samples = in.samples) {
    require(tables.sums_bags, "per_sample_weights needs sum or mean pooling");
    require(samples.dtype() == kFloat32, "per_sample_weights must be floating point, not {}",
            samples.dtype());
    if (samples.dim() != 1 || samples.numel() != ids) {
      fail("per_sample_weights has shape {}, but indices has shape [{}]", samples.shape(), ids);
    }
    require(samples.device() == device, "per_sample_weights is on {}, but the tables are on {}",
            samples.device(), device);
  }
  require(bags >= 0, "offsets is empty, but even an empty batch has the offset 0");
  Shape starts;
  if (const auto& sizes = in.batch_sizes) {
    const int64_t count = sizes->size();
    require(count == tables.features, "batch_sizes has {} entries, but there are {} features",
            count, tables.features);
    starts.assign(2 * count + 2, 0);
    for (int64_t f = 0; f < count; ++f) {
      const int64_t size = (*sizes)[f];
      if (size < 0) fail("batch_sizes[{}] is {}, for {}", f, size, tables.describe_feature(f));
      require(!__builtin_add_overflow(starts[2 * f], size, &starts[2 * f + 2]),
              "the sum of batch_sizes overflows");
      starts[2 * f + 3] = starts[2 * f + 1] + lesser(size, bags) * tables.dims[f];
    }
    require(starts[2 * count] == bags, "batch_sizes adds up to {}, but there are {} bags",
            starts[2 * count], bags);
  } else {
    require(bags % tables.features == 0,
            "there are {} bags, which {} features cannot share equally; lengths needs features * "
            "batch size entries and offsets one more, unless you pass batch_sizes",
            bags, tables.features);
  }
  require(ids <= INT32_MAX && bags < INT32_MAX,
          "one call takes at most {} indices and as many offsets, not {} and {}", INT32_MAX, ids,
          bags + 1);
  require(tables.has_rows || in.skips_bad_ids || !ids,
          "there are {} indices, but the tables have no rows", ids);
  return starts;
}

[[noreturn]] inline void raise(const Tables& tables, int64_t status, const Fault& fault) {
  require(status != kOutOfMemory, "no memory to work on this batch's ids");
  const auto [feature, position, value, previous, ids, bag] = fault;
  const Text owner = tables.describe_feature(feature);
  const bool is_named = tables.record["is_named"].integer();
  require(status != kBadId, "{} is {}, but {} has rows 0 to {}",
          is_named ? "an id" : "indices[" + spelled(position) + "]", value, owner,
          tables.record["rows"].words()[feature] - 1);
  require(!is_named,
          "the bags of {} do not fit its ids; lengths must add up to their number and not be "
          "negative, and offsets must start at 0, never fall, and end with that number",
          owner);
  require(position || !value, "offsets[0] is {}, but the first bag, of {}, must start at 0", value,
          owner);
  require(position, "there are {} indices, but no bags", ids);
  const std::string length = value < previous ? "-" + std::to_string(uint64_t(previous) - value)
                                              : spelled(value - previous);
  const std::string found = format(
      "offsets[{}] is {}, after {}: bag {} of {} has the length {}",
      {spelled(position), spelled(value), spelled(previous), spelled(bag), spelled(owner), length},
      {});
  require(value >= previous, "{}", found);
  require(value <= ids, "{}, and ends past the {} indices", found, ids);
  fail(
      "{}, and is the last, but there are {} indices; offsets must end with len(indices), as with "
      "nn.EmbeddingBag's include_last_offset=True",
      found, ids);
}

// Turns each feature's vector for each sample into 8-bit codes, a scale and a bias.
inline Tensor encoded(const Tables& tables, const Tensor& values, const Shape& starts) {
  constexpr int64_t kScaling = ops::Fused8::kScalingBytes;
  const int64_t blocks = tables.is_pooled ? tables.features : 1, height = values.sizes()[0];
  const bool is_flat = values.dim() == 1;
  const int64_t width = tables.width + kScaling * blocks;
  const Device device = values.device();
  Tensor result = is_flat ? Tensor::empty({height + kScaling * starts[2 * blocks]}, kUint8, device)
                          : Tensor::empty({height, width}, kUint8, device);
  float* from = values.data<float>();
  uint8_t* to = result.data<uint8_t>();
  const double epsilon = bit_cast<double>(tables.record["epsilon"].integer());
  for (int64_t f = 0; f < blocks; ++f) {
    const int64_t dim = tables.dims[f], rows = is_flat ? starts[2 * f + 2] - starts[2 * f] : height;
    if (!rows) continue;
    const int64_t stride = is_flat ? dim + kScaling : width;
    const ops::Even layout{dim, dim, {to, stride, dim}, {to + dim, stride, 0}};
    run("Rows<ops::Fused8, float32, ops::Even>", device,
        ops::Rows<ops::Fused8, float32, ops::Even>{
            rows, 1, dim, from, is_flat ? dim : tables.width, nullptr, layout, {{}, epsilon}});
    from += (is_flat ? rows : 1) * dim, to += (is_flat ? rows : 1) * (dim + kScaling);
  }
  return result;
}

inline Tensor look_up(Tables& tables, const Inputs& in) {
  const Shape starts = check_batch(tables, in);
  const Device device = in.weights.device();
  void* rows = tables.weights.address_of(in.weights, "weights", device);
  require(!gpu::serves(device) || uintptr_t(rows) % 16 == 0,
          "on a GPU the tables' weights must be 16-byte aligned");
  // A GPU reads row 0 in place of a bad id, and an empty table's may outreach all the others.
  const Tensor padded = tables.padding ? in.weights.padded({0, tables.padding}) : Tensor();
  make_contiguous("indices", in.indices);
  make_contiguous("offsets", in.offsets);
  if (in.samples) make_contiguous("per_sample_weights", in.samples);

  Call<cpu::Team> call{};
  Batch& batch = call.batch;
  batch.skip_bad_ids = in.skips_bad_ids;
  batch.ids = in.indices.integers(), batch.id_count = in.indices.numel();
  batch.offsets = in.offsets.integers(), batch.bag_count = in.offsets.numel() - 1;
  batch.batch_size = batch.bag_count / tables.features;
  batch.starts = reinterpret_cast<const FeatureStart*>(starts.data()), batch.ranks = !!batch.starts;
  if (tables.has_fp8 && in.fp8_exponent) {
    const void* exponent = Form(kInt64, 2).address_of(in.fp8_exponent, "fp8_exponent", device);
    call.storage.seed = static_cast<const int64_t*>(exponent);
  }
  optional<Placed> placed;
  if (!tables.places.empty()) placed.emplace(tables, static_cast<char*>(rows), in.files, device);
  auto pass = tables.passes.begin();
  const auto run_next = [&](void* weights, const Tensor& output) {
    call.storage.weights = weights, call.matrix = {output.data(), output.strides()[0]};
    Fault fault{};
    const int64_t status = (pass++)->run(call, starts, device, bool(in.samples), fault);
    if (status) raise(tables, status, fault);
  };
  Tensor stored;
  if (tables.is_remapped) {
    stored = Tensor::empty({batch.id_count}, tables.remapping.dtype, device);
    void* maps = tables.remapping.address_of(in.remapping, "remapping", device);
    call.result = placed ? placed->keys() : nullptr;
    batch.id_count ? run_next(maps, stored) : void(++pass);
    batch.ids = stored.integers(), call.result = nullptr;
  }
  call.storage.tables = placed ? placed->addresses() : nullptr;
  batch.sample_weights = in.samples.data<float>();
  const int64_t height = tables.is_pooled ? batch.batch_size : batch.id_count;
  Tensor output = tables.is_pooled && batch.starts
                      ? Tensor::empty({starts.back()}, tables.output, device)
                      : Tensor::empty({height, tables.width}, tables.output, device);
  while (pass != tables.passes.end()) run_next(padded ? padded.data() : rows, output);
  return tables.encodes ? encoded(tables, output, starts) : std::move(output);
}

using Unused = optional<Tensors>;

// The arguments are the fields of `Inputs` in embedding/store/inputs.py.
inline Tensor quantized_embedding_forward(Tensor& indices, Tensor& offsets, MaybeTensor& samples,
                                          optional<Shape>& batch_sizes, String& plan,
                                          Tensor& handle, Tensor& weights, bool, Unused&, Unused&,
                                          MaybeTensor&, MaybeTensor& fp8_exponent,
                                          MaybeTensor& remapping, Unused&, Unused&,
                                          optional<Tensors>& files) {
  if (!files) files.emplace();
  return look_up(
      find_tables(plan.text(), {}, handle),
      {indices, offsets, samples, batch_sizes, weights, fp8_exponent, remapping, *files, false});
}

}  // namespace fj::host
