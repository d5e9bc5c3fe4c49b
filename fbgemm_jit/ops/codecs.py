"""Encodes and decodes rows. Each codec is a struct of `csrc/ops/block_codecs.h`."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.launch import Field, Operation, has_no_data, run
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import checked_address

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# An address, and the bytes from one row to the next and from one block to the next.
Place = tuple[int, int, int]
NOWHERE: Place = 0, 0, 0

# Where nothing else decides it, a long row is shared out in blocks of this many columns.
CPU_PIECE, _GPU_PIECE = 8192, 1024
# From this width, too few rows to keep a device busy have their ranges found beforehand.
_LONG_ROW, _ROWS_TO_FILL_A_GPU = 1 << 14, 2048


class Codec:
    """The struct's C++ type and fields, and the room that a code and a block's scaling take.

    With a `box`, each run of that many columns is encoded on its own, though it stores no scaling.
    """

    scaling_bytes = box = 0

    def __init__(
        self, struct: str, bits: int, scaling_bytes: int, *fields: Field, box: int = 0
    ) -> None:
        self.struct, self.bits, self.scaling_bytes, self.box = struct, bits, scaling_bytes, box
        self.fields = fields or (0,)  # C++ gives even an empty struct a place


class Fused8(Codec):
    """8-bit codes, with a scale and a bias in float32. `epsilon` is added to a row's range."""

    def __init__(self, epsilon: float = 1e-20) -> None:
        super().__init__("Fused8", 8, 8, float(epsilon))


class NBit(Codec):
    """Codes of 2, 4 or 8 bits, with a scale and a bias in float16."""

    def __init__(self, bits: int) -> None:
        if bits not in (2, 4, 8):
            raise InputError(f"the bit rate must be 2, 4 or 8, but is {bits}")
        super().__init__(f"NBit<{int(bits)}>", bits, 4)


@dataclasses.dataclass(frozen=True)
class Minifloat(Codec):
    """A byte of sign, exponent and fraction. Magnitudes past `largest` are encoded as it."""

    bits = 8
    struct = "Hfp8"
    exponent_bits: int
    bias: int
    largest: float

    def __post_init__(self) -> None:
        limit = self.limit(self.exponent_bits, self.bias)
        if not 0 < self.largest <= limit:
            raise InputError(
                f"the largest magnitude must be above 0 and at most {limit}, which is all that "
                f"{self.exponent_bits} exponent bits with bias {self.bias} can hold, but is "
                f"{self.largest}"
            )

    @staticmethod
    def biases(exponent_bits: int) -> range:
        """Gives the biases that an exponent of so many bits may have."""
        if not 1 <= exponent_bits <= 7:
            raise InputError(f"FP8 needs 1 to 7 exponent bits, but has {exponent_bits}")
        # The kernel needs every code, and the number that it rounds subnormals by, to be normal.
        return range(max(2**exponent_bits - 1, 17 + exponent_bits) - 127, 121 + exponent_bits)

    @staticmethod
    def limit(exponent_bits: int, bias: int) -> float:
        """The magnitude of the highest code."""
        if bias not in (valid := Minifloat.biases(exponent_bits)):
            raise InputError(
                f"with {exponent_bits} exponent bits the exponent bias must be from {valid[0]} to "
                f"{valid[-1]}, but is {bias}"
            )
        return math.ldexp(2 - 2.0 ** (exponent_bits - 7), 2**exponent_bits - 1 - bias)

    @property
    def fields(self) -> tuple[Field, ...]:  # type: ignore[override]
        return self.exponent_bits, self.bias, float(self.largest)


def encode_rows(codec: Codec, values: Tensor, codes: Tensor, scaling: Tensor | None) -> None:
    """Fills uint8 `codes` and `scaling`, both [rows, bytes], from [rows, columns] of `values`.

    Only the last stride has to be 1. Spare codes are zero. A row that holds NaN or infinity gets a
    scaling that decodes nothing finite.
    """
    if has_no_data(values):
        return
    _check(codec, values, codes, scaling)
    if values.numel():
        convert("encode_rows", codec, values, codes.shape[1], False, _place(codes), _place(scaling))
    elif scaling is not None:
        scaling.zero_()


