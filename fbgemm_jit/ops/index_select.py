"""Chooses rows of dense tensors: of one, of each in a list, or of many that lie end to end."""

import array
import collections
import math
from itertools import accumulate, chain
from operator import attrgetter, mul
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import FALLBACKS, Integers, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.pooled.blocks import upload
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import (
    SELECT_ROWS,
    SHARED_MESSAGES,
    add_back,
    checked_indices,
    concatenate,
    select_rows,
)
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import plain_address

_SELECT_FROM_TABLES = Operation("steps", "table_select", "SelectFromTables", SHARED_MESSAGES)
_BAD_INDEX = "indices_group[{0}][{1}] is {2}, but must be at least 0 and below {3}"
_SELECT_FROM_GROUP = Operation("steps", "group_select", "SelectFromGroup", (_BAD_INDEX,))
FALLBACKS[_SELECT_FROM_GROUP] = (SELECT_ROWS,)
_INDEX_BYTES = {torch.int32: 4, torch.int64: 8}
# A gradient of more elements takes longer to join to others than to add by itself.
_MOST_TO_JOIN = 2**15
_LISTS = "input_num_indices", "input_rows", "input_columns"


def _select(name: str, values: Tensor, indices_name: str, indices: Tensor) -> Tensor:
    values = checks.rows(name, values, values.device)
    indices = checks.vector(indices_name, indices, values.device)
    count, rows = indices.shape[0], values.shape[0]
    message = "{} has {} entries, but {} has no rows"
    checks.require((rows > 0) | (count == 0), message, indices_name, count, name)
    return select_rows(values, indices, count, indices_name)


def _gradient(grad: Tensor, indices: Tensor, input_shape: torch.Size) -> dict[str, Any]:
    rows = input_shape[0]
    # A GPU may not have reported a bad index yet.
    return {"input": add_back(grad, indices.to(grad.device, torch.int64).clamp(0, rows - 1), rows)}


@operator("index_select_dim0", gradient=_gradient)
def index_select(
    input: Tensor,
    indices: Tensor,
    consecutive_range_start: SymInt | None = 0,
    consecutive_range_length: SymInt | None = 0,
    skip_indices_sorting_fwd: bool | None = None,
) -> Tensor:
    """Gives `input[indices]`, whatever the other arguments, which are hints for speed."""
    return _select("input", input, "indices", indices)


def _group_gradient(
    grads: list[Tensor], indices_group: list[Tensor], input_group_shape: list[torch.Size]
) -> dict[str, Any]:
    found: list[Tensor | None] = [None] * len(grads)
    alike, is_eager = collections.defaultdict(list), may_skip_dispatcher(*grads, *indices_group)
    for i, grad in enumerate(grads):
        if not grad.is_floating_point():
            continue
        if is_eager and len(grads) > 3 and 0 < grad.numel() <= _MOST_TO_JOIN:
            alike[grad.dtype, grad.device, tuple(input_group_shape[i])[1:]].append(i)
        else:
            found[i] = _gradient(grad, indices_group[i], input_group_shape[i])["input"]
    for members in alike.values():
        together = [grads[i] for i in members], [indices_group[i] for i in members]
        sums = _add_back_together(*together, [input_group_shape[i][0] for i in members])
        for i, each in zip(members, sums, strict=True):
            found[i] = each
    return {"input_group": found}


def _add_back_together(
    grads: list[Tensor], indices: list[Tensor], rows: list[int]
) -> tuple[Tensor, ...]:
    """Gives the gradients of a group's tensors in one call, as if their rows were one tensor."""
    grad, counts = concatenate(grads), [each.numel() for each in indices]
    sizes = upload(grad, [*counts, *accumulate(rows, initial=0)])
    members = torch.repeat_interleave(sizes[: len(rows)], output_size=len(grad))
    firsts, ends = sizes[len(rows) : -1].take(members), sizes[len(rows) + 1 :].take(members)
    # A GPU may not have reported a bad index yet.
    sources = (concatenate(indices) + firsts).clamp_(firsts, ends.sub_(1))
    return add_back(grad, sources, sum(rows)).split_with_sizes(rows)


