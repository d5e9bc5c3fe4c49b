"""Modules, batches and interruptions for the tests of trained tables in files."""

import gc
import hashlib
import linecache
import multiprocessing
import sys
from pathlib import Path

import fbgemm_jit as fj
from fbgemm_jit.embedding.store import buffer, commits, files, progress
from tests.batches import random_batch
from tests.embedding.support import ADAGRAD

ROWS = [5000, 40, 777]
FIXTURE = Path(__file__).parent / "fixtures" / "trained_table_1.gz"


def make(folder, optimizer=ADAGRAD, seed=1, **options):
    """With no folder, the same tables in memory."""
    user, page = (folder and folder / name for name in ("user", "page's é"))
    tables = fj.Table(5000, 3, path=user), fj.Table(40, 21), fj.Table(777, 21, path=page)
    return fj.TableBatchedEmbedding(tables, optimizer, seed=seed, **options)


def one(path, rows=5000, dim=3, optimizer=ADAGRAD, **options):
    return fj.TableBatchedEmbedding([fj.Table(rows, dim, path=path)], optimizer, **options)


def batches(count, rows=ROWS, bags=2):
    return [random_batch(rows, bags) for _ in range(count)]


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def at_line(
    count, action, function, modules=(buffer, commits, files, progress), has=lambda _: True
):
    """Calls `action` within `function`, as a signal would. Tells if there were so many lines.

    Only the lines of these modules count, and of those only the ones whose text `has` accepts.
    """
    names = {module.__file__ for module in modules}

    def trace(frame, event, _):
        nonlocal count
        if frame.f_code.co_filename not in names:
            return None
        if event == "line" and has(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
            count -= 1
            if count == -1:
                action()
        return trace

    before = sys.gettrace()
    gc.disable()  # or the lines of some earlier module's last flush would count
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return count < 0


def digest(path):
    return hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns
