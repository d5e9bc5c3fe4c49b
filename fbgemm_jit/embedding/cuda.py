"""Runs a call on a GPU's current stream. The host never waits, so faults are raised later."""

import concurrent.futures
import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit import jit
from fbgemm_jit.embedding import arguments, faults
from fbgemm_jit.embedding.arguments import Call
from fbgemm_jit.embedding.plan import Plan
from fbgemm_jit.embedding.variants import Pass, choose_variant
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit import gpu

# These follow csrc/cuda: the lanes of a warp, the packs that each keeps in registers, the children
# of a node in the tree of sums, and the fields of `Runtime` and of `Scratch`.
_WARP, _PACKS_PER_LANE, _FAN_OUT = 32, 4, 32
_pack_runtime = struct.Struct("6Q").pack
_pack_scratch = struct.Struct("8Q").pack
_NO_SCRATCH = _pack_scratch(*[0] * 8)


class _Mailbox(NamedTuple):
    """Where kernels leave the first fault. The host can read `Report` without waiting."""

    report: Tensor
    words: "ctypes.Array[ctypes.c_int64]"
    is_taken: Tensor


# Never freed or replaced, since a queued kernel or a CUDA graph may hold their addresses.
_mailboxes: dict[tuple[Plan, torch.device], _Mailbox] = {}
_mailboxes_lock = threading.Lock()


def run(call: Call) -> None:
    inputs, plan, device = call.inputs, call.plan, call.matrix.device
    with gpu.made_current(device):
        mailbox = _mailbox(plan, device)
        if call.kind == "lookup" and mailbox.words[0] and not gpu.is_capturing():
            raise_pending_fault(plan, inputs.weights)
        if call.kind != "lookup" and not inputs.indices.numel():
            return
        pack = _pack_size(call)
        if (call.matrix.data_ptr() // call.matrix.itemsize | _row_stride(call.matrix)) % pack:
            # Not a narrower pack, which would sum in another order than for a clean gradient.
            call = call._replace(matrix=call.matrix.clone(memory_format=torch.contiguous_format))
        weighted = inputs.per_sample_weights is not None
        options = call.kind, inputs.weights.dtype, inputs.indices.dtype, weighted, inputs.training
        kernel = find_kernel(plan, device, pack, *options)

        host_starts = arguments.feature_starts(inputs, plan)
        starts = None if host_starts is None else torch.empty_like(host_starts, device=device)
        packed, _alive = arguments.pack_call(call, starts)
        packed += _pack_runtime(
            *gpu.stream_and_ordinal(device),
            mailbox.is_taken.data_ptr(),
            mailbox.report.data_ptr(),
            plan.output_width,
            0 if host_starts is None else host_starts.data_ptr(),
        )

        def launch(scratch: bytes) -> None:
            fault = faults.Fault()
            status = kernel(packed + scratch, fault)
            if status:
                raise faults.describe(status, fault, plan)

        if call.kind == "update":
            _launch_update(call, launch)
        else:
            launch(_NO_SCRATCH)


def _launch_update(call: Call, launch: Callable[[bytes], None]) -> None:
    plan, ids, new = call.plan, call.inputs.indices.numel(), call.inputs.step.new_empty
    # One key past the last row stands for skipped ids.
    wide = plan.first_rows[-1] >= 2**31
    keys, listed = new(ids, dtype=torch.int64 if wide else torch.int32), new(ids, 2)
    # A rule has no more values per step than it has nodes.
    control = new(2 + (len(plan.rule.nodes) if plan.rule else 1)).zero_()
    launch(_pack_scratch(0, keys.data_ptr(), wide, 0, listed.data_ptr(), 0, 0, control.data_ptr()))
    # torch's sort spares each variant the ten seconds that compiling CUB's takes.
    keys, order = keys.sort(stable=True)
    partial_sums = new(ids // (_FAN_OUT - 1), plan.max_dim, dtype=torch.float32)
    scratch = order, listed, new(ids, 2), partial_sums, control
    launch(_pack_scratch(1, keys.data_ptr(), wide, *map(Tensor.data_ptr, scratch)))


def raise_pending_fault(plan: Plan, weights: Tensor) -> None:
    """Waits for the device, and raises the first fault that it has met since the last time."""
    mailbox = _mailbox(plan, weights.device)
    gpu.wait(weights.device)
    status, *fault = mailbox.words
    if status:
        mailbox.words[0] = 0
        mailbox.is_taken.zero_()
        gpu.wait(weights.device)
        cause = faults.describe(status, fault, plan)
        raise InputError(f"{cause}. The GPU found this in an earlier call, which updated no row.")


def _mailbox(plan: Plan, device: torch.device) -> _Mailbox:
    with _mailboxes_lock:
        if (plan, device) not in _mailboxes:
            # What lasts must escape the caller's modes, and the pool of mode="reduce-overhead",
            # which refuses memory that outlives a call. Both belong to one thread.
            with concurrent.futures.ThreadPoolExecutor(1) as other:
                _mailboxes[plan, device] = other.submit(_allocate_lasting, plan, device).result()
        return _mailboxes[plan, device]


def _allocate_lasting(plan: Plan, device: torch.device) -> _Mailbox:
    with gpu.made_current(device):
        arguments.pack_layout(plan, device)  # which keeps what it allocates
        report = gpu.host_visible_zeros(1 + len(faults.Fault()))
        is_taken = torch.tensor(0, dtype=torch.int32, device=device)
    return _Mailbox(
        report, (ctypes.c_int64 * len(report)).from_address(report.data_ptr()), is_taken
    )


def _row_stride(matrix: Tensor) -> int:
    return matrix.stride(0) if matrix.dim() == 2 else 0


def _pack_size(call: Call) -> int:
    """The columns that a thread moves at once. Every row has to start on such a boundary."""
    weights, rule = call.inputs.weights, call.plan.rule
    # The backward pass keeps several fp32 values for each column, so its packs stay at four.
    widest = 16 // weights.itemsize if call.kind == "lookup" else 4
    in_packs = [weights]
    if call.kind == "update" and rule:
        states = zip(call.inputs.states, rule.states, strict=True)
        in_packs += [state for state, slot in states if slot.kind == "element"]
    starts = (tensor.data_ptr() // tensor.itemsize for tensor in in_packs)
    return math.gcd(widest, call.plan.weights_shape[1], *starts)


@functools.cache
def find_kernel(
    plan: Plan,
    device: torch.device,
    pack: int,
    kind: Pass,
    dtype: torch.dtype,
    ids: torch.dtype,
    weighted: bool,
    training: bool,
) -> jit.Kernel:
    # The backward pass is built for the power of two that holds the widest row.
    width = 1 << (plan.max_dim - 1).bit_length()
    if kind == "lookup" or width > _WARP * _PACKS_PER_LANE * pack:
        width = 0
    variant = choose_variant(plan, kind, dtype, ids, weighted, training, width=width, pack=pack)
    return jit.load(variant, gpu.target(device))
