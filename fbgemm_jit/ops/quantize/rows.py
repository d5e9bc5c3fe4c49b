"""How the quantize operators see a tensor: as rows that lie along its last axis."""

import math

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.memory import checked_address, prefer_huge_pages
from fbgemm_jit.ops.codecs import FLOATS, Codec, decode_rows, encode_rows
from fbgemm_jit.ops.launch import has_no_data

BYTES = (torch.uint8,)
_OUTPUT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def check_storage(name: str, tensor: Tensor) -> None:
    """Before torch copies the tensor, which it would do even from freed memory."""
    if not has_no_data(tensor):
        checked_address(tensor, name)


def check_input(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if tensor.dtype not in dtypes:
        raise InputError(f"input must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
    check_storage("input", tensor)


def width_of(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> int:
    """Checks the input, too."""
    check_input(tensor, dtypes)
    if tensor.dim() == 0:
        raise InputError("input must have at least 1 dimension, but has 0")
    return tensor.shape[-1]


def float_dtype(output_dtype: int) -> torch.dtype:
    if output_dtype not in _OUTPUT_DTYPES:
        raise InputError(
            f"output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), but is {output_dtype}"
        )
    return _OUTPUT_DTYPES[output_dtype]


def dtype_number(dtype: torch.dtype) -> int:
    return next(number for number, known in _OUTPUT_DTYPES.items() if known is dtype)


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def new_like(tensor: Tensor, dtype: torch.dtype, width: int | None = None) -> Tensor:
    shape = tensor.shape if width is None else (*tensor.shape[:-1], width)
    return prefer_huge_pages(tensor.new_empty(shape, dtype=dtype))


def matrix(tensor: Tensor) -> Tensor:
    """With adjacent columns. It is a view if that can be, as it always can of a new tensor."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def one_row(tensor: Tensor) -> Tensor:
    return matrix(tensor.reshape(1, -1))


def codes_and_scaling(
    codec: Codec, encoded: Tensor, block_bytes: int | None = None, scaling_last: bool = True
) -> tuple[Tensor, Tensor]:
    """Of each row, or of each block if the rows are made of blocks."""
    blocks, size = matrix(encoded), codec.scaling_bytes
    if block_bytes is not None:
        blocks = blocks.unflatten(1, (blocks.shape[1] // block_bytes, block_bytes))
    rest = blocks.shape[-1] - size
    first, second = blocks.split_with_sizes((rest, size) if scaling_last else (size, rest), -1)
    return (first, second) if scaling_last else (second, first)


def encode(
    codec: Codec,
    values: Tensor,
    encoded: Tensor,
    block_bytes: int | None = None,
    ranges: Tensor | None = None,
) -> Tensor:
    if not has_no_data(values):
        parts = codes_and_scaling(codec, encoded, block_bytes)
        encode_rows(codec, matrix(values), *parts, ranges)
    return encoded


def decode(
    codec: Codec,
    encoded: Tensor,
    values: Tensor,
    block_bytes: int | None = None,
    scaling_last: bool = True,
) -> Tensor:
    if not has_no_data(encoded):
        parts = codes_and_scaling(codec, encoded, block_bytes, scaling_last)
        decode_rows(codec, *parts, matrix(values))
    return values


def decoded_width(codec: Codec, encoded: Tensor) -> int:
    """Of rows that are one block each."""
    width, size = width_of(encoded, BYTES), codec.scaling_bytes
    if width < size:
        raise InputError(f"input has rows of {width} bytes, but their scaling alone takes {size}")
    return (width - size) * (8 // codec.bits)


def decode_to(
    codec: Codec, encoded: Tensor, dtype: torch.dtype, scaling_last: bool = True
) -> Tensor:
    values = new_like(encoded, dtype, decoded_width(codec, encoded))
    return decode(codec, encoded, values, None, scaling_last)


def block_count(encoded: Tensor, block_bytes: int) -> int:
    width = width_of(encoded, BYTES)
    if width % block_bytes:
        raise InputError(f"input has rows of {width} bytes, but each block takes {block_bytes}")
    return width // block_bytes
