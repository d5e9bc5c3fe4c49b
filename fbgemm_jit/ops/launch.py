"""Runs an operator's kernel on either device. On a GPU its faults are raised later."""

import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from fbgemm_jit import jit
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime import status
from fbgemm_jit.runtime.backends import CPU, CUDA, backend_of
from fbgemm_jit.runtime.mailbox import Mailbox
from fbgemm_jit.runtime.memory import HUGE_PAGE, prefer_huge_pages
from fbgemm_jit.runtime.structs import INTEGERS, STREAM, TEAM, Struct, packer_of
from fbgemm_jit.runtime.threads import thread_team

# By header, the structs that Python lays out or leaves room for, beside the operation's own.
STRUCTS: dict[str, tuple[Struct, ...]] = {}
# For a kernel that takes only usual calls, those that serve the others. They are prebuilt with it.
FALLBACKS: dict["Operation", tuple["Operation", ...]] = {}
# By header, the one of csrc/cuda that overloads a primitive for some of its structs.
_CUDA_OVERLOADS = {
    "bounds": "bounds",
    "bucketize": "bucketize",
    "cached_rows": "cache_policy",
    "cache_tables": "cache_policy",
}


@dataclasses.dataclass(frozen=True)
class Operation(jit.Variant):
    """A struct of `csrc/ops/<header>.h`, run by `csrc/<backend>/<primitive>.h`."""

    template = "operator"
    primitive: str
    header: str
    # Its C++ type.
    operation: str
    # For each of its checks, a format string that a `Problem`'s values and `run`'s names fill in.
    messages: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def __hash__(self) -> int:
        return hash(self.operation)  # every call looks its kernel up by it

    @property
    def kernel(self) -> str:  # type: ignore[override]
        return self.header

    def headers(self, backend: str) -> list[str]:
        overloads = _CUDA_OVERLOADS.get(self.header) if backend == "cuda" else None
        common = [f"{backend}/{self.primitive}.h", f"ops/{self.header}.h"]
        return [*common, f"cuda/{overloads}.h"] if overloads else common

    def variables(self) -> dict[str, object]:
        return super().variables() | {"overloads": _CUDA_OVERLOADS.get(self.header)}

    def assertions(self, backend: str) -> str:
        structs = STREAM if backend == "cuda" else TEAM, INTEGERS, *STRUCTS.get(self.header, ())
        return "".join(each.assertions() for each in structs)

    def label(self) -> str:
        return f"{self.primitive}({self.operation})"

    def variant_for(self, backend: str) -> jit.Variant:
        return self

    def to_record(self) -> dict[str, Any]:
        return {"operation": [self.primitive, self.header, self.operation]}


class Integers:
    """Packs as the C++ struct of this name, so that one kernel takes either width."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor


_Packer = Callable[..., bytes]
Field = int | float | Tensor | Integers | None
_Sender = tuple[tuple[str, ...], tuple[tuple[str, str], ...]]

# `kScanBlocks` of csrc/cuda/scan.h.
SCAN_WORDS = 1024
# A GPU's report names its messages and their arguments by a number, counted from 1.
_senders: dict[_Sender, int] = {}
_numbers = itertools.count(1)
_own_mailbox = contextvars.ContextVar[Mailbox | None]("mailbox", default=None)
_mailboxes: dict[torch.device, Mailbox] = {}


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor))


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a result. A large one gets huge pages, or its faults would outlast the kernel."""
    tensor = like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)
    is_large = type(tensor) is Tensor and tensor.nbytes >= 2 * HUGE_PAGE
    return prefer_huge_pages(tensor) if is_large else tensor


def run(operation: Operation, result: Tensor, /, *fields: Field, **names: str) -> None:
    """Runs an operation's kernel on the device of `result`.

    A tensor is passed as its address, and a float as a double.

    `names` fill in the messages. With fake tensors it does nothing, so that an operator can be its
    own fake kernel.
    """
    if has_no_data(result):
        return
    fault = status.Fault()
    if backend_of(result) is CPU:
        kernel, pack = cpu_kernel(operation)
        outcome = kernel(_pack(pack, [*thread_team()], fields), fault)
    else:
        outcome = _run_on_gpu(operation, result, fields, names, fault)
    if outcome:
        if outcome == status.DEVICE_ERROR:
            raise status.device_error(fault[0])
        raise InputError(_describe(operation.messages, names, *fault))


