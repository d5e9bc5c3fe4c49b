"""Rows of whole-number codes, stored together with their scale and bias."""

import functools
import math
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import codecs
from fbgemm_jit.ops.checks import apart_from, vector, writable
from fbgemm_jit.ops.codecs import FLOATS, Codec, Fused8, NBit
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, has_no_data, run
from fbgemm_jit.ops.quantize import rows, shortcut
from fbgemm_jit.ops.schema import Written
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import prefer_huge_pages

# A result that is the first `Written` argument.
_Output = Annotated[Tensor, "Tensor(a!)"]
_CPU_FUSED8, _CUDA_FUSED8 = Fused8(1e-8), Fused8(1e-20)
_nbit = functools.cache(NBit)
_CODES_PER_BYTE = {torch.quint8: 1, torch.quint4x2: 2, torch.quint2x4: 4}
_BAD_SEGMENT = (
    "D_offsets[{0}] is {1} and the next is {2}, but they must rise from 0 to input's width, {3}, "
    "by at least 8 each time"
)


def _fused8_layout(values: Tensor) -> tuple[Codec, int]:
    """Gives the codec, and the bytes of a row."""
    dim = rows.width_of(values)
    if backend_of(values).is_gpu:
        return _CUDA_FUSED8, rows.round_up(dim, 4) + 8
    return _CPU_FUSED8, dim + 8


def _fused8_decoder(scale_bias_last: bool, is_float: bool) -> Codec:
    if scale_bias_last and not is_float:
        raise InputError("quant_padding_float_type=False needs scale_bias_last=False")
    return _CPU_FUSED8 if is_float else _nbit(8)


@operator("FloatToFused8BitRowwiseQuantized")
@operator("HalfToFused8BitRowwiseQuantized")
@operator("FloatOrHalfToFused8BitRowwiseQuantized")
def to_fused8(t: Tensor) -> Tensor:
    """Encodes each row as 8-bit codes, followed by a scale and a bias in float32."""
    if (encoded := shortcut.convert_rows(_CPU_FUSED8, t, torch.uint8)) is not None:
        return encoded
    codec, width = _fused8_layout(t)
    return rows.encode(codec, t, rows.new_like(t, torch.uint8, width))


@operator("Fused8BitRowwiseQuantizedToFloatOrHalf")
def from_fused8(
    input: Tensor,
    output_dtype: int = 0,
    scale_bias_last: bool = True,
    quant_padding_float_type: bool = True,
) -> Tensor:
    """Decodes 8-bit rows, whose scale and bias may come first, and may then be float16."""
    codec = _fused8_decoder(scale_bias_last, quant_padding_float_type)
    return rows.decode_to(codec, input, rows.float_dtype(output_dtype), scale_bias_last)


@operator("Fused8BitRowwiseQuantizedToFloat")
def fused8_to_float(input: Tensor) -> Tensor:
    """Decodes 8-bit rows to float32."""
    return rows.decode_to(_CPU_FUSED8, input, torch.float32)


@operator("Fused8BitRowwiseQuantizedToHalf")
def fused8_to_half(input: Tensor) -> Tensor:
    """Decodes 8-bit rows to float16."""
    return rows.decode_to(_CPU_FUSED8, input, torch.float16)


@operator("Fused8BitRowwiseQuantizedToBfloat16")
def fused8_to_bfloat16(input: Tensor) -> Tensor:
    """Decodes 8-bit rows to bfloat16."""
    return rows.decode_to(_CPU_FUSED8, input, torch.bfloat16)


@operator("FloatToFused8BitRowwiseQuantizedOut", composite=True)
def to_fused8_out(output: Written, input: Tensor) -> _Output:
    """Resizes `output`, and fills it as `FloatToFused8BitRowwiseQuantized` does its result."""
    codec, width = _fused8_layout(input)
    _check_output(output, rows.BYTES, input)
    if _is_traced(output, input):
        return _copy(output, torch.ops.fbgemm_jit.FloatToFused8BitRowwiseQuantized(input))
    return _fill(output, input, width, functools.partial(rows.encode, codec))


@operator("Fused8BitRowwiseQuantizedToFloatOut", composite=True)
def from_fused8_out(
    output: Written,
    input: Tensor,
    scale_bias_last: bool = True,
    quant_padding_float_type: bool = True,
) -> _Output:
    """Resizes `output`, and decodes 8-bit rows into it."""
    codec = _fused8_decoder(scale_bias_last, quant_padding_float_type)
    _check_output(output, FLOATS, input)
    if _is_traced(output, input):
        options = rows.dtype_number(output.dtype), scale_bias_last, quant_padding_float_type
        decoded = torch.ops.fbgemm_jit.Fused8BitRowwiseQuantizedToFloatOrHalf(input, *options)
        return _copy(output, decoded)
    decode = functools.partial(rows.decode, codec, scaling_last=scale_bias_last)
    return _fill(output, input, rows.decoded_width(codec, input), decode)


def _check_output(output: Tensor, dtypes: tuple[torch.dtype, ...], input: Tensor) -> None:
    if output.dtype not in dtypes or output.device != input.device:
        raise InputError(
            f"output must be {' or '.join(map(str, dtypes))} on {input.device}, but is "
            f"{output.dtype} on {output.device}"
        )
    if output.requires_grad and torch.is_grad_enabled():
        raise InputError("output requires a gradient, which no quantize operator has")


def _is_traced(output: Tensor, input: Tensor) -> bool:
    """Whether to use another operator and a copy, since a tracer cannot see a kernel's writes."""
    return type(output) is not Tensor or not may_skip_dispatcher(output, input)


