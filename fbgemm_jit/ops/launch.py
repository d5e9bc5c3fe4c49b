"""Runs an operator's kernel on either device. On a GPU its faults are raised later."""

import dataclasses
import functools
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from fbgemm_jit import jit
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit import gpu, status
from fbgemm_jit.jit.mailbox import mailbox_of
from fbgemm_jit.jit.memory import checked_address


@dataclasses.dataclass(frozen=True)
class Operation(jit.Variant):
    """A struct of `csrc/ops/<header>.h`, run by `csrc/<backend>/<primitive>.h`."""

    template = "operator"
    primitive: str
    header: str
    # Its C++ type.
    operation: str
    # For each of its checks, a format string that a `Problem`'s values fill in.
    messages: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def kernel(self) -> str:  # type: ignore[override]
        return self.header

    def headers(self, backend: str) -> list[str]:
        return [f"{backend}/{self.primitive}.h", f"ops/{self.header}.h"]

    def label(self) -> str:
        return f"{self.primitive}({self.operation})"


class Integers(NamedTuple):
    """Packs as the C++ struct of this name, so that one kernel takes either width."""

    tensor: Tensor


Field = int | float | Tensor | Integers | None

_pack_team = struct.Struct("3q").pack
# A GPU's report names its operation by a position in this list, counted from 1.
_senders: list[Operation] = []


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor))


def run(operation: Operation, result: Tensor, *fields: Field) -> None:
    """Runs on the device of `result`. A tensor is passed as its address, and a float as a double.

    With fake tensors it does nothing, so that an operator can be its own fake kernel.
    """
    if has_no_data(result):
        return
    packed, fault = b"".join(_pack(fields)), status.Fault()
    if gpu.runs_kernels_for(result):
        device = result.device
        with gpu.made_current(device):
            mailbox = mailbox_of(Operation, device)
            if mailbox.is_due():
                raise_pending_fault(device)
            kernel, sender = _cuda_kernel(operation, device)
            outcome = kernel(mailbox.pack_stream(sender) + packed, fault)
    else:
        outcome = _cpu_kernel(operation)(_pack_team(*jit.thread_team()) + packed, fault)
    if outcome == status.DEVICE_ERROR:
        raise status.device_error(fault[0])
    if outcome:
        raise InputError(_describe(operation, *fault))


def raise_pending_fault(device: torch.device) -> None:
    sender, *fault = mailbox_of(Operation, device).take()
    if sender:
        cause = _describe(_senders[sender - 1], *fault)
        raise InputError(f"{cause}. The GPU found this in an earlier call of an operator.")


def _describe(operation: Operation, check: int, *values: int) -> str:
    return operation.messages[check - 1].format(*values)


def _pack(fields: Iterable[Field]) -> Iterator[bytes]:
    for field in fields:
        if isinstance(field, Tensor):
            yield struct.pack("Q", checked_address(field, "a tensor"))
        elif isinstance(field, Integers):
            yield from _pack((field.tensor, field.tensor.dtype is torch.int64))
        else:
            yield struct.pack(
                "d" if isinstance(field, float) else "q", 0 if field is None else field
            )


@functools.cache
def _cpu_kernel(operation: Operation) -> jit.Kernel:
    return jit.load(operation)


@functools.cache
def _cuda_kernel(operation: Operation, device: torch.device) -> tuple[jit.Kernel, int]:
    _senders.append(operation)
    return jit.load(operation, gpu.target(device)), _senders.index(operation) + 1
