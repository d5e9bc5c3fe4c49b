"""`PartiallyMaterializedTensor`, in which TorchRec gets the rows of a key-value table."""

from typing import Any

import torch
from torch import Tensor


class PartiallyMaterializedTensor(Tensor):
    """An ordinary tensor: a view of a table's file, or a copy of a virtual table's rows."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_virtual = _is_snapshot = False

    @classmethod
    def of(cls, rows: Tensor, is_virtual: bool, is_snapshot: bool) -> "PartiallyMaterializedTensor":
        """Shows some rows as a tensor of this class, without a copy."""
        result = rows.as_subclass(cls)
        result._is_virtual, result._is_snapshot = is_virtual, is_snapshot
        return result

    @property
    def is_virtual(self) -> bool:
        """Whether the rows are those of a virtual table."""
        return self._is_virtual

    def full_tensor(self) -> Tensor:
        """Gives the same rows as a plain tensor."""
        return super().detach()

    def detach(self) -> "PartiallyMaterializedTensor":
        """Gives a detached tensor of the same class, as `nn.Parameter` requires."""
        return self.of(self.full_tensor(), self._is_virtual, self._is_snapshot)

    def __deepcopy__(self, memo: Any) -> Any:
        # For each `state_dict`, TorchRec copies those that it got at first, only to drop the rows.
        is_placeholder = not (self._is_snapshot or isinstance(self, torch.nn.Parameter))
        return self.detach() if is_placeholder else self.full_tensor().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)
