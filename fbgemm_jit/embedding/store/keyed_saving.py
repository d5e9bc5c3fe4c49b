"""A keyed table's entries in a checkpoint. Those with a line for each key are in the rows' order.

The free rows are listed too, so that each key gets its row back, and a run goes on bit for bit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import key_index
from fbgemm_jit.embedding.store.formats import ROW_DTYPE_NAMES, SCALING_BYTES
from fbgemm_jit.embedding.store.keyed_rows import LINE_BYTES, LIVE, KeyedRows
from fbgemm_jit.embedding.store.layout import row_chunks, split_key
from fbgemm_jit.embedding.store.magnitudes import check_cast
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.values import decode_rows, encode_rows
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

# Each is empty unless the table's options need it.
_AGES = "idle_lookups", "uses", "idle_steps"
# What "progress" holds, before the number of lines of counts.
_PROGRESS = "hand", "admissions", "evictions", "counted"
_LINE_WORDS = LINE_BYTES // 8


def entry_keys(plan: Plan, table: int) -> dict[str, str]:
    """Gives the keys of a table's entries in its module's checkpoint, by their own names."""
    states = (split_key(key)[1] for key in plan.group_of(table).table_states)
    names = "keys", "weights", *states, *_AGES, "free_rows", "counts", "progress"
    return {name: f"keyed_{table}_{name}" for name in names}


def save(table: KeyedRows, tick: int) -> dict[str, Tensor]:
    """Copies a table's entries for a checkpoint to the CPU.

    `tick` is the module's count of lookups.
    """
    now, bits = table.progress, table.use_bits
    live = {
        name: torch.empty(now.used - now.free_count, width, dtype=dtype, device="cpu")
        for name, (dtype, width) in table.forms.items()
        if name not in ("status", "free_rows")
    }
    done = 0
    for rows in table.live_rows():
        for name, copy in live.items():
            copy[done : done + len(rows)] = table.read(name, rows)
        done += len(rows)
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    ticks, steps = (live.pop(name, none).view(-1).long() for name in ("ticks", "steps"))
    counts = table.counts.cpu().view(torch.int64)
    lines = counts.any(1).nonzero()
    ages = (tick - (ticks >> bits)) % 2 ** (32 - bits)
    ages -= ages.min() if len(ages) else 0  # since only their order counts
    return {split_key(name)[1]: copy for name, copy in live.items()} | {
        "keys": live["keys"].view(-1),
        "idle_lookups": ages.clamp(max=2**31 - 1).int(),
        "uses": (ticks % 2**bits if bits else none).short(),
        "idle_steps": (now.step - steps).int(),
        "free_rows": table.vector("free_rows")[: now.free_count].cpu().long() % 2**32,
        "counts": torch.cat([lines, counts[lines[:, 0]]], 1),
        "progress": none.new_tensor([*(getattr(now, name) for name in _PROGRESS), len(counts)]),
    }


def load(
    table: KeyedRows, entries: Mapping[str, object], tick: int, owner: str, is_whole: bool = True
) -> None:
    """Fills an empty table. Unless it `is_whole`, it takes only keys, rows and any states."""
    saved = _Entries(entries, owner)
    keys = saved.tensor("keys", torch.int64, None)
    if len(keys) > table.max_rows:
        raise InputError(f"{owner} has {len(keys)} keys, but max_rows is {table.max_rows} here")
    if table.options.padding_idx is not None and (keys == table.options.padding_idx).any():
        raise InputError(f"{owner} has a row for the key {table.options.padding_idx}, the padding")
    weights = saved.weights(len(keys), table)
    states = {
        key: saved.tensor(name, torch.float32, len(keys), width)
        for key, width in table.states.items()
        if (name := split_key(key)[1]) in entries or is_whole
    }
    free = saved.tensor("free_rows", torch.int64, None).cpu() if is_whole else keys[:0].cpu()
    rows = _rows_beside(free, len(keys), owner)
    if len(rows) + len(free) > table.max_rows:  # it was saved with a larger limit
        free, rows = free[:0], torch.arange(len(keys), device="cpu")
    rows, used = rows.to(table.device), len(rows) + len(free)

    table.reserve(keys=used)
    for chunk in row_chunks(len(rows), 4 * table.dim):
        part = weights[chunk]
        if part.dtype != table.dtype:
            part = table.read("weights", rows[chunk])
            encode_rows(decode_rows(weights[chunk]), part)
        table.write("weights", rows[chunk], part)
        for name, values in (("keys", keys), *states.items()):
            table.write(name, rows[chunk], values[chunk])
    keys = keys.to(table.device)
    key_index.insert(table.index, keys, rows)
    if not key_index.find(table.index, keys).equal(rows):
        raise InputError(f"{owner} is damaged: it has a key twice")
    table.vector("status")[rows] = LIVE
    table.vector("free_rows")[: len(free)] = free
    table.progress = table.progress._replace(used=used, free_count=len(free), tick=tick)
    _load_ages(table, saved if is_whole else None, rows, tick)
    if is_whole:
        _load_counts(table, saved)


def _rows_beside(free: Tensor, count: int, owner: str) -> Tensor:
    """Gives the rows of `count` keys: in order, those that are not `free`."""
    is_live = torch.ones(count + len(free), dtype=torch.bool, device="cpu")
    is_live[free[(free >= 0) & (free < len(is_live))]] = False
    if len(rows := is_live.nonzero()[:, 0]) != count:
        raise InputError(f"{owner} is damaged: its free rows do not fit its keys")
    return rows


def _load_ages(table: KeyedRows, saved: "_Entries | None", rows: Tensor, tick: int) -> None:
    """Restores when each key was last used. A key whose age was not kept counts as just used."""

    def read(name: str, dtype: torch.dtype) -> Tensor:
        has_them = saved and len(saved.tensor(name, dtype, None))
        ages = saved.tensor(name, dtype, len(rows)) if saved and has_them else rows * 0
        return ages.to(table.device, torch.int64).clamp(min=0)

    if "ticks" in table.forms:
        most, oldest = 2**table.use_bits - 1, 2 ** (32 - table.use_bits) - 1
        ticks = tick - read("idle_lookups", torch.int32).clamp(max=oldest) << table.use_bits
        table.vector("ticks")[rows] = (ticks + read("uses", torch.int16).clamp(max=most)).int()
    if "steps" in table.forms:
        # So late a step that a block's bound, which starts as 0, is before every row's.
        table.progress = table.progress._replace(step=2**31)
        table.vector("steps")[rows] = (2**31 - read("idle_steps", torch.int32)).int()


def _load_counts(table: KeyedRows, saved: "_Entries") -> None:
    """Restores a table's counters, and its counts of the keys that have no row yet."""
    *numbers, lines = saved.tensor("progress", torch.int64, len(_PROGRESS) + 1).tolist()
    counts = saved.tensor("counts", torch.int64, None, 1 + _LINE_WORDS).to(table.device)
    if min(numbers) < 0 or ((counts[:, 0] < 0) | (counts[:, 0] >= lines)).any():
        raise InputError(f"{saved.owner} is damaged: a count or a place is out of range")
    now = table.progress._replace(**dict(zip(_PROGRESS, numbers, strict=True)))
    table.progress = now._replace(hand=now.hand if now.hand < now.used else 0)
    if len(counts) and len(table.counts):
        if lines != len(table.counts):
            raise InputError(
                f"{saved.owner} has counted keys in counter_bytes={lines * LINE_BYTES}, not "
                f"{table.counts.numel()}; warm_start() takes its rows without the counts"
            )
        table.counts.view(torch.int64)[counts[:, 0]] = counts[:, 1:]


