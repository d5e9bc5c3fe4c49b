"""Keeps the values of a module's scalar buffers, such as its hyperparameters, on the host."""

from typing import Any

from torch import Tensor, nn

from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import write_count


class Constants:
    """The host's copies of a module's scalar buffers.

    The buffers have the last word, since loaders and other processes write to them.

    The copies outlast the meta device and `to_empty`, and spare a reader the wait for a GPU.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        # For a buffer on a GPU, its address and its write count when it was last read.
        self._seen: dict[str, tuple[int, int]] = {}

    def read(self, module: nn.Module, name: str) -> Any:
        """Gives a scalar buffer's value. On a GPU it waits only if torch has written to it."""
        tensor: Any = module._buffers[name]
        if is_plain(tensor):
            stamp = _stamp(tensor)
            if not backend_of(tensor).is_gpu or self._seen.get(name) != stamp:
                self.values[name], self._seen[name] = tensor.item(), stamp
        return self.values[name]

    def write(self, module: nn.Module, name: str, value: float) -> None:
        """Sets a scalar buffer, and the host's copy of it."""
        tensor: Any = module._buffers[name]
        self.values[name] = value
        if is_plain(tensor):
            # Through .data, or a compiled backward that is still to run would refuse the tensor.
            tensor.data.fill_(value)
            self._seen[name] = _stamp(tensor)

    def read_all(self, module: nn.Module) -> dict[str, Any]:
        """Reads every scalar buffer anew, and gives the values by name."""
        self._seen.clear()
        return {name: self.read(module, name) for name in self.values}


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Gives a value that changes when torch writes to a tensor, or it is replaced."""
    return tensor.data_ptr(), write_count(tensor)
