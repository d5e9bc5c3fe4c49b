"""Tells whether the backward pass that is running retains its graph, and so may run again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Probe(torch.autograd.Function):
    """Does nothing but leave a node in a graph, for `_ask_a_probe`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()


def _ask_a_probe() -> bool:
    """Tells whether the running pass retains its graph, on torch 2.4, which does not say.

    A node may free what it has saved only if the pass does.
    """
    with torch.enable_grad():
        output = _Probe.apply(torch.empty(0, device="cpu", requires_grad=True))
    output.grad_fn.maybe_clear_saved_tensors()
    try:
        return output.grad_fn.saved_tensors is not None
    except RuntimeError:
        return False


retains_graph: Callable[[], bool] = getattr(
    torch._C._autograd, "_get_current_graph_task_keep_graph", _ask_a_probe
)
