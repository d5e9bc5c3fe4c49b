"""Finds the tables for a call, wherever they are placed, and runs the passes that it takes."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.faults import FileNotReady
from fbgemm_jit.embedding.group_passes import GroupPasses
from fbgemm_jit.embedding.passes import Call, CudaPass, Pass
from fbgemm_jit.embedding.rule_inputs import RuleInputs
from fbgemm_jit.embedding.store import Cache, CacheTensors, Inputs, Store, files, served_keys
from fbgemm_jit.embedding.store.journaled_file import FileAddresses
from fbgemm_jit.embedding.store.layout import Form
from fbgemm_jit.embedding.store.options import ALIGNMENT
from fbgemm_jit.embedding.store.tensors import address_of, host_address
from fbgemm_jit.embedding.structs import TABLE_ADDRESSES
from fbgemm_jit.embedding.variants import Kind
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.rule import MAX_STATES
from fbgemm_jit.runtime.backends import backend_of

_COUNTER, _EXPONENT = Form((), torch.int64, 1), Form((2,), torch.int64, 2)
_ENTRY_BYTES = 4


class Bases(NamedTuple):
    """The addresses that the tensors of placed tables have in one call."""

    # Of the rows, and of each state if they are needed.
    on_device: tuple[int, ...]
    files: tuple[FileAddresses, ...]
    in_host: tuple[int, ...] = ()
    # The entries, the slots, and the size of a slot.
    cache: tuple[int, int, int] = (0, 0, 0)


def launcher_for(store: Store, inputs: Inputs) -> "Launcher":
    """Gives the launcher for a call's plan, dtype and device, and keeps it for later calls."""
    weights = inputs.weights
    key = inputs.plan, weights.dtype, weights.device
    return store.prepared.get(key) or store.prepared.setdefault(key, Launcher(store, inputs))  # type: ignore[no-any-return]


