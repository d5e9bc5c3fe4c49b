// The tables that the libraries were exported for. export/tables.py has worked out all that follows
// from a plan and its sizes, so nothing here reads a plan.
#pragma once

#include <deque>

#include "common/embedding.h"
#include "host/checks.h"
#include "host/kernels.h"

namespace fj::host {

// What a tensor of the tables has to be.
struct Form {
  Dtype dtype;
  int64_t size;

  explicit Form(Record record)
      : dtype(dtype_named(record["dtype"].bytes)), size(record["size"].integer()) {}
  Form(Dtype dtype, int64_t size) : dtype(dtype), size(size) {}

  void* address_of(const Tensor& tensor, Text name, Device device) const {
    require(bool(tensor), "the tables' {} is missing", name);
    if (tensor.device() == device) check_storage(name, tensor);
    const bool is_whole = tensor.numel() == size && tensor.is_contiguous();
    if (is_whole && tensor.dtype() == dtype && tensor.device() == device) {
      if (device == kCpu) merge_pages_once(tensor.data(), size * dtype.size());
      return tensor.data();
    }
    fail(
        "the tables' {} must be {} contiguous elements of {} on {}, but is {} on {} with shape "
        "{}{}",
        name, size, dtype, device, tensor.dtype(), tensor.device(), tensor.shape(),
        tensor.is_contiguous() ? "" : ", and is not contiguous");
  }
};

// A `Pass` of embedding/passes.py.
class Pass {
 public:
  explicit Pass(Record record) : record_(record), total_dim_(record["total_dim"].integer()) {
    memcpy(&head_, record["head"].bytes.data(), record["head"].bytes.size());
    head_.features = reinterpret_cast<const Feature*>(record["features"].words());
    for (int i = 0; i < 4; ++i) kernels_[i / 2][i % 2].name = record["kernels"].at(i).bytes;
  }

  // Completes the call with its own constants. `starts` is what `call.batch.starts` is to hold.
  int64_t run(Call<cpu::Team> call, const Shape& starts, Device device, bool is_weighted,
              Fault& fault) {
    Batch& batch = call.batch;
    const Build& build = kernels_[batch.ids.wide][is_weighted].on(device);
    batch.features = head_.features, batch.feature_count = head_.feature_count;
    batch.total_rows = head_.total_rows, batch.max_dim = head_.max_dim;
    batch.skip_bad_ids |= head_.skip_bad_ids;
    if (!gpu::serves(device))
      return call.runtime = thread_team(), build.entry.load()(&call, &fault);
    batch.features = on_device_.on(device, [&] {
      const int64_t words = record_["features"].bytes.size() / 8;
      const auto* lasting =
          new Tensor(Tensor::of_words(record_["features"].words(), words, device));
      return lasting->data<Feature>();
    });
    const Tensor room = Tensor::empty({int64_t(starts.size())}, kInt64, device);
    if (batch.starts) batch.starts = room.data<FeatureStart>();
    Call<cuda::Runtime> queued{batch, call.storage, call.matrix, call.result, nullptr, {}};
    queued.runtime.total_dim = total_dim_;
    queued.runtime.host_starts = int64_t(starts.data());
    queued.runtime.unsent_starts = starts.size() / 2;
    return run_on_gpu(device, &fault, [&](cuda::Stream stream) {
      return queued.runtime.stream = stream, build.entry.load()(&queued, &fault);
    });
  }

 private:
  Record record_;
  int64_t total_dim_;
  Batch head_{};
  // By whether the ids are wide, and whether they have weights.
  Kernel kernels_[2][2];
  ForEachDevice<Feature> on_device_;
};

// Where a table's rows are, if the plan is placed.
struct Place {
  Record record;
  // In the weights, unless it has a tensor of its own.
  int64_t first = record["first"].integer();
  int64_t bytes = record["bytes"].integer(), stride = record["stride"].integer();
  // Its rows' position in a call's `files` and its index's, or -1.
  int64_t rows_at = record["rows_at"].integer(), index_at = record["index_at"].integer();
  int64_t padding_key = record["padding_key"].integer();
};

struct Tables {
  Record record;
  // What tells them from others: a call's text and options, and the contents of its handle.
  Text text = record["text"].bytes, options = record["options"].bytes;
  Text handle = record["handle"].bytes;

  int64_t features = record["dims"].bytes.size() / 8;
  const int64_t* dims = record["dims"].words();
  int64_t width = record["width"].integer(), has_rows = record["has_rows"].integer();
  int64_t is_pooled = record["is_pooled"].integer(), sums_bags = record["sums_bags"].integer();
  int64_t has_fp8 = record["has_fp8"].integer(), padding = record["padding"].integer();
  int64_t is_remapped = record["is_remapped"].integer(), encodes = record["encodes"].integer();
  Dtype output = dtype_named(record["output"].bytes);
  Form weights{record["weights"]}, remapping{record["remapping"]};
  // If they are remapped, the first one remaps the ids.
  std::deque<Pass> passes;
  std::vector<Place> places;
  int64_t file_count = record["file_count"].integer();

  explicit Tables(Record record) : record(record) {
    for (const Record pass : record["passes"]) passes.emplace_back(pass);
    for (const Record place : record["places"]) places.push_back({place});
  }

  Text describe_feature(int64_t f) const { return record["owners"].at(f).bytes; }
};

inline GrowingList<Tables> all_tables;

inline Tables& find_tables(Text text, const Shape& options, Tensor& handle) {
  make_contiguous("handle", handle);
  if (handle.device() != kCpu) handle = handle.to(kCpu);
  const Text numbers(reinterpret_cast<const char*>(options.data()), 8 * options.size());
  const Text sizes(handle.data(), handle.bytes());
  Tables* found = all_tables.find([&](const Tables& tables) {
    return tables.handle == sizes && tables.options == numbers && tables.text == text;
  });
  require(found,
          "no open library was exported for these tables, with these options and numbers of rows; "
          "give this model to export_library, and open that library");
  return *found;
}

}  // namespace fj::host
