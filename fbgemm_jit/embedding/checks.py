"""Reads a batch, and makes the checks on it that need no look at its contents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fbgemm_jit.embedding.store import Inputs, Layout, Plan
from fbgemm_jit.embedding.store.batch_sizes import feature_sizes
from fbgemm_jit.embedding.store.formats import SCALING_BYTES
from fbgemm_jit.embedding.store.remapping import first_outside
from fbgemm_jit.embedding.table import integer_or_none
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import checked_address

# The backward pass numbers ids and bags with 32 bits.
MAX_IDS = 2**31 - 1


def read_batch(
    plan: Plan,
    weights: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    lengths: Tensor | None,
    batch_sizes: Sequence[int] | None,
) -> tuple[Tensor, Tensor | None, list[int] | None]:
    """Turns a native module's arguments into offsets, float32 weights and a list of sizes."""
    if (offsets is None) == (lengths is None):
        needs_no_bags = plan.pooling == "none" and len(plan.features) == 1
        if not isinstance(indices, Proxy):
            check_indices(indices, weights.device)
        if offsets is not None or not needs_no_bags or not isinstance(indices, Tensor):
            raise InputError("pass either offsets or lengths")
        offsets = torch.arange(2, device=weights.device) * indices.numel()
    if lengths is not None:
        if not isinstance(lengths, Proxy):
            check_integers(lengths, "lengths", weights.device)
        if may_skip_dispatcher(lengths):
            checked_address(lengths, "lengths")
        offsets = torch.constant_pad_nd(lengths.cumsum(0), (1, 0))
    if per_sample_weights is not None:
        per_sample_weights = in_float32(per_sample_weights)
    assert offsets is not None
    sizes = None if batch_sizes is None else _as_sizes(batch_sizes)
    if sizes is not None and len(sizes) != len(plan.features):
        raise _wrong_count(sizes, plan)
    return offsets, per_sample_weights, sizes


def as_signed(keys: Any) -> Any:
    """Reads unsigned keys by their bits, and leaves anything else to the checks."""
    is_unsigned = isinstance(keys, Tensor) and keys.dtype is torch.uint64
    return keys.view(torch.int64) if is_unsigned else keys


def check_indices(indices: object, device: torch.device) -> None:
    """Refuses ids that are no vector of integers on the tables' device."""
    if isinstance(indices, Tensor) and (indices.is_nested or indices.dim() > 1):
        found = "is nested" if indices.is_nested else f"has shape {list(indices.shape)}"
        raise InputError(
            f"indices must have one dimension, but {found}; to pass such ids, give the features "
            "names and call the module with a dict"
        )
    check_integers(indices, "indices", device)


def check_integers(tensor: object, name: str, device: torch.device | None) -> None:
    """Refuses anything but a vector of int32 or int64 on this device."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        raise InputError(f"{name} must be torch.int32 or torch.int64, not {tensor.dtype}")
    if tensor.dim() != 1:
        found = "is nested" if tensor.is_nested else f"has shape {list(tensor.shape)}"
        raise InputError(f"{name} must have one dimension, but {found}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the tables are on {device}")


def checked_vector(tensor: Tensor, name: str) -> Tensor:
    """Checks integers for an accessor, which takes them on any device."""
    check_integers(tensor, name, getattr(tensor, "device", None))
    checked_address(tensor, name)
    return tensor


def check_ids(ids: Tensor, layout: Layout, table: int) -> None:
    """Checks an accessor's ids against their table. It may wait for a GPU."""
    rows, owner = layout.rows[table], layout.plan.describe_table(table)
    bad = first_outside(checked_vector(ids, "ids"), 0, rows)
    if bad is not None:
        raise InputError(f"ids[{bad}] is {int(ids[bad])}, but {owner} has rows 0 to {rows - 1}")


def output_shape(inputs: Inputs, plan: Plan) -> tuple[int, ...]:
    """Checks a batch, and gives the shape of what the kernels write. Sizes may be symbolic."""
    device = inputs.weights.device
    check_integers(inputs.indices, "indices", device)
    check_integers(inputs.offsets, "offsets", device)
    ids, bags, features = inputs.indices.numel(), inputs.offsets.numel() - 1, len(plan.features)
    if inputs.per_sample_weights is not None:
        _check_sample_weights(inputs.per_sample_weights, ids, device, plan)
    if bags < 0:
        raise InputError("offsets is empty, but even an empty batch has the offset 0")
    if (sizes := inputs.batch_sizes) is not None:
        sizes = _checked_feature_sizes(sizes, bags, plan)
    elif bags % features:
        raise InputError(
            f"there are {bags} bags, which {features} features cannot share equally; lengths needs "
            "features * batch size entries and offsets one more, unless you pass batch_sizes"
        )
    if plan.pooling == "none":
        return ids, plan.output_width
    if sizes is None:
        return bags // features, plan.output_width
    return (sum(n * dim for n, dim in zip(sizes, plan.feature_dims, strict=True)),)


