"""Runs one kernel over some of a module's features, on the CPU or on a GPU."""

import ctypes
import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit import jit
from fbgemm_jit.embedding import faults
from fbgemm_jit.embedding.store import Inputs, Layout, Plan
from fbgemm_jit.embedding.store.batch_sizes import list_starts
from fbgemm_jit.embedding.store.plan import RuleGroup
from fbgemm_jit.embedding.store.table_plan import REMAPPED_PADDING
from fbgemm_jit.embedding.store.tensors import contiguous
from fbgemm_jit.embedding.structs import CALLS, FEATURE, SCRATCH, STORAGE
from fbgemm_jit.embedding.variants import (
    Kind,
    TableNeed,
    Usage,
    columns_read,
    element_bits,
    widest_pack,
)
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import CUDA, Backend
from fbgemm_jit.runtime.mailbox import Mailbox
from fbgemm_jit.runtime.status import Fault
from fbgemm_jit.runtime.threads import thread_team

_pack_for_cpu, _pack_for_cuda = CALLS["cpu"].packer(), CALLS["cuda"].packer()
# The children of a node in the tree of sums of csrc/cuda/gradient_sum.h.
_FAN_OUT = 32
# Up to about so many of `FeatureStart` go quicker in the arguments of kernels than by a copy.
_FEW_STARTS = 256
# As csrc/common/embedding.h has it.
_NO_PADDING = -1

load_kernel = functools.cache(jit.meet)


class Call(NamedTuple):
    """A checked call, ready for a kernel."""

    kind: Kind
    inputs: Inputs
    # The words of `STORAGE`.
    storage: list[int]
    # The output, or its gradient.
    matrix: Tensor
    result: Tensor | None = None
    lookup_step: Tensor | None = None
    # On the CPU, more gradients like `matrix`, if the plan has its features once for each.
    later: Sequence[Tensor] = ()


