"""How FBGEMM stores a quantity: three flat tensors, and each feature's place in one of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common.cache import store_options
from fbgemm_jit.compat.configs.enums import (
    INT8_EMB_ROW_DIM_OFFSET,
    ComputeDevice,
    EmbeddingLocation,
    SplitState,
    check_location,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.runtime.memory import huge_zeros

__all__ = ["apply_split_helper", "construct_split_state", "get_available_compute_device"]

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]
_TENSOR_OF = {EmbeddingLocation.DEVICE: "dev", EmbeddingLocation.HOST: "host"}


def get_available_compute_device() -> ComputeDevice:
    """Gives CUDA if there is a GPU, and otherwise CPU."""
    return ComputeDevice.get_available()


def construct_split_state(
    embedding_specs: list[Spec],
    rowwise: bool,
    cacheable: bool,
    precision: SparseType = SparseType.FP32,
    int8_emb_row_dim_offset: int = INT8_EMB_ROW_DIM_OFFSET,
    placement: EmbeddingLocation | None = None,
) -> SplitState:
    """Lays the tables end to end, in the tensor that each one's location calls for."""
    extra = int8_emb_row_dim_offset if precision is SparseType.INT8 else 0
    sizes, places, starts = {"dev": 0, "host": 0, "uvm": 0}, [], []
    for rows, dim, location, _ in embedding_specs:
        place = EmbeddingLocation(location if placement is None else placement)
        if place not in _TENSOR_OF and rowwise:
            place = EmbeddingLocation.DEVICE
        elif place not in _TENSOR_OF and not (cacheable and place.name == "MANAGED_CACHING"):
            place = EmbeddingLocation.MANAGED
        tensor = _TENSOR_OF.get(place, "uvm")
        places.append(place)
        starts.append(sizes[tensor])
        sizes[tensor] += rows if rowwise else rows * (dim + extra)
    return SplitState(sizes["dev"], sizes["host"], sizes["uvm"], places, starts)


def apply_split_helper(
    persistent_state_fn: Callable[[str, Tensor], None],
    set_attr_fn: Callable[[str, Any], None],
    current_device: torch.device,
    use_cpu: bool,
    feature_table_map: list[int],
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_tensors_log: list[str] | None = None,
    uvm_host_mapped: bool = False,
    make_persistent: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Makes the tensors of one quantity, as zeros, and hands each to one of the two functions."""
    for place in split.placements:
        check_location(place)
    expect(not (use_cpu and split.uvm_size), f"{prefix} can be MANAGED only with CUDA")

    def zeros(size: int) -> Tensor:
        return huge_zeros([size], dtype, current_device)

    def keep(suffix: str, tensor: Tensor, is_parameter: bool = False) -> None:
        if is_parameter:
            set_attr_fn(f"{prefix}_{suffix}", nn.Parameter(tensor))
        else:
            persistent_state_fn(f"{prefix}_{suffix}", tensor)

    for name, kind in (("offsets", torch.int64), ("placements", torch.int32)):
        values = getattr(split, name)
        set_attr_fn(f"{prefix}_physical_{name}", values)
        by_feature = [values[table] for table in feature_table_map]
        keep(name, torch.tensor(by_feature, dtype=kind, device=current_device))

    dev = zeros(split.dev_size)
    keep("dev", dev.view(dev_reshape) if dev_reshape and split.dev_size else dev, make_dev_param)

    host = preallocated_host_buffer if split.host_size else None
    if host is None:
        host = zeros(split.host_size)
    else:
        expect(
            (host.shape, host.dtype, host.device) == ((split.host_size,), dtype, current_device)
            and host.is_contiguous(),
            f"the preallocated {prefix} must be a contiguous [{split.host_size}] of {dtype} on "
            f"{current_device}, not {list(host.shape)} of {host.dtype} on {host.device}",
        )
    keep("host", host, split.host_size > 0 and dtype.is_floating_point and not make_persistent)
    if split.host_size and uvm_tensors_log is not None:
        uvm_tensors_log.append(f"{prefix}_host")
    options = store_options(enforce_hbm, uvm_host_mapped)
    keep("uvm", options.host_zeros((split.uvm_size,), dtype, current_device))
    if split.uvm_size and not enforce_hbm and uvm_tensors_log is not None:
        uvm_tensors_log.append(f"{prefix}_uvm")
