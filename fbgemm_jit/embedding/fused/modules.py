"""What `fuse` makes of `nn.Embedding` and `nn.EmbeddingBag`. They keep their `weight` parameter."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.fused.table import FusedTable, check_dtype, check_weight
from fbgemm_jit.embedding.table import LOOKUP_OPTIONS
from fbgemm_jit.embedding.torch_calls import look_up_each, read_bags
from fbgemm_jit.embedding.torch_modules import pooling_of, table_of
from fbgemm_jit.errors import InputError

_TABLES = "tables."
# What the weight stands for in a checkpoint.
_LEFT_OUT = "weights", "anchor"


class Fused(nn.Module):
    """The base of the classes that `fuse` gives to torch's embedding modules.

    `tables` has the rule and its states. It is no child, so the parameters stay as they were.
    """

    tables: FusedTable
    weight: Any
    # The class that this module had before.
    _plain_class: type[nn.Module]
    # Of the weight, and of the plan by which this module reads it.
    _shape: torch.Size
    _plan: str

    def _bind(self) -> None:
        """Finds or makes the tables of the weight that this module now has."""
        weight, tables = self._parameters.get("weight"), self.tables
        if weight is None:  # a parametrization has taken it, and its uses are direct ones
            return
        name = tables.tables[0].name
        check_weight(weight, "a fused embedding" if name is None else f"module {name!r}")
        table, pooling = table_of(self, weight, name), pooling_of(self)
        found = FusedTable.of(weight)
        if found is None and all(user.weight is weight for user in tables._live_users):
            found = tables
        if found is None or (found.tables[0].rows, found.tables[0].dim) != weight.shape:
            if found is not None:
                found._take(None)
            found = tables._remade(table, pooling)
        if found is not tables and (old := tables._weight) is not None:
            weakref.finalize(old, id, tables)  # which keeps its states, in case it comes back
        found._take(weight)
        store, own = found._store, table._to_plan()[0]._replace(name=found.tables[0].name)
        text = store.replan(tables=(own,), pooling=pooling).text
        vars(self).update(tables=found, _shape=weight.shape, _plan=text)
        found._add_user(self)

    def _become_plain(self) -> None:
        """Turns a copy that has no tables back into a module of its original class."""
        for name in ("tables", "_shape", "_plan"):
            del vars(self)[name]
        self.__class__ = self._plain_class  # type: ignore[assignment]

    def _is_fused_now(self) -> bool:
        """Whether this call is to use our kernels.

        It is not while the module has another weight on loan, as under `functional_call` or an
        export.
        """
        weight = self._parameters.get("weight")
        if torch.compiler.is_compiling():
            return weight is not None and not _is_exporting()
        own = self.tables._store.updater.shown
        if weight is own:
            if weight.shape != self._shape or not weight.is_contiguous():
                self._bind()
            return not (
                torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
            )
        # Some loaders go around `register_parameter`.
        if type(weight) is nn.Parameter and own is self.tables.anchor:
            self._bind()
            return True
        return False

    def _look_up(self, ids: Tensor, offsets: Tensor, factors: Tensor | None = None) -> Tensor:
        weight: Any = self._parameters["weight"]
        return self.tables._look_up_in(weight, self._plan, ids, offsets, factors)

    def train(self, mode: bool = True) -> Any:
        # Loaders end with `eval()`, which is in time for a compiled first call.
        if (
            not torch.compiler.is_compiling()
            and type(self._parameters.get("weight")) is nn.Parameter
        ):
            own = self.tables._store.updater.shown
            if own.is_meta or own is self.weight or own is self.tables.anchor:
                self._bind()
            self.tables._store.is_evaluating = not mode
        return super().train(mode)

    def extra_repr(self) -> str:
        rule: Any = self.tables._store.plan.rule
        return f"{super().extra_repr()}, optimizer={self.tables._describe_rule(rule)}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not None:
            check_weight(param, "a fused embedding")
        super().register_parameter(name, param)
        if name == "weight":
            self._bind()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_fsdp_managed_module":
            raise InputError("FSDP cannot shard a fused embedding; leave it out of fuse()")
        super().__setattr__(name, value)
        if name in (*LOOKUP_OPTIONS, "mode"):
            self._bind()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with torch.no_grad():
            check_dtype(fn(self.weight.new_empty(0)).dtype, "a fused embedding")
        with self.tables._store.updater.moving():
            super()._apply(fn, recurse)
            self._bind()
        if self.weight.is_cpu and self.weight.is_shared():
            self.tables.share_memory()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_fused_now() and self.tables._live_users[0] is self:
            self.tables._follow_weight()
            saved = self.tables.state_dict()
            destination.update(
                {prefix + _TABLES + k: saved[k] for k in saved if k not in _LEFT_OUT}
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, *lists: Any
    ) -> None:
        """Loads the weight and the rule's states.

        A checkpoint of the plain model has no states, and leaves them as they are.
        """
        start, (missing, unexpected, _) = prefix + _TABLES, lists
        keys = [key for key in state_dict if key.startswith(start)]
        entries = {key.removeprefix(start): state_dict.pop(key) for key in keys}
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *lists)
        if entries and self._is_fused_now():
            self.tables._follow_weight()
            own = {key: getattr(self.tables, key) for key in _LEFT_OUT}
            try:
                result = self.tables.load_state_dict(entries | own, strict=False)
            except InputError as error:
                cause = str(error).partition("; warm_start")[0]
                raise InputError(
                    f"{cause}; to load only the rows, delete the keys that begin with {start!r}"
                ) from None
            missing += [start + key for key in result.missing_keys]
            unexpected += [start + key for key in result.unexpected_keys]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the module by its original class.

        The fused class of a user's own module is made at run time, so pickle could not find it.
        """
        return _new, (self._plain_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.tables is not None:  # `to_torch` leaves them out
            self._bind()


class FusedEmbedding(Fused, nn.Embedding):
    """An `nn.Embedding` that runs on our kernels, and has a fused optimizer."""

    _plain_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        """Looks up each id, as `nn.Embedding` does."""
        return _embed(self, input)


class FusedEmbeddingBag(Fused, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` that runs on our kernels, and has a fused optimizer."""

    _plain_class = nn.EmbeddingBag

    # Older releases of torch.fx cannot pickle a trace whose signature has `Tensor | None`.
    def forward(
        self,
        input: Tensor,
        offsets: Optional[Tensor] = None,  # noqa: UP045
        per_sample_weights: Optional[Tensor] = None,  # noqa: UP045
    ) -> Tensor:
        """Pools each bag, as `nn.EmbeddingBag` does."""
        return _pool(self, input, offsets, per_sample_weights)


# A symbolic trace records these calls, since its proxies have no shapes to branch on.
@torch.fx.wrap
def _embed(module: FusedEmbedding, input: Tensor) -> Tensor:
    """Makes the call of a fused `nn.Embedding`, by our kernels if they can serve it."""
    is_strided_nest = (
        isinstance(input, Tensor) and input.is_nested and input.layout is torch.strided
    )
    if is_strided_nest or not module._is_fused_now():
        return nn.Embedding.forward(module, input)
    return look_up_each(module._look_up, input)


@torch.fx.wrap
def _pool(
    module: FusedEmbeddingBag, input: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> Tensor:
    """Makes the call of a fused `nn.EmbeddingBag`, by our kernels if they can serve it."""
    if not module._is_fused_now():
        return nn.EmbeddingBag.forward(module, input, offsets, factors)
    if factors is not None and module.mode != "sum":
        raise InputError(f"per_sample_weights needs mode='sum', not {module.mode!r}")
    return module._look_up(*read_bags(input, offsets, factors, module.include_last_offset))


@functools.cache
def fused_class(plain: type[nn.Module]) -> type[Fused]:
    """Gives the class that a module of class `plain` has once it is fused.

    A subclass of torch's keeps its methods, and its `super().forward` becomes ours.
    """
    ours = FusedEmbedding if issubclass(plain, nn.Embedding) else FusedEmbeddingBag
    if plain is ours._plain_class:
        return ours
    return type(f"Fused{plain.__name__}", (plain, ours), {"_plain_class": plain})


def _new(plain: Any) -> nn.Module:
    """Makes an empty fused module for unpickling, given its original class."""
    return object.__new__(fused_class(plain))


def _is_exporting() -> bool:
    is_exporting = getattr(torch.compiler, "is_exporting", None)  # since torch 2.7
    return not torch.compiler.is_dynamo_compiling() or bool(is_exporting and is_exporting())
