"""FBGEMM's rounds of eviction: when one is due, and which ids it takes."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.key_value import EvictionPolicy
from fbgemm_jit.compat.key_value.virtual import VirtualTable

# The values of `eviction_trigger_mode` and of `eviction_strategy`.
_NEVER, _STEPS, _MEMORY, _BY_HAND, _IDS, _FREE_MEMORY = range(6)
_BY_TIME, _BY_COUNT, _BY_BOTH = range(3)
_OTHER_STRATEGIES = {
    3: "FeatureL2NormBasedEvictionPolicy",
    4: "a threshold on the timestamp",
    5: "FeatureScoreBasedEvictionPolicy",
}
# What FBGEMM counts for a row besides its values and states.
_HEADER_BYTES = 16


class Evictor:
    """Decides when to evict ids from one module's virtual tables, and which."""

    def __init__(self, policy: EvictionPolicy, row_bytes: Sequence[int]) -> None:
        if name := _OTHER_STRATEGIES.get(policy.eviction_strategy):
            raise NotImplementedError(
                f"{name} (eviction_strategy {policy.eviction_strategy}) is not supported; use "
                "TimestampBasedEvictionPolicy, CountBasedEvictionPolicy or their mix"
            )
        if policy.eviction_trigger_mode == _FREE_MEMORY:
            raise NotImplementedError(
                "eviction_trigger_mode 5, by the machine's free memory, is not supported; use 2, "
                "by the tables' memory, or 4, by their number of ids"
            )
        self._policy, self._row_bytes, self._next_round = policy, row_bytes, 0
        # The keys of lookups whose backward pass is still to come, and will note their use.
        self._in_use: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def spare_until_backward(self, keys: Tensor, output: Tensor) -> None:
        """Keeps a lookup's keys from eviction until its output has had its gradient."""
        if self._policy.eviction_trigger_mode != _NEVER and output.requires_grad:
            held = [keys.detach()]  # a tensor that only the graph has
            self._in_use[id(held[0])] = held[0]
            output.register_hook(lambda _: held.clear())

    def evict_if_due(self, tables: Sequence[VirtualTable], step: int, now: int) -> None:
        """Makes a round if the policy's trigger has fired, and its interval has passed."""
        policy: Any = self._policy
        is_time = policy.eviction_trigger_mode == _STEPS and not (
            step % policy.eviction_step_intervals
        )
        if now >= self._next_round and (is_time or self._is_over_limit(tables)):
            self.evict(tables, now)

    def evict(self, tables: Sequence[VirtualTable], now: int) -> None:
        """Makes one round."""
        policy = self._policy
        for table in tables if policy.eviction_trigger_mode != _NEVER else ():
            keys = self._unwanted(table, now)
            for spared in list(self._in_use.values()):
                keys = keys[~torch.isin(keys, spared)]
            table.tables.evict(table.position, keys)
        self._next_round = now + (
            policy.interval_for_insufficient_eviction_s
            if self._is_over_limit(tables)
            else policy.interval_for_sufficient_eviction_s
        )

    def _is_over_limit(self, tables: Sequence[VirtualTable]) -> bool:
        policy: Any = self._policy
        sizes = (each.tables.table_statistics(each.position)["size"] for each in tables)
        if policy.eviction_trigger_mode == _MEMORY:
            pairs = zip(sizes, self._row_bytes, strict=True)
            used = sum(size * (_HEADER_BYTES + row_bytes) for size, row_bytes in pairs)
            return bool(used > policy.eviction_mem_threshold_gb * 2**30)
        limits = policy.training_id_eviction_trigger_count
        return policy.eviction_trigger_mode == _IDS and sum(sizes) > sum(limits)

    def _unwanted(self, table: VirtualTable, now: int) -> Tensor:
        """Decays the counts, and gives the keys that fail each of the strategy's tests."""
        policy: Any = self._policy
        t, strategy, keys = table.position, policy.eviction_strategy, table.keys()
        minutes = None if strategy == _BY_COUNT else policy.ttls_in_mins[t]
        threshold = None if strategy == _BY_TIME else policy.counter_thresholds[t]
        if 0 in (minutes, threshold):  # which turns eviction off for this table
            return keys[:0]
        if threshold is not None:
            uses = (table.state("uses", keys).double() * policy.counter_decay_rates[t]).floor()
            table.write_state("uses", keys, uses)
            keys = keys[uses < threshold]
        if minutes is not None:
            keys = keys[now - table.epoch - table.state("last_use", keys).long() > 60 * minutes]
        return keys

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_use": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _in_use=weakref.WeakValueDictionary())
