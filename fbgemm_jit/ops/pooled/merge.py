"""Brings tensors from several devices to one, and multiplies each feature by its own matrix."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import concatenate


def _merge_gradient(
    grad: Tensor,
    cat_dim: int,
    pooled_embeddings_shape: list[torch.Size],
    pooled_embeddings_device: list[torch.device],
) -> dict[str, Any]:
    parts = grad.split([shape[cat_dim] for shape in pooled_embeddings_shape], cat_dim)
    return {"pooled_embeddings": list(map(checks.moved, parts, pooled_embeddings_device))}


@operator("merge_pooled_embeddings", gradient=_merge_gradient)
def merge(
    pooled_embeddings: list[Tensor],
    uncat_dim_size: SymInt,
    target_device: torch.device,
    cat_dim: SymInt = 1,
) -> Tensor:
    """Concatenates tensors from any devices along `cat_dim`, on `target_device`."""
    name = "pooled_embeddings"
    checks.require(pooled_embeddings, "{} is empty, but needs at least one tensor", name)
    first = pooled_embeddings[0].shape
    if not -len(first) <= cat_dim < len(first):
        raise InputError(f"cat_dim is {cat_dim}, but {name}[0] is {len(first)}-D")
    axis = int(cat_dim) % len(first)
    for i, tensor in enumerate(pooled_embeddings):
        checks.check_tensor(f"{name}[{i}]", tensor, len(first), None, tensor.device)
        for other, (size, needed) in enumerate(zip(tensor.shape, first, strict=True)):
            if other != axis:
                message = "axis {0} of {1}[{2}] is {3}, but that of {1}[0] is {4}"
                checks.require(size == needed, message, other, name, i, size, needed)
    parts = [checks.moved(tensor, target_device) for tensor in pooled_embeddings]
    return concatenate(parts, axis).contiguous()


@operator("all_to_one_device", composite=True)
def all_to_one(input_tensors: list[Tensor], target_device: torch.device) -> list[Tensor]:
    """Gives each tensor on `target_device`, and copies only those that are elsewhere."""
    return [t if t.is_meta else t.to(target_device) for t in input_tensors]


def _sum_gradient(
    grad: Tensor, input_tensors_shape: list[torch.Size], input_tensors_device: list[torch.device]
) -> dict[str, Any]:
    sums = map(grad.sum_to_size, input_tensors_shape)
    return {"input_tensors": list(map(checks.moved, sums, input_tensors_device))}


@operator("sum_reduce_to_one", gradient=_sum_gradient)
def sum_to_one(input_tensors: list[Tensor], target_device: torch.device) -> Tensor:
    """Adds tensors from any devices, in order, to a copy of the first on `target_device`."""
    checks.require(input_tensors, "input_tensors is empty, but needs at least one tensor")
    for i, tensor in enumerate(input_tensors):
        checks.check_tensor(f"input_tensors[{i}]", tensor, None, None, tensor.device)
    if (device := checks.device_of(*input_tensors)).type == "meta":
        target_device = device
    total = input_tensors[0].to(target_device, copy=True)
    for i, term in enumerate(input_tensors[1:], 1):
        message = "input_tensors[{}] is {}, which cannot be added to input_tensors[0], of {}"
        checks.require(torch.can_cast(term.dtype, total.dtype), message, i, term.dtype, total.dtype)
        fits = term.dim() <= total.dim()
        for size, needed in zip(reversed(term.shape), reversed(total.shape), strict=False):
            fits &= (size == needed) | (size == 1)
        checks.require(fits, message, i, list(term.shape), list(total.shape))
        total += term.to(target_device)
    return total


@operator("permute102_baddbmm_permute102", composite=True)
def feature_wise_linear(bias: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """Gives `bias[j] + A[i, j] @ B[j]` for each row i and feature j."""
    checks.check_operand("A", A, 3, (*checks.REALS, *checks.INTEGERS), A.device)
    is_cast = torch._C._is_any_autocast_enabled() and A.is_floating_point()
    dtypes = checks.REALS if is_cast else (A.dtype,)
    checks.check_operand("B", B, 3, dtypes, A.device)
    checks.check_operand("bias", bias, 2, dtypes, A.device)
    (_, features, inner), (count, depth, width) = A.shape, B.shape
    fits = (count == features) & (depth == inner)
    checks.require(fits, "B has shape {}, which does not fit A's {}", [*B.shape], [*A.shape])
    checks.check_shape("bias", bias, (features, width), "a row for each matrix of B")
    return torch.baddbmm(bias.unsqueeze(1), A.transpose(0, 1), B).transpose(0, 1).contiguous()
