"""The module behind a fused weight. It has the rule's states, and reads the weight's memory."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import operators
from fbgemm_jit.embedding.checks import in_float32
from fbgemm_jit.embedding.fused.updater import WeightUpdater
from fbgemm_jit.embedding.module import TableBatchedEmbedding
from fbgemm_jit.embedding.store import DTYPE_NAMES, NOT_PLACED, Inputs, make_inputs
from fbgemm_jit.embedding.store.plan import Pooling
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.embedding.table import Table
from fbgemm_jit.embedding.torch_modules import table_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer
from fbgemm_jit.runtime.memory import prefer_huge_pages

_by_weight: "weakref.WeakValueDictionary[int, FusedTable]" = weakref.WeakValueDictionary()


class FusedTable(TableBatchedEmbedding):
    """A training module of one table, whose rows are a fused weight.

    All modules that share a weight share one of these, and so one update.
    """

    def __init__(
        self, table: Table, pooling: Pooling, optimizer: Optimizer, **options: Any
    ) -> None:
        """Makes the table on the meta device. It has no memory until it takes a weight."""
        self._users: list[weakref.ref[nn.Module]] = []
        super().__init__(
            [table], optimizer, update="step", pooling=pooling, device="meta", **options
        )
        self._recipe = optimizer, options
        rule = self._store.plan.rule
        if rule and rule.lookup_scale is not None:
            raise InputError(
                f"under {rule.name} a row is not what is stored, so `weight` would be wrong; use a "
                "TableBatchedEmbedding, or a rule with no global decay"
            )

    @staticmethod
    def of(weight: Tensor) -> "FusedTable | None":
        """Finds the table whose rows are this weight, or gives None."""
        found = _by_weight.get(id(weight))
        return found if found is not None and found._weight is weight else None

    @property
    def _weight(self) -> nn.Parameter | None:
        shown: nn.Parameter = self._store.updater.shown
        return None if shown is self._parameters["anchor"] else shown

    @property
    def _live_users(self) -> list[nn.Module]:
        """The modules that still read this table."""
        users = (reference() for reference in self._users)
        return [user for user in users if user is not None and vars(user).get("tables") is self]

    def _add_user(self, user: nn.Module) -> None:
        self._users = [*map(weakref.ref, dict.fromkeys([*self._live_users, user]))]

    def _remade(self, table: Table, pooling: Pooling) -> "FusedTable":
        """Gives a new table with the same rule and numbers, whose states start anew."""
        fresh = FusedTable(table, pooling, self._recipe[0], **self._recipe[1])
        fresh.hyperparameters._write(dict(self.hyperparameters))
        return fresh

    def _take(self, weight: nn.Parameter | None) -> None:
        """Makes a weight this table's rows, or with None lets go of the last one."""
        if weight is not self._weight:
            self._store.updater.watch(weight)
        if weight is not None:
            _by_weight[id(weight)] = self
            self._follow_weight()

    def _follow_weight(self) -> None:
        """Catches up with a weight that has been moved, cast or given other memory."""
        weight, rows = self._weight, self._buffers["weights"]
        if weight is None or rows is None or _form(weight) == _form(rows):
            return
        check_weight(weight, "a fused embedding")
        with torch.inference_mode(False):
            if rows.is_meta and not weight.is_meta:
                # A loader may have put some of the states in place already.
                loaded = {name: each for name, each in self._buffers.items() if is_plain(each)}
                self._buffers["weights"] = rows.new_empty(0)
                self.to_empty(device=weight.device)
                self._buffers.update(loaded)
            self._buffers["weights"] = prefer_huge_pages(weight.detach(), is_written=True)
            self.to(weight.device, weight.dtype)
        if _form(weight) != _form(self.weights):  # kernels could not use it as it was
            weight.data = self.weights
            self._buffers["weights"] = weight.detach()

    def _look_up_in(
        self, weight: Tensor, plan: str, ids: Tensor, offsets: Tensor, factors: Tensor | None
    ) -> Tensor:
        """Looks up a batch in `weight`, by the plan of one of the modules that share it."""
        store, is_eager = self._store, not torch.compiler.is_compiling()
        factors = None if factors is None else in_float32(factors)
        own = self._own_inputs(self.__dict__["_buffers"], is_eager)
        fields: Any = (ids, offsets, factors, None, plan, store.handle, weight, *own, *NOT_PLACED)
        anchor = self._parameters["anchor"] if weight.requires_grad else None
        return operators.lookup(store, anchor, make_inputs(fields) if is_eager else Inputs(*fields))

    def _inputs_for_update(self, indices: Tensor, offsets: Tensor) -> Inputs:
        self._follow_weight()
        return super()._inputs_for_update(indices, offsets)

    def _position(self, table: int | str) -> int:
        self._follow_weight()
        return super()._position(table)

    def _table_as_read(self, table: int) -> Table:
        """Gives the table with the lookup options of the modules that have its weight."""
        weight = self._weight
        users = [user for user in self._live_users if user._parameters.get("weight") is weight]
        found = [] if weight is None else [table_of(user, weight) for user in users]
        if len({(each.max_norm, each.norm_type) for each in found}) != 1:
            raise InputError(
                "a fused weight has deltas only while it is its modules' plain parameter, and they "
                "agree on max_norm and norm_type"
            )
        return found[0]

    def _adopt(self) -> None:
        if self._store.updater is None:
            self._store.updater = WeightUpdater(self, self._settings)
        super()._adopt()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the rows out of a pickle.

        The weight has them, and its modules bring the two together again.
        """
        state = super().__getstate__()
        state["_buffers"]["weights"] = self.weights.new_empty(0)
        return state | {"_users": []}


def check_weight(weight: object, owner: str) -> None:
    """Refuses a weight that cannot be fused."""
    if type(weight) is not nn.Parameter:
        raise InputError(
            f"the weight of {owner} must be a plain nn.Parameter, and not sharded, parametrized or "
            "lazy; leave that module out of fuse() with `modules`"
        )
    if weight.dim() != 2:
        raise InputError(f"the weight of {owner} must be a matrix, not {list(weight.shape)}")
    check_dtype(weight.dtype, owner)


def check_dtype(dtype: torch.dtype, owner: str) -> None:
    if dtype not in DTYPE_NAMES:
        raise InputError(f"the weight of {owner} must be float32, float16 or bfloat16, not {dtype}")


def _form(tensor: Tensor) -> tuple[object, ...]:
    """Gives what must be equal if two tensors are the same memory, read in the same way."""
    return tensor.data_ptr(), tensor.dtype, tensor.device, tensor.shape, tensor.is_contiguous()
