"""Small floating-point formats: bfloat16, HFP8, FP8 with a factor for each block, and MSFP."""

import math

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import codecs
from fbgemm_jit.ops.codecs import Codec, Minifloat
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, has_no_data, run
from fbgemm_jit.ops.quantize import rows, shortcut

_BFLOAT16_AWAY = Codec("Bfloat16Away", 16, 0)
# By the operators' `forward`.
_FP8_FIELDS = {True: Minifloat(4, 15, 0.9375).fields, False: Minifloat(5, 31, 0.875).fields}
# FBGEMM has another kernel for more rows than this, whose factor differs where a row is near zero.
_FEW_ROWS = 20
_BAD_MARKERS = (
    "the blocks of row {0} hold {1} values, but the output's width is {2}",
    "block {1} of row {0} is marked as having {2} unused codes, but row_dim is {3}",
)


def _scaled_fp8(
    forward: bool, least_magnitude: float = 0.0, markers: tuple[int, int, int] = (0, 0, 0)
) -> Codec:
    """Minifloats times a float32 factor, which an int32 marker follows."""
    return Codec("ScaledFp8", 8, 8, *_FP8_FIELDS[forward], least_magnitude, *markers)


def _encode_elements(codec: Codec, values: Tensor, dtype: torch.dtype) -> Tensor:
    if (encoded := shortcut.encode_elements(codec, values, dtype)) is not None:
        return encoded
    rows.check_input(values)
    encoded = rows.new_like(values, dtype)
    if not has_no_data(values) and values.numel():
        row, codes = rows.one_row(values), (encoded.data_ptr(), 0, 0)
        codecs.convert("encode_rows", codec, row, encoded.nbytes, False, codes, codecs.NOWHERE)
    return encoded


@operator("FloatToBfloat16Quantized")
def to_bfloat16(input: Tensor) -> Tensor:
    """Rounds to bfloat16, with ties away from zero."""
    return _encode_elements(_BFLOAT16_AWAY, input, torch.bfloat16)


@operator("Bfloat16QuantizedToFloat")
def from_bfloat16(input: Tensor) -> Tensor:
    """Widens bfloat16 to float32."""
    rows.check_input(input, (torch.bfloat16,))
    return rows.new_like(input, torch.float32).copy_(input)


@operator("FloatToHFP8Quantized")
def to_hfp8(input: Tensor, ebits: int, exponent_bias: int, max_pos: float) -> Tensor:
    """Encodes each value as a float of 8 bits, whose magnitude is at most `max_pos`."""
    largest = min(max_pos, Minifloat.limit(ebits, exponent_bias))
    return _encode_elements(Minifloat(ebits, exponent_bias, largest), input, torch.uint8)


@operator("HFP8QuantizedToFloat")
def from_hfp8(input: Tensor, ebits: int, exponent_bias: int) -> Tensor:
    """Decodes floats of 8 bits to float32."""
    codec = Minifloat(ebits, exponent_bias, Minifloat.limit(ebits, exponent_bias))
    rows.check_input(input, rows.BYTES)
    values = rows.new_like(input, torch.float32)
    if not has_no_data(input) and input.numel():
        rows.decode(codec, rows.one_row(input), values.view(1, -1))
    return values


@operator("FloatToFP8RowwiseQuantized")
def to_fp8_rows(t: Tensor, forward: bool) -> Tensor:
    """Encodes each row as FP8 codes and the factor that fitted it to their range."""
    encoded = rows.new_like(t, torch.uint8, rows.round_up(rows.width_of(t), 4) + 8)
    has_many_rows = not has_no_data(t) and math.prod(t.shape[:-1]) > _FEW_ROWS
    return rows.encode(_scaled_fp8(forward, 1e-20 if has_many_rows else 0.0), t, encoded)


