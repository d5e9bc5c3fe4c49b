"""Turns values into the rows of a trained table, and back. Only uint8 rows need a codec."""

import torch
from torch import Tensor

from fbgemm_jit.embedding.plan import SCALING_BYTES
from fbgemm_jit.ops import codecs


def encode_rows(values: Tensor, rows: Tensor) -> None:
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
    """In float32. The result may be `rows` itself."""
    if rows.dtype is not torch.uint8:
        return rows.float()
    codes, scaling = _codes_and_scaling(rows)
    values = rows.new_empty(codes.shape, dtype=torch.float32)
    codecs.decode_rows(codecs.Fused8(), codes, scaling, values)
    return values


def _codes_and_scaling(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows[:, :-SCALING_BYTES], rows[:, -SCALING_BYTES:]
