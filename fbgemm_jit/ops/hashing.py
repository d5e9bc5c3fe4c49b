"""MurmurHash3, and the zero-collision hash. csrc/ops/hashing.h says how ids are inserted."""

import contextlib
import time
from typing import Annotated

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import INTEGERS, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import STRUCTS, Integers, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.schema import Written
from fbgemm_jit.runtime.structs import Struct

_MESSAGES = (
    "id {0} has local_sizes {1} and offsets {2}, but needs more than the {3} reserved slots, "
    "within the {4} of identities",
    "input_metadata[{0}] is {1}, which int32 metadata cannot hold",
)
_MURMUR_HASH = Operation("map", "hashing", "MurmurHash")
_LOOK_UP = Operation("map", "hashing", "SlotTable", _MESSAGES)
_INSERT = Operation("steps", "hashing", "InsertIds", _MESSAGES)

# FBGEMM's schemas promise a tensor, and it gives an undefined one.
_MaybeUndefined = Annotated[Tensor | None, "Tensor"]
_UNSET = -(2**63)
_NEWCOMER = Struct("ops::Newcomer", "bid stale_below slot")
_AUCTION = Struct("ops::Auction", "slot bid")
STRUCTS["hashing"] = _NEWCOMER, _AUCTION


@operator("murmur_hash3")
def murmur_hash3(input: Tensor, y: int, seed: int) -> Tensor:
    """Gives the 64-bit MurmurHash3 of one integer and `y`, in two's complement."""
    input = checks.dense("input", input, input.device, None, INTEGERS)
    require(input.numel() == 1, "input must have 1 element, but has {}", input.numel())
    result = input.new_empty((), dtype=torch.int64)
    run(_MURMUR_HASH, result, 1, Integers(input), y, seed, result)
    return result


@operator("create_zch_buffer")
def create_zch_buffer(
    size: int,
    support_evict: bool = False,
    device: torch.device | None = None,
    long_type: bool = False,
) -> tuple[Tensor, _MaybeUndefined]:
    """Gives empty identities for `zero_collision_hash`, and with `support_evict` their metadata."""
    require(size >= 0, "size is {}, but cannot be negative", size)

    def column(dtype: torch.dtype) -> Tensor:
        return torch.full((size, 1), -1, dtype=dtype, device=device or "cpu")

    identities = column(torch.int64 if long_type else torch.int32)
    return identities, column(torch.int32) if support_evict else None


@operator("zero_collision_hash")
def zero_collision_hash(
    input: Tensor,
    identities: Written,
    max_probe: int,
    circular_probe: bool = False,
    exp_hours: int = -1,
    readonly: bool = False,
    local_sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    metadata: Written | None = None,
    output_on_uvm: bool = False,
    disable_fallback: bool = False,
    _modulo_identity_DPRECATED: bool = False,
    input_metadata: Tensor | None = None,
    eviction_threshold: int = -1,
    eviction_policy: int = 0,
    opt_in_prob: int = -1,
    num_reserved_slots: int = -1,
    opt_in_rands: Tensor | None = None,
    runtime_meta: Written | None = None,
) -> tuple[Tensor, _MaybeUndefined]:
    """Gives each id's own slot, inserting new ids unless `readonly`, and the slots it evicted."""
    require(circular_probe, "circular_probe is False, but must be True")
    require(not _modulo_identity_DPRECATED, "_modulo_identity_DPRECATED is True, but must be False")
    require(max_probe >= 0, "max_probe is {}, but cannot be negative", max_probe)
    reserved = _reserved_slots(opt_in_prob, num_reserved_slots)
    device = input.device
    ids = checks.vector("input", input, device)
    count = ids.numel()
    given = {"identities": identities, "metadata": metadata, "runtime_meta": runtime_meta}
    columns = {name: tensor for name, tensor in given.items() if tensor is not None}
    if readonly:
        columns = {"identities": identities}
    for name, column in columns.items():
        checks.check_tensor(name, column, 2, INTEGERS, device)
        require(column.shape[1] > 0, "{} has no columns, but needs 1", name)
        checks.check_length(name, column, identities.shape[0], "as many as identities")
        columns[name] = column[:, :1] if checks.holds(column.shape[1] > 1) else column
    written = [] if readonly or has_no_data(ids) else list(columns.values())

    def per_id(name: str, tensor: Tensor | None) -> Integers:
        if tensor is not None:
            tensor = checks.apart_from(written, checks.flat(name, tensor, device))
            tensor = checks.leading(name, tensor, count, "one for each of input")
        return Integers(tensor)

    slots = empty(ids, (count,), torch.int64)
    requests = per_id("input", ids), per_id("local_sizes", local_sizes), per_id("offsets", offsets)
    probing = identities.shape[0], max_probe, reserved, not disable_fallback, slots
    if readonly:
        table = Integers(checks.dense("identities", columns["identities"], device))
        run(_LOOK_UP, slots, count, *requests, table, *probing)
        return slots, None

    hour = int(time.time()) // 3600
    threshold = _threshold(hour, exp_hours, eviction_threshold, input_metadata is not None)
    require(eviction_policy in (0, 1), "eviction_policy is {}, but must be 0 or 1", eviction_policy)
    evicts = threshold > 0 or eviction_policy == 1
    require(metadata is not None or not evicts, "metadata is None, but eviction needs it")
    require(opt_in_rands is None or reserved > 0, "opt_in_rands needs an opt_in_prob, which is -1")
    stamps, draws = per_id("input_metadata", input_metadata), per_id("opt_in_rands", opt_in_rands)
    evicted, evicted_count = torch.empty_like(slots), slots.new_zeros(1)
    if has_no_data(slots):
        return slots, slots.new_empty(read_size(evicted_count)) if evicts else None

    capacity = 2 * count
    newcomers = empty(slots, (capacity, _NEWCOMER.words)).fill_(_UNSET)
    auctions = empty(slots, (capacity, _AUCTION.words)).fill_(_UNSET)
    with contextlib.ExitStack() as stack:
        plain = {n: stack.enter_context(checks.writable(n, c, device)) for n, c in columns.items()}
        table, ages, uses = (Integers(plain.get(name)) for name in given)
        run(
            _INSERT,
            slots,
            *(count, *requests, table, *probing, ages, uses, stamps, draws),
            *(hour, threshold, evicts, eviction_policy, opt_in_prob),
            *(capacity, newcomers, auctions, evicted, evicted_count),
        )
    return slots, evicted[: read_size(evicted_count)].sort().values if evicts else None


def _reserved_slots(percent: int, count: int) -> int:
    if percent == -1:
        require(count == -1, "num_reserved_slots is {}, but without opt_in_prob must be -1", count)
        return 0
    require(1 <= percent <= 100, "opt_in_prob is {}, but must be -1 or from 1 to 100", percent)
    require(count > 0, "num_reserved_slots is {}, but with opt_in_prob must be positive", count)
    return count


def _threshold(hour: int, exp_hours: int, threshold: int, has_stamps: bool) -> int:
    """Gives the threshold below which a slot's metadata lets it be evicted."""
    message = "eviction_threshold is {}, but must be given exactly when input_metadata is"
    require(has_stamps == (threshold != -1), message, threshold)
    if exp_hours <= 0:
        return threshold
    require(not has_stamps, "exp_hours is {}, but cannot be used with input_metadata", exp_hours)
    return hour - exp_hours