class Launcher:
    """Runs the kernels of one store's calls, for one plan, dtype and device.

    Addresses are read at each call.

    A call is one pass, unless its tables are quantized: then one pass remaps ids if a table is
    pruned, and each format has a pass. So a mix of formats costs no build of its own.
    """

    def __init__(self, store: Store, inputs: Inputs) -> None:
        self.device, self.backend = inputs.weights.device, backend_of(inputs.weights)
        self.layout = layout = store.layout(inputs.weights.dtype, inputs.plan)
        self.plan = plan = layout.plan
        forms = layout.forms["device"]
        self.output_dtype, self.weights = plan.kernel_output(layout.dtype), forms["weights"]
        # Whether a lookup reads the rule's states, in evaluation and in training.
        self.scales_lookup = [bool(plan.rule and plan.rule.scales_lookup(t)) for t in (False, True)]
        self.passes = [self._new_pass(store, format) for format in plan.formats]
        self._remap = self._new_pass(store, None) if plan.is_remapped else None
        self._served = served_keys.Addresses(layout, self.device)
        # The rows and the states of keyed tables. When those move, the store makes a new launcher.
        self._keyed = {
            t: tuple(map(table.address, ("weights", *plan.group_of(t).state_keys)))
            for t, table in (store.keyed.tables if store.keyed else {}).items()
            if plan.tables[t].keys
        }
        # The passes of an update, by the tables that are frozen.
        self._updates: dict[frozenset[int], Sequence[Pass | GroupPasses]] = {}
        self.rule_inputs = RuleInputs(layout, self.device, self.backend.is_gpu)
        self._states = list(self.rule_inputs.states)
        # A GPU reads row 0 in place of a bad id. An empty table's may outreach all the others.
        widest = max(part.stride for part in layout.parts["weights"])
        self._padding = 0 if plan.is_placed else max(widest - self.weights.size, 0)
        # Whether `shortcut.try_lookup` may serve these tables.
        is_plain = not (plan.uses_host or plan.is_remapped or self._padding or self.passes[1:])
        self.is_usual = is_plain and not self.backend.is_gpu
        # Whether `shortcut.try_update` may.
        has_options = plan.is_placed or plan.scales_by_frequency or plan.pooling == "max"
        self.has_usual_update = self.is_usual and len(plan.rule_groups) == 1 and not has_options
        # The last array of `TABLE_ADDRESSES` and its bases, without states and with them.
        self._listed: dict[int, tuple[Bases, Tensor]] = {}

    def run(
        self,
        store: Store,
        kind: Kind,
        inputs: Inputs,
        matrix: Tensor,
        result: Tensor | None = None,
        lookup_step: Tensor | None = None,
        destination: Tensor | None = None,
        later: Sequence[Tensor] = (),
    ) -> None:
        """Runs the passes of one `kind` over a batch whose shapes have been checked.

        With a `destination`, a gradient goes there and not to the rows.
        """
        rows_at = 0
        if destination is None:
            rows_at = address_of(inputs.weights, "weights", self.weights, self.device)
        if self.backend.is_gpu and self.plan.is_quantized and rows_at % ALIGNMENT:
            raise InputError(f"on a GPU the tables' weights must be {ALIGNMENT}-byte aligned")
        if self._padding and kind == "lookup":
            rows, size = inputs.weights.detach().view(-1), self._padding * inputs.weights.itemsize
            destination = torch.constant_pad_nd(rows.view(torch.uint8), (0, size))
        states: list[int] = []
        rule_words, _alive = [0, 0, 0], None
        if kind != "lookup" or self.scales_lookup[inputs.training]:
            states = self.rule_inputs.state_addresses(inputs)
            rule_words[:], _alive = self.rule_inputs.scalar_addresses(inputs)
            states = states if kind == "update" or self.scales_lookup[inputs.training] else []
        elif self.plan.has_fp8:
            rule_words[2] = self.fp8_exponent_address(inputs)
        if lookup_step is not None:
            address_of(lookup_step, "step at the lookup", _COUNTER, self.device)
        first = rows_at if destination is None else destination.data_ptr()
        storage = [first, 0, *rule_words, *states, *[0] * (MAX_STATES - len(states))]
        call = Call(kind, self.remapped(inputs), storage, matrix, result, lookup_step, later)
        passes, frozen = (
            self.passes if kind != "update" else self._update_passes(store),
            store.plan.frozen,
        )
        if not self.plan.is_placed:
            for each in passes:
                each.run(call)
            return
        in_files, in_host = self.file_addresses(store, inputs), self._host_addresses(inputs)
        # A state that all tables share is not listed, and may be a new tensor at each call.
        pairs = zip(states, self._states, strict=False)
        on_device = rows_at, *(at if key in self.layout.parts else 0 for at, key in pairs)

        def run_at(in_files: tuple[FileAddresses, ...]) -> None:
            with self.turn(store, inputs) as cache:
                if cache and kind == "lookup":
                    cache.prepare_lookup(call.inputs)
                slots = cache.addresses() if cache else (0, 0, 0)
                bases = Bases(on_device, in_files, in_host, slots)
                tables = self.table_addresses(bases)
                storage[1] = tables.data_ptr()
                for each in passes:
                    try:
                        each.run(call)
                        continue
                    except FileNotReady:
                        assert store.files is not None
                    if kind == "update":
                        store.files.make_ready(inputs, frozen)
                        each.run(call)
                    else:
                        self._read_copies(store.files, each, call, bases)

        if store.files and kind == "update":
            store.files.update(inputs, run_at, frozen)
        else:
            run_at(in_files)

    def _new_pass(self, store: Store, format: str | None, *share: Any) -> Pass:
        if self.backend.is_gpu:
            return CudaPass(self.layout, format, store.mailbox(self.device), self.device, *share)
        return Pass(self.layout, format, self.backend, self.device, *share)

    def _update_passes(self, store: Store) -> Sequence[Pass | GroupPasses]:
        """Gives the passes of an update, which leave the tables that are now frozen alone."""
        frozen, groups = store.plan.frozen, self.plan.rule_groups
        if (found := self._updates.get(frozen)) is not None:
            return found
        if groups[1:]:
            # If all tables are frozen, one pass still checks the batch and counts the step.
            trained = [g for g in groups if not frozen.issuperset(g.tables)] or groups[-1:]
            passes = {group: self._new_pass(store, "", group, frozen) for group in trained}
            found = [GroupPasses(self.plan, passes, self.backend, self.device)]
        else:
            found = [self._new_pass(store, "", None, frozen)] if frozen else self.passes
        return self._updates.setdefault(frozen, found)

    def _read_copies(
        self, owner: files.TrainedFiles, run: Pass | GroupPasses, call: Call, bases: Bases
    ) -> None:
        """Runs a pass on copies of the batch's rows, so that only an update writes to a file."""
        keys = ["weights", *self._states][: len(bases.on_device)]
        indices, copies = owner.copy_rows(call.inputs, keys)
        starts = (FileAddresses(tuple(map(Tensor.data_ptr, rows))) for rows in copies)
        tables = self._list_tables(bases._replace(files=tuple(starts)))
        call.storage[1] = tables.data_ptr()
        run.run(call._replace(inputs=call.inputs._replace(indices=indices)))

    def remapped(self, inputs: Inputs) -> Inputs:
        """Turns the ids of pruned and of served keyed tables into their stored rows, or -1."""
        if self._remap is None:
            return inputs
        form = self.layout.forms["device"]["remapping"]
        storage = [address_of(inputs.remapping, "remapping", form, self.device)]
        rows = inputs.indices.new_empty(inputs.indices.numel(), dtype=form.dtype)
        indexes = self._served.indexes(inputs.files) if self.plan.serves_keys else None
        self._remap.run(Call("remap", inputs, storage + [0] * (4 + MAX_STATES), rows, indexes))
        return inputs._replace(indices=rows)

    def frequency_weights(self, inputs: Inputs) -> Tensor:
        """Gives the per-sample weights, or ones, divided as `scale_grad_by_freq` has it."""
        ids = inputs.indices.numel()
        weights = inputs.indices.new_empty(ids, dtype=torch.float32)
        room = inputs.indices.new_zeros(3 * ids, dtype=torch.int64)  # see csrc/common/frequencies.h
        self.passes[0].run(Call("frequencies", inputs, [0] * (5 + MAX_STATES), weights, room))
        return weights

    def fp8_exponent_address(self, inputs: Inputs) -> int:
        given = inputs.seed
        return 0 if given is None else address_of(given, "fp8_exponent", _EXPONENT, self.device)

    def turn(self, store: Store, inputs: Inputs) -> contextlib.AbstractContextManager[Cache | None]:
        """Takes a turn at the call's cache, if it has one."""
        if not self.plan.has_cache:
            return contextlib.nullcontext()
        if not inputs.host or [t.device for t in inputs.cache] != [self.device] * 6:
            raise InputError(f"these tables need their cache, on {self.device} as they are")
        return store.cache.turn(self.layout, inputs.host[0], CacheTensors(*inputs.cache))

    def file_addresses(self, store: Store, inputs: Inputs) -> tuple[FileAddresses, ...]:
        if self.plan.is_quantized:
            return self._served.rows(inputs.files)
        if not self.plan.has_files:
            return ()
        if store.files is None or not store.files.addresses:
            raise files.closed()
        if self.layout.dtype is not store.files.dtype or self.device.type != "cpu":
            raise InputError(
                f"tables in files need the weights to be {store.files.dtype} on the CPU"
            )
        return store.files.addresses

    def table_addresses(self, bases: Bases) -> Tensor:
        """Gives the array of `TABLE_ADDRESSES`, which has to be kept during the call."""
        last = self._listed.get(len(bases.on_device))
        if last is None or last[0] != bases:
            # A queued kernel or a CUDA graph may still have an older one, so on a GPU all last.
            make = functools.partial(self._list_tables, bases)
            is_gpu = self.backend.is_gpu
            listed = self.backend.allocate_lasting(self, make, self.device) if is_gpu else make()
            last = self._listed[len(bases.on_device)] = bases, listed
        return last[1]

    def _list_tables(self, bases: Bases) -> Tensor:
        """Makes the array of `TABLE_ADDRESSES`, on the device."""
        layout, in_files = self.layout, iter(bases.files)
        on_device = dict(zip(["weights", *self._states], bases.on_device, strict=False))
        in_host = dict(zip(layout.forms["host"], bases.in_host, strict=True))
        entries, slots, slot_bytes = bases.cache
        # A GPU reads row 0 in place of a bad id, so a table with no rows points to some zeros.
        size = len(layout.rows) * TABLE_ADDRESSES.words
        size += -size % (ALIGNMENT // 8)
        spare = max((part.stride for part in layout.parts["weights"] if not part.rows), default=0)
        listed = torch.zeros(size + spare, dtype=torch.int64, device=self.device)

        def start(t: int, key: str) -> int:
            if key not in layout.parts or not (part := layout.parts[key][t]).rows:
                return listed.data_ptr() + 8 * size
            base = in_host[key] if part.region == "host" else on_device[key]
            return base + part.first * layout.forms["device"][key].dtype.itemsize

        rings = (group.tables for group in self.plan.rule_groups)
        following = {t: u for ring in rings for t, u in zip(ring, ring[1:] + ring[:1], strict=True)}
        words = []
        for t, (first, end) in enumerate(itertools.pairwise(layout.first_cached_rows)):
            serves_keys = self.plan.serves_keys and self.plan.tables[t].keys
            file = next(in_files) if self.plan.tables[t].path or serves_keys else FileAddresses(())
            starts = self._keyed.get(t, file.starts)
            if not (serves_keys or (starts and layout.sizes[t][1])):
                states = self.plan.group_of(t).state_keys if bases.on_device[1:] else ()
                starts = tuple(start(t, key) for key in ("weights", *states))
            words += TABLE_ADDRESSES.to_words(
                weights=starts[0],
                states=list(starts[1:]),
                rows=layout.rows[t],
                next_of_rule=following.get(t, t),
                entries=entries + _ENTRY_BYTES * first if entries and first < end else 0,
                slots=slots,
                slot_bytes=slot_bytes,
                filled=file.filled,
                block_shift=file.block_shift,
                journal=file.journal,
                file_row_bytes=list(file.row_bytes),
            )
        listed[: len(words)] = torch.tensor(words, dtype=torch.int64, device="cpu")
        return listed

    def _host_addresses(self, inputs: Inputs) -> tuple[int, ...]:
        forms = self.layout.forms["host"]
        if len(inputs.host) < len(forms):
            raise InputError(f"these tables have {len(forms)} tensors in the host's memory")
        pairs = zip(inputs.host, forms.items(), strict=False)
        return tuple(host_address(tensor, key, form, self.device) for tensor, (key, form) in pairs)
