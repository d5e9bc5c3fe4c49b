"""Fits tables with `update="step"` into TorchRec, which hides them from torch's optimizers."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fbgemm_jit.embedding.updates import Updater, once_imported, wrap_method
from fbgemm_jit.errors import InputError

__all__ = ["clip_grad_norm_"]

_HOW_TO_CLIP = "call fbgemm_jit.compat.sharded.clip_grad_norm_(model, max_norm) on every rank"


@torch.no_grad()
def clip_grad_norm_(model: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clips a `DistributedModelParallel` by the norm of its whole gradient, and gives that norm.

    Every rank must call it. It cannot be torch's function or TorchRec's wrapper, because a rank
    that has no shard never makes one of our modules, and would not know to take part.
    """
    if not hasattr(model, "_dmp_wrapped_module"):
        raise InputError(f"expected a DistributedModelParallel, not {type(model).__name__}")
    is_2d = any(kind.__name__ == "DMPCollection" for kind in type(model).__mro__)
    if is_2d or any("_is_fsdp_managed_module" in vars(each) for each in model.modules()):
        raise InputError("the global norm is not supported under DMPCollection or FSDP")
    updaters = list(_updaters(model.fused_optimizer))
    if not all(updaters):
        raise InputError(
            "the backward pass has updated these tables already, so they cannot be clipped; give "
            'every sharder fused_params={"update": "step"}'
        )
    shards, replicas = _shards_and_replicas(model)
    shards += [updater.anchor for updater in updaters if updater]

    def norm_of(parameters: list[nn.Parameter]) -> Tensor:
        grads = [each.grad for each in parameters if each.grad is not None]
        return nn.utils.get_total_norm(grads, norm_type).to(model.device, torch.float32).view(1)

    group = model._env.process_group
    norms = [norm_of(shards)]
    if group is not None:
        own, norms = norms[0], [torch.empty_like(norms[0]) for _ in range(group.size())]
        dist.all_gather(norms, own, group)
    total: Tensor = torch.linalg.vector_norm(torch.cat([*norms, norm_of(replicas)]), norm_type)
    nn.utils.clip_grads_with_norm_(shards + replicas, max_norm, total)
    return total


def _shards_and_replicas(model: Any) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Splits the parameters with a plain gradient into this rank's own, and those that all have."""
    # These names include the data-parallel tables, whose lookups each have a DDP of their own.
    names = set(model._sharded_parameter_names(model.module))
    copied = {
        id(weights)
        for module in model.modules()
        for lookup in getattr(module, "_lookups", ())
        if isinstance(lookup, nn.parallel.DistributedDataParallel)
        for part in lookup.modules()
        for weights in part._parameters.values()
    }
    shards, replicas = list[nn.Parameter](), list[nn.Parameter]()
    for name, parameter in model.named_parameters():
        if parameter.grad is None or isinstance(parameter.grad, _UnreadableGradient):
            continue
        if name in names and not hasattr(parameter, "_original_tensor"):
            raise InputError(f"cannot clip {name}: it is no table, and not every rank may have it")
        is_shard = name in names and id(parameter._original_tensor) not in copied
        (shards if is_shard else replicas).append(parameter)
    return shards, replicas


@once_imported("torchrec.distributed.batched_embedding_kernel")
def attach_to_torchrec(kernels: Any) -> None:
    """Wraps TorchRec's optimizers, so that their step applies an update that waits."""
    wrap_method(kernels.EmbeddingFusedOptimizer, "step", _step)
    wrap_method(kernels.EmbeddingFusedOptimizer, "zero_grad", _zero_grad)
    clipping = sys.modules["torchrec.optim.clipping"]
    wrap_method(clipping.GradientClippingOptimizer, "__init__", _make_clipping_optimizer)
    if unsharded := sys.modules.get("torchrec.modules.fused_embedding_modules"):
        wrap_method(unsharded.EmbeddingFusedOptimizer, "__init__", _make_unsharded_optimizer)
    table = kernels.TableBatchedEmbeddingSlice
    table.grad = property(
        functools.partial(_get_grad, table.grad.fget), functools.partial(_set_grad, table.grad.fset)
    )


def fused_optimizers(optimizer: Any) -> Iterator[Any]:
    """Finds the parts of a TorchRec optimizer that each serve one module, their `_emb_module`."""
    if hasattr(optimizer, "_emb_module"):
        yield optimizer
    for _, part in getattr(optimizer, "_optims", ()):
        yield from fused_optimizers(part)
    if hasattr(optimizer, "_optimizer"):
        yield from fused_optimizers(optimizer._optimizer)


def _updaters(optimizer: Any) -> Iterator[Updater | None]:
    """Gives the updater of each module under a TorchRec optimizer.

    That is None for a module that updates in the backward pass.
    """
    for part in fused_optimizers(optimizer):
        store = getattr(part._emb_module, "_store", None)
        if store is None or store.plan.rule:
            yield store and store.updater


def _step(original: Callable[..., None], optimizer: Any, closure: Any = None) -> None:
    """Wraps the step of TorchRec's fused optimizer, to apply the updates that wait."""
    original(optimizer, closure)  # which hands the group's learning rate to the module
    for updater in filter(None, _updaters(optimizer)):
        if closure is not None or torch._C._current_graph_task_id() >= 0:
            raise InputError(
                "tables with update='step' need their gradient before the step; call step() after "
                "the backward pass has ended, and with no closure"
            )
        updater.was_stepped = True
        if pending := updater.pending:
            with torch.no_grad():
                updater.apply(pending)
            updater.show(None)


def _zero_grad(original: Callable[..., None], optimizer: Any, set_to_none: bool = False) -> None:
    original(optimizer, set_to_none)
    for updater in filter(None, _updaters(optimizer)):
        updater.show(None)


def _make_clipping_optimizer(
    original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    """Refuses a `GradientClippingOptimizer` that would leave out tables which wait for a step."""
    original(optimizer, *args, **kwargs)
    reads_gradients = optimizer._clipping.name != "NONE" or optimizer._track_grad_norm
    if reads_gradients and any(_updaters(optimizer)):
        raise InputError(
            f"GradientClippingOptimizer would leave out the sharded tables; {_HOW_TO_CLIP}, or "
            "wrap only the dense optimizer"
        )


def _make_unsharded_optimizer(
    original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    """Refuses update="step" in TorchRec's unsharded collections."""
    original(optimizer, *args, **kwargs)
    if any(_updaters(optimizer)):
        raise InputError(
            "TorchRec's unsharded fused collections cannot take update='step'; give it to a "
            "sharder of DistributedModelParallel, which also runs on one rank"
        )


class _UnreadableGradient(Tensor):
    """A table's `.grad` while its rows wait. Were it None, clipping would pass over the table."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "the gradient of a sharded table with update='step' cannot be read. To clip it, "
            f"{_HOW_TO_CLIP}. Keep it from a dense optimizer with in_backward_optimizer_filter"
        )


def _waiting(table: Tensor) -> list[Updater]:
    optimizers = getattr(table, "_in_backward_optimizers", ())
    return [u for each in optimizers for u in _updaters(each) if u and u.pending]


def _get_grad(original: Callable[..., Any], table: Tensor) -> Any:
    if _waiting(table):
        return Tensor._make_subclass(_UnreadableGradient, torch.empty(0, device=table.device))
    return original(table)


def _set_grad(original: Callable[..., None], table: Tensor, grad: Tensor | None) -> None:
    """Sets a table's `.grad`, and for None also drops what is pending, as `zero_grad` means to."""
    original(table, grad)
    for updater in _waiting(table) if grad is None else ():
        updater.show(None)
