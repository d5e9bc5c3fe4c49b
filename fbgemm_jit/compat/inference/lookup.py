"""The n-bit module's forward as one operator: FBGEMM's bounds modes and pruning, and the lookup."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.common.batches import (
    as_offsets,
    as_unchecked,
    as_vector,
    look_up_without_strays,
)
from fbgemm_jit.compat.configs.enums import BoundsCheckMode
from fbgemm_jit.compat.inference.plans import Plans, read_tables
from fbgemm_jit.embedding import launch, operators
from fbgemm_jit.embedding.store import Inputs, Store, make_inputs
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.declare import define, own_library
from fbgemm_jit.ops.launch import reporting_to
from fbgemm_jit.ops.pruning.maps import pruned_array_lookup, pruned_hashmap_lookup
from fbgemm_jit.ops.tbe.bounds import bounds_check_indices
from fbgemm_jit.runtime.backends import CPU, backend_of
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher, refuse_tangents

_FATAL, _IGNORE, _NONE = map(
    int, (BoundsCheckMode.FATAL, BoundsCheckMode.IGNORE, BoundsCheckMode.NONE)
)
_WARNING_MODES = int(BoundsCheckMode.WARNING), int(BoundsCheckMode.V2_WARNING)
# A refused lookup is wasted, and a program that passes one -1 or bad id tends to pass more.
_CHECKS_AFTER_REFUSAL = 32
_NO_MORE_INPUTS = tuple(Inputs._field_defaults.values())
# The module's text and `_options`, if it has no managed table.
_read_settings = operator.itemgetter(
    *("_tables_text", "_location", "pooling_mode", "output_dtype", "row_alignment"),
    *("_cacheline_alignment", "scale_bias_size_in_bytes", "fp8_exponent_bits", "fp8_exponent_bias"),
)


class Call(NamedTuple):
    """The arguments of the operator, in their order."""

    weights: Tensor
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    warning: Tensor
    rows: Tensor
    original_rows: Tensor
    array: Tensor
    array_offsets: Tensor
    hash_table: Tensor
    hash_offsets: Tensor
    tables: str
    options: Sequence[int]
    bounds_mode: int
    # `weights_uvm`; and with a cache, its tensors and then its three counters, empty if not kept.
    placed: Sequence[Tensor] | None = None
    # Programs of the first release have none.
    handle: Tensor | None = None


def inputs_to_device(
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    bounds_check_warning: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Moves a batch to the device of the last argument, unless that is the meta device."""
    if bounds_check_warning.is_meta:
        return indices, offsets, per_sample_weights
    return _moved(indices, offsets, per_sample_weights, bounds_check_warning.device)


def _moved(
    indices: Tensor, offsets: Tensor, samples: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor, Tensor | None]:
    queued = device.type != "cpu"
    return (
        indices.to(device, non_blocking=queued),
        offsets.to(device, non_blocking=queued),
        samples.to(device, non_blocking=queued) if samples is not None else None,
    )


torch.fx.wrap("inputs_to_device")


def lookup(call: Call) -> Tensor:
    """Looks up a batch, after FBGEMM's bounds check and pruning where those are needed."""
    refuse_tangents("a lookup", call.per_sample_weights)
    (store, plans), output = _find_plans(call), None
    if not (call.array.numel() or call.hash_table.numel() or call.placed):
        inputs = Inputs(*call[1:4], None, plans.strict.text, call.rows, call.weights)
        output = _unchecked_lookup(store, inputs, plans, call.bounds_mode, call.warning)
    if output is None and backend_of(call.weights).is_gpu:
        with reporting_to(store.mailbox(call.weights.device, for_operators=True)):
            output = _checked_lookup(store, call, plans)
    elif output is None:
        output = _checked_lookup(store, call, plans)
    if not plans.is_quint4x2:
        return output
    packed = _new_quint4x2(output)
    output.new_empty(0).set_(packed.untyped_storage()).copy_(output.view(-1))
    return packed


def prefetch(call: Call) -> None:
    """Loads a batch's rows into the cache, and leaves its faults for `lookup` to report."""
    store, plans = _find_plans(call)
    inputs = _native_inputs(call, plans)
    launch.check(store, inputs)
    if call.array.numel() or call.hash_table.numel():
        indices, offsets = inputs.indices.clone(), inputs.offsets.clone()
        bounds_check_indices(call.original_rows, indices, offsets, _IGNORE, call.warning.clone())
        rows = _stored_rows(call, plans, indices, offsets)
        inputs = inputs._replace(indices=rows, offsets=offsets)
    _load_rows(store, call, inputs, is_for_lookup=False)


