"""Runs the policy on a cache in FBGEMM's tensors, and moves the rows."""

import dataclasses

import torch
from torch import Tensor

from fbgemm_jit.ops.cache.policy import COUNTS, NO_ROW, policy_fields
from fbgemm_jit.ops.cache.tables import (
    BYTES,
    FLOATS,
    FORMATS,
    MESSAGES,
    check_cache,
    check_table,
    store,
    written,
)
from fbgemm_jit.ops.checks import check_shape, check_tensor, dense, require, vector
from fbgemm_jit.ops.launch import Field, Integers, Operation, has_no_data, run
from fbgemm_jit.runtime.backends import backend_of

_CHECK = Operation("map", "cache_tables", "CheckCachedRows", MESSAGES)
_CARRY = Operation("map", "cache_tables", "CarryRows", MESSAGES)
_POPULATE = Operation("map", "cache_tables", "PopulateCache", MESSAGES)
# The GPU threads that share a row.
_LANES = 16


@dataclasses.dataclass
class Cache:
    """A cache of rows in FBGEMM's tensors, with the tables behind it."""

    weights: Tensor
    tables: tuple[Field, ...]
    tags: Tensor
    slots: Tensor
    rounds_randomly: bool = False
    # Quantized rows are cached as bytes, and never written back.
    is_quantized: bool = False

    def populate(
        self,
        rows: Tensor,
        total: int,
        priorities: Tensor,
        time: int | None = None,
        stats: Tensor | None = None,
        locks: Tensor | None = None,
    ) -> None:
        """Loads a batch's missing rows into the cache, by LRU, or with no `time` by LFU."""
        device, name = rows.device, "lfu_state" if time is None else "lru_state"
        rows = vector("linear_cache_indices", rows, device)
        self._check("weights", device)
        if time is None:
            check_tensor(name, priorities, 1, (torch.int64,), device)
            message = "lfu_state has {} entries, but there are {} cached rows"
            require(priorities.numel() >= total, message, priorities.numel(), total)
        else:
            self.check_each_slot(name, priorities, torch.int64)
        if locks is not None:
            self.check_each_slot("lxu_cache_locking_counter", locks, torch.int32)
        if has_no_data(rows) or not rows.numel():
            return
        require(total > 0, "total_cache_hash_size is 0, so no row can be cached")
        counts = None if stats is None else self.tags.new_zeros(len(self.tags), len(COUNTS))
        now = None if time is None else self.tags.new_full((1,), time)
        changed = {
            "weights": None if self.is_quantized else self.weights,
            "lxu_cache_weights": self.slots,
            "lxu_cache_state": self.tags,
            name: priorities,
            "lxu_cache_locking_counter": locks,
        }
        with written(changed) as (weights, slots, tags, priorities, locks):
            if self.is_quantized:
                weights = dense("weights", self.weights, self.weights.device)
            tables = *store(weights), *store(slots), slots.shape[1], *self.tables
            safe = self._checked("linear_cache_indices", rows, total, tables)
            policy, moves = policy_fields(safe, total, tags, priorities, now, counts, locks)
            back = self._carry(moves[:0] if self.is_quantized else moves, tables, is_back=True)
            load = self._carry(moves, tables, is_back=False)
            run(_POPULATE, moves, *policy, *back, *load, kind=self._kind)
        if stats is not None and counts is not None:
            _, distinct, _, missed, _, unserved = counts.sum(0)
            # FBGEMM counts the number that stands for no row among the requests, and as one row.
            distinct = distinct + (safe == NO_ROW).any()
            for index, gain in enumerate((1, len(rows), distinct, missed, unserved)):
                stats[index].add_(gain)

    def flush(self) -> None:
        """Writes every cached row back to its table."""
        self._check("uvm_weights", self.tags.device)
        if has_no_data(self.tags):
            return
        with written({"uvm_weights": self.weights, "lxu_cache_weights": self.slots}) as both:
            tables = *store(both[0]), *store(both[1]), self.slots.shape[1], *self.tables
            tags = dense("lxu_cache_state", self.tags, self.tags.device).view(-1)
            rows = self._checked("lxu_cache_state", tags, NO_ROW, tables)
            moves = torch.stack([torch.arange(len(rows), device=rows.device), rows, rows], 1)
            run(_CARRY, moves, *self._carry(moves, tables, is_back=True), kind=self._kind)

    def check_each_slot(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        """Checks a tensor that has an entry for each slot of the cache."""
        check_tensor(name, tensor, 2, (dtype,), self.tags.device)
        check_shape(name, tensor, self.tags.shape, "that of lxu_cache_state")

    @property
    def _kind(self) -> str:
        return "a row of the type in weights_tys" if self.is_quantized else "a row"

    def _check(self, name: str, device: torch.device) -> None:
        check_cache(self.tags, self.slots, BYTES if self.is_quantized else FLOATS, device)
        check_table(name, self.weights, BYTES if self.is_quantized else FORMATS, device)

    def _checked(self, name: str, rows: Tensor, none: int, tables: tuple[Field, ...]) -> Tensor:
        """Checks the numbers of cached rows, and gives a copy that kernels can trust."""
        safe = torch.empty_like(rows, dtype=torch.int64)
        fields = len(rows), *tables, Integers(rows), none, safe
        run(_CHECK, safe, *fields, rows=name, kind=self._kind)
        return safe

    def _carry(self, moves: Tensor, tables: tuple[Field, ...], is_back: bool) -> tuple[Field, ...]:
        """Gives a kernel's fields for copying rows into the cache, or if `is_back` out of it."""
        lanes, seed = backend_of(moves).lanes(_LANES), None
        is_exact = self.weights.dtype in (torch.float32, self.slots.dtype)
        if is_back and self.rounds_randomly and not is_exact:
            seed = moves.new_empty(1).random_()
        return len(moves) * lanes, lanes, is_back, moves, *tables, seed
