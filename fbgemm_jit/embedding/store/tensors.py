"""Reads, checks and replaces the tensors that a module shows, which anyone may have replaced."""

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store.layout import Form
from fbgemm_jit.embedding.store.options import ALIGNMENT
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime import host_memory
from fbgemm_jit.runtime.memory import checked_address, plain_address


def tensor_of(module: nn.Module, name: str) -> Tensor:
    """Gives a buffer, a parameter or an attribute, more quickly than nn.Module's __getattr__."""
    # Read so, a buffer's size is not fixed in a compiled graph.
    found = module.__dict__["_buffers"].get(name)
    found = module._parameters.get(name) if found is None else found
    return getattr(module, name) if found is None else found


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces one of a module's tensors. A parameter stays a parameter."""
    if (parameter := module._parameters.get(name)) is not None:
        module._parameters[name] = nn.Parameter(tensor, parameter.requires_grad)
    else:
        (module._buffers if name in module._buffers else module.__dict__)[name] = tensor


def is_plain(tensor: object) -> bool:
    """Whether it is a tensor with contents, and no subclass such as a fake or a sharded one."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta  # type: ignore[attr-defined]


def made_usable(tensor: Tensor, device: torch.device) -> Tensor:
    """Gives the same tensor if kernels and torch can write to it as it is, and else a new one."""
    usable = tensor.detach() if tensor.requires_grad and type(tensor) is Tensor else tensor
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.device != device:
        usable = tensor.detach().to(device).resolve_neg().contiguous()
    if usable.is_cuda and usable.data_ptr() % ALIGNMENT:
        usable = usable.detach().clone()
    if usable.is_inference():  # the same memory, in a tensor that takes writes in any mode
        alias = torch.empty(0, dtype=usable.dtype, device=device)
        place = usable.storage_offset(), usable.shape, usable.stride()
        usable = alias.set_(usable.untyped_storage(), *place)
    return usable


def address_of(
    tensor: Tensor | None, name: str, form: tuple[object, torch.dtype, int], device: torch.device
) -> int:
    """Gives the address of one of the tables' tensors, if it has the dtype and size of a `Form`."""
    if tensor is None:
        raise InputError(f"the tables' {name} is missing")
    address, (_, dtype, size) = plain_address(tensor), form
    is_in_place = tensor.device == device
    if (address or not size) and tensor.numel() == size and tensor.dtype is dtype and is_in_place:
        return address
    if is_in_place:
        checked_address(tensor, name)
    raise InputError(
        f"the tables' {name} must be {size} contiguous elements of {dtype} on {device}, but is "
        f"{tensor.dtype} on {tensor.device} with shape {list(tensor.shape)}"
        f"{'' if tensor.is_contiguous() else ', and is not contiguous'}"
    )


def host_address(tensor: Tensor, key: str, form: Form, device: torch.device) -> int:
    """Gives the address of a tensor in the host's memory, if kernels on `device` can use it."""
    name = "host rows" if key == "weights" else f"host {key}"
    address = address_of(tensor, name, form, tensor.device)
    if form.size and (address % ALIGNMENT or not host_memory.is_reachable(tensor, device)):
        raise InputError(
            f"the tables' {name} must be aligned memory that {device} can address; "
            "copy into the tensor instead of replacing it"
        )
    return address


def contiguous(tensor: Tensor, name: str) -> tuple[Tensor, int]:
    """Gives a tensor of a batch, or a copy that a kernel can read, and its address."""
    address = plain_address(tensor)
    if address:
        return tensor, address
    checked_address(tensor, name)
    copy = tensor.resolve_neg().contiguous()
    return copy, copy.data_ptr()