def try_usual_lookup(
    module: nn.Module, indices: Tensor, offsets: Tensor, samples: Tensor | None
) -> Tensor | None:
    """Serves an eager call, or declines. A small batch takes less time than reading attributes."""
    if torch.compiler.is_compiling():
        return None
    state: Any = module.__dict__
    store, buffers = state["_store"], state["_buffers"]
    if buffers["D_offsets"] is not store.watched:
        module._follow_loader()  # type: ignore[operator]
    is_hashed = (
        state["index_remapping_hash_table_cpu"] or buffers["index_remapping_hash_table"].numel()
    )
    is_pruned = is_hashed or buffers["index_remappings_array"].numel()
    weights = state.get("weights_host")  # None, and so declined, if it has been made a buffer
    if is_pruned or weights is None or not (state["weight_initialized"] and state["host_size"]):
        return None
    plans = _plans_of(store, _read_settings(state))
    if plans.is_quint4x2 or not may_skip_dispatcher(indices, offsets, samples, weights):
        return None
    batch = indices, offsets, samples, None, plans.strict.text, store.handle, weights
    inputs, mode = make_inputs(batch + _NO_MORE_INPUTS), state["bounds_check_mode_int"]
    return _unchecked_lookup(store, inputs, plans, mode, buffers["bounds_check_warning"])


def _find_plans(call: Call) -> tuple[Store, Plans]:
    handle = call.rows if call.handle is None else call.handle
    store = Store.of(handle, call.tables, lambda text: read_tables(text, call.options))
    return store, _plans_of(store, (call.tables, *call.options))


def _plans_of(store: Store, settings: tuple[Any, ...]) -> Plans:
    found = store.prepared.get(settings)
    return found or store.prepared.setdefault(settings, Plans(settings[0], settings[1:]))  # type: ignore[no-any-return]


def _unchecked_lookup(
    store: Store, inputs: Inputs, plans: Plans, mode: int, warning: Tensor
) -> Tensor | None:
    """Tries a lookup without FBGEMM's bounds check, and gives None if it needs that.

    The CPU's kernel checks every id and offset, so a sound batch needs no other check.
    """
    if plans.calls_to_check > 0:
        plans.calls_to_check -= 1
        return None
    # The check resets the count of warnings.
    if backend_of(inputs.weights) is not CPU or (mode in _WARNING_MODES and warning.item()):
        return None
    try:
        return launch.lookup(store, inputs)
    except InputError:
        plans.calls_to_check = _CHECKS_AFTER_REFUSAL
        return None


def _checked_lookup(store: Store, call: Call, plans: Plans) -> Tensor:
    """Checks or repairs a batch, maps pruned ids to their rows, and looks it up."""
    inputs = _native_inputs(call, plans)
    launch.check(store, inputs)
    is_pruned, mode = call.array.numel() or call.hash_table.numel(), call.bounds_mode
    rows, is_on_host = call.original_rows if is_pruned else call.rows, inputs.weights.is_cpu
    bounds_check_indices(rows, inputs.indices, inputs.offsets, mode, call.warning)
    if is_on_host and mode in _WARNING_MODES and (faults := call.warning.item()):
        logging.getLogger("fbgemm_jit").warning(
            "%d indices or offsets were out of range, and have been repaired; "
            "BoundsCheckMode.FATAL tells which",
            faults,
        )

    def look_up(inputs: Inputs) -> Tensor:
        indices, offsets = inputs.indices, inputs.offsets
        later_mode = _IGNORE if mode in _WARNING_MODES else mode  # which keeps the count
        if is_on_host and mode == _NONE:
            later_mode = _FATAL
            bounds_check_indices(rows, indices, offsets, _FATAL, call.warning)
        if is_pruned:
            inputs = inputs._replace(indices=_stored_rows(call, plans, indices, offsets))
            bounds_check_indices(call.rows, inputs.indices, offsets, later_mode, call.warning)
        if inputs.cache:
            _load_rows(store, call, inputs, is_for_lookup=True)
        return launch.lookup(store, inputs)

    is_pooled = plans.strict.pooling != "none"
    return look_up_without_strays(look_up, inputs, is_pooled) if is_on_host else look_up(inputs)


