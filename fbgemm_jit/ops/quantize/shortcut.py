"""The usual conversions on the CPU, in as little Python as can be. Each gives None for any other.

That counts even for a large tensor, which pushes the interpreter out of the processor's caches.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.ops import shortcut
from fbgemm_jit.ops.codecs import CPU_PIECE, FLOATS, NOWHERE, Codec, operation
from fbgemm_jit.ops.launch import Operation, to_words
from fbgemm_jit.runtime.memory import HUGE_PAGE, empty_on_cpu, plain_address, prefer_huge_pages


class _Conversion(NamedTuple):
    """All that the width of the rows decides."""

    kernel: Operation
    result_width: int
    dim: int
    row_bytes: int
    # Where these start in an encoded row.
    codes: int
    scaling: int
    fields: list[int]


def convert_rows(
    codec: Codec, source: Tensor, dtype: torch.dtype, scaling_last: bool = True
) -> Tensor | None:
    """Encodes a matrix whose rows have one scaling each, or with a `dtype` of floats decodes it."""
    if not (shortcut.takes(source) and source.ndim == 2 and (start := plain_address(source))):
        return None
    rows, width = source.shape
    if not (rows and (found := _conversion(codec, width, source.dtype, dtype, scaling_last))):
        return None
    kernel, width, dim, row_bytes, codes, scaling, fields = found
    result = empty_on_cpu((rows, width), (width, 1), dtype)
    if rows * width >= HUGE_PAGE // 2:
        prefer_huge_pages(result)
    values, row = (start, result.data_ptr()) if dtype is torch.uint8 else (result.data_ptr(), start)
    words = rows, 1, dim, values, dim, 0, dim, dim, row + codes, row_bytes, 0, row + scaling
    return result if shortcut.succeeds(kernel, *words, row_bytes, 0, *fields) else None


@functools.lru_cache(256)
def _conversion(
    codec: Codec, width: int, source: torch.dtype, result: torch.dtype, scaling_last: bool
) -> _Conversion | None:
    """Works out how the shortcut converts rows of this width, or gives None if it cannot."""
    size, per_byte = codec.scaling_bytes, 8 // codec.bits
    if source in FLOATS and result is torch.uint8 and not width % per_byte:
        dim, row_bytes = width, width // per_byte + size
        kernel, width = operation("encode_rows", codec.struct, source, "Even"), row_bytes
    elif source is torch.uint8 and result in FLOATS:
        dim, row_bytes = (width - size) * per_byte, width
        kernel, width = operation("decode_rows", codec.struct, result, "Even"), dim
    else:
        return None
    starts = (0, row_bytes - size) if scaling_last else (size, 0)
    found = _Conversion(kernel, width, dim, row_bytes, *starts, to_words([], codec.fields))
    return found if 0 < dim <= CPU_PIECE else None


def encode_elements(codec: Codec, values: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Encodes each element by itself."""
    if not (shortcut.takes(values) and values.dtype in FLOATS):
        return None
    if not ((start := plain_address(values)) and (count := values.numel())):
        return None
    result = empty_on_cpu(tuple(values.shape), values.stride(), dtype)
    if count >= HUGE_PAGE:
        prefer_huge_pages(result)
    blocks = [1, -(-count // CPU_PIECE), CPU_PIECE, start, count, 0, count, count]
    blocks += result.data_ptr(), 0, CPU_PIECE * codec.bits // 8, *NOWHERE
    kernel = operation("encode_rows", codec.struct, values.dtype, "Even")
    return result if shortcut.succeeds(kernel, *to_words(blocks, codec.fields)) else None
