"""Checks of an operator's tensors that read none of their contents, and so never wait."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError

INTEGERS = (torch.int32, torch.int64)


def check_tensor(
    name: str, tensor: Tensor, dims: int, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor.dim() != dims:
        raise InputError(f"{name} must be {dims}-D, but has shape {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
    # No kernel reaches into an empty tensor, and callers leave their unused ones anywhere.
    if tensor.device != device and tensor.numel():
        raise InputError(f"{name} is on {tensor.device}, but must be on {device}")


def check_length(name: str, tensor: Tensor, length: int, reason: str) -> None:
    if tensor.shape[0] != length:
        raise InputError(f"{name} has {tensor.shape[0]} entries, but needs {length}: {reason}")


def vector(
    name: str, tensor: Tensor, device: torch.device, dtypes: tuple[torch.dtype, ...] = INTEGERS
) -> Tensor:
    """Gives it contiguous."""
    check_tensor(name, tensor, 1, dtypes, device)
    return tensor.contiguous()


def apart_from(written: list[Tensor], tensor: Tensor) -> Tensor:
    """Gives a copy if a kernel's writes could change it after it has been checked."""
    storage = tensor.untyped_storage()
    return tensor.clone() if any(w.untyped_storage() is storage for w in written) else tensor


@contextlib.contextmanager
def writable(name: str, tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Gives it contiguous and on `device`. A copy is written back, unless there is an error."""
    if not tensor.is_contiguous() and any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise InputError(f"{name} is written to, so cannot have strides {tensor.stride()}")
    plain = tensor.to(device).resolve_neg().contiguous() if tensor.numel() else tensor
    yield plain
    if plain is not tensor:
        tensor.copy_(plain)
