"""The calls of a native module, in the part of Python that TorchScript compiles.

Each module here shares its tensors and its store with the one that it stands for.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.scripted import by_name
from fbgemm_jit.errors import InputError


def scriptable(module: Any, is_root: bool) -> nn.Module:
    """Gives the module that TorchScript compiles in a native one's place.

    TorchScript can choose between two kinds of call only for a module that another one calls.
    """
    owners = [kind for kind in type(module).__mro__ if "forward" in vars(kind)]
    if "__prepare_scriptable__" not in vars(owners[0]):
        raise InputError(
            f"TorchScript cannot compile the forward of {type(module).__name__}; make the tables "
            "a child of your module, and not its base"
        )
    plan, groups = module._store.plan, module._store.groups
    if plan.trains_keys:
        raise InputError(
            "keyed tables grow in Python as they train, so TorchScript cannot hold them; quantize "
            "them first, which with the format 'fp32' loses nothing"
        )
    if not groups:
        return FlatTables(module)
    return NamedTables(module) if is_root or groups[1:] else FlatOrNamedTables(module)


def _list(kind: type, items: Iterable[Any]) -> Any:
    """Makes a list with a declared type, which TorchScript could not tell for an empty one."""
    return torch.jit.Attribute([*items], list[kind])  # type: ignore[valid-type]


class _Tables(nn.Module):
    """Has a native module's tensors, and both of its kinds of call."""

    __constants__ = ("is_quantized", "is_placed", "has_keys", "needs_no_bags", "feature_count")

    def __init__(self, module: Any) -> None:
        super().__init__()
        module._follow_loader()
        store, plan = module._store, module._store.plan
        self.training, self.is_quantized = module.training, plan.is_quantized
        self.text, self.handle, self.is_placed = store.text, store.handle, plan.is_placed
        self.needs_no_bags = plan.pooling == "none" and len(plan.features) == 1
        self.feature_count, self.has_keys = len(plan.features), plan.has_keys
        self.host, self.cache, self.files = (_list(Tensor, each) for each in store.placed(module))
        states, numbers = (getattr(module, name, ()) for name in ("_state_keys", "_number_keys"))
        self.state_keys, self.number_keys = _list(str, states), _list(str, numbers)
        self.names = _list(str, plan.feature_names)
        self.groups: Any = nn.ModuleList(map(by_name.Group, store.groups))
        for name in (*states, *numbers, *module._buffers):
            if (
                module._buffers.get(name) is not None
                and name not in module._non_persistent_buffers_set
            ):
                self.register_buffer(name, module._buffers[name])
        self._parameters.update(module._parameters)
        for name in ("anchor", "fp8_exponent"):
            if not hasattr(self, name):
                setattr(self, name, None)
        self._forward_pre_hooks.update(module._forward_pre_hooks)
        self._forward_hooks.update(module._forward_hooks)

    def flat(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        lengths: Tensor | None = None,
        batch_sizes: list[int] | None = None,
    ) -> Tensor:
        """Looks up a flat batch."""
        if self.has_keys:
            indices = by_name.as_signed(indices)
        if lengths is not None and offsets is None:
            by_name.check_integers(lengths, "lengths")
            bags = torch.constant_pad_nd(lengths.cumsum(0), [1, 0])
        elif offsets is not None and lengths is None:
            bags = offsets
        elif self.needs_no_bags and offsets is None:
            bags = torch.arange(2, device=indices.device) * indices.numel()
        else:
            raise InputError("pass either offsets or lengths")
        if batch_sizes is not None and len(batch_sizes) != self.feature_count:
            raise InputError(
                f"batch_sizes has {len(batch_sizes)} entries, but there are "
                f"{self.feature_count} features"
            )
        if per_sample_weights is None:
            return self._look_up(self.text, False, indices, bags, None, batch_sizes)
        is_float = per_sample_weights.is_floating_point()
        weights = per_sample_weights.float() if is_float else per_sample_weights
        return self._look_up(self.text, False, indices, bags, weights, batch_sizes)

    def named(
        self,
        indices: dict[str, Tensor],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, Tensor] | None = None,
        lengths: dict[str, Tensor] | None = None,
        concatenate_as: str | None = None,
    ) -> dict[str, Tensor]:
        """Looks up a dict of ids, and gives a dict of outputs."""
        by_name.check_names(self.names, indices, [offsets, per_sample_weights, lengths])
        if self.has_keys:
            indices = {name: by_name.as_signed(ids) for name, ids in indices.items()}
        pooled: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}
        result: dict[str, Tensor] = {}
        for group in self.groups:
            ids, bags, sizes, heights = group.join(indices, offsets, lengths)
            weights: Tensor | None = None
            if per_sample_weights is not None:
                weights = group.join_weights(indices, per_sample_weights)
            output = self._look_up(group.text, group.is_frozen, ids, bags, weights, sizes)
            is_whole = group.is_pooled and len(self.groups) == 1 and sizes is None
            if concatenate_as is not None and is_whole:
                result[concatenate_as] = output
            else:
                group.split(output, indices, heights, pooled if group.is_pooled else outputs)
        if concatenate_as is None:
            outputs.update(pooled)
        elif len(result) == 0:
            result[concatenate_as] = by_name.concatenate(
                concatenate_as, self.names, pooled, outputs
            )
        for name in self.names:
            if name in outputs:
                result[name] = outputs[name]
        return result

    def _look_up(
        self,
        text: str,
        is_frozen: bool,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        sizes: list[int] | None,
    ) -> Tensor:
        batch = indices, offsets, weights, sizes, text, self.handle, self.weights
        if self.is_quantized:
            if self.is_placed:  # in copies, since a library's operator empties its lists
                placed = self.host.copy(), self.cache.copy(), self.files.copy()
            else:
                placed = None, None, None
            output: Tensor = torch.ops.fbgemm_jit.quantized_embedding_forward(
                *batch, False, None, None, None, self.fp8_exponent, self.remapping, *placed
            )
        else:
            states, numbers = (
                self._buffers_named(self.state_keys),
                self._buffers_named(self.number_keys),
            )
            rule = self.training, states, numbers, self.step, self.seed
            output, _ = torch.ops.fbgemm_jit.embedding_forward(
                None if is_frozen else self.anchor,
                *batch,
                *rule,
                None,
                self.host,
                self.cache,
                self.files,
            )
        return output

    def _buffers_named(self, names: list[str]) -> list[Tensor]:
        """Finds buffers by name, in the order of their registration.

        A list of tensors would miss a move or a cast.
        """
        found: list[Tensor] = []
        for name, buffer in self.named_buffers():
            if name in names:
                found.append(buffer)
        return found


def _exported(method: Any) -> Any:
    """Marks a copy of a method for export.

    `torch.jit.export` would mark the function itself, for all classes that have it.
    """
    return torch.jit.export(functools.wraps(method)(lambda *args: method(*args)))


class FlatTables(_Tables):
    """A scriptable module that takes flat calls."""

    forward = _Tables.flat


class NamedTables(_Tables):
    """A scriptable module that takes calls by name."""

    forward = _Tables.named


class FlatOrNamedTables(_Tables):
    """A scriptable module that takes both flat calls and calls by name."""

    __overloads__ = {"forward": ["flat", "named"]}  # noqa: RUF012
    flat, named = map(_exported, (_Tables.flat, _Tables.named))
