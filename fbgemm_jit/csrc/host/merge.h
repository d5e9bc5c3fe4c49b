// The operators of ops/pooled/merge.py that bring the results of sharded tables together.
#pragma once

#include "host/checks.h"
#include "host/stack.h"

namespace fj::host {

inline Tensors all_to_one_device(Tensors& tensors, Device target) {
  check_not_emptied("of tensors", tensors);
  if (target != kCpu && target.index < 0) {
    target.index = ask<int32_t>(aoti_torch_get_current_device_index);
  }
  for (Tensor& tensor : tensors) {
    check_storage("a tensor", tensor);
    if (tensor.device() != target) tensor = tensor.to(target);
  }
  return std::move(tensors);
}

inline Tensor merge_pooled_embeddings(Tensors& tensors, int64_t, Device target, int64_t cat_dim) {
  require(!tensors.empty(), "pooled_embeddings is empty, but needs at least one tensor");
  check_not_emptied("pooled_embeddings", tensors);
  const int64_t dims = tensors[0].dim(), *needed = tensors[0].sizes();
  require(-dims <= cat_dim && cat_dim < dims, "cat_dim is {}, but pooled_embeddings[0] is {}-D",
          cat_dim, dims);
  const int64_t joined = (cat_dim + dims) % dims;
  for (int64_t i = 0; i < int64_t(tensors.size()); ++i) {
    if (tensors[i].dim() != dims) {
      fail("pooled_embeddings[{}] must be {}-D, but has shape {}", i, dims, tensors[i].shape());
    }
    for (int64_t axis = 0; axis < dims; ++axis) {
      const int64_t size = tensors[i].sizes()[axis];
      require(axis == joined || size == needed[axis],
              "axis {} of pooled_embeddings[{}] is {}, but that of pooled_embeddings[0] is {}",
              axis, i, size, needed[axis]);
    }
  }
  return aten("aten::cat", "", all_to_one_device(tensors, target), joined);
}

}  // namespace fj::host
