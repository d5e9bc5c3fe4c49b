"""Where a served keyed table lives: in tensors of its own, which growing replaces.

To the layout it is a table with `MAX_KEYS` ids and no rows. A call has its tensors in
`Inputs.files`: first the rows of each table that is keyed or in a file, and then each keyed table's
index. The remapping pass reads the indexes, and the lookups find the rows as those of files.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import key_index
from fbgemm_jit.embedding.store.inputs import Inputs
from fbgemm_jit.embedding.store.journaled_file import FileAddresses
from fbgemm_jit.embedding.store.layout import Layout, row_chunks
from fbgemm_jit.embedding.store.options import ALIGNMENT
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.tensors import address_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import huge_zeros
from fbgemm_jit.runtime.structs import Struct

# The remapping pass gives rows as int32.
MAX_KEYS = 2**31
# A GPU reads row 0 for an unknown key, and torch.compile fixes a size of 0 or 1 in its graph.
LEAST_ROWS = 8
SERVED_KEYS = Struct("ServedKeys", "index rows padding is_in_file", index=key_index.STRUCT)


def buffer_name(field: str, table: int) -> str:
    return f"keyed_{field}_{table}"


def list_files(plan: Plan) -> list[tuple[str, int]]:
    """Says what each tensor of `Inputs.files` is: "rows" or "buckets", and of which table."""
    tables = list(enumerate(plan.tables)) if plan.is_quantized else []
    rows = [("rows", t) for t, table in tables if table.path or table.keys]
    return rows + [("buckets", t) for t, table in tables if table.keys]


class KeyedRows(NamedTuple):
    """The tensors of one table. If all are zeros, it has no keys."""

    # uint8, `[capacity, stride]`.
    rows: Tensor
    buckets: Tensor
    # The number of keys, and then a word for each row. From that number on, the words are a stack
    # of the free rows, each less its own position. A file has none.
    free: Tensor

    @staticmethod
    @torch.inference_mode(False)
    def empty(capacity: int, stride: int, device: torch.device) -> "KeyedRows":
        """Makes a table that has no keys, and room for at least so many."""
        capacity = max(checked_count(capacity), LEAST_ROWS)
        return KeyedRows(
            huge_zeros([capacity, stride], torch.uint8, device),
            huge_zeros([key_index.buckets_for(capacity), key_index.WORDS], torch.int64, device),
            huge_zeros([1 + capacity], torch.int64, device),
        )

    def find(self, keys: Tensor) -> Tensor:
        """Gives each key's row, or -1."""
        rows = key_index.find(self.buckets, keys)
        return rows.masked_fill_(rows >= len(self.rows), -1)

    def entries(self) -> tuple[Tensor, Tensor]:
        """Gives the keys in ascending order, and their rows."""
        keys, rows = _entries(self.buckets, len(self.rows))
        keys, order = keys.sort()
        return keys, rows[order]

    def with_room(self, more: int) -> "KeyedRows":
        """Gives these tensors if so many more keys fit, and else a larger copy."""
        capacity, needed = len(self.rows), int(self.free[0]) + more
        if needed <= capacity:
            return self
        wanted = max(needed, min(capacity + capacity // 2, MAX_KEYS))
        grown = KeyedRows.empty(wanted, self.rows.shape[1], self.rows.device)
        grown.rows[:capacity], grown.free[: 1 + capacity] = self.rows, self.free
        for chunk in row_chunks(len(self.buckets), 256):
            key_index.insert(grown.buckets, *_entries(self.buckets[chunk], capacity))
        return grown

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Gives distinct keys these stored rows. There must be room for those that are new."""
        rows = self.find(keys)
        new = (rows < 0).nonzero()[:, 0]
        first = int(self.free[0])
        places = torch.arange(first, first + len(new), device=keys.device)
        rows[new] = taken = self.free[1:][places] + places
        # In this order, an interruption can only leave a row unused.
        self.free[0] = first + len(new)
        self.rows[:, : values.shape[1]].index_copy_(0, rows, values)
        key_index.insert(self.buckets, keys[new], taken)

    def erase(self, keys: Tensor) -> None:
        """Frees the rows of distinct keys. It passes over those that have none."""
        rows = key_index.erase(self.buckets, keys)
        rows, end = rows[rows >= 0], int(self.free[0])
        places = torch.arange(end - len(rows), end, device=keys.device)
        self.free[1:][places] = rows - places
        self.free[0] = end - len(rows)


def checked_count(keys: int) -> int:
    if keys > MAX_KEYS:
        raise InputError(f"a served keyed table holds at most {MAX_KEYS} keys, not {keys}")
    return keys


def _entries(buckets: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Reads the slots of `Bucket` in csrc/common/key_index.h."""
    rows = buckets.view(torch.int32)[:, 10:15] - 1
    are_held = (rows >= 0) & (rows <= capacity - 1)
    return buckets[:, :5][are_held], rows[are_held].long()


class Successors:
    """Leads a call that has taken a table's tensors to those that have replaced them since."""

    def __init__(self) -> None:
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()

    def note(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Records pairs of an old tensor and the one that replaces it."""
        for old, new in pairs:
            at = old.data_ptr()
            earlier = [key for key, later in self._by_storage.items() if later.data_ptr() == at]
            self._by_storage.update(dict.fromkeys([*earlier, old.untyped_storage()], new))

    def follow(self, inputs: Inputs) -> Inputs:
        """Gives a call's inputs with the latest tensors."""
        return inputs._replace(files=self.latest(inputs.files)) if self._by_storage else inputs

    def latest(self, files: Iterable[Tensor]) -> list[Tensor]:
        """Gives the tensors that have replaced these, or else themselves."""
        return [self._by_storage.get(each.untyped_storage(), each) for each in files]


class Addresses:
    """Checks the `files` of the calls with one plan, and tells kernels where those tensors are."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device, tables = layout, device, layout.plan.tables
        self._with_rows = [t for field, t in list_files(layout.plan) if field == "rows"]
        self._keyed = [(i, t) for i, t in enumerate(self._with_rows) if tables[t].keys]
        self._last: tuple[list[int], Tensor] | None = None

    def rows(self, files: Sequence[Tensor]) -> tuple[FileAddresses, ...]:
        """Gives the address of the rows of each table that is keyed or in a file."""
        self._check_count(files)
        parts, tables, found = self._layout.parts["weights"], self._layout.plan.tables, []
        for t, rows in zip(self._with_rows, files, strict=False):
            if tables[t].keys:
                at = self._matrix(rows, "keyed rows", torch.uint8, parts[t].stride)
            else:
                form = None, torch.uint8, parts[t].rows * parts[t].stride
                at = address_of(rows, "rows in a file", form, self._device)
            found.append(FileAddresses((at,), (parts[t].stride,) if tables[t].path else ()))
        return tuple(found)

    def indexes(self, files: Sequence[Tensor]) -> Tensor:
        """Gives the array of `SERVED_KEYS`, which has to be kept during the call."""
        tables, size = self._layout.plan.tables, SERVED_KEYS.words
        self._check_count(files)
        words = [0] * (size * len(tables))
        for (i, t), index in zip(self._keyed, files[len(self._with_rows) :], strict=False):
            buckets_at = self._matrix(index, "index of keys", torch.int64, key_index.WORDS)
            padding = (keying := tables[t].keys) and keying.padding_idx
            counts = index.shape[0], files[i].numel() // self._layout.parts["weights"][t].stride
            is_in_file = bool(tables[t].path)
            words[size * t : size * (t + 1)] = buckets_at, *counts, padding or 0, is_in_file
        last = self._last
        if last is None or last[0] != words:

            def make() -> Tensor:
                return torch.tensor(words, dtype=torch.int64, device=self._device)

            # A queued kernel may still have an older one, so on a GPU all last.
            backend = backend_of(files[0])
            listed = (
                backend.allocate_lasting(self, make, self._device) if backend.is_gpu else make()
            )
            last = self._last = words, listed
        return last[1]

    def _check_count(self, files: Sequence[Tensor]) -> None:
        if len(files) != len(self._with_rows) + len(self._keyed):
            raise InputError("the call lacks some of the tables that are keyed or in files")

    def _matrix(self, tensor: Tensor, name: str, dtype: torch.dtype, width: int) -> int:
        """Gives the address of a tensor that must be an aligned matrix of this dtype and width."""
        height = tensor.shape[0] if tensor.ndim == 2 else 0
        address = address_of(tensor, name, (None, dtype, max(height, 1) * width), self._device)
        if address % ALIGNMENT or not height:
            raise InputError(f"the tables' {name} must be a matrix, aligned to {ALIGNMENT} bytes")
        return address