def encoded_shape(shape: Sequence[int], inputs: Inputs, plan: Plan) -> tuple[int, ...]:
    """Gives the shape of an 8-bit output, from that of its values."""
    if len(shape) == 1:
        return (shape[0] + SCALING_BYTES * (inputs.offsets.numel() - 1),)
    blocks = 1 if plan.pooling == "none" else len(plan.features)
    return shape[0], shape[1] + SCALING_BYTES * blocks


def checked_shape(inputs: Inputs, layout: Layout) -> tuple[int, ...]:
    """Gives `output_shape`, after the further checks that need real sizes."""
    shape = output_shape(inputs, layout.plan)
    if inputs.indices.numel() > MAX_IDS or inputs.offsets.numel() > MAX_IDS:
        raise InputError(
            f"one call takes at most {MAX_IDS} indices and as many offsets, "
            f"not {inputs.indices.numel()} and {inputs.offsets.numel()}"
        )
    if not (layout.total_rows or layout.plan.skip_bad_ids) and inputs.indices.numel():
        raise InputError(f"there are {inputs.indices.numel()} indices, but the tables have no rows")
    return shape


def _check_sample_weights(weights: Tensor, ids: int, device: torch.device, plan: Plan) -> None:
    if not plan.sums_bags:
        raise InputError("per_sample_weights needs sum or mean pooling")
    if weights.dtype is not torch.float32:
        raise InputError(f"per_sample_weights must be floating point, not {weights.dtype}")
    if weights.dim() != 1 or weights.numel() != ids:
        raise InputError(
            f"per_sample_weights has shape {list(weights.shape)}, but indices has shape [{ids}]"
        )
    if weights.device != device:
        raise InputError(
            f"per_sample_weights is on {weights.device}, but the tables are on {device}"
        )


def _checked_feature_sizes(sizes: Sequence[int], bags: int, plan: Plan) -> Sequence[int]:
    ranks, rest = divmod(len(sizes), len(plan.features))
    if rest or not ranks:
        raise _wrong_count(sizes, plan)
    if ranks > 1 and (plan.is_quantized or plan.has_files or plan.pooling == "none"):
        raise _wrong_count(sizes, plan)
    sizes = feature_sizes(sizes, len(plan.features))
    for feature, size in enumerate(sizes):
        if size < 0:
            raise InputError(
                f"batch_sizes[{feature}] is {size}, for {plan.describe_feature(feature)}"
            )
    if sum(sizes) != bags:
        raise InputError(f"batch_sizes adds up to {sum(sizes)}, but there are {bags} bags")
    return sizes


def _wrong_count(sizes: Sequence[int], plan: Plan) -> InputError:
    """Makes the error for a `batch_sizes` of the wrong length."""
    return InputError(
        f"batch_sizes has {len(sizes)} entries, but there are {len(plan.features)} features"
    )


def in_float32(per_sample_weights: Tensor) -> Tensor:
    """Casts floating-point weights to float32, and leaves other dtypes to later checks."""
    if isinstance(per_sample_weights, Proxy):
        return per_sample_weights.float()
    if not isinstance(per_sample_weights, Tensor):
        kind = type(per_sample_weights).__name__
        raise InputError(f"per_sample_weights must be a tensor, not {kind}")
    dtype = per_sample_weights.dtype
    is_other_float = dtype is not torch.float32 and dtype.is_floating_point
    return per_sample_weights.float() if is_other_float else per_sample_weights


def _as_sizes(batch_sizes: Any) -> list[int]:
    """Turns `batch_sizes` into a list of integers, or refuses it."""
    sizes = batch_sizes.tolist() if hasattr(batch_sizes, "tolist") else batch_sizes
    if isinstance(sizes, (list, tuple)):  # older torch.compile cannot trace a union
        sizes = [s if isinstance(s, (int, torch.SymInt)) else integer_or_none(s) for s in sizes]
        if all(size is not None for size in sizes):
            return sizes
    raise InputError(f"batch_sizes must be a list of integers, not {batch_sizes!r:.200}")