class Pass:
    """Runs a kernel over the features of one format, or with the format None remaps all ids.

    An update may serve only one `group`, and leave out the `frozen` tables. It checks all ids.
    Trained keyed tables have their rows as ids, except in a pass that `takes_keys` to find those.
    This class runs on the CPU, and raises faults at once.
    """

    def __init__(
        self,
        layout: Layout,
        format: str | None,
        backend: Backend,
        device: torch.device,
        group: RuleGroup | None = None,
        frozen: Collection[int] = (),
        takes_keys: bool = False,
    ) -> None:
        self.layout, self._format, self._device, self._backend = layout, format, device, backend
        self._plan = plan = (
            dataclasses.replace(layout.plan, rule=group.rule) if group else layout.plan
        )
        # The rows that have states, and the tables that this pass leaves alone.
        others = {*range(len(plan.tables))} - {*group.tables} if group else set()
        rows = [0 if t in others else count for t, count in enumerate(layout.rows)]
        features = _list_features(layout, format, rows, {*others, *frozen})
        for words, t in zip(features, plan.features, strict=True):
            if takes_keys and plan.tables[t].keys:
                words[FEATURE.position("rows")] = -1
        self._features = array = backend.allocate_lasting(
            self, lambda: torch.tensor(features, device=device), device
        )
        # The pass that remaps has checked the ids, and turned the pruned ones into -1.
        skips = plan.skip_bad_ids or (plan.is_remapped and format is not None)
        skips |= plan.trains_keys and not takes_keys
        # The fields of `BATCH` that come before its ids.
        self.head = array.data_ptr(), len(features), sum(rows), plan.max_dim, skips
        self.kernels: dict[tuple[object, ...], jit.Kernel] = {}
        # The last batch sizes and their starts, which the backward pass will ask for again.
        self._last_starts: tuple[list[int], Tensor] | None = None

    def kernel(
        self, kind: Kind, ids: torch.dtype, weighted: bool, training: bool, pack: int = 0
    ) -> jit.Kernel:
        """Gives the kernel for this kind of call, which it loads at its first use."""
        key = kind, ids, weighted, training, pack
        if key not in self.kernels:
            need = TableNeed(self._plan, self._usage(kind, ids, weighted, training), pack)
            self.kernels[key] = load_kernel(need, self._backend.target(self._device))
        return self.kernels[key]

    def run(self, call: Call) -> None:
        kernel, packed, _alive = self._prepare(call)
        if status := kernel(packed, fault := Fault()):
            raise faults.describe(status, fault, self.layout)

    def update_with(self, call: Call, others: Sequence[tuple[Any, Call]]) -> None:
        """Makes one step of several groups' updates. Each is an `InnerUpdate` of the next."""
        inner, alive = None, list[object]()
        for other, its_call in others:
            kernel, packed, tensors = other._prepare(its_call._replace(result=inner))
            address = struct.pack("P", ctypes.cast(kernel, ctypes.c_void_p).value)
            inner = torch.frombuffer(bytearray(address + packed), dtype=torch.int64)
            alive += inner, tensors
        self.run(call._replace(result=inner))

    def _prepare(self, call: Call) -> tuple[jit.Kernel, bytes, object]:
        """Gives the kernel, its argument, and the tensors that must live meanwhile."""
        inputs = call.inputs
        weighted = inputs.per_sample_weights is not None
        kernel = self.kernel(call.kind, inputs.indices.dtype, weighted, inputs.training)
        starts = None if inputs.batch_sizes is None else self._feature_starts(inputs)
        words, alive = self._words(call, starts)
        return kernel, _pack_for_cpu(*words, *thread_team()), (alive, starts)

    def _usage(self, kind: Kind, ids: torch.dtype, weighted: bool, training: bool) -> Usage:
        form = self.layout.forms["device"]["remapping" if kind == "remap" else "weights"]
        return Usage(kind, form.dtype, ids, weighted, training, self._format or "")

    def _words(self, call: Call, starts: Tensor | None) -> tuple[list[int], object]:
        """Gives a `Call` struct up to its runtime, and the tensors that must live meanwhile."""
        _, inputs, storage, matrix, result, lookup_step, later = call
        indices, indices_at = contiguous(inputs.indices, "indices")
        offsets, offsets_at = contiguous(inputs.offsets, "offsets")
        weights, weights_at = inputs.per_sample_weights, 0
        if weights is not None:
            weights, weights_at = contiguous(weights, "per_sample_weights")
        bags = offsets.numel() - 1
        words = [
            *self.head,
            *(indices_at, indices.dtype is torch.int64, indices.numel()),
            *(offsets_at, offsets.dtype is torch.int64, bags),
            *(weights_at, bags // self.head[1]),
            *((0, 0) if starts is None else (starts.data_ptr(), (len(starts) - 1) // self.head[1])),
            *storage,
            *(matrix.data_ptr(), matrix.stride(0)),
            0 if result is None else result.data_ptr(),
            0 if lookup_step is None else lookup_step.data_ptr(),
        ]
        features = self._features_in([matrix, *later]) if later else None
        words[0] = words[0] if features is None else features.data_ptr()
        return words, (indices, offsets, weights, features)

    def _features_in(self, matrices: Sequence[Tensor]) -> Tensor:
        """Makes each repeat of the features count its columns from another matrix's start."""
        features = self._features.clone()
        columns = features[:, FEATURE.position("column")].view(len(matrices), -1)
        shifts = [
            [(each.data_ptr() - matrices[0].data_ptr()) // each.itemsize] for each in matrices
        ]
        columns.copy_(columns[0] + columns.new_tensor(shifts))
        return features

    def _feature_starts(self, inputs: Inputs) -> Tensor:
        """Gives the array of `FeatureStart`, on the host."""
        sizes, last = list(inputs.batch_sizes or ()), self._last_starts
        if last is None or last[0] != sizes:
            last = self._last_starts = sizes, list_starts(sizes, self.layout.plan.feature_dims)
        return last[1]


class CudaPass(Pass):
    """Runs on a GPU's current stream. The host never waits, so faults are raised later."""

    def __init__(
        self,
        layout: Layout,
        format: str | None,
        mailbox: Mailbox,
        device: torch.device,
        group: RuleGroup | None = None,
        frozen: Collection[int] = (),
        takes_keys: bool = False,
    ) -> None:
        super().__init__(layout, format, CUDA, device, group, frozen, takes_keys)
        plan, self._mailbox = layout.plan, mailbox
        self._sender = faults.sender_for(mailbox, layout)
        self._total_dim = sum(plan.feature_dims if format is None else columns_read(plan, format))
        self._widest_pack = functools.cache(functools.partial(widest_pack, plan))

    def run(self, call: Call) -> None:
        kind, inputs, device = call.kind, call.inputs, self._device
        weighted = inputs.per_sample_weights is not None
        is_forward = kind in ("lookup", "remap", "renorm", "keys")
        with CUDA.made_current(device):
            if is_forward and self._mailbox.is_due():
                faults.raise_pending(self._mailbox)
            if kind != "lookup" and not inputs.indices.numel():
                return
            usage = self._usage(kind, inputs.indices.dtype, weighted, inputs.training)
            pack = 1 if kind in ("remap", "frequencies", "keys") else self._pack_size(inputs, usage)
            if not is_forward and _first_and_stride(call.matrix) % pack:
                # Not a narrower pack, which would sum in another order than for a clean gradient.
                matrix = call.matrix.clone(memory_format=torch.contiguous_format)
                call = call._replace(matrix=matrix)
            kernel = self.kernel(kind, usage.ids, weighted, inputs.training, pack)
            on_host = None if inputs.batch_sizes is None else self._feature_starts(inputs)
            starts, unsent = (None, 0) if on_host is None else self._on_device(on_host)
            words, _alive = self._words(call, starts)
            words += *self._mailbox.stream_words(self._sender), self._total_dim
            words += 0 if on_host is None else on_host.data_ptr(), unsent
            plan, unpadded = self.layout.plan, None
            if plan.has_padding and plan.pooling == "mean" and not is_forward:
                unpadded = torch.empty(inputs.offsets.numel(), dtype=torch.int32, device=device)

            def launch(**scratch: int | list[int]) -> None:
                scratch["unpadded"] = 0 if unpadded is None else unpadded.data_ptr()
                packed = _pack_for_cuda(*words, *SCRATCH.to_words(**scratch))
                if status := kernel(packed, fault := Fault()):
                    raise faults.describe(status, fault, self.layout)

            if kind == "update":
                self._launch_update(inputs.indices.numel(), launch)
            else:
                launch()

    def _on_device(self, starts: Tensor) -> tuple[Tensor, int]:
        """Gives room for the starts, and how many of them the kernel's library has to send."""
        room = torch.empty_like(starts, device=self._device)
        if len(starts) <= _FEW_STARTS or CUDA.is_capturing():  # a graph needs a copy of its own
            return room, len(starts)
        return room.copy_(starts.pin_memory() if room.is_cuda else starts, non_blocking=True), 0

    def update_with(self, call: Call, others: Sequence[tuple[Any, Call]]) -> None:
        """Makes one step of several groups' updates.

        Each pass stops itself on a bad batch. All but the last count a copy of the step.
        """
        inputs, step = call.inputs, call.inputs.step
        assert step is not None
        weighted = inputs.per_sample_weights is not None
        usage = self._usage("update", inputs.indices.dtype, weighted, inputs.training)
        for each, its_call in (*others, (self, call)):  # no build may fail after a row has changed
            pack = each._pack_size(its_call.inputs, usage)
            each.kernel("update", usage.ids, usage.weighted, usage.training, pack)
        for other, its_call in others:
            copy = step.clone()
            its_call.storage[STORAGE.position("step")] = copy.data_ptr()
            other.run(its_call)
        self.run(call)

    def _launch_update(self, ids: int, launch: Callable[..., None]) -> None:
        """Has `launch` list each id's row, sorts those, and has it update them in that order."""
        new = functools.partial(torch.empty, dtype=torch.int64, device=self._device)
        # One key past the last row stands for skipped ids.
        plan, wide = self._plan, self.layout.total_rows >= 2**31
        keys, listed = new(ids, dtype=torch.int64 if wide else torch.int32), new(ids, 2)
        # A rule has no more values per step than it has nodes.
        control = new(2 + (2 * len(plan.rule.nodes) if plan.rule else 1)).zero_()
        both = {"listed": listed.data_ptr(), "control": control.data_ptr()}
        launch(keys=[keys.data_ptr(), wide], **both)
        # torch's sort spares each variant the ten seconds that compiling CUB's takes.
        keys, order = keys.sort(stable=True)
        partial_sums = new(ids // (_FAN_OUT - 1), plan.max_dim, dtype=torch.float32)
        second = {"order": order, "sorted": new(ids, 2), "partial_sums": partial_sums}
        addresses = {name: tensor.data_ptr() for name, tensor in second.items()}
        launch(is_sorted=1, keys=[keys.data_ptr(), wide], **both, **addresses)

    def _pack_size(self, inputs: Inputs, usage: Usage) -> int:
        """Gives how many columns a thread moves at once. Each row must start on such a boundary."""
        rule, in_packs = self._plan.rule, [inputs.weights]
        if usage.kind == "update" and rule:
            states = zip(inputs.states, rule.states, strict=True)
            in_packs += [state for state, slot in states if slot.kind == "element"]
        starts = (tensor.data_ptr() // tensor.itemsize for tensor in in_packs)
        return math.gcd(self._widest_pack(usage), *starts)


def _first_and_stride(matrix: Tensor) -> int:
    """Gives a number that is as aligned as both a matrix's start and its stride, in elements."""
    return matrix.data_ptr() // matrix.itemsize | (matrix.stride(0) if matrix.dim() == 2 else 0)


def _list_features(
    layout: Layout, format: str | None, state_rows: list[int], left_out: Collection[int]
) -> list[list[int]]:
    """Makes the array of `FEATURE`. A dim of 0 leaves a feature to another pass."""
    plan = layout.plan
    dims = plan.feature_dims if format is None else plan.dims_in(format)
    own_dims = dims if format is None else columns_read(plan, format)
    unit = max(element_bits(plan, format) // 8, 1) if format else 1
    elements = (rows * table.dim for rows, table in zip(state_rows, plan.tables, strict=True))
    first_elements, first_rows, columns, own_columns = (
        [0, *itertools.accumulate(each)]
        for each in (elements, state_rows, plan.feature_dims, own_dims)
    )
    following: dict[int, int] = {}
    next_features = [0] * len(dims)
    for f, t in reversed(list(enumerate(plan.features))):
        next_features[f], following[t] = following.get(t, -1), f
    features = []
    for f, t in enumerate(plan.features):
        _, first, rows, stride = layout.parts["remapping" if format is None else "weights"][t]
        if format is None:  # whose stride is the size of the table's part
            rows, stride = layout.rows[t], rows
        if plan.serves_keys and plan.tables[t].keys:  # the pass that remaps knows its size
            rows, first = -1 if format is None else layout.rows[t], 0
        if dims[f] and (first % unit or stride % unit):
            raise InputError(
                f"{plan.describe_table(t)} has rows of {stride} bytes that start at byte {first}, "
                f"but each must start at a multiple of {unit}"
            )
        # A GPU reads row 0 in place of a bad id, and an empty table may lie at the very end.
        words = FEATURE.to_words(
            table=t,
            rows=rows,
            dim=0 if t in left_out else dims[f],
            first_weight=first // unit if rows else 0,
            row_stride=stride // unit,
            first_element=first_elements[t],
            first_row=first_rows[t] if rows else 0,
            column=columns[f],
            own_column=own_columns[f],
            leads=int(following[t] == f and t not in left_out),
            next=next_features[f],
            sums=int(plan.poolings[f : f + 1] == ("sum",)),
            **_lookup_options(plan, t, is_remapped=plan.is_remapped and format is not None),
        )
        features.append(words)
    return features


def _lookup_options(plan: Plan, position: int, is_remapped: bool) -> dict[str, int]:
    """Gives the fields of `FEATURE` that a table's `LOOKUP_OPTIONS` decide."""
    table = plan.tables[position]
    padding = REMAPPED_PADDING if is_remapped else table.padding_idx
    # To a table that is only read, and not pooled, its padding is an id like any other.
    if table.padding_idx is None or (plan.is_quantized and plan.pooling == "none"):
        padding = _NO_PADDING
    limit = math.inf if table.max_norm is None else table.max_norm
    doubles = struct.unpack("2q", struct.pack("2d", limit, table.norm_type))
    words: Any = padding, int(table.scale_grad_by_freq), *doubles
    return dict(zip(("padding", "counts_uses", "max_norm", "norm_type"), words, strict=True))
