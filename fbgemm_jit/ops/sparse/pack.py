"""Cuts or pads bags of rows to one length."""

import math

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, run
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import SHARED_MESSAGES, copy_segments, offsets_of

_PACK = Operation("steps", "pack", "PackSegments", SHARED_MESSAGES)
_LIMIT = "the length of t_in"


def _pack(t_in: Tensor, lengths: Tensor, max_length: int, pad_minf: bool = False) -> Tensor:
    device = t_in.device
    t_in = checks.rows("t_in", t_in, device)
    lengths = checks.vector("lengths", lengths, device)
    checks.require(max_length >= 0, "max_length is {}, but cannot be negative", max_length)
    count, (rows, *row_shape) = lengths.numel(), t_in.shape
    shape = count, max_length, *row_shape
    if pad_minf:
        checks.require(t_in.is_floating_point(), "pad_minf is set, but t_in is {}", t_in.dtype)
        offsets = offsets_of("lengths", lengths, (_LIMIT, rows))
        return copy_segments(t_in, offsets, shape, max_length, count, fill=-math.inf)
    packed, offsets = empty(t_in, shape), lengths.new_empty(count + 1, dtype=torch.int64)
    transfer = t_in, rows, packed, count * max_length, math.prod(row_shape) * t_in.itemsize, 0
    fields = count, Integers(lengths), offsets, max_length, *transfer
    run(_PACK, packed, *fields, lengths="lengths", limit=_LIMIT)
    return packed


def _pack_quickly(t_in: Tensor, lengths: Tensor, max_length: int) -> Tensor | None:
    if not (shortcut.takes(t_in) and 0 <= max_length < 2**31):
        return None
    shape, is_wide = tuple(t_in.shape), shortcut.IS_WIDE.get(lengths.dtype)
    source, counts = shortcut.address_of(t_in, len(shape) or 1), shortcut.address_of(lengths, 1)
    if not (source and counts) or is_wide is None or not shape[0]:
        return None
    count = lengths.numel()
    packed = empty(t_in, (count, max_length, *shape[1:]))
    _owner, offsets = shortcut.scratch(count + 1)
    rows = source, shape[0], packed.data_ptr(), count * max_length, t_in.nbytes // shape[0], 0
    words = count, counts, is_wide, offsets, max_length, *rows
    return packed if shortcut.succeeds(_PACK, *words) else None


def _gradient(
    grad: Tensor | tuple[Tensor, None], lengths: Tensor, t_in_shape: torch.Size
) -> dict[str, Tensor]:
    data = grad if isinstance(grad, Tensor) else grad[0]
    unpack = torch.ops.fbgemm_jit.pack_segments_backward
    return {"t_in": unpack(data, lengths, t_in_shape[0], data.shape[1])}


@operator("pack_segments", gradient=_gradient)
def pack_segments(t_in: Tensor, lengths: Tensor, max_length: SymInt) -> Tensor:
    """Stacks bags of rows, each cut or padded with zeros to `max_length` rows."""
    packed = _pack_quickly(t_in, lengths, max_length)
    return _pack(t_in, lengths, max_length) if packed is None else packed


@operator(
    "pack_segments_v2(Tensor t_in, Tensor lengths, SymInt max_length, bool pad_minf=False, "
    "bool return_presence_mask=False) -> (Tensor packed_segments, Tensor? presence_mask)",
    gradient=_gradient,
)
def pack_segments_v2(
    t_in: Tensor,
    lengths: Tensor,
    max_length: int,
    pad_minf: bool = False,
    return_presence_mask: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Stacks bags of rows as `pack_segments` does.

    It can also pad with minus infinity, and tell which rows are not padding.
    """
    packed = _pack(t_in, lengths, max_length, pad_minf)
    if not return_presence_mask:
        return packed, None
    return packed, torch.arange(max_length, device=t_in.device) < lengths.to(t_in.device)[:, None]


@operator(
    "pack_segments_backward",
    gradient=lambda grad, lengths, max_length: {
        "data": torch.ops.fbgemm_jit.pack_segments(grad, lengths, max_length)
    },
)
def pack_segments_backward(
    data: Tensor, lengths: Tensor, total_length: SymInt, max_length: SymInt
) -> Tensor:
    """Undoes `pack_segments`, with zeros for the rows that it cut off."""
    data = checks.dense("data", data, data.device)
    lengths = checks.vector("lengths", lengths, data.device)
    checks.require(data.dim() >= 2, "data must have at least 2 dimensions, but has {}", data.dim())
    count, length, *row_shape = data.shape
    checks.check_length("lengths", lengths, count, "one for each bag of data")
    message = "max_length is {}, but the bags of data have {} rows"
    checks.require(max_length == length, message, max_length, length)
    offsets = offsets_of("lengths", lengths, ("total_length", total_length))
    return copy_segments(data.flatten(0, 1), length, (total_length, *row_shape), offsets, count)