def read_size(offsets: Tensor) -> int:
    """Reads the last of these contiguous integers, which a kernel has checked. The host waits."""
    if has_no_data(offsets):
        size: Any = torch.library.get_ctx().new_dynamic_size()
        return size  # type: ignore[no-any-return]
    if backend_of(offsets).is_gpu:
        last = int(offsets.view(-1)[-1])  # which waits for the current stream, and no other
        if _mailbox(offsets.device).is_due():
            raise_pending_fault(offsets.device)
        return last
    if offsets.dtype is torch.int64:
        return ctypes.c_int64.from_address(offsets.data_ptr() + offsets.nbytes - 8).value
    return int(offsets.view(-1)[-1])


def raise_pending_fault(device: torch.device) -> None:
    number, *fault = _mailbox(device).take()
    if number:
        messages, names = next(key for key, known in list(_senders.items()) if known == number)
        cause = _describe(messages, dict(names), *fault)
        raise InputError(f"{cause}. The GPU found this in an earlier call of an operator.")


@contextlib.contextmanager
def reporting_to(mailbox: Mailbox) -> Iterator[None]:
    """Has a module's own record take the faults of the operators that it calls on a GPU."""
    token = _own_mailbox.set(mailbox)
    try:
        yield
    finally:
        _own_mailbox.reset(token)


def _mailbox(device: torch.device) -> Mailbox:
    """Gives the mailbox for a GPU's faults.

    By default all operators share one on each GPU. Of threads that race, the first sets it.
    """
    if own := _own_mailbox.get():
        return own
    return _mailboxes.get(device) or _mailboxes.setdefault(
        device, CUDA.allocate_lasting(Operation, lambda: Mailbox(device), device)
    )


def _run_on_gpu(
    operation: Operation, result: Tensor, fields: Sequence[Field], names: dict[str, str], fault: Any
) -> int:
    device, sender = result.device, (operation.messages, tuple(names.items()))
    with CUDA.made_current(device):
        mailbox = _mailbox(device)
        if mailbox.is_due():
            raise_pending_fault(device)
        if operation.primitive == "steps":
            fields = result.new_empty(SCAN_WORDS, dtype=torch.int64), *fields
        stream = mailbox.stream_words(_senders.setdefault(sender, next(_numbers)))
        kernel, pack = _cuda_kernel(operation, device)
        return kernel(_pack(pack, [*stream], fields), fault)


def _describe(messages: Sequence[str], names: dict[str, str], check: int, *values: int) -> str:
    return messages[check - 1].format(*values, **names)


def to_words(words: list[int], fields: Sequence[Any]) -> list[int]:
    """Adds `fields` to `words`. The usual kinds come first, for a small call's sake."""
    for field in fields:
        kind = type(field)
        if kind is int or kind is bool:
            words.append(field)
        elif kind is Tensor:
            words.append(field.data_ptr())
        elif kind is Integers:
            tensor = field.tensor
            words += (0, 0) if tensor is None else (tensor.data_ptr(), tensor.itemsize == 8)
        elif field is None:
            words.append(0)
        elif isinstance(field, float):
            words += struct.unpack("q", struct.pack("d", field))
        else:
            words.append(field.data_ptr() if isinstance(field, Tensor) else field)
    return words


def _pack(pack: _Packer, words: list[int], fields: Sequence[Any]) -> bytes:
    try:
        return pack(*to_words(words, fields))
    except struct.error:
        for word in words:
            if not -(2**63) <= word < 2**63:
                raise InputError(f"a size of {word} does not fit 64 bits") from None
        raise


@functools.cache
def cpu_kernel(operation: Operation) -> tuple[jit.Kernel, _Packer]:
    return _with_packer(jit.meet(operation))


@functools.cache
def _cuda_kernel(operation: Operation, device: torch.device) -> tuple[jit.Kernel, _Packer]:
    return _with_packer(jit.meet(operation, CUDA.target(device)))


def _with_packer(kernel: jit.Kernel) -> tuple[jit.Kernel, _Packer]:
    """Asks the kernel for the size of its request, so that a wrong number of fields raises."""
    return kernel, packer_of(kernel(None, None))
