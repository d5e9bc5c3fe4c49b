"""The base of all four modules, which hands torch's hooks to the module's store."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store import loading, moving, pickling
from fbgemm_jit.embedding.store.store import Store
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher

Module = TypeVar("Module", bound="StoredModule")


class StoredModule(nn.Module):
    """A module that has a store. A subclass adds what is its own through the next four methods."""

    _store: Store

    def _adopt(self) -> None:
        """Makes the module's tensors fit for kernels, whenever they may have been replaced."""
        self._store.adopt(self)

    def _check_assigned(self) -> None:
        """Checks the tensors that a loader has put in place by itself."""

    def _read_checkpoint(
        self, entries: loading.Entries, prefix: str, assign: bool
    ) -> Callable[[], None] | None:
        """Checks a checkpoint's entries, and edits them into what torch is to load.

        It changes nothing else. What torch cannot do is left to the function that it may give.
        """
        return None

    def _upgrade(self) -> None:
        """Makes the store of a module that was pickled before there were stores."""
        raise NotImplementedError

    def _follow_loader(self) -> None:
        """Catches up with a loader that assigns tensors, as Transformers' and Accelerate's do."""
        watched = self._buffers[self._store.names.watched]
        if watched is not self._store.watched and may_skip_dispatcher(watched):
            self._check_assigned()
            self._adopt()

    def train(self: Module, mode: bool = True) -> Module:
        # Such loaders end with `eval()` or `.to`, which is in time for a compiled first call.
        if not torch.compiler.is_compiling():
            self._follow_loader()
            self._store.is_evaluating = not mode
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._follow_loader()
        apply, updater = super()._apply, self._store.updater
        with updater.moving() if updater else contextlib.nullcontext():
            moving.move(self._store, self, fn, lambda convert: apply(convert, recurse))
        self._adopt()
        return self

    def __copy__(self: Module) -> Module:
        """Shares the tensors, and so their store. Files are opened anew."""
        if self._store.plan.has_files:
            return copy.deepcopy(self)
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__)
        weakref.finalize(twin, id, self)  # which keeps alive the module that the updater serves
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self._follow_loader()
        return pickling.pack(self._store, self, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_store" in state:
            self._store = pickling.unpack(state["_store"], self)
        else:
            self._upgrade()
        self._adopt()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # FBGEMM's checkpoints have the cache, whose rows would hide a later edit of the tables'.
        self._store.flush_cache(self, empties=bool(self._store.names.cache))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        store, assign = self._store, metadata.get("assign_to_params_buffers", False)
        weights, saved_cache = store.weights(self), dict[str, Tensor]()

        def prepare(*_: object) -> None:
            given = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
            entries = dict(given)
            finish = self._read_checkpoint(entries, prefix, assign)
            saved_cache.update(loading.take_cache(store, self, entries, prefix))
            ours = {k: v for k, v in (self._parameters | self._buffers).items() if v is not None}
            loading.check_entries(store, entries, prefix, ours, assign, weights.is_meta)
            store.flush_cache(self, empties=True)
            if finish:
                with torch.no_grad():
                    finish()
            for key in given.keys() - entries.keys():
                del state_dict[prefix + key]
            for key, value in entries.items():
                is_new = key in ours and value is not ours[key] and is_plain(value)
                state_dict[prefix + key] = loading.as_entry(value, assign) if is_new else value

        # As the last hook, it sees the checkpoint as the user's own hooks have left it.
        with (
            store.version.writing(weights),
            self._register_load_state_dict_pre_hook(prepare),
        ):
            super()._load_from_state_dict(state_dict, prefix, metadata, *others)
            self._buffers.update(saved_cache)
            self._adopt()
