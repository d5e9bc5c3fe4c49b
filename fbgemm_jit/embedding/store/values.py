"""Turns values into the rows of a trained table, and back. Only uint8 rows need a codec."""

import math

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.formats import SCALING_BYTES
from fbgemm_jit.ops import codecs

# SplitMix64's, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


def write_first_rows(
    seed: int, position: int, table_rows: int, ids: Tensor, rows: Tensor, padding: int | None = None
) -> None:
    """Draws rows uniformly within ±1/sqrt(table_rows), the same on any device and in any order.

    Table files leave these values out, so they are part of that format and must never change.
    """
    bound = 1 / math.sqrt(table_rows)
    if rows.dtype is torch.float8_e4m3fn:  # or a large table would round to zeros
        bound = max(bound, torch.finfo(rows.dtype).smallest_normal)
    dim = rows.shape[1] - SCALING_BYTES * (rows.dtype is torch.uint8)
    pairs = (dim + 1) // 2
    key = _scramble(_scramble(ids.new_full((), seed)) + position)
    steps = torch.arange(1, pairs + 1, device=ids.device) * _INCREMENT + key
    bits = _scramble((ids * pairs * _INCREMENT)[:, None] + steps).view(torch.int32)
    values = bits[:, :dim].float().mul_(bound / 2**31)
    encode_rows(
        values if padding is None else values.masked_fill_(ids[:, None] == padding, 0), rows
    )


def _scramble(words: Tensor) -> Tensor:
    """Mixes the bits of int64 words in place, as SplitMix64 does."""
    for shift, factor in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if factor != 1:
            words *= factor
    return words


def encode_rows(values: Tensor, rows: Tensor) -> None:
    """Writes floating-point values into trained rows of any dtype."""
    # Kernels ignore a lazy negation, and so does torch's `copy_` between float32 and float16.
    values = values.resolve_neg()
    if rows.dtype is torch.uint8:
        values = values.to(rows.device, torch.float32).contiguous()
        codecs.encode_rows(codecs.Fused8(), values, *_codes_and_scaling(rows))
    elif rows.dtype is torch.float8_e4m3fn:
        # Saturating, as an update does. torch's cast would give NaN.
        largest = torch.finfo(rows.dtype).max
        rows.copy_(values.clamp(-largest, largest))
    else:
        rows.copy_(values)


def decode_rows(rows: Tensor) -> Tensor:
    """Gives the values in float32. The result may be `rows` itself."""
    if rows.dtype is not torch.uint8:
        return rows.float()
    codes, scaling = _codes_and_scaling(rows)
    values = rows.new_empty(codes.shape, dtype=torch.float32)
    codecs.decode_rows(codecs.Fused8(), codes, scaling, values)
    return values


def _codes_and_scaling(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows[:, :-SCALING_BYTES], rows[:, -SCALING_BYTES:]
