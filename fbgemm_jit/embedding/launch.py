"""Checks a call, allocates its results and has its launcher run it. Every way in leads here."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import profiler

from fbgemm_jit.embedding import faults, shortcut
from fbgemm_jit.embedding.checks import checked_shape, encoded_shape
from fbgemm_jit.embedding.keyed import in_use
from fbgemm_jit.embedding.launcher import Launcher, launcher_for
from fbgemm_jit.embedding.store import Cache, Inputs, Plan, Store
from fbgemm_jit.embedding.store.formats import SCALING_BYTES
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import codecs
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import checked_address, count_write, prefer_huge_pages

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _profiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Has torch's profiler show a function, which is no operator, under its name."""
    name = f"fbgemm_jit::{function.__name__}"

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not profiler._is_profiler_enabled:
            return function(*args, **kwargs)
        with profiler.record_function(name):
            return function(*args, **kwargs)

    return call


def lookup(store: Store, inputs: Inputs, is_recorded: bool = False) -> Tensor:
    """Checks a batch, looks it up, and gives the output."""
    # Not by `_profiled`, whose call would show in the time of a small lookup.
    if profiler._is_profiler_enabled and not is_recorded:
        with profiler.record_function("fbgemm_jit::lookup"):
            return lookup(store, inputs, is_recorded=True)
    launcher = launcher_for(store, inputs)
    if launcher.plan.has_max_norm:
        _renorm_for_lookup(launcher, store, inputs)
    before = launcher.plan.is_quantized and store.version.count.value
    if launcher.plan.serves_keys:
        inputs = store.successors.follow(inputs)
    output = shortcut.try_lookup(launcher, store, inputs)
    output = _look_up(launcher, store, inputs) if output is None else output
    if not launcher.plan.is_quantized:
        return output
    if before & 1 or before != store.version.count.value:  # it may have seen half of a write
        with store.version.without_writes():
            output = _look_up(launcher, store, store.successors.follow(inputs))
    return _encoded(output, inputs, launcher.plan) if launcher.plan.output == "uint8" else output