def _select_together(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor] | None:
    """Selects from a group of usual tensors in one call of a kernel.

    It leaves others, and the messages, to `_select`.
    """
    tensors, count = inputs + indices, len(inputs)
    are_plain = set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
    if not are_plain or len(set(map(attrgetter("device"), tensors))) != 1 or tensors[0].is_meta:
        return None
    shapes, addresses = [each.shape for each in inputs], list(map(plain_address, tensors))
    widths = [_INDEX_BYTES.get(each.dtype, 0) if each.ndim == 1 else 0 for each in indices]
    rows = [shape[0] if shape else 0 for shape in shapes]
    if not (all(widths) and all(rows)):
        return None
    if 0 in addresses and any(
        t.numel() for t, at in zip(tensors, addresses, strict=True) if not at
    ):
        return None
    counts = list(map(Tensor.numel, indices))
    results = [empty(t, (n, *tuple(s)[1:])) for t, n, s in zip(inputs, counts, shapes, strict=True)]
    # The fields of `Members` in csrc/ops/group_select.h.
    words = array.array("q", accumulate(counts[:-1], initial=0))
    words.extend(chain(addresses[count:], widths, addresses[:count], rows))
    words.extend(chain(map(Tensor.data_ptr, results), counts))
    words.extend([each.nbytes // n for each, n in zip(inputs, rows, strict=True)])
    first = results[0]
    scratch = first.new_empty(len(words), dtype=torch.int64) if backend_of(first).is_gpu else None
    run(_SELECT_FROM_GROUP, first, count, words.buffer_info()[0], scratch)
    return results


@operator("group_index_select_dim0", gradient=_group_gradient)
def group_index_select(input_group: list[Tensor], indices_group: list[Tensor]) -> list[Tensor]:
    """Gives `input_group[i][indices_group[i]]` for each i."""
    sizes = len(indices_group), len(input_group)
    message = "indices_group has {} tensors, but input_group has {}"
    checks.require(sizes[0] == sizes[1], message, *sizes)
    return _select_together(input_group, indices_group) or [
        _select(f"input_group[{i}]", values, f"indices_group[{i}]", indices_group[i])
        for i, values in enumerate(input_group)
    ]


@operator("group_index_select_dim0_gpu_backward")
def group_backward(inputs: list[Tensor], output_shape_group: list[SymInt]) -> list[Tensor]:
    """Gives a placeholder for each of a group's indices, and then the gradients of its inputs."""
    count, odd = divmod(len(inputs) - 3, 2)
    message = "inputs has {} tensors, but needs the gradients, as many indices, and 3 more"
    checks.require(count >= 0 and not odd, message, len(inputs))
    grads = [checks.rows(f"inputs[{i}]", t, t.device) for i, t in enumerate(inputs[:count])]
    starts = [0, *accumulate(grad.dim() for grad in grads)]
    message = "output_shape_group has {} sizes, but the gradients have {} dimensions in all"
    checks.require(
        len(output_shape_group) == starts[-1], message, len(output_shape_group), starts[-1]
    )
    results = []
    for i, grad in enumerate(grads):
        rows, *row_shape = shape = output_shape_group[starts[i] : starts[i + 1]]
        message = "output_shape_group has {} for inputs[{}], whose shape is {}"
        for fits in (rows >= 0, *(a == b for a, b in zip(row_shape, grad.shape[1:], strict=True))):
            checks.require(fits, message, shape, i, list(grad.shape))
        name = f"inputs[{count + i}]"
        indices = checks.vector(name, inputs[count + i], grad.device)
        checks.check_length(name, indices, grad.shape[0], f"one for each row of inputs[{i}]")
        results.append(add_back(grad, checked_indices(name, indices, rows), rows))
    return [grad.new_empty(0, dtype=torch.int64) for grad in grads] + results


def _check_tables(
    inputs: Tensor, indices: Tensor, counts: list[int], rows: list[int], columns: list[int]
) -> None:
    for name, sizes in zip(_LISTS, (counts, rows, columns), strict=True):
        message = "{} has {} entries, but input_num_indices has {}"
        checks.require(len(sizes) == len(counts), message, name, len(sizes), len(counts))
        least = min(sizes, default=0)
        checks.require(least >= 0, "{} holds {}, but a size cannot be negative", name, least)
    checks.check_length("indices", indices, sum(counts), "the sum of input_num_indices")
    reason = "the sum of input_rows times input_columns"
    checks.check_length("inputs", inputs, sum(map(mul, rows, columns)), reason)
    message = "input_num_indices adds up to {}, but input_rows leaves nothing to choose from"
    is_served = len(inputs) > 0 or not any(map(mul, counts, columns))
    checks.require(is_served, message, len(indices))


def _batch_gradient(
    grad: Tensor,
    indices: Tensor,
    input_num_indices: list[int] | Tensor,
    input_rows: list[int] | Tensor,
    input_columns: list[int] | Tensor,
    permute_output_dim_0_1: bool,
    inputs_shape: torch.Size,
) -> dict[str, Any]:
    # It adds as many elements at a time as divide every table's width, where those are known.
    if isinstance(input_columns, Tensor):
        select = torch.ops.fbgemm_jit.batch_index_select_dim0_tensor
        unit = 1 if has_no_data(input_columns) else math.gcd(*input_columns.flatten().tolist()) or 1
        widths: list[int] | Tensor = input_columns // unit
    else:
        select = torch.ops.fbgemm_jit.batch_index_select_dim0
        unit = math.gcd(*(n if isinstance(n, int) else 1 for n in input_columns)) or 1
        widths = [n // unit for n in input_columns]
    units = math.prod(inputs_shape) // unit
    numbers = torch.arange(units, device=grad.device)
    sources = select(
        numbers, indices, input_num_indices, input_rows, widths, permute_output_dim_0_1
    )
    parts = grad if unit == 1 else grad.reshape(-1, unit)
    return {"inputs": add_back(parts, sources, units).view(inputs_shape)}


@operator("batch_index_select_dim0", gradient=_batch_gradient)
def batch_index_select(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: list[SymInt],
    input_rows: list[SymInt],
    input_columns: list[SymInt],
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """Gives chosen rows of flattened tables, flat, in turn or if permuted side by side."""
    counts, rows, columns = input_num_indices, input_rows, input_columns
    inputs = checks.flat("inputs", inputs, inputs.device, None)
    indices = checks.vector("indices", indices, inputs.device)
    size = sum(map(mul, counts, columns))
    if has_no_data(inputs):
        return inputs.new_empty(size)
    _check_tables(inputs, indices, counts, rows, columns)
    if permute_output_dim_0_1:
        message = "input_num_indices is {}, but permute_output_dim_0_1 needs them all equal"
        checks.require(len(set(counts)) <= 1, message, counts)
    checks.require(size < 2**63, "input_columns makes a result of {}, which overflows int64", size)
    result, count = empty(inputs, (size,)), len(indices)
    if not count:
        return result

    unit = math.gcd(*columns) or 1
    widths = [n // unit for n in columns]
    steps = widths if permute_output_dim_0_1 else map(mul, counts, widths)
    sources, targets = accumulate(map(mul, rows, widths), initial=0), accumulate(steps, initial=0)
    fields = zip(accumulate(counts, initial=0), rows, widths, sources, targets, strict=False)
    tables = array.array("q", chain.from_iterable(fields))
    scratch = empty(indices, (len(tables) + 2 * count + 1,), torch.int64)
    run(
        _SELECT_FROM_TABLES,
        result,
        *(tables.buffer_info()[0], count, Integers(indices), len(counts)),
        sum(widths) if permute_output_dim_0_1 else 0,
        *(scratch.data_ptr() + 8 * start for start in (0, len(tables), len(tables) + count)),
        *(inputs, len(inputs) // unit, result, size // unit, unit * inputs.itemsize, 0),
        indices="indices",
    )
    return result


def _fake_batch_index_select(inputs: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(read_size(inputs))


@operator("batch_index_select_dim0_tensor", _fake_batch_index_select, gradient=_batch_gradient)
def batch_index_select_tensor(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: Tensor,
    input_rows: Tensor,
    input_columns: Tensor,
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """Selects rows as `batch_index_select_dim0` does, with its lists in tensors.

    Those are best kept on the CPU.
    """
    counts, rows, columns = (
        checks.flat(name, sizes, sizes.device).tolist()
        for name, sizes in zip(_LISTS, (input_num_indices, input_rows, input_columns), strict=True)
    )
    return batch_index_select(inputs, indices, counts, rows, columns, permute_output_dim_0_1)
