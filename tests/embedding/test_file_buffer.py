"""Changes to trained files that are held in the process."""

import copy
import errno
import functools
import itertools
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fbgemm_jit as fj
from tests.embedding.file_support import at_line, batches, digest, in_child, make, one
from tests.embedding.support import assert_same_bits, raises, train
from tests.embedding.test_placement import contents

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux buffers")

AMPLE = 1 << 30


def held_bytes(path):
    mappings = re.findall(
        rf"{re.escape(str(path))}\n.*?^Anonymous: +(\d+) kB",
        Path("/proc/self/smaps").read_text(),
        re.DOTALL | re.MULTILINE,
    )
    return 1024 * sum(map(int, mappings))


def trained_in_memory(steps):
    expected = one(None, seed=1)
    train(expected, steps)
    return expected


@pytest.mark.parametrize("budget", [1, 60_000, 200_000, AMPLE])
@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_calls_gives_the_bits_of_memory(tmp_path, budget, seed):
    dice, rows = random.Random(seed), [60_000, 40, 7777]
    optimizer = (fj.optim.Adagrad, fj.optim.RowwiseAdagrad)[seed % 2](lr=0.1)

    def open_tables(folder, **options):
        tables = [
            fj.Table(count, dim, path=folder / name if folder and name else None)
            for count, dim, name in zip(rows, (3, 21, 21), ("a", None, "b"), strict=True)
        ]
        return fj.TableBatchedEmbedding(tables, optimizer, seed=1, **options)

    pair, views = [open_tables(tmp_path, file_buffer_bytes=budget), open_tables(None)], []
    for turn in range(120):
        (batch,), table = batches(1, rows, dice.choice([1, 1, 2, 30])), dice.choice([0, 2])
        ids = torch.randint(rows[table], (5,))
        # A view fills the whole table in, so those come late.
        match dice.randrange(8 if turn < 80 else 11):
            case 0:
                pair[0].flush()
            case 1:
                assert_same_bits(*(tables.table_values(table, ids) for tables in pair))
            case 2:
                pair[0].prefetch(batch.indices, batch.offsets)
            case 8:
                views = [tables.table_weights(table) for tables in pair]
            case 9:
                views = []
            case 10:
                for tables in pair:
                    tables.table_weights(table)[ids] = turn
            case _:
                assert_same_bits(*(batch.feed(tables) for tables in pair))
                train(pair[0], [batch]), train(pair[1], [batch])
        if views:
            assert_same_bits(*views)
    pair[0].close()
    reopened = open_tables(tmp_path)
    assert reopened.step == pair[1].step
    assert_same_bits(contents(reopened)[::2], contents(pair[1])[::2])


@pytest.mark.parametrize("budget", [1, AMPLE])
def test_a_new_file_may_come_before_an_old_one(tmp_path, budget):
    def open_tables(*paths, **options):
        tables = [fj.Table(5000, 3, path=path) for path in paths]
        return fj.TableBatchedEmbedding(tables, fj.optim.SGD(lr=0.1), seed=1, **options)

    paths, steps = (tmp_path / "a", tmp_path / "b"), batches(2, [5000, 5000], 20)
    open_tables(*paths).close()
    paths[0].unlink()
    tables, expected = open_tables(*paths, file_buffer_bytes=budget), open_tables(None, None)
    train(tables, steps), train(expected, steps)
    assert_same_bits(contents(tables), contents(expected))


@pytest.mark.parametrize("bags", [1, 50], ids=["unmarked", "marked"])
def test_a_signal_handler_may_flush_at_any_line(tmp_path, bags):
    tables, expected = one(tmp_path / "t", seed=1, file_buffer_bytes=1 << 18), one(None, seed=1)
    for line in itertools.count():
        steps = batches(2, [5000]) + batches(1, [5000], bags)
        while not len(steps[2].indices):  # which would make no update to interrupt
            steps[2:] = batches(1, [5000], bags)
        train(expected, steps), train(tables, steps[:2])
        if not at_line(line, tables.flush, functools.partial(train, tables, steps[2:])):
            break
        assert tables.state_dict()["file_steps"] == expected.step
        assert_same_bits(contents(tables), contents(expected))
    assert line > 10


def test_the_file_is_left_alone_until_a_flush(tmp_path):
    tables = one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE)
    tables.table_weights(0)
    before = digest(tmp_path / "t")
    train(tables, batches(3, [5000], 50))
    assert digest(tmp_path / "t") == before and held_bytes(tmp_path / "t")
    tables.flush()
    assert digest(tmp_path / "t") != before and not held_bytes(tmp_path / "t")


def test_no_more_is_held_than_the_budget(tmp_path):
    tables, held = one(tmp_path / "t", 10**6, file_buffer_bytes=1 << 20), []
    for batch in batches(60, [10**6], 3) + batches(1, [10**6], 500):
        train(tables, [batch])
        held.append(held_bytes(tmp_path / "t"))
    assert 1 << 18 < max(held) <= 1 << 20


