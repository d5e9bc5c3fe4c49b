"""Asks autograd what the backward pass that is running is for."""

import torch
from torch import Tensor


def accumulates(parameter: Tensor) -> bool:
    """Whether this backward pass would fill its `.grad`, as `autograd.grad` does not."""
    # The first is true of a pass that fills every `.grad`.
    return torch.autograd._is_checkpoint_valid() or _reaches(parameter) is True


def is_asked_for(parameter: Tensor) -> bool:
    """Whether it is among the inputs of the `autograd.grad` that is running."""
    return _reaches(parameter) is None


def _reaches(parameter: Tensor) -> bool | None:
    """Whether the running pass will reach a parameter. None if `autograd.grad` asks for it."""
    try:
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(parameter).node
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return None
