"""The store: what one module's tables are, where their tensors live, and the state of its calls."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store import sharding
from fbgemm_jit.embedding.store.cache import Cache, CacheTensors, write_held_rows
from fbgemm_jit.embedding.store.constants import Constants
from fbgemm_jit.embedding.store.files import TrainedFiles
from fbgemm_jit.embedding.store.keyed import KeyedTables
from fbgemm_jit.embedding.store.layout import Layout
from fbgemm_jit.embedding.store.options import Names, Options
from fbgemm_jit.embedding.store.plan import Plan, Sizes, read_text
from fbgemm_jit.embedding.store.served_file import ServedFile
from fbgemm_jit.embedding.store.served_keys import Successors, buffer_name, list_files
from fbgemm_jit.embedding.store.tensors import is_plain, made_usable, set_tensor, tensor_of
from fbgemm_jit.embedding.store.version import Version
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime import host_memory
from fbgemm_jit.runtime.backends import CUDA, backend_of
from fbgemm_jit.runtime.mailbox import Mailbox
from fbgemm_jit.runtime.memory import prefer_huge_pages

# By the storage of each handle. A module keeps its own store alive, and this keeps the others.
_stores: "weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], Store | None]]" = (
    weakref.WeakKeyDictionary()
)
_NO_NAMES, _DEFAULTS = Names({}, {}, ""), Options()


class Store:
    """Holds a module's plan, row counts, cache and files.

    The module shows the tensors as its attributes, under `names`.

    Users and loaders may replace those at any time, so the store takes the module as an argument,
    and each call reads them afresh. `adopt` makes whatever it finds there fit for kernels.
    """

    # Operators take only tensors and text. This tensor holds `sizes`, and leads back here.
    handle: Tensor

    def __init__(
        self, plan: Plan, sizes: Sizes, names: Names = _NO_NAMES, options: Options = _DEFAULTS
    ) -> None:
        self.sizes, self.names, self.options = sizes, names, options
        self.version, self.constants = Version(), Constants({})
        self.cache = Cache(self.version.lock)
        self.cache_tensors: CacheTensors | None = None
        self.files: TrainedFiles | None = None
        self.keyed: KeyedTables | None = None
        self.served_files: dict[int, ServedFile] = {}
        self.successors = Successors()
        self.watched: Tensor | None = None
        # What the layers above have worked out for these tables, such as their launchers.
        self.prepared: dict[Any, Any] = {}
        # The `Updater` of a module whose updates may wait for an optimizer's step.
        self.updater: Any = None
        # Whether FSDP2 owns the rows.
        self.is_sharded = False
        # Whether `eval()` was called last, after which a lookup seldom has a backward pass.
        self.is_evaluating = False
        self._mailboxes: dict[tuple[torch.device, bool], Mailbox] = {}
        self._shown_cache: list[Tensor] = []
        self._mapped: Tensor | None = None
        self.use(plan)

    @staticmethod
    def of(handle: Tensor, text: str, read: Callable[[str], Any] = read_text) -> "Store":
        """Finds the store of an operator's call. A program that has no module gets its own.

        For that, `read` gives the plan of `text`, and the sizes if the handle does not hold them.
        """
        reference = _stores.get(handle.untyped_storage())
        if reference and (store := reference()):
            return store
        plan, sizes = read(text)
        made = Store(plan, sizes or tuple(map(tuple, handle.tolist())))
        _stores[handle.untyped_storage()] = lambda: made
        return made

    def use(self, plan: Plan) -> None:
        """Takes another plan for the same tables. A backward that is still to run keeps its own."""
        self.plan, self.text, self.is_placed = plan, plan.text, plan.is_placed
        # Here, since torch.compile cannot trace the first use of a cached property.
        self.groups, self.positions, self.has_keys = plan.groups, plan.positions, plan.has_keys
        # For each tensor of `Inputs.files`: its table, and its name in a file or in the module.
        self._served = [(t, field, buffer_name(field, t)) for field, t in list_files(plan)]

    def layout(self, dtype: torch.dtype, text: str | None = None) -> Layout:
        """Lays out rows of this dtype, by the store's plan or by that of a call."""
        key = text or self.text, dtype
        if key not in self.prepared:
            plan = self.plan if key[0] == self.text else Plan.from_text(key[0])
            self.prepared.setdefault(key, Layout(plan, self.sizes, dtype))
        return self.prepared[key]  # type: ignore[no-any-return]

    def mailbox(self, device: torch.device, for_operators: bool = False) -> Mailbox:
        """Gives the record in which a GPU leaves the first fault of this module's own kernels.

        The operators that it calls number their faults otherwise, so they have a second one.
        """
        with self.version.lock:
            if (key := (device, for_operators)) not in self._mailboxes:
                self._mailboxes[key] = CUDA.allocate_lasting(self, lambda: Mailbox(device), device)
            return self._mailboxes[key]

    def weights(self, module: nn.Module) -> Tensor:
        """Gives the module's tensor of the rows that are on the device."""
        return tensor_of(module, self.names.device["weights"])

    def placed(self, module: nn.Module) -> tuple[Sequence[Tensor], ...]:
        """Gives the last fields of `Inputs`: the host's tensors, the cache's and the files'."""
        if not torch.compiler.is_compiling():
            self._follow_cache(module)
        host = [tensor_of(module, name) for name in self.names.host.values()]
        opened = self.served_files
        files = [
            getattr(opened[t], field) if t in opened else tensor_of(module, name)
            for t, field, name in self._served
        ]
        return host, list(self.cache_tensors or ()), files

    def view(self, module: nn.Module, key: str, table: int, writes: bool = True) -> Tensor:
        """Gives a table's current rows or state as a matrix, to be written to if `writes`.

        A trained file is filled in for that, which `read` does without. A keyed table's view has
        all the rows that it has room for, and is good only during a turn at it.
        """
        if self.keyed and table in self.keyed.tables:
            return self.keyed.tables[table].column(key)
        if self.is_sharded:
            sharding.check_view(self.weights(module), writes)
        part = self.layout(self.weights(module).dtype).parts[key][table]
        if part.region == "file" and self.files:
            with torch.inference_mode(False):
                # So that torch counts its writes with those to `weights`, as for other tables.
                view = self.weights(module).detach()
                view.data = self.files.view(table, key)
                return view
        if part.region == "file":
            file = self.served_files[table]
            return part.of(file.copy_of_rows() if writes else file.rows)
        if part.region == "host":
            is_cached = key == "weights" and self.plan.tables[table].placement == "cached"
            self.flush_cache(module, empties=writes and is_cached)
        names = self.names.host if part.region == "host" else self.names.device
        return part.of(tensor_of(module, names[key]))

    def read(self, module: nn.Module, key: str, table: int, rows: Tensor | slice) -> Tensor:
        """Gives the rows or the state of valid ids, or of a slice: a view, unless of a file."""
        if self.files and self.plan.tables[table].region == "file":
            return self.files.read(table, key, rows)
        if self.files and table in self.files.keyed:
            self.files.keyed[table].note_reading(key, rows)
        whole = self.view(module, key, table, writes=False)
        if isinstance(rows, slice):
            return whole[rows]
        # torch cannot index 8-bit floats everywhere.
        return whole.view(torch.uint8)[rows.to(whole.device)].view(whole.dtype)

    def turn(
        self, module: nn.Module, discards: bool = False
    ) -> contextlib.AbstractContextManager[Cache | None]:
        """Takes a turn at the cache, if there is one and it has contents."""
        self._follow_cache(module)
        if (held := self.cache_tensors) and is_plain(held.tags):
            rows = tensor_of(module, self.names.host["weights"])
            if rows.numel():
                return self.cache.turn(self.layout(rows.dtype), rows, held, discards)
        return contextlib.nullcontext()

    def flush_cache(self, module: nn.Module, empties: bool = False) -> None:
        """Brings the tensors in the host's memory up to date.

        `empties` is for a caller that may write to them, since torch does not count every write.
        """
        with self.turn(module) as cache:
            if cache:
                cache.write_back(empties)
        weights = self.weights(module)
        if self.plan.uses_host and not self.options.host_looks_like_device:
            backend_of(weights).wait(weights.device)

    def open_files(
        self, module: nn.Module, seed: int | None = None, accepts_torn: bool = False
    ) -> None:
        """Opens the tables' files. With a seed, those of trained tables are made if missing."""
        weights = self.weights(module)
        check_device_for_files(self.plan, weights.device)
        layout = self.layout(weights.dtype)
        if self.plan.is_quantized:
            paths = (t for t, table in enumerate(self.plan.tables) if table.path)
            self.served_files = {t: ServedFile(layout, t) for t in paths}
        elif self.plan.has_files:
            budget = self.options.file_buffer_bytes
            self.files = TrainedFiles(layout, self.version.lock, seed, budget, accepts_torn)
            weakref.finalize(self, self.files.flush_what_is_left)

    @torch.inference_mode(False)
    @torch.no_grad()
    def adopt(self, module: nn.Module, has_moved: bool = False) -> None:
        """Makes the tensors that the module now has fit for kernels, wherever they came from.

        All follow the rows to their device. Only after a move do the host's rows also follow them
        to another dtype, or to the meta device.
        """
        names, weights = self.names, self.weights(module)
        device, host = weights.device, set(names.host.values())
        following = {*names.device.values(), *self.constants.values} if is_plain(weights) else ()
        for name in {*module._parameters, *module._buffers, *following} - {*names.cache}:
            tensor = tensor_of(module, name)
            if is_plain(tensor):
                usable = made_usable(tensor, device if name in following else tensor.device)
                if usable is not tensor:
                    set_tensor(module, name, usable)
                if name not in host:
                    prefer_huge_pages(usable.detach())
            elif tensor is not None and tensor.is_meta and is_plain(weights):
                # No checkpoint fills in a buffer that is not saved.
                if name in module._non_persistent_buffers_set or name in self.constants.values:
                    set_tensor(module, name, torch.zeros_like(tensor, device=device))
                if name in self.constants.values:
                    self.constants.write(module, name, self.constants.values[name])
        for key, name in names.host.items() if has_moved or not weights.is_meta else ():
            is_cast = has_moved and key == "weights"
            self._keep_in_host(module, name, weights.dtype if is_cast else None)
        self._renew_cache(module)
        self._read_maps(module)
        self.follow_with_keyed(weights)
        # Not on the meta device, which would make torch take a real call for a fake one.
        where = torch.device("cpu") if weights.is_meta else device
        if not hasattr(self, "handle") or self.handle.device != where:
            self.handle = torch.tensor(self.sizes, dtype=torch.int64, device=where)
            _stores[self.handle.untyped_storage()] = weakref.ref(self)
        self.watched = module._buffers[names.watched]

    def follow_with_keyed(self, weights: Tensor) -> None:
        """Makes the keyed tables, or brings them to the dtype and the device of the other rows."""
        if self.plan.trains_keys:
            like = weights if is_plain(weights) else weights.new_empty(0, device="meta")
            resize = functools.partial(_resize, weakref.ref(self))
            lock = self.version.lock
            self.keyed = self.keyed or KeyedTables(self.plan, like, lock, resize, self.files)
            self.keyed.follow(like)

    def share_cache(self, module: nn.Module) -> None:
        """Takes the cache of any other store that has these very rows, since two would disagree.

        TorchRec's copies of a model are like that: they keep the original's tensors.
        """
        name = self.names.host["weights"]
        rows, mine = tensor_of(module, name), (self.text, self.sizes, self.names)
        # Another thread may add a store meanwhile.
        found = (_stores.get(key) for ref in _stores.keyrefs() if (key := ref()) is not None)
        for other in (reference and reference() for reference in found):
            if other is None or (other.text, other.sizes, other.names) != mine:
                continue
            theirs = other.cache.last_rows()
            if theirs is not None and is_plain(rows) and theirs.data_ptr() == rows.data_ptr() != 0:
                self.version, self.cache = other.version, other.cache
                self.cache_tensors, self._shown_cache = other.cache_tensors, other._shown_cache
                set_tensor(module, name, theirs)  # whose writes torch counts for both
                module._buffers.update(zip(self.names.cache, self._shown_cache, strict=False))
                return

    def replan(self, **changes: Any) -> Plan:
        """Gives a copy of the store's plan with some fields changed."""
        return dataclasses.replace(self.plan, **changes)

    def _keep_in_host(self, module: nn.Module, name: str, dtype: torch.dtype | None) -> None:
        """Puts one of the module's tensors in host memory that the rows' device can reach."""
        tensor, device = tensor_of(module, name), self.weights(module).device
        dtype, allocation = dtype or tensor.dtype, host_memory.allocation_of(tensor)
        if self.options.host_looks_like_device and allocation and device.type == "cuda":
            # `pack` has shown it as the CPU's, and a copy that keeps tensors has left it so.
            is_ours = allocation.ordinal == device.index
            tensor = host_memory.as_device(tensor, device) if is_ours else tensor
        if tensor.dtype != dtype or not self.options.is_host_tensor(tensor, device):
            fresh = self.options.host_zeros(tensor.shape, dtype, device)
            tensor = fresh if tensor.is_meta else fresh.copy_(tensor)
        if self.options.host_looks_like_device:
            set_tensor(module, name, tensor)
            return
        # Loaders look for buffers. But DDP would fail to broadcast one that is not on the GPU.
        groups: list[Any] = [module._buffers, module.__dict__]
        groups[tensor.device == device].pop(name, None)
        groups[tensor.device != device][name] = tensor

    def _follow_cache(self, module: nn.Module) -> None:
        """Catches up with TorchRec, which converts tables by assigning to their attributes."""
        if self.cache_tensors and self.names.cache and any(self._cache_changes(module)):
            self.adopt(module)

    def _cache_changes(self, module: nn.Module) -> tuple[bool, bool]:
        """Whether the tables need a new cache, and whether the one shown has been replaced."""
        if self.cache_tensors is None:
            return self.plan.has_cache, False
        rows, shown = tensor_of(module, self.names.host["weights"]), self._shown_cache
        is_unfit = shown[0].dtype != rows.dtype or shown[0].device != self.weights(module).device
        pairs = zip(self.names.cache, shown, strict=False)
        return is_unfit, any(module._buffers[name] is not view for name, view in pairs)

    def _renew_cache(self, module: nn.Module) -> None:
        """Makes or empties the cache, if the tables have changed under it.

        It keeps the tensors if it can, since a backward that is still to run has them.
        """
        is_unfit, is_replaced = self._cache_changes(module)
        if not (is_unfit or is_replaced):
            return
        rows = tensor_of(module, self.names.host["weights"])
        layout, old = self.layout(rows.dtype), self._shown_cache
        old = [tensor_of(module, name) for name in self.names.cache] if is_replaced else old
        if old and is_plain(old[1]) and is_plain(rows) and not self.plan.is_quantized:
            write_held_rows(layout, rows, old[1], old[0])
        if is_unfit:
            # The old cache goes first, to leave its room to the new one.
            module._buffers.update(dict.fromkeys(self.names.cache))
            self.cache_tensors, self._shown_cache, old = None, [], []
            self.cache = Cache(self.version.lock)
            new = CacheTensors.allocate(layout, self.options, self.weights(module))
            self.cache, self.cache_tensors = Cache(self.version.lock, new), new
            width = None if self.plan.is_quantized else layout.widest_cached_row
            slots = new.slots.view(rows.dtype)[:, :width].detach()
            self._shown_cache = [slots, new.tags, new.priorities]
        module._buffers.update(zip(self.names.cache, self._shown_cache, strict=False))
        if not is_unfit:
            with self.turn(module, discards=True):
                pass

    def _read_maps(self, module: nn.Module) -> None:
        """Gives a new remapping the parts of the pruned tables in files."""
        pruned = [t for t in self.served_files if self.plan.tables[t].is_pruned]
        if pruned and module._buffers["remapping"] is not self._mapped:
            # A copy, since another process may share this one, and have older files.
            remapping = tensor_of(module, "remapping").clone()
            for t in pruned:
                entries = self.layout(torch.uint8).parts["remapping"][t].of(remapping)
                entries.copy_(self.served_files[t].read_map())
            self._mapped = module._buffers["remapping"] = remapping


def _resize(reference: "weakref.ref[Store]", capacities: dict[int, int]) -> None:
    """Gives keyed tables their new sizes, and forgets what was worked out for the old ones."""
    if store := reference():
        store.sizes = tuple(
            (capacities[t],) * 2 if t in capacities else size for t, size in enumerate(store.sizes)
        )
        for key, value in list(store.prepared.items()):
            if isinstance(getattr(value, "layout", value), Layout):
                del store.prepared[key]


def check_device_for_files(plan: Plan, device: torch.device) -> None:
    if plan.has_files and device.type != "cpu":
        raise InputError(f"a table with a path needs the CPU, not {device}")