def _copy(output: Tensor, result: Tensor) -> Tensor:
    """Copies a result into `output`, which takes its shape."""
    if output.shape != result.shape:
        if type(output) is not Tensor:  # torch cannot trace `resize_` to a symbolic shape
            return output.set_(result)  # type: ignore[call-overload, no-any-return]
        output.resize_(result.shape)
    return output.copy_(result)


def _fill(
    output: Tensor, input: Tensor, width: int, convert: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Resizes `output` to rows of this width, and has `convert` write straight into it."""
    rows.check_storage("output", output)
    # torch resolves a lazy negation for every operator but a composite one.
    input, shape = apart_from([output], input.detach().resolve_neg()), (*input.shape[:-1], width)
    if output.shape != shape:
        prefer_huge_pages(output.resize_(shape))
    with writable("output", output, input.device) as plain:
        convert(input, plain)
    torch.autograd.graph.increment_version(output)
    return output


@operator("Fused8BitRowwiseQuantizedToFloatMixedDim")
def from_fused8_segments(input: Tensor, D_offsets: Tensor, output_dtype: int) -> Tensor:
    """Decodes rows that are several 8-bit rows side by side, which start at `D_offsets`."""
    width, dtype = rows.width_of(input, rows.BYTES), rows.float_dtype(output_dtype)
    offsets = vector("D_offsets", D_offsets, input.device)
    segments = offsets.numel() - 1
    if segments < 0 or width < 8 * segments or (segments == 0 and width > 0):
        raise InputError(f"D_offsets has {segments + 1} entries, for rows of {width} bytes")
    dim = width - 8 * segments
    values = rows.new_like(input, dtype, dim)
    if has_no_data(input) or input.numel() == 0:
        return values
    if backend_of(input).is_gpu:
        values.zero_()  # bad offsets leave gaps, and are raised only later
    kernel = codecs.operation("decode_rows", "Fused8", dtype, "Segments", (_BAD_SEGMENT,))
    blocks = input.numel() // width, segments, -(-dim // segments), values, dim, None
    run(kernel, values, *blocks, Integers(offsets), input.contiguous(), width, *Fused8().fields)
    return values


def _to_nbit(values: Tensor, bit_rate: int, ranges: Tensor | None) -> Tensor:
    codec, dim = _nbit(bit_rate), rows.width_of(values)
    if dim * bit_rate % 8:
        raise InputError(f"rows of {dim} codes of {bit_rate} bits do not fill whole bytes")
    encoded = rows.new_like(values, torch.uint8, dim // (8 // bit_rate) + codec.scaling_bytes)
    return rows.encode(codec, values, encoded, None, ranges)


@operator("FloatToFusedNBitRowwiseQuantizedSBHalf")
@operator("HalfToFusedNBitRowwiseQuantizedSBHalf")
@operator("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf")
def to_nbit(input: Tensor, bit_rate: int) -> Tensor:
    """Encodes each row as codes of 2, 4 or 8 bits, followed by a scale and a bias in float16."""
    encoded = shortcut.convert_rows(_nbit(bit_rate), input, torch.uint8)
    return _to_nbit(input, bit_rate, None) if encoded is None else encoded


@operator("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax")
def to_nbit_in_range(input: Tensor, bit_rate: int, rowwise_min_max: Tensor) -> Tensor:
    """Encodes n-bit rows whose values are clipped to a given range for each."""
    ranges, shape = rowwise_min_max, (math.prod(input.shape[:-1]), 2)
    if ranges.shape != shape or ranges.dtype not in FLOATS or ranges.device != input.device:
        raise InputError(
            f"rowwise_min_max must be {list(shape)} of floats on {input.device}, but is "
            f"{list(ranges.shape)} of {ranges.dtype} on {ranges.device}"
        )
    rows.check_storage("rowwise_min_max", ranges)
    return _to_nbit(input, bit_rate, ranges)


@operator("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf")
def from_nbit(
    input: Tensor, bit_rate: int, output_dtype: int = 0, scale_bias_last: bool = True
) -> Tensor:
    """Decodes n-bit rows, whose scale and bias may come first."""
    return rows.decode_to(_nbit(bit_rate), input, rows.float_dtype(output_dtype), scale_bias_last)


@operator("FusedNBitRowwiseQuantizedSBHalfToFloat")
def nbit_to_float(input: Tensor, bit_rate: int) -> Tensor:
    """Decodes n-bit rows to float32."""
    return rows.decode_to(_nbit(bit_rate), input, torch.float32)


@operator("FusedNBitRowwiseQuantizedSBHalfToHalf")
def nbit_to_half(input: Tensor, bit_rate: int) -> Tensor:
    """Decodes n-bit rows to float16."""
    return rows.decode_to(_nbit(bit_rate), input, torch.float16)


@operator("FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf")
def from_nbit_front(input: Tensor, bit_rate: int, output_dtype: int) -> Tensor:
    """Decodes n-bit rows whose scale and bias come first, from uint8 or a quantized tensor."""
    return from_nbit(_stored_bytes(input), bit_rate, output_dtype, scale_bias_last=False)


def _stored_bytes(tensor: Tensor) -> Tensor:
    per_byte = _CODES_PER_BYTE.get(tensor.dtype)
    if per_byte is None:
        return tensor
    if per_byte == 1:
        return tensor.int_repr()
    # torch counts a view's strides and offset in bytes, as if each code had its own.
    if tensor.dim() != 2 or tensor.storage_offset() or not tensor.is_contiguous():
        raise InputError(f"input of {tensor.dtype} must be a whole matrix, and not a view into one")
    count, width = tensor.shape[0], -(-tensor.shape[1] // per_byte)
    stored = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    if len(stored) < count * width:
        raise InputError(f"input has {len(stored)} bytes, too few for {count} rows of {width}")
    return stored[: count * width].view(count, width)