def _native_inputs(call: Call, plans: Plans, is_real: bool = True) -> Inputs:
    """Turns a call into the native lookup's inputs, on the tables' device."""
    weights, indices, offsets, samples = call[:4]
    if not (weights.is_cpu and indices.is_cpu and offsets.is_cpu and samples is None):
        indices, offsets, samples = _moved(indices, offsets, samples, weights.device)
    offsets = as_offsets(offsets, indices)
    if call.bounds_mode == _NONE and is_real:
        indices, offsets, samples = as_unchecked(indices, offsets, samples)
    if samples is not None and (plans.strict.pooling == "none" or not samples.numel()):
        samples = None
    elif samples is not None and samples.is_floating_point():
        samples = as_vector(samples.float())
    placed, batch = call.placed or (), (indices, offsets, samples, None)
    return Inputs(
        *batch, plans.lenient.text, call.rows, weights, host=placed[:1], cache=placed[1:-3]
    )


def _load_rows(store: Store, call: Call, inputs: Inputs, is_for_lookup: bool) -> None:
    """Loads stored rows into the cache, and counts them."""
    misses, by_feature, statistics = counters = (call.placed or ())[-3:]
    is_counted = any(counter.numel() for counter in counters)
    if is_for_lookup and not is_counted:
        return  # the lookup loads them itself
    with launch.turn(store, inputs) as rows, torch.inference_mode():
        if rows and not is_counted:
            rows.prefetch(inputs)
        elif rows and not (is_for_lookup and rows.prefetched):
            counts = cache.prefetch_and_count(rows, inputs, by_feature)
            if statistics.numel():
                statistics.add_(counts)
            if misses.numel():
                _, requested, distinct, missed, _, _ = counts
                misses.add_(torch.stack([missed.sign(), missed, distinct, requested]))


def _stored_rows(call: Call, plans: Plans, indices: Tensor, offsets: Tensor) -> Tensor:
    """Maps a batch's ids to their stored rows, or to -1, by the array or the hash table."""

    def remap(ids: Tensor, starts: Tensor) -> Tensor:
        if call.array.numel():
            return pruned_array_lookup(ids, starts, call.array, call.array_offsets)
        return pruned_hashmap_lookup(ids, starts, call.hash_table, call.hash_offsets)

    if not plans.shares_tables:
        return remap(indices, offsets)
    # Those operators need each table's ids together.
    features, device = plans.strict.features, indices.device
    ends = offsets[1:].view(len(features), -1)[:, -1:].flatten().long().contiguous()
    positions = torch.arange(len(indices), device=device)
    owners = torch.searchsorted(ends[:-1], positions, right=True)
    tables, order = torch.tensor(features).to(device, non_blocking=True)[owners].sort()
    starts = torch.searchsorted(tables, torch.arange(len(plans.strict.tables) + 1, device=device))
    return indices.index_copy(0, order, remap(indices[order], starts))


def _new_quint4x2(like: Tensor) -> Tensor:
    return torch.empty(like.shape[0], 2 * like.shape[1], dtype=torch.quint4x2, device=like.device)


def _fake_lookup(call: Call) -> Tensor:
    plans = Plans(call.tables, call.options)
    # The weights' number may depend on data, and then nothing can be asked of it.
    unweighted = call._replace(per_sample_weights=None)
    output = operators.fake_lookup(_native_inputs(unweighted, plans, is_real=False))
    return _new_quint4x2(output) if plans.is_quint4x2 else output


_ARGUMENTS = (
    "(Tensor weights, Tensor(a!) indices, Tensor(b!) offsets, "
    "Tensor? per_sample_weights, Tensor(c!) warning, Tensor rows, Tensor original_rows, "
    "Tensor array, Tensor array_offsets, Tensor hash_table, Tensor hash_offsets, str tables, "
    "int[] options, int bounds_mode, Tensor[]? placed=None, Tensor? handle=None)"
)


def _define(schema: str, kernel: Callable[[Call], Any], fake: Callable[[Call], Any]) -> None:
    name = define(schema, lambda *args: kernel(Call(*args)), lambda *args: fake(Call(*args)))
    own_library.impl(name, torch.library.fallthrough_kernel, "Autograd")


_define(f"nbit_module_lookup{_ARGUMENTS} -> Tensor", lookup, _fake_lookup)
# It writes to none of the batch, but a graph would drop it if it did not say that it does.
_define(f"nbit_module_prefetch{_ARGUMENTS} -> ()", prefetch, lambda _: None)
# TorchScript would take the dtype for a size.
_name = own_library.define("view_as_float16(Tensor(a) data) -> Tensor(a)")
own_library.impl(_name, lambda data: data.view(torch.float16), "CompositeImplicitAutograd")
