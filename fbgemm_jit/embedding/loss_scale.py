"""Tells a backward pass whether a GradScaler has scaled its loss, and by how much."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fbgemm_jit.embedding.store import Inputs

# By the number of each backward pass, which keeps its entry alive as one of its callbacks.
_scales: "weakref.WeakValueDictionary[int, Callable[[], Any]]" = weakref.WeakValueDictionary()


def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    """Wraps `GradScaler.scale`."""
    scaled = original(scaler, outputs)
    if scaler.is_enabled() and not torch.compiler.is_compiling():
        for loss in tree_leaves(scaled):
            if isinstance(loss, Tensor) and loss.grad_fn is not None:
                loss.grad_fn.register_prehook(functools.partial(_note, scaler._scale))
    return scaled


def current() -> Tensor | None:
    """Gives the scale of the backward pass that is running, or None."""
    found = _scales and _scales.get(torch._C._current_graph_task_id())
    return found() if found else None


def clipped_gradient(
    gradient: Callable[[Inputs], Tensor], grad: Tensor, inputs: Inputs, scale: Tensor | None
) -> Tensor:
    """Has `max_gradient` act on a scaled `grad` as on the true one, and lets an overflow show."""
    if scale is None:
        return gradient(inputs)
    numbers = torch.cat([each.view(-1) for each in inputs.hyperparameters])
    numbers[0].mul_(scale.to(numbers.device, non_blocking=numbers.is_cuda))
    result = gradient(inputs._replace(hyperparameters=[numbers]))
    if grad.numel():
        zero_or_nan = torch.stack(grad.to_dense().aminmax()).mul_(0).sum()
        (result._values() if result.is_sparse else result).view(-1)[:1].add_(zero_or_nan)
    return result


def _note(scale: Tensor, _: object) -> None:
    """Records a loss's scale for as long as the backward pass that is running lasts."""

    def entry() -> Any:
        return scale

    _scales[torch._C._current_graph_task_id()] = entry
    torch.autograd.Variable._execution_engine.queue_callback(entry)
