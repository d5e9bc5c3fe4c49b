"""Tells when a call may go straight to its kernel, which halves the cost of a small one."""

from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_PLAIN = Tensor, nn.Parameter


def may_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether these are real tensors, and nothing records, transforms or intercepts operators."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta):
            return False
    return True


def refuse_tangents(name: str, *arguments: object) -> None:
    """Raises if an argument, or a tensor in one, has a forward-mode tangent.

    A kernel would drop it, and so give a derivative of zero.
    """
    for argument in arguments if forward_ad._current_level >= 0 else ():
        if isinstance(argument, list | tuple):
            refuse_tangents(name, *argument)
        elif isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivative")