@pytest.mark.parametrize("ending", ["kill", "return", "drop"])
def test_what_outlasts_the_process(tmp_path, set_threads, ending):
    set_threads(1)  # OpenMP's threads do not survive a fork
    steps, kept = batches(4, [5000], 5), []

    def train_and_end():
        kept.append(one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE))
        train(kept[0], steps[:2])
        kept[0].flush()
        train(kept[0], steps[2:])
        if ending == "drop":
            kept.clear()
        if ending != "return":
            os.kill(os.getpid(), signal.SIGKILL)

    expected = trained_in_memory(steps[:2] if ending == "kill" else steps)
    assert in_child(train_and_end) == (0 if ending == "return" else -signal.SIGKILL)
    tables = one(tmp_path / "t")
    assert tables.step == expected.step
    assert_same_bits(contents(tables), contents(expected))


ENDS_IN_AN_ERROR = """
import sys, torch
from tests.embedding.file_support import one
tables = one(sys.argv[1], seed=1, file_buffer_bytes=1 << 30)
tables(torch.tensor([7]), lengths=torch.tensor([1])).sum().backward()
raise RuntimeError
"""


def test_a_script_writes_back_as_it_ends(tmp_path):
    command = [sys.executable, "-c", ENDS_IN_AN_ERROR, tmp_path / "t"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 1
    tables = one(tmp_path / "t")
    assert tables.step == 1 and tables.table_state(0)["sum"].nonzero()[:, 0].tolist() == [7] * 3


class OpensOnArrival:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return functools.partial(one, seed=1, file_buffer_bytes=AMPLE), (self.path,)


def test_a_process_writes_back_the_tables_among_its_arguments(tmp_path):
    steps, context = batches(2, [5000], 5), multiprocessing.get_context("forkserver")
    child = context.Process(target=train, args=(OpensOnArrival(tmp_path / "t"), steps))
    child.start(), child.join()
    assert child.exitcode == 0
    assert_same_bits(contents(one(tmp_path / "t")), contents(trained_in_memory(steps)))


def test_tables_may_be_collected_while_another_model_is_traced(tmp_path):
    tables, steps = one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE), batches(2, [5000], 5)
    train(tables, steps)
    with FakeTensorMode():
        del tables
    assert_same_bits(contents(one(tmp_path / "t")), contents(trained_in_memory(steps)))


def test_a_forked_child_reads_current_rows_and_writes_none(tmp_path, set_threads):
    set_threads(1)
    tables, steps = one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE), batches(2, [5000], 50)
    train(tables, steps)
    expected = steps[0].feed(trained_in_memory(steps))

    def read_and_try_to_write():
        assert_same_bits(steps[0].feed(tables), expected)
        with raises("already has a writer"):
            train(tables, steps)

    assert in_child(read_and_try_to_write) == 0
    assert_same_bits(steps[0].feed(tables), expected)


@pytest.mark.parametrize("method", ["flush", "close"])
def test_a_write_back_that_fails_can_be_tried_again(tmp_path, monkeypatch, method):
    tables, steps = one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE), batches(4, [5000], 50)
    train(tables, steps[:2])
    real, room = os.pwrite, [3]

    def short_of_room(descriptor, data, offset):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data[:1000], offset)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "pwrite", short_of_room)
        getattr(tables, method)()
    train(tables, steps[2:])
    tables.close()
    assert_same_bits(contents(one(tmp_path / "t")), contents(trained_in_memory(steps)))


def test_a_checkpoint_has_what_was_held(tmp_path):
    live, kept = tmp_path / "live", tmp_path / "kept"
    live.mkdir()
    tables, expected, steps = make(live, file_buffer_bytes=AMPLE), make(None), batches(4)
    train(tables, steps[:2]), train(expected, steps)
    saved = {key: value.clone() for key, value in tables.state_dict().items()}
    shutil.copytree(live, kept)
    tables = make(kept, file_buffer_bytes=AMPLE)
    tables.load_state_dict(saved)
    train(tables, steps[2:])
    assert_same_bits(contents(tables), contents(expected))


def test_a_copy_over_the_open_file_replaces_what_is_held(tmp_path):
    tables, steps = one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE), batches(4, [5000], 5)
    train(tables, steps[:2])
    saved, data = copy.deepcopy(tables.state_dict()), (tmp_path / "t").read_bytes()
    train(tables, batches(2, [5000], 50))
    (tmp_path / "t").write_bytes(data)
    tables.load_state_dict(saved)
    train(tables, steps[2:])
    assert_same_bits(contents(tables), contents(trained_in_memory(steps)))


def test_quantizing_sees_what_is_held(tmp_path):
    tables, steps = one(tmp_path / "t", seed=1, file_buffer_bytes=AMPLE), batches(2, [5000], 50)
    train(tables, steps)
    served = fj.quantize(tables, "int8", paths={0: tmp_path / "q"})
    expected = fj.quantize(trained_in_memory(steps), "int8")
    assert_same_bits(steps[0].feed(served), steps[0].feed(expected))


@pytest.mark.parametrize("budget", [-1, 1.5, "1 GiB"])
def test_a_bad_budget_is_refused(tmp_path, budget):
    with raises("file_buffer_bytes must be an integer"):
        one(tmp_path / "t", file_buffer_bytes=budget)
    assert not os.listdir(tmp_path)
