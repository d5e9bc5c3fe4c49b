"""A quantized table in a file, which is written whole and then only read."""

import functools
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import key_index
from fbgemm_jit.embedding.store.layout import Layout, row_chunks
from fbgemm_jit.embedding.store.remapping import build_map
from fbgemm_jit.embedding.store.served_keys import checked_count
from fbgemm_jit.embedding.store.table_file import TableFile, creating
from fbgemm_jit.errors import InputError

_CONTENT = "quantized"


class ServedFile:
    """A quantized table's open file. It stays the same even if another file takes its name."""

    def __init__(self, layout: Layout, table: int) -> None:
        self._layout, self._table = layout, table
        plan = layout.plan
        path = str(plan.tables[table].path)
        try:
            self._file = TableFile(path, writes=False)
        except FileNotFoundError:
            raise InputError(
                f"{path!r}, the file of {plan.describe_table(table)}, does not exist; "
                "save_table() and quantize(paths=...) make such files"
            ) from None
        description, self._sizes = _describe(layout, table, self._file.description.get("keys", 0))
        # The module checks the bias, or takes it.
        self.fp8_bias = self._file.description.get("fp8_exponent_bias")
        description.pop("fp8_exponent_bias", None)
        if self._file.description.get("row_bytes") == description.pop("row_bytes"):
            del description["row_alignment"]
        self._file.expect(**description)
        self._file.expect_name(plan.tables[table].name, plan.positions)
        self.rows = self.copy_of_rows()
        if plan.tables[table].keys:
            self.rows = self.rows.view(-1, layout.parts["weights"][table].stride)
            self.buckets = self._section("index").view(torch.int64).view(-1, key_index.WORDS)

    @functools.cached_property
    def checksum(self) -> int:
        """The CRC-32 of the sections, which a file of version 1 has to be read for."""
        if "checksum" in self._file.description:
            return int(self._file.description["checksum"])
        checksum = 0
        for name, size in self._sizes.items():
            for chunk in row_chunks(size, 1):
                data = self._file.read(name, chunk.start, chunk.stop - chunk.start)
                checksum = zlib.crc32(data, checksum)
        return checksum

    def check_saved(self, checksum: int) -> None:
        """Refuses a checkpoint that was saved with a file of other rows."""
        if checksum != self.checksum:
            raise InputError(
                f"this was saved with other rows than those of {self._file.path!r}; open the right "
                "file, or, to go on with this one, delete 'file_identities' from the state_dict"
            )

    def copy_of_rows(self) -> Tensor:
        """Gives the rows, flat. The copy shares the file's pages until it is written to."""
        return self._section("weights")

    def read_map(self) -> Tensor:
        """Makes the table's part of the module's remapping."""
        rows = self._section("remapping").view(_map_dtype(self._layout, self._table))
        try:
            return build_map(self._layout, self._table, rows)
        except InputError as error:
            raise InputError(f"in {self._file.path!r}, {error}") from None

    def _section(self, name: str) -> Tensor:
        if not self._sizes[name]:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return self._file.section(name, self._sizes[name])


def write(
    path: str,
    layout: Layout,
    table: int,
    rows: Iterable[Tensor],
    remapping: Iterable[Tensor] = (),
    keys: Tensor | None = None,
) -> None:
    """Writes a table's file from its stored rows, and each id's row if it is pruned, in parts.

    A keyed table has `keys` instead, which are distinct and in the order of the rows.
    """
    count = 0 if keys is None else checked_count(len(keys))
    path, (description, sizes) = checked_target(path), _describe(layout, table, count)
    size, stride = layout.plan.tables[table].row_bytes, description["row_bytes"]
    description |= {"name": layout.plan.tables[table].name, "checksum": 0}
    with creating(path, description, sizes, replaces=True) as put:
        sections = {
            "weights": (torch.constant_pad_nd(part[:, :size], (0, stride - size)) for part in rows),
            "remapping": (part.to(_map_dtype(layout, table)) for part in remapping),
            "index": _index_of(keys),
        }
        for name in sizes:
            done = 0
            for part in sections[name]:
                put(name, done, data := _as_bytes(part))
                description["checksum"] = zlib.crc32(data, description["checksum"])
                done += part.nbytes
        checked_target(path)  # hours may have passed


def checked_target(path: str) -> str:
    """Gives the name behind any links, if it is free or that of a quantized table."""
    path = os.path.realpath(path)
    if os.path.lexists(path):
        try:
            if not os.path.isfile(path):
                raise InputError(f"{path!r} is not a file")
            TableFile(path, writes=False).expect(content=_CONTENT)
        except InputError as error:
            raise InputError(f"{error}; only a quantized table's file is replaced") from None
    return path


def _index_of(keys: Tensor | None) -> Iterator[Tensor]:
    """Builds the index of these keys, and gives it a chunk at a time."""
    assert keys is not None
    shape = key_index.buckets_for(len(keys)), key_index.WORDS
    buckets = torch.zeros(shape, dtype=torch.int64, device="cpu")
    key_index.insert(buckets, keys.cpu())
    yield from (buckets[chunk] for chunk in row_chunks(len(buckets), 8 * key_index.WORDS))


def _describe(layout: Layout, table: int, keys: int) -> tuple[dict[str, Any], dict[str, int]]:
    """Gives the description in a table's header, and the size of each section."""
    plan, spec, (ids, stored) = layout.plan, layout.plan.tables[table], layout.sizes[table]
    names = ("fp8_exponent_bits", "fp8_exponent_bias") if spec.format == "fp8" else ()
    stride = layout.parts["weights"][table].stride
    description = {"content": _CONTENT, "rows": ids, "dim": spec.dim, "format": spec.format}
    description["kept_rows"] = stored if spec.is_pruned else None
    description |= {name: getattr(plan, name) for name in (*names, "row_alignment")}
    sizes = {"weights": stored * stride}
    if spec.is_pruned:
        sizes["remapping"] = ids * _map_dtype(layout, table).itemsize
    if spec.keys:
        description |= {"rows": None, "keys": keys}
        sizes["weights"] = max(keys, 1) * stride
        sizes["index"] = 8 * key_index.WORDS * key_index.buckets_for(keys)
    return description | {"row_bytes": stride}, sizes


def _map_dtype(layout: Layout, table: int) -> torch.dtype:
    return torch.int32 if layout.sizes[table][1] <= 2**31 else torch.int64


def _as_bytes(tensor: Tensor) -> memoryview:
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return memoryview(data)
