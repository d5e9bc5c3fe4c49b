"""Checks of an operator's tensors that read none of their contents, and so never wait."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.launch import has_no_data
from fbgemm_jit.runtime.memory import checked_address, plain_address

INTEGERS = (torch.int32, torch.int64)
REALS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)


def require(condition: object, message: str, *values: object) -> None:
    """Raises an `InputError` of the message, filled in with `values`, if the condition is false.

    One on symbolic sizes passes with no guard, since the real call will check it. So join
    conditions with & and |: `and`, `or` and `not` would need their values.
    """
    if condition is not True and not isinstance(condition, _SYMBOLIC) and not condition:
        raise InputError(message.format(*values))


def holds(condition: Any) -> bool:
    """Tells whether a condition on sizes is true. One on traced data counts as false."""
    is_unknown = isinstance(condition, torch.SymBool) and not condition.node.has_hint()
    return not is_unknown and bool(condition)


def check_tensor(
    name: str,
    tensor: Tensor,
    dims: int | None,
    dtypes: tuple[torch.dtype, ...] | None,
    device: torch.device,
    is_passed_on: bool = False,
) -> bool:
    """Checks a tensor, and tells whether a kernel can take it as it is.

    None for `dims`, `dtypes` or `device` allows any. A tensor that `is_passed_on` goes only to
    other operators, and so may be a wrapper.
    """
    if dims is not None and tensor.dim() != dims:
        raise InputError(f"{name} must be {dims}-D, but has shape {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
    if tensor.device != device:
        # No kernel reaches into an empty tensor, and callers leave their unused ones anywhere.
        fits = _only_shapes_matter(tensor, device) or tensor.numel() == 0
        require(fits, "{} is on {}, but must be on {}", name, tensor.device, device)
    elif type(tensor) is Tensor and plain_address(tensor):
        return True
    elif not (has_no_data(tensor) or (is_passed_on and is_wrapper(tensor))):
        checked_address(tensor, name)
    return False


def _only_shapes_matter(tensor: Tensor, device: torch.device) -> bool:
    """Whether a call gives no real result, so that a tensor's device does not matter.

    Export mixes meta tensors with others. A real result cannot be made from one, though.
    """
    return device.type == "meta" or (tensor.is_meta and type(tensor) is not Tensor)


def check_operand(
    name: str,
    tensor: Tensor,
    dims: int | None,
    dtypes: tuple[torch.dtype, ...] | None,
    device: torch.device,
) -> None:
    """Checks a tensor of a composite operator, which torch may not have unwrapped yet."""
    check_tensor(name, tensor, dims, dtypes, device, is_passed_on=True)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor wraps another, as a fake tensor or one of `torch.func` does.

    So does a collective's pending result.
    """
    is_subclass = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_subclass or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def check_length(name: str, tensor: Tensor, length: int, reason: str) -> None:
    """Checks the size of a tensor's first axis. `reason` tells the user why it is needed."""
    size = tensor.shape[0]
    require(size == length, "{} has {} entries, but needs {}: {}", name, size, length, reason)


def leading(name: str, tensor: Tensor, length: int, reason: str) -> Tensor:
    """Gives the first `length` entries of a tensor that may have more, which FBGEMM never reads."""
    size = tensor.shape[0]
    require(size >= length, "{} has {} entries, but needs {}: {}", name, size, length, reason)
    return tensor.narrow(0, 0, length) if holds(size > length) else tensor


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], reason: str) -> None:
    """Checks a tensor's shape. `reason` tells the user why it is needed."""
    message = "{} has shape {}, but needs {}: {}"
    actual, wanted = list(tensor.shape), list(shape)
    require(len(actual) == len(wanted), message, name, actual, wanted, reason)
    for size, wanted_size in zip(actual, wanted, strict=True):
        require(size == wanted_size, message, name, actual, wanted, reason)


def dense(
    name: str,
    tensor: Tensor,
    device: torch.device,
    dims: int | None = None,
    dtypes: tuple[torch.dtype, ...] | None = None,
) -> Tensor:
    """Checks a tensor, and gives it contiguous and fit for a kernel."""
    if check_tensor(name, tensor, dims, dtypes, device):
        return tensor
    return moved(tensor, device).resolve_conj().resolve_neg().contiguous()


def device_of(first: Tensor, *others: Tensor) -> torch.device:
    """Gives the result's device: the first tensor's, unless another is a meta tensor."""
    return next((t.device for t in others if t.is_meta), first.device)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to a device. A meta tensor has nothing to copy, so it gives zeros."""
    if tensor.is_meta and device.type != "meta":
        return torch.zeros_like(tensor, device=device)
    return tensor.to(device)


def vector(
    name: str, tensor: Tensor, device: torch.device, dtypes: tuple[torch.dtype, ...] = INTEGERS
) -> Tensor:
    """Checks a tensor of one dimension, and gives it fit for a kernel."""
    return dense(name, tensor, device, 1, dtypes)


def flat(
    name: str,
    tensor: Tensor,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] | None = INTEGERS,
) -> Tensor:
    """Checks and flattens an argument that FBGEMM reads element by element, whatever its shape."""
    return dense(name, tensor, device, None, dtypes).flatten()


def flat_offsets(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Checks offsets of any shape, and gives them as a vector that is fit for a kernel."""
    return offsets(name, flat(name, tensor, device), device)


def offsets(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Gives a vector of integers fit for a kernel, with an entry more than there are segments."""
    tensor = dense(name, tensor, device, 1, INTEGERS)
    require(tensor.numel() > 0, "{} has 0 entries, but needs at least 1", name)
    return tensor


def rows(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Checks a tensor of rows, of any dtype and shape, and gives it fit for a kernel."""
    require(tensor.dim() > 0, "{} must have at least 1 dimension, but has 0", name)
    return dense(name, tensor, device)


def apart_from(written: list[Tensor], tensor: Tensor) -> Tensor:
    """Gives a copy if a kernel's writes could change it after it has been checked."""
    storage = tensor.untyped_storage()
    return tensor.clone() if any(w.untyped_storage() is storage for w in written) else tensor


@contextlib.contextmanager
def writable(name: str, tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Yields a tensor that a kernel is to write, contiguous and on `device`.

    A copy is written back, unless there is an error.
    """
    if not tensor.is_contiguous() and any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise InputError(f"{name} is written to, so cannot have strides {tensor.stride()}")
    plain = tensor.to(device).resolve_neg().contiguous() if tensor.numel() else tensor
    yield plain
    if plain is not tensor and not plain.is_meta:
        tensor.copy_(plain)