@operator("FP8RowwiseQuantizedToFloat")
def from_fp8_rows(input: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    """Decodes FP8 rows, to their width rounded up to a multiple of 4."""
    return rows.decode_to(_scaled_fp8(forward), input, rows.float_dtype(output_dtype))


def _check_row_dim(row_dim: int) -> None:
    if not 0 < row_dim < 2**31 or row_dim % 4:
        raise InputError(f"row_dim must be a positive multiple of 4 below 2^31, but is {row_dim}")


@operator("FloatToPaddedFP8RowwiseQuantized")
def to_fp8_blocks(t: Tensor, forward: bool, row_dim: int) -> Tensor:
    """Encodes each `row_dim` columns as FP8 codes, a factor and a marker of their padding."""
    _check_row_dim(row_dim)
    dim = rows.width_of(t)
    blocks = (dim + row_dim - 1) // row_dim
    encoded = rows.new_like(t, torch.uint8, blocks * (row_dim + 8))
    if has_no_data(t):
        return encoded
    last, padding = blocks - 1, blocks * row_dim - dim
    origin = blocks if padding == 0 and t.numel() > dim else last
    codec = _scaled_fp8(forward, markers=(last, padding, origin))
    return rows.encode(codec, t, encoded, row_dim + 8)


@operator("PaddedFP8RowwiseQuantizedToFloat")
def from_fp8_blocks(
    input: Tensor, forward: bool, row_dim: int, output_last_dim: int = -1, output_dtype: int = 0
) -> Tensor:
    """Decodes FP8 blocks without their padding, and waits for a GPU unless given the width."""
    _check_row_dim(row_dim)
    codec, dtype, dim = _scaled_fp8(forward), rows.float_dtype(output_dtype), output_last_dim
    blocks = rows.block_count(input, row_dim + 8)
    if has_no_data(input):
        width = torch.library.get_ctx().new_dynamic_size() if dim < 0 else dim
        return input.new_empty((*input.shape[:-1], width), dtype=dtype)
    if dim > blocks * row_dim:
        raise InputError(f"output_last_dim is {dim}, but a row has only {blocks * row_dim} codes")
    if input.numel() == 0:
        return rows.new_like(input, dtype, blocks * row_dim if dim < 0 else dim)
    codes, scaling = rows.matrix(input).unflatten(1, (blocks, -1)).split_with_sizes((row_dim, 8), 2)
    ends = _block_ends(scaling, row_dim)
    if dim < 0:
        dim = max(int(ends[0, -1]), 0)
    values = rows.new_like(input, dtype, dim)
    kernel = codecs.operation("decode_rows", codec.struct, dtype, "Joined", _BAD_MARKERS)
    rows_of_blocks = len(codes), blocks, row_dim, values, dim, None
    places: tuple[Field, ...] = codes, *codes.stride()[:2], scaling, *scaling.stride()[:2]
    run(kernel, values, *rows_of_blocks, dim, ends, *places, *codec.fields)
    return values


def _block_ends(scaling: Tensor, row_dim: int) -> Tensor:
    """Gives where each block's values end in its decoded row, by the padding that it records."""
    markers = scaling[..., 4:]
    if markers.data_ptr() % 4 or markers.storage_offset() % 4 or markers.stride(0) % 4:
        markers = markers.clone(memory_format=torch.contiguous_format)
    return (row_dim - markers.view(torch.int32)[..., 0].clamp(min=0)).cumsum(1).contiguous()


@operator("FloatToMSFPQuantized")
def to_msfp(
    input: Tensor,
    bounding_box_size: int,
    ebits: int,
    mbits: int,
    bias: int,
    min_pos: float,
    max_pos: float,
) -> Tensor:
    """Rounds each box of columns to `mbits` bits below its largest exponent, as float32."""
    if bounding_box_size < 1:
        raise InputError(f"bounding_box_size must be positive, but is {bounding_box_size}")
    if not (1 <= ebits <= 8 and 1 <= mbits <= 23):
        raise InputError(f"ebits must be 1 to 8 and mbits 1 to 23, but are {ebits} and {mbits}")
    if not 0 < min_pos < max_pos:
        raise InputError(f"0 < min_pos < max_pos must hold, but they are {min_pos} and {max_pos}")
    rounded = rows.new_like(input, torch.float32, rows.width_of(input))
    if not has_no_data(input) and input.numel():
        bias = min(max(bias, -512), 150)  # past these bounds it makes no further difference
        codec = Codec("Msfp", 32, 0, mbits, bias, float(max_pos), box=bounding_box_size)
        rows.encode(codec, input, rounded.view(torch.uint8))
    return rounded


@operator("MSFPQuantizedToFloat")
def from_msfp(input: Tensor, ebits: int, mbits: int, bias: int) -> Tensor:
    """Copies, since MSFP values are kept as float32."""
    rows.check_input(input, (torch.float32,))
    return rows.new_like(input, torch.float32).copy_(input)
