// Tells kernels where the tables are, if some have tensors of their own: those that are keyed, or
// came from files. embedding/store/served_keys.py has the other side.
#pragma once

#include "common/remapping.h"
#include "host/stack.h"
#include "host/tables.h"

namespace fj::host {

// The arrays of one call, on its device.
class Placed {
 public:
  Placed(const Tables& tables, char* weights, const Tensors& files, Device device)
      : device_(device), addresses_(tables.places.size()), keys_(tables.places.size()) {
    require(int64_t(files.size()) == tables.file_count,
            "the call lacks some of the tables that are keyed or in files");
    for (size_t t = 0; t < tables.places.size(); ++t) {
      const Place& place = tables.places[t];
      void*& rows = addresses_[t].weights;
      if (place.index_at >= 0) {
        const Tensor &own = files[place.rows_at], &index = files[place.index_at];
        rows = matrix(own, "keyed rows", kUint8, place.stride);
        auto* buckets = static_cast<Bucket*>(matrix(index, "index of keys", kInt64, 8));
        keys_[t] = {{buckets, index.sizes()[0]}, own.sizes()[0], place.padding_key, false};
      } else if (place.rows_at >= 0) {
        rows = Form(kUint8, place.bytes).address_of(files[place.rows_at], "rows in a file", device);
      } else {
        rows = weights + place.first;
      }
      if (place.index_at < 0 && !place.bytes) {  // a GPU reads row 0 in place of a bad id
        owned_.push_back(Tensor::empty({place.stride}, kUint8, device));
        succeed(aoti_torch_zero_(owned_.back().get()));
        rows = owned_.back().data();
      }
    }
  }

  const TableAddresses* addresses() { return on_device(addresses_); }
  ServedKeys* keys() { return on_device(keys_); }

 private:
  void* matrix(const Tensor& tensor, Text name, Dtype dtype, int64_t width) const {
    const int64_t height = tensor.dim() == 2 ? tensor.sizes()[0] : 0;
    void* address = Form(dtype, greater(height, 1) * width).address_of(tensor, name, device_);
    require(height && uintptr_t(address) % 16 == 0,
            "the tables' {} must be a matrix, aligned to 16 bytes", name);
    return address;
  }

  template <class T>
  T* on_device(std::vector<T>& items) {
    if (device_ == kCpu) return items.data();
    const auto* words = reinterpret_cast<const int64_t*>(items.data());
    owned_.push_back(Tensor::of_words(words, items.size() * sizeof(T) / 8, device_));
    return owned_.back().data<T>();
  }

  Device device_;
  std::vector<TableAddresses> addresses_;
  std::vector<ServedKeys> keys_;
  Tensors owned_;
};

}  // namespace fj::host
