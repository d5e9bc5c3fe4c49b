"""Moves named blocks of columns from some matrices into others."""

import array
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.gradients import fitted
from fbgemm_jit.ops.launch import Integers
from fbgemm_jit.ops.pooled import blocks
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.runtime.backends import backend_of

_MOST_COLUMNS = 2**31 - 1


class _Plan(NamedTuple):
    permutes: "array.array[int]"
    in_widths: list[int]
    out_widths: list[int]


def _plan(keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]) -> _Plan:
    return _cached_plan((*map(tuple, keys),), (*map(tuple, lengths),), (*map(tuple, groups),))


@functools.lru_cache(maxsize=256)
def _cached_plan(
    keys: tuple[tuple[str, ...], ...],
    lengths: tuple[tuple[int, ...], ...],
    groups: tuple[tuple[str, ...], ...],
) -> _Plan:
    """Works out the table of blocks that moves the keys' columns into their groups."""
    lengths = lengths[: len(keys)]
    counts, needed = [*map(len, lengths)], [*map(len, keys)]
    checks.require(counts == needed, "lengths has lists of {}, but keys of {}", counts, needed)
    places: dict[str, tuple[int, int, int]] = {}
    for i, (names, widths) in enumerate(zip(keys, lengths, strict=True)):
        blocks.check_sizes(f"lengths[{i}]", widths, _MOST_COLUMNS)
        starts = itertools.accumulate(widths, initial=0)
        for name, start, width in zip(names, starts, widths, strict=False):
            places.setdefault(name, (i, start, width))

    count = sum(map(len, groups))
    rows: list[list[int]] = []
    last_use: dict[str, list[int]] = {}
    out_widths = []
    for g, group in enumerate(groups):
        column = 0
        for name in group:
            checks.require(name in places, "groups[{}] has {!r}, which is not in keys", g, name)
            source, start, width = places[name]
            # A link leads to the key's next row, and is negative in all rows but the key's first.
            previous = last_use.get(name)
            if previous:
                previous[5] = -len(rows) if previous[5] else len(rows)
            rows.append([source, g, start, column, width, -count if previous else 0])
            last_use[name] = rows[-1]
            column += width
        checks.require(column <= _MOST_COLUMNS, "groups[{}] has {} columns, too many", g, column)
        out_widths.append(column)
    return _Plan(array.array("q", itertools.chain(*rows)), [*map(sum, lengths)], out_widths)


@operator("kt_regroup_arguments")
def regroup_arguments(
    embs: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Gives the tables with which `permute_multi_embedding` regroups, on the device of `embs`."""
    plan = _plan(keys, lengths, groups)
    permutes, in_shapes, out_shapes = (blocks.upload(embs, table, torch.int32) for table in plan)
    return permutes.view(-1, 6), in_shapes, out_shapes, [*plan.out_widths]


def _regroup_gradient(
    grads: list[Tensor],
    keys: list[list[str]],
    lengths: list[list[int]],
    groups: list[list[str]],
    pooled_embs_shape: list[torch.Size],
    reverse: bool = False,
) -> dict[str, Any]:
    found = torch.ops.fbgemm_jit._regroup(grads, keys, lengths, groups, not reverse)
    unused = [None] * (len(pooled_embs_shape) - len(found))
    return {"pooled_embs": [*map(fitted, found, pooled_embs_shape), *unused]}


@operator("_regroup", gradient=_regroup_gradient)
def _regroup(
    pooled_embs: list[Tensor],
    keys: list[list[str]],
    lengths: list[list[int]],
    groups: list[list[str]],
    reverse: bool,
) -> list[Tensor]:
    """Moves blocks of columns into their groups, or in `reverse` adds them back."""
    permutes, widths, new_widths = _plan(keys, lengths, groups)
    if reverse:
        widths, new_widths = new_widths, widths
    sources = blocks.matrices("pooled_embs", pooled_embs, blocks.ADDABLE if reverse else None)
    if len(sources) < len(widths):
        raise InputError(f"pooled_embs has {len(sources)} tensors, but keys {len(widths)} lists")
    message = "pooled_embs[{0}] has {1} columns, but the sum of lengths[{0}] is {2}"
    for i, (source, width) in enumerate(zip(sources, widths, strict=False)):
        checks.require(source.shape[1] >= width, message, i, source.shape[1], width)
    table: tuple[Any, ...] = permutes.buffer_info()[0], True
    if backend_of(sources[0]).is_gpu:
        table = (Integers(blocks.upload(sources[0], permutes)),)
    count = len(permutes) // 6
    return blocks.copy_blocks(blocks.COPY_LISTED, sources, new_widths, reverse, count, *table)


@operator("regroup_keyed_tensor", gradient=_regroup_gradient)
def regroup(
    pooled_embs: list[Tensor],
    keys: list[list[str]],
    lengths: list[list[int]],
    groups: list[list[str]],
) -> list[Tensor]:
    """Gives a matrix for each of `groups`, of the blocks of columns that it names."""
    return _regroup(pooled_embs, keys, lengths, groups, False)


def _multi_gradient(
    grads: list[Tensor],
    pooled_embs_shape: list[torch.Size],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    reverse: bool = False,
) -> dict[str, Any]:
    widths = [shape[1] for shape in pooled_embs_shape]
    copy = torch.ops.fbgemm_jit.permute_multi_embedding_function
    return {"pooled_embs": copy(grads, permutes, out_shapes, in_shapes, widths, not reverse)}


@operator("permute_multi_embedding_function", gradient=_multi_gradient)
def permute_multi_either_way(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[SymInt],
    reverse: bool = False,
) -> list[Tensor]:
    """Regroups blocks of columns as `permute_multi_embedding` does.

    In `reverse` it adds each block back to its source.
    """
    sources = blocks.matrices("pooled_embs", pooled_embs, blocks.ADDABLE)
    device = sources[0].device
    permutes = checks.dense("permutes", permutes, device, 2, checks.INTEGERS)
    count, fields = permutes.shape
    checks.require(fields >= 6, "permutes has {} columns, but needs 6", fields)
    table = Integers(permutes[:, :6].contiguous() if checks.holds(fields > 6) else permutes)
    blocks.check_sizes("out_lengths", out_lengths)
    return blocks.copy_blocks(blocks.COPY_LISTED, sources, out_lengths, reverse, count, table)


@operator("permute_multi_embedding", gradient=_multi_gradient)
def permute_multi(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[SymInt],
) -> list[Tensor]:
    """Regroups blocks of columns by the tables that `kt_regroup_arguments` gives."""
    return permute_multi_either_way(pooled_embs, permutes, in_shapes, out_shapes, out_lengths)