class _Entries:
    """Checks each entry as it is asked for."""

    def __init__(self, entries: Mapping[str, object], owner: str) -> None:
        self._entries, self.owner = entries, owner

    def tensor(self, name: str, dtype: torch.dtype | None, *shape: int | None) -> Tensor:
        """Gives an entry, after checking its dtype and shape.

        None stands for any dtype, or any size.
        """
        found = self._entries.get(name)
        if not isinstance(found, Tensor):
            raise InputError(f"{self.owner} lacks the tensor of its {name}")
        sizes = zip(found.shape, shape, strict=False)
        fits = found.ndim == len(shape) and all(wanted in (None, n) for n, wanted in sizes)
        if not fits or dtype not in (None, found.dtype):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            raise InputError(
                f"{self.owner} has its {name} as {found.dtype} of shape {list(found.shape)}, not "
                f"{dtype or 'rows'} of shape [{wanted}]"
            )
        checked_address(found, f"the {name} of {self.owner}")
        return found.detach().resolve_neg()

    def weights(self, count: int, table: KeyedRows) -> Tensor:
        """Gives the rows, after checking that the table's dtype can hold them."""
        dtype = self.tensor("weights", None, count, None).dtype
        if dtype not in (*ROW_DTYPE_NAMES, torch.float64):
            raise InputError(f"{self.owner} cannot have rows of {dtype}")
        weights = self.tensor(
            "weights", None, count, table.dim + SCALING_BYTES * (dtype is torch.uint8)
        )
        check_cast(weights, table.dtype, self.owner)
        return weights.contiguous() if dtype is torch.uint8 else weights
