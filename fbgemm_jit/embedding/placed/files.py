"""Owns the files of a trained module."""

import contextlib
import itertools
import os
import secrets
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from fbgemm_jit.embedding.inputs import Inputs
from fbgemm_jit.embedding.placed.homes import Bases, homes
from fbgemm_jit.embedding.placed.trained_file import AMPLE_ROOM, TrainedFile
from fbgemm_jit.embedding.plan import Plan
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.memory import plain_address

_open: "weakref.WeakValueDictionary[int, Files]" = weakref.WeakValueDictionary()


class Files:
    """Operators take only tensors, so they find this through `handle`."""

    def __init__(self, plan: Plan, dtype: torch.dtype, seed: int | None) -> None:
        """With a seed, files that are missing are made."""
        assert plan.rule is not None
        if any(slot.kind == "shared" for slot in plan.rule.states):
            raise InputError(
                f"{plan.rule.name} reads a state of every row for its `largest`, so it cannot "
                "train a table in a file"
            )
        self._plan, self._dtype = plan, dtype
        paths = {t: table.path for t, table in enumerate(plan.tables) if table.path is not None}
        opened: dict[int, TrainedFile] = {}
        with contextlib.ExitStack() as on_failure:
            # Those that exist come first, so that a refusal leaves no new file behind.
            for t in sorted(paths, key=lambda t: not os.path.lexists(paths[t])):
                opened[t] = TrainedFile(plan, t, dtype, seed)
                on_failure.callback(opened[t].file.unlock)
            on_failure.pop_all()
        self._tables = dict(sorted(opened.items()))
        self.homes = tuple(table.home for table in self._tables.values())
        self._one_on_each_disk = {os.fstat(t.file.descriptor).st_dev: t for t in opened.values()}
        self._number = secrets.randbits(63)
        with torch.inference_mode(False):
            self.handle = torch.tensor(self._number, device="cpu")
        self._last_homes = -1, self.homes, self.handle
        _open[self._number] = self

    @staticmethod
    def of(handle: Tensor, plan: Plan, weights: Tensor) -> "Files":
        files = _open.get(int(handle.item()))
        if files is None or files._plan is not plan:
            raise _closed()
        if weights.dtype is not files._dtype or not weights.is_cpu:
            raise InputError(f"tables in files need the weights to be {files._dtype} on the CPU")
        return files

    @property
    def tables(self) -> dict[int, TrainedFile]:
        if not self._tables:
            raise _closed()
        return self._tables

    @property
    def steps(self) -> list[int]:
        return [table.file.step for table in self.tables.values()]

    @property
    def seed(self) -> int:
        """That of the file which has been trained the longest."""
        oldest = max(self.tables.values(), key=lambda table: table.file.step)
        return int(oldest.file.description["seed"])

    def lookup_homes(self, weights: Tensor) -> Tensor:
        """Remembers the last answer, since finding it again would add a third to a small call."""
        address, files, array = self._last_homes
        if address != plain_address(weights) or files is not self.homes:
            address, files = plain_address(weights), self.homes
            array = homes(self._plan, weights, Bases(((address, 0),), files=files))
            self._last_homes = address, files, array
        return array

    def prepare(self, inputs: Inputs, how: Callable[[TrainedFile, Tensor], None]) -> None:
        """Gives each file its ids. The batch's shapes are checked."""
        features, sizes = self._plan.features, inputs.batch_sizes
        sizes = sizes or [(len(inputs.offsets) - 1) // len(features)] * len(features)
        starts = inputs.offsets[[0, *itertools.accumulate(sizes)]].tolist()
        for table, (start, end) in zip(features, itertools.pairwise(starts), strict=True):
            if table in self._tables:
                how(self._tables[table], inputs.indices[start:end])
        self.homes = tuple(table.home for table in self._tables.values())

    def before_update(self, inputs: Inputs) -> None:
        for table in self._one_on_each_disk.values():
            table.check_is_writer()
        if any(
            table.free_bytes() < AMPLE_ROOM for table in self._one_on_each_disk.values()
        ) and any(table.may_lack_room(len(inputs.indices)) for table in self.tables.values()):
            self.prepare(inputs, TrainedFile.claim)

    def recount(self) -> None:
        for table in self.tables.values():
            table.count_missing()
        self.homes = tuple(table.home for table in self._tables.values())

    def flush(self) -> None:
        for table in self.tables.values():
            table.flush()
        for table in self.tables.values():
            table.file.check_is_in_a_folder()

    def close(self) -> None:
        tables = self._tables.values()
        for table in tables:
            table.check_is_writer()
            table.flush()
        _open.pop(self._number, None)
        self._tables, self._one_on_each_disk = {}, {}
        for table in tables:
            table.file.unlock()
        for table in tables:
            table.file.check_is_in_a_folder()


def _closed() -> InputError:
    return InputError("the files of these tables are closed, or were opened by another process")
