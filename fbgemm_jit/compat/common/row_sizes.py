"""How many bytes the rows and tables of the n-bit module take. TorchScript compiles these."""

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.enums import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    EmbeddingLocation,
    SplitState,
)
from fbgemm_jit.compat.configs.row_types import SparseType

__all__ = [
    "align_to_cacheline",
    "nbit_construct_split_state",
    "random_quant_scaled_tensor",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
]


def has_scale_and_bias(weight_ty: SparseType) -> bool:
    """Whether rows of this type have a scale and a bias, as the integer ones do."""
    return weight_ty.value.startswith("int")


def unpadded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    """Gives the size of a quantized row, with any scale and bias."""
    bits = {"fp32": 32, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "int2": 2}
    if weight_ty.value not in bits:
        raise KeyError(f"n-bit tables have no {weight_ty.value} rows")
    scaling = scale_bias_size_in_bytes if has_scale_and_bias(weight_ty) else 0
    return dim * bits[weight_ty.value] // 8 + scaling


def rounded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
) -> int:
    """Gives the size of a quantized row, padded to `row_alignment`."""
    size = unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes)
    return size + -size % row_alignment


def align_to_cacheline(a: int) -> int:
    """Rounds a size up to a multiple of 128 bytes."""
    return a + -a % 128


def nbit_construct_split_state(
    embedding_specs: list[tuple[str, int, int, SparseType, EmbeddingLocation]],
    cacheable: bool,
    row_alignment: int,
    scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    cacheline_alignment: bool = True,
) -> SplitState:
    """Lays the tables end to end, in the tensor that each one's location stands for."""
    ends = [0, 0, 0]
    places: list[EmbeddingLocation] = []
    starts: list[int] = []
    for _, rows, dim, kind, place in embedding_specs:
        # By location: 0 for `weights_dev`, 1 for `weights_host` and 2 for `weights_uvm`.
        tensor = [0, 2, 2, 1, 0][place.value]
        size = rows * rounded_row_size_in_bytes(dim, kind, row_alignment, scale_bias_size_in_bytes)
        places.append(EmbeddingLocation.MANAGED if tensor == 2 and not cacheable else place)
        starts.append(ends[tensor])
        ends[tensor] += align_to_cacheline(size) if cacheline_alignment else size
    return SplitState(ends[0], ends[1], ends[2], places, starts)


def random_quant_scaled_tensor(
    shape: torch.Size, device: torch.device, output_tensor: Tensor | None = None
) -> Tensor:
    """Draws a tensor of random bytes."""
    return torch.randint(255, shape, out=output_tensor, dtype=torch.uint8, device=device)
