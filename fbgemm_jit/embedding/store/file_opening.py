"""Opens or makes the files of a trained module, and brings them to their last whole step."""

import contextlib
import os
import sys
import threading

from fbgemm_jit.embedding.store import commits
from fbgemm_jit.embedding.store.buffer import BufferedFile
from fbgemm_jit.embedding.store.journaled_file import JournaledFile, Opening
from fbgemm_jit.embedding.store.keyed_file import KeyedFile
from fbgemm_jit.embedding.store.layout import Layout
from fbgemm_jit.embedding.store.trained_file import TrainedFile
from fbgemm_jit.errors import InputError


def open_files(
    layout: Layout,
    lock: threading.RLock,
    undo: contextlib.ExitStack,
    seed: int | None,
    is_buffered: bool,
    accepts_torn: bool,
) -> dict[int, JournaledFile]:
    """Gives the file of each table that has a path. With a seed, missing ones are made."""
    plan = layout.plan
    paths = {t: table.path for t, table in enumerate(plan.tables) if table.path}
    for rule in (plan.group_of(t).rule for t in paths):
        if any(slot.kind == "shared" for slot in rule.states):
            raise InputError(
                f"{rule.name} reads a state of every row for its `largest`, so it cannot train a "
                "table in a file"
            )
    if is_buffered and any(plan.tables[t].keys for t in paths):
        raise InputError(
            "file_buffer_bytes cannot hold the changes to a keyed table's file; leave it out, or "
            "give that table a module of its own"
        )
    # Elsewhere a private mapping need not show what is written to its file.
    kind = BufferedFile if is_buffered and sys.platform == "linux" else TrainedFile

    def open_file(t: int, seed: int | None) -> JournaledFile:
        return (KeyedFile if plan.tables[t].keys else kind)(Opening(layout, t, lock, seed, undo))

    absent = {t: path for t, path in paths.items() if not (seed is None or os.path.lexists(path))}
    opened = {t: open_file(t, None) for t in paths if t not in absent}
    if not accepts_torn:
        commits.check_none_is_lost(opened.values(), [*absent.values()])
    files = {t: opened.get(t) or open_file(t, seed) for t in paths}
    commits.recover(files.values(), accepts_torn)
    for file in files.values():
        if isinstance(file, KeyedFile):
            file.resume(accepts_torn)
    return files
