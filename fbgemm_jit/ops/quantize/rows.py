"""How the quantize operators see a tensor: as rows that lie along its last axis."""

import math

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.codecs import FLOATS, Codec, Place, convert
from fbgemm_jit.ops.launch import has_no_data
from fbgemm_jit.ops.quantize import shortcut
from fbgemm_jit.runtime.memory import checked_address, plain_address, prefer_huge_pages

BYTES = (torch.uint8,)
_OUTPUT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def check_storage(name: str, tensor: Tensor) -> None:
    """Refuses a tensor whose memory was freed, which torch would copy all the same."""
    if not has_no_data(tensor) and not plain_address(tensor):
        checked_address(tensor, name)


def check_input(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if tensor.dtype not in dtypes:
        raise InputError(f"input must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
    check_storage("input", tensor)


def width_of(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> int:
    """Checks the input, and gives the width of its rows."""
    check_input(tensor, dtypes)
    if tensor.dim() == 0:
        raise InputError("input must have at least 1 dimension, but has 0")
    return tensor.shape[-1]


def float_dtype(output_dtype: int) -> torch.dtype:
    """Gives the floating-point dtype that one of FBGEMM's numbers stands for."""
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
    """Gives a tensor as a matrix with adjacent columns.

    It is a view if possible, as it always is for a new tensor.
    """
    if tensor.dim() != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def one_row(tensor: Tensor) -> Tensor:
    return matrix(tensor.reshape(1, -1))


def _places(
    codec: Codec, encoded: Tensor, block_bytes: int | None, scaling_last: bool
) -> tuple[int, bool, Place, Place]:
    """Locates the codes and the scaling. Views would cost more than a small conversion."""
    start, size = encoded.data_ptr(), codec.scaling_bytes
    strides = encoded.stride(0), block_bytes or 0
    rest = (block_bytes or encoded.shape[1]) - size
    codes, scaling = (start, start + rest) if scaling_last else (start + size, start)
    return rest, block_bytes is not None, (codes, *strides), (scaling, *strides)


def encode(
    codec: Codec,
    values: Tensor,
    encoded: Tensor,
    block_bytes: int | None = None,
    ranges: Tensor | None = None,
) -> Tensor:
    """Encodes checked `values` into `encoded`, which is contiguous and made to fit."""
    if has_no_data(values):
        return encoded
    if values.numel() == 0:
        return encoded.zero_()
    places = _places(codec, matrix(encoded), block_bytes, True)
    convert("encode_rows", codec, matrix(values), *places, ranges)
    return encoded


def decode(
    codec: Codec,
    encoded: Tensor,
    values: Tensor,
    block_bytes: int | None = None,
    scaling_last: bool = True,
) -> Tensor:
    """Decodes checked `encoded` into `values`, which is contiguous and made to fit."""
    if not has_no_data(encoded) and values.numel():
        encoded = matrix(encoded)
        places = _places(codec, encoded, block_bytes, scaling_last)
        convert("decode_rows", codec, matrix(values), *places)
    return values


def decoded_width(codec: Codec, encoded: Tensor) -> int:
    """Gives the number of values in an encoded row that is one block."""
    width, size = width_of(encoded, BYTES), codec.scaling_bytes
    if width < size:
        raise InputError(f"input has rows of {width} bytes, but their scaling alone takes {size}")
    return (width - size) * (8 // codec.bits)


def decode_to(
    codec: Codec, encoded: Tensor, dtype: torch.dtype, scaling_last: bool = True
) -> Tensor:
    if (values := shortcut.convert_rows(codec, encoded, dtype, scaling_last)) is not None:
        return values
    values = new_like(encoded, dtype, decoded_width(codec, encoded))
    return decode(codec, encoded, values, None, scaling_last)


def block_count(encoded: Tensor, block_bytes: int) -> int:
    width = width_of(encoded, BYTES)
    if width % block_bytes:
        raise InputError(f"input has rows of {width} bytes, but each block takes {block_bytes}")
    return width // block_bytes
