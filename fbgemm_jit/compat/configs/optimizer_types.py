"""`EmbOptimType`. Its methods describe states that are stored in a row, as on an SSD."""

import enum
import itertools
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import EmbeddingLocation, SplitState
from fbgemm_jit.compat.configs.row_types import SparseType, pad4

_StateTypes = Mapping[str, SparseType]
_ALL_FP32: _StateTypes = MappingProxyType({})
# Whether each state has a value for every element, or else one for the row.
_IS_PER_ELEMENT = {
    "exact_row_wise_adagrad": {"momentum1": False},
    "row_wise_rmsprop_ar": {"momentum1": False, "prev_iter": False},
    "partial_row_wise_adam": {"momentum1": True, "momentum2": False},
    "adam": {"momentum1": True, "momentum2": True},
}


def _dtype(types: _StateTypes | None, name: str) -> torch.dtype:
    return (types or {}).get(name, SparseType.FP32).as_dtype()


class EmbOptimType(enum.Enum):
    """FBGEMM's fused optimizers. docs/optimizers.md has their rules."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"

    def __str__(self) -> str:
        return self.value

    def state_names(self) -> list[str]:
        """Names the states that are stored in a row."""
        return list(self.state_size_table(1))

    def state_size_table(self, D: int) -> dict[str, int]:
        """Gives each state's number of elements, for rows of width `D`."""
        return {
            name: D if wide else 1 for name, wide in _IS_PER_ELEMENT.get(self.value, {}).items()
        }

    def state_size_nbytes(self, D: int, optimizer_state_dtypes: _StateTypes = _ALL_FP32) -> int:
        """Gives the bytes that all states take in a row of width `D`."""
        spans = self.byte_offsets_along_row(D, SparseType.INT8, optimizer_state_dtypes).values()
        return max((end - pad4(D) for _, end in spans), default=0)

    def byte_offsets_along_row(
        self, D: int, weights_precision: SparseType, optimizer_state_dtypes: _StateTypes = _ALL_FP32
    ) -> dict[str, tuple[int, int]]:
        """Gives the span of each state's bytes within a row.

        Per-row states come first, and are padded to 4 bytes before a per-element one.
        """
        states, spans = _IS_PER_ELEMENT.get(self.value, {}), {}
        start = pad4(D) * weights_precision.as_dtype().itemsize
        for name in sorted(states, key=states.__getitem__):
            size = self.state_size_table(D)[name] * _dtype(optimizer_state_dtypes, name).itemsize
            spans[name] = start, start + size
            start += pad4(size) if any(states.values()) and not states[name] else size
        return spans

    def empty_states(
        self, rows: list[int], dims: list[int], optimizer_state_dtypes: _StateTypes = _ALL_FP32
    ) -> list[list[Tensor]]:
        """Allocates the states of each table."""
        expect(len(rows) == len(dims), f"rows has {len(rows)} entries, but dims has {len(dims)}")
        return [
            [
                torch.zeros(
                    count, size, dtype=_dtype(optimizer_state_dtypes, name), device="cpu"
                ).squeeze(1)
                for name, size in self.state_size_table(dim).items()
            ]
            for count, dim in zip(rows, dims, strict=True)
        ]

    def ssd_state_splits(
        self,
        embedding_specs: list[tuple[int, int]],
        optimizer_state_dtypes: _StateTypes = _ALL_FP32,
        enable_optimizer_offloading: bool = False,
    ) -> list[tuple[SplitState, str, torch.dtype]]:
        """Gives each state's layout, name and dtype."""
        counter = {"row_counter": False} if self is EmbOptimType.ADAM else {}
        splits = []
        for name, wide in (_IS_PER_ELEMENT.get(self.value, {}) | counter).items():
            sizes = (rows * (dim if wide else 1) for rows, dim in embedding_specs)
            *starts, total = itertools.accumulate(sizes, initial=0)
            places = [EmbeddingLocation.DEVICE] * len(starts)
            split = SplitState(0 if enable_optimizer_offloading else total, 0, 0, places, starts)
            splits.append((split, name, _dtype(optimizer_state_dtypes, name)))
        return splits


OptimType = EmbOptimType