def decode_rows(codec: Codec, codes: Tensor, scaling: Tensor | None, values: Tensor) -> None:
    """Decodes rows into `values`. The arguments are as for `encode_rows`."""
    if has_no_data(values):
        return
    _check(codec, values, codes, scaling)
    dim = values.shape[1]
    if dim * codec.bits % 8:
        raise InputError(f"{dim} codes of {codec.bits} bits do not fill whole bytes")
    if values.numel():
        convert("decode_rows", codec, values, codes.shape[1], False, _place(codes), _place(scaling))


def convert(
    primitive: str,
    codec: Codec,
    values: Tensor,
    code_bytes: int,
    is_blocked: bool,
    codes: Place,
    scaling: Place,
    ranges: Tensor | None = None,
) -> None:
    """Encodes or decodes a matrix that is not empty, and trusts that the places have room for it.

    `code_bytes` counts those of a block if `is_blocked`, or else of a row. `ranges` is [rows, 2],
    and replaces each row's own extremes.
    """
    (rows, dim), on_gpu = values.shape, backend_of(values).is_gpu
    block_dim = padded_dim = code_bytes * 8 // codec.bits
    if is_blocked:
        padded_dim = -(-dim // block_dim) * block_dim
    if primitive == "decode_rows":
        padded_dim = dim
    if not is_blocked:
        lacks_ranges = primitive == "encode_rows" and codec.scaling_bytes > 0 and ranges is None
        if lacks_ranges and dim >= _LONG_ROW and rows < _rows_to_fill(on_gpu):
            ranges, lacks_ranges = torch.stack((values.amin(1), values.amax(1)), 1), False
        piece = codec.box or (_GPU_PIECE if on_gpu else CPU_PIECE)
        block_dim = padded_dim if lacks_ranges else min(piece, padded_dim)
        codes = codes[0], codes[1], block_dim * codec.bits // 8
    if ranges is not None:
        ranges = ranges.float().contiguous()
    blocks = rows, -(-padded_dim // block_dim), block_dim, values.data_ptr(), values.stride(0)
    kernel = operation(primitive, codec.struct, values.dtype, "Even")
    run(kernel, values, *blocks, ranges, dim, padded_dim, *codes, *scaling, *codec.fields)


@functools.cache
def operation(
    primitive: str, struct: str, dtype: torch.dtype, layout: str, messages: tuple[str, ...] = ()
) -> Operation:
    """Names the kernel that encodes or decodes rows of this dtype, by this codec and layout."""
    rows = f"Rows<ops::{struct}, {str(dtype).removeprefix('torch.')}, ops::{layout}>"
    return Operation(primitive, "block_codecs", rows, messages)


def _rows_to_fill(on_gpu: bool) -> int:
    """Gives how many rows it takes to keep the whole device busy."""
    return _ROWS_TO_FILL_A_GPU if on_gpu else torch.get_num_threads()


def _place(part: Tensor | None) -> Place:
    return NOWHERE if part is None else (part.data_ptr(), part.stride(0), 0)


def _check(codec: Codec, values: Tensor, codes: Tensor, scaling: Tensor | None) -> None:
    """Makes all the checks that keep a codec's kernel within its tensors."""
    if values.dim() != 2 or values.dtype not in FLOATS or values.is_neg():
        raise InputError(f"values must be a matrix of floats, but are {_describe(values)}")
    rows, dim = values.shape
    fits = codes.shape[:-1] == (rows,) and 0 <= codes.shape[1] * 8 // codec.bits - dim < 4
    scaling_shape = (rows, 0) if scaling is None else scaling.shape
    fits = fits and scaling_shape == (rows, codec.scaling_bytes)
    parts = [codes] if scaling is None else [codes, scaling]
    if not fits or any(p.dtype is not torch.uint8 or p.device != values.device for p in parts):
        given = " and ".join(map(_describe, parts))
        raise InputError(f"{given} cannot hold {_describe(values)} as {codec.struct}")
    for tensor in (values, *parts):
        checked_address(tensor, "a tensor")
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
            raise InputError(f"columns must be adjacent, but the strides are {tensor.stride()}")


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
