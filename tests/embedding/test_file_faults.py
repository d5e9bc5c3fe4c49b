"""What trained tables in files refuse, and how they meet other writers and a full disk."""

import errno
import gzip
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding import passes
from tests.embedding.file_support import FIXTURE, batches, digest, in_child, make, one
from tests.embedding.support import SGD, assert_same_bits, raises, train
from tests.embedding.test_placement import contents


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rows": 5001}, "rows=5000, not 5001"),
        ({"dim": 4}, "dim=3, not 4"),
        ({"dtype": torch.float16}, "dtype='float32', not 'float16'"),
        ({"optimizer": SGD}, "optimizer='Adagrad', not 'SGD'"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:70000], "truncated"),
        (lambda data: data[:10], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"id,name\n" * 20000, "not a table file"),
        (lambda data: data[:8] + b"\3" + data[9:], "version 3"),
        (lambda data: data[:31] + b"\x80" + data[32:], "damaged"),
        (lambda data: data.replace(b"5000", b"4000", 1), "damaged"),
    ],
)
def test_a_wrong_file_is_refused_and_left_alone(tmp_path, change, words):
    path, data = tmp_path / "t", gzip.decompress(FIXTURE.read_bytes())
    path.write_bytes(change(data) if callable(change) else data)
    before = digest(path)
    with raises(str(path), words) as caught:
        one(path, **({} if callable(change) else change))
    assert digest(path) == before and os.listdir(tmp_path) == ["t"]
    path.write_bytes(data)
    assert caught and one(path).step == 1  # although the error still refers to the refused module


def test_a_refusal_makes_no_file(tmp_path):
    (tmp_path / "page's é").write_text("notes")
    with raises("not a table file"):
        make(tmp_path)
    assert os.listdir(tmp_path) == ["page's é"]


def test_a_second_writer_is_refused(tmp_path, forks):
    tables, (batch,) = one(tmp_path / "t"), batches(1, [5000], 5)
    train(tables, [batch])
    before = digest(tmp_path / "t")
    (tmp_path / "link").symlink_to(tmp_path / "t")

    def try_to_write():
        for attempt in (
            lambda: one(tmp_path / "link"),
            lambda: train(tables, [batch]),
            tables.close,
        ):
            with raises("already has a writer"):
                attempt()

    assert in_child(try_to_write) == 0
    with raises("already has a writer"):
        one(tmp_path / "t")
    assert digest(tmp_path / "t") == before
    tables.close(), tables.close()
    for use in (lambda: batch.feed(tables), tables.flush, lambda: tables.table_values(0)):
        with raises("closed"):
            use()
    assert one(tmp_path / "t").step == 1


def test_a_forked_worker_does_not_keep_the_lock(tmp_path, forks):
    tables, context = one(tmp_path / "t"), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def open_fork_and_die():
        tables = one(tmp_path / "t")
        if not os.fork():
            theirs.send("started"), theirs.recv()
        os._exit(int(tables.step))

    train(tables, batches(1, [5000], 5))
    del tables
    try:
        assert in_child(open_fork_and_die) == 1 and ours.recv()
        assert one(tmp_path / "t").step == 1
    finally:
        ours.send("stop")


def test_an_interrupted_update_is_counted(tmp_path, monkeypatch):
    tables, (batch,), run = one(tmp_path / "t"), batches(1, [5000], 5), passes.Pass.run
    loss = batch.feed(tables).sum()

    def run_and_interrupt(*call):
        run(*call)
        raise KeyboardInterrupt

    monkeypatch.setattr(passes.Pass, "run", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    tables.close()
    assert one(tmp_path / "t").step == 1


def test_the_flush_of_a_deleted_file_is_refused(tmp_path):
    tables = one(tmp_path / "t")
    os.rename(tmp_path / "t", tmp_path / "u")
    tables.flush()
    os.remove(tmp_path / "u")
    for attempt in (tables.flush, tables.close):
        with raises("deleted or replaced"):
            attempt()
    tables.close()


def test_what_files_cannot_do(tmp_path):
    tables = one(tmp_path / "t")
    train(tables, batches(1, [5000], 5))
    for words, attempt in {
        "cannot become torch.float16": tables.half,
        "on meta": lambda: tables.to("meta"),
        "wipe out": tables.reset_parameters,
        "needs the CPU": lambda: one(tmp_path / "u", device="meta"),
        "fused optimizer": lambda: one(tmp_path / "u", optimizer=None),
        "every row": lambda: one(
            tmp_path / "u", optimizer=fj.optim.CounterRowwiseAdagrad(weight_decay=1)
        ),
        "name of a file": lambda: one(3),
    }.items():
        with raises(words):
            attempt()
    with pytest.raises(FileNotFoundError, match="missing/t"):
        one(tmp_path / "missing" / "t")
    with pytest.raises(IsADirectoryError):
        one(tmp_path)
    assert os.listdir(tmp_path) == ["t"]


def test_a_write_that_fails_loses_nothing(tmp_path, monkeypatch):
    tables, expected, steps = make(tmp_path), make(None), batches(3)
    train(tables, steps[:1]), train(expected, steps)
    real, room = os.pwrite, [5000]

    def short_of_room(descriptor, data, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = real(descriptor, data[: min(room[0], 1000)], offset)
        room[0] -= written
        return written

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*user"):
        patch.setattr(os, "pwrite", short_of_room)
        train(tables, steps[1:])
    train(tables, steps[1:])
    assert_same_bits(contents(tables), contents(expected))


FILLS_THE_DISK = """
import errno, shutil, sys
from tests.embedding.file_support import batches, one
from tests.embedding.support import train
tables, steps = one(sys.argv[1] + "/t", 10**7), batches(1000, [10**7])
try:
    train(tables, steps)
except OSError as error:
    assert error.errno == errno.ENOSPC and tables.step > 3
    with open(sys.argv[1] + "/rest", "wb", buffering=0) as rest:
        rest.write(bytes(shutil.disk_usage(sys.argv[1]).free))
    train(tables, steps[:3])
    assert tables.eval()(steps[-1].indices, steps[-1].offsets).any()
    tables.flush()
    with open(sys.argv[1] + "/more", "wb", buffering=0) as rest:
        rest.write(bytes(shutil.disk_usage(sys.argv[1]).free))
    try:
        one(sys.argv[1] + "/u")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
# The copy has holes where the states of filled rows are still zeros.
TRAINS_A_SPARSE_COPY = """
import errno, shutil, subprocess, sys
from tests.embedding.file_support import batches, one
from tests.embedding.support import train
first, copy, steps = sys.argv[1] + "/t", sys.argv[1] + "/u", batches(1, [10**4], 50)
one(first, 10**4).table_weights(0)
subprocess.run(["cp", "--sparse=always", first, copy])
tables = one(copy, 10**4)
with open(sys.argv[1] + "/rest", "wb", buffering=0) as rest:
    rest.write(bytes(shutil.disk_usage(sys.argv[1]).free))
try:
    train(tables, steps)
except OSError:
    assert tables.step == 0
    try:
        tables.table_state(0)["sum"].fill_(1)
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


@pytest.mark.parametrize("script", [FILLS_THE_DISK, TRAINS_A_SPARSE_COPY], ids=["new", "copied"])
def test_a_disk_that_is_really_full(tmp_path, script):
    mounted = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m x "$0" && exec "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    command = [*mounted, sys.executable, "-c", script, tmp_path]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == "ENOSPC\n"