@_profiled
def look_up_maxima(store: Store, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Gives the output of max pooling, and for `gradient_of_winners` where each value came from."""
    launcher = launcher_for(store, inputs)
    if launcher.plan.has_max_norm:
        _renorm_for_lookup(launcher, store, inputs)
    shape = checked_shape(inputs, launcher.layout)
    winners = prefer_huge_pages(inputs.weights.new_empty(shape, dtype=torch.int64))
    return _look_up(launcher, store, inputs, winners), winners


def gradient_of_winners(grad: Tensor, winners: Tensor, ids: int, width: int) -> Tensor:
    """Gives each id a row with the gradient of the maxima that it had. It can be traced."""
    # The last row is for the bags that had no id.
    rows = grad.new_empty((ids + 1) * width)
    rows = prefer_huge_pages(rows) if may_skip_dispatcher(rows) else rows
    rows.zero_().scatter_(0, winners.view(-1), grad.reshape(-1))
    return rows.view(ids + 1, width)[:ids].detach()


@_profiled
def renorm(store: Store, inputs: Inputs) -> None:
    """Scales a batch's rows down to their tables' `max_norm`. Its shapes must be checked."""
    room = inputs.indices.new_zeros(2 * inputs.indices.numel(), dtype=torch.int64)
    launcher_for(store, inputs).run(store, "renorm", inputs, room, room)


def _renorm_for_lookup(launcher: Launcher, store: Store, inputs: Inputs) -> None:
    checked_shape(inputs, launcher.layout)
    renorm(store, inputs)
    # Autograd has to know, as in torch. A checkpoint's second lookup finds nothing to change.
    if torch._C._current_graph_task_id() < 0:
        count_write(inputs.weights)


def with_frequencies(store: Store, inputs: Inputs) -> Inputs:
    """Turns `scale_grad_by_freq` into weights, which hold when the batch is joined to others."""
    launcher = launcher_for(store, inputs)
    if not launcher.plan.scales_by_frequency:
        return inputs
    return inputs._replace(per_sample_weights=launcher.frequency_weights(inputs))


def _look_up(
    launcher: Launcher, store: Store, inputs: Inputs, winners: Tensor | None = None
) -> Tensor:
    """Allocates a lookup's output and fills it, by the general path."""
    shape = checked_shape(inputs, launcher.layout)
    output = prefer_huge_pages(inputs.weights.new_empty(*shape, dtype=launcher.output_dtype))
    launcher.run(store, "lookup", inputs, output, winners)
    return output


def check(store: Store, inputs: Inputs) -> None:
    """Makes a lookup's checks of its batch's shapes, and nothing more."""
    checked_shape(inputs, store.layout(inputs.weights.dtype, inputs.plan))


def turn(store: Store, inputs: Inputs) -> contextlib.AbstractContextManager[Cache | None]:
    """Checks a batch, and takes a turn at the cache in order to load it, if there is one."""
    check(store, inputs)
    if inputs.weights.is_meta:
        return contextlib.nullcontext()
    return launcher_for(store, inputs).turn(store, inputs)


@_profiled
def prefetch(store: Store, inputs: Inputs) -> None:
    """Loads a coming batch's rows into the cache, or from their files."""
    with turn(store, inputs) as cache:
        if cache:
            cache.prefetch(launcher_for(store, inputs).remapped(inputs))
    if store.files and launcher_for(store, inputs).file_addresses(store, inputs):
        store.files.prefetch(inputs)


def synchronize(store: Store, weights: Tensor) -> None:
    """Waits for the GPU that has `weights`, and raises the first fault that it has met."""
    if backend_of(weights).is_gpu:
        faults.raise_pending(store.mailbox(weights.device))


def copy_step(inputs: Inputs) -> Tensor:
    """Copies the step count, by which a backward pass can tell that the rows have changed."""
    assert inputs.step is not None
    checked_address(inputs.step, "step")
    return inputs.step.clone()


@_profiled
def sample_gradient(store: Store, grad: Tensor, lookup_step: Tensor, inputs: Inputs) -> Tensor:
    """Gives the gradient of `per_sample_weights`."""
    launcher, grad = launcher_for(store, inputs), checked_gradient(store, grad, inputs)
    result = grad.new_empty(inputs.indices.shape, dtype=torch.float32)
    launcher.run(store, "sample_gradient", inputs, grad, result, lookup_step)
    return result


@_profiled
def update(
    store: Store,
    grad: Tensor,
    inputs: Inputs,
    lookup_step: Tensor | None = None,
    later: Sequence[Tensor] = (),
) -> None:
    """Applies a checked gradient. On a GPU it stops itself if `lookup_step` is not the step."""
    launcher = launcher_for(store, inputs)
    if launcher.plan.rule is None:
        raise InputError("these tables have no fused optimizer")
    if not inputs.indices.numel():
        return
    is_simple = lookup_step is None and not later
    if is_simple and shortcut.try_update(launcher, store, inputs, grad, is_checked=True):
        return
    if not store.keyed:
        return launcher.run(store, "update", inputs, grad, None, lookup_step, later=later)
    with store.keyed.turn():  # before which another thread may have made them grow
        launcher_for(store, inputs).run(
            store, "update", inputs, grad, None, lookup_step, later=later
        )
        in_use.end_step(store)


@_profiled
def weight_gradient(store: Store, grad: Tensor, inputs: Inputs) -> Tensor:
    """Gives the dense or sparse gradient of rows that have no fused optimizer."""
    launcher, weights = launcher_for(store, inputs), inputs.weights
    plan = launcher.plan
    if plan.rule is not None or plan.is_quantized:
        raise InputError("tables with a fused optimizer have no gradient")
    grad, inputs = checked_gradient(store, grad, inputs), with_frequencies(store, inputs)
    if not plan.sparse:
        result = prefer_huge_pages(weights.new_empty(launcher.weights.size)).zero_()
        launcher.run(store, "update", inputs, grad, destination=result)
        return result.view(weights.shape)
    # With mixed widths, a table's row is several rows of `weights`.
    (sums, extents), width = row_sums(store, grad, inputs), plan.common_dim
    slots = sums.view(len(sums), plan.max_dim // width, width)
    first, count = (extents // width).unbind(1)
    filled = torch.arange(slots.shape[1], device=slots.device) < count[:, None]
    slot, part = filled.nonzero(as_tuple=True)
    rows, shape = (first[slot] + part)[None], launcher.weights.shape
    return torch.sparse_coo_tensor(rows, slots[slot, part], shape, check_invariants=False)


@_profiled
def row_sums(
    store: Store, grad: Tensor, inputs: Inputs, later: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """Sums a checked gradient by row into slots, and gives each slot's first element and width.

    A slot that no row has taken has the width 0, and any contents.
    """
    launcher, weights = launcher_for(store, inputs), inputs.weights
    slots = min(inputs.indices.numel(), launcher.layout.total_rows)
    sums = prefer_huge_pages(weights.new_empty(slots, launcher.plan.max_dim))
    extents = weights.new_zeros(slots, 2, dtype=torch.int64)
    launcher.run(store, "update", inputs, grad, extents, destination=sums, later=later)
    return sums, extents


@_profiled
def row_squares(store: Store, grad: Tensor, inputs: Inputs, later: Sequence[Tensor] = ()) -> Tensor:
    """Gives the squared norm of each of those sums, and zeros for the other slots."""
    launcher = launcher_for(store, inputs)
    squares = inputs.weights.new_zeros(min(inputs.indices.numel(), launcher.layout.total_rows))
    launcher.run(store, "update", inputs, grad, squares, destination=squares, later=later)
    return squares


def checked_gradient(store: Store, grad: Tensor, inputs: Inputs) -> Tensor:
    """Gives the gradient of a lookup's output as kernels can read it."""
    launcher = launcher_for(store, inputs)
    shape = checked_shape(inputs, launcher.layout)
    if launcher.plan.pooling == "max":  # whose gradient has been handed to its winners
        shape = inputs.indices.numel(), launcher.plan.max_dim
    if grad.shape != shape or grad.device != launcher.device:
        raise InputError(
            f"the gradient has shape {list(grad.shape)} on {grad.device}, "
            f"but the output had shape {list(shape)} on {launcher.device}"
        )
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    elif grad._is_zerotensor():  # as the derivative of sgn is: zeros with no memory behind them
        grad = torch.zeros_like(grad)
    checked_address(grad, "the gradient")
    if grad.dtype is not launcher.output_dtype:
        grad = grad.to(launcher.output_dtype)
    # Kernels take any distance between rows: the gradient is often a slice of a wider one.
    return grad if grad.stride(-1) == 1 and not grad.is_neg() else grad.contiguous().resolve_neg()


def _encoded(values: Tensor, inputs: Inputs, plan: Plan) -> Tensor:
    """Turns each feature's vector for each sample into 8-bit codes, a scale and a bias."""
    result = values.new_empty(encoded_shape(values.shape, inputs, plan), dtype=torch.uint8)
    dims = plan.feature_dims
    widths = [dim + SCALING_BYTES for dim in dims]
    if len(set(dims)) == 1:
        dims, sources, targets = dims[:1], [values.view(-1)], [result.view(-1)]
    elif inputs.batch_sizes is None:
        sources, targets = values.split(dims, 1), result.split(widths, 1)
    else:
        sources, targets = (
            tensor.split([n * size for n, size in zip(inputs.batch_sizes, sizes, strict=True)])
            for tensor, sizes in ((values, dims), (result, widths))
        )
    for dim, source, target in zip(dims, sources, targets, strict=True):
        rows = target.view(-1, dim + SCALING_BYTES)
        codecs.encode_rows(codecs.Fused8(), source.view(-1, dim), rows[:, :dim], rows[:, dim:])
    return result
