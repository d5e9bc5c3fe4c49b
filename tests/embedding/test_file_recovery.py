"""Trained files after a kill, a Ctrl-C or a restart."""

import contextlib
import gc
import gzip
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding.store import commits, progress
from fbgemm_jit.embedding.store.journal import Journal
from fbgemm_jit.embedding.store.table_file import PROGRESS_AT
from tests.batches import random_batch
from tests.embedding.file_support import FIXTURE, at_line, batches, digest, in_child, make, one
from tests.embedding.support import ADAGRAD, assert_same_bits, raises, train

AMPLE = 1 << 30
# The second is small enough to be summed with no sort, and the last gets few ids.
SHAPES = (30_000, 21), (50, 21), (20_000, 3), (1000, 3)
ADAM = {
    "optimizer": fj.optim.PartialRowwiseAdam(lr=0.1),
    "dtype": torch.float16,
    "pooling": "mean",
}
BYTES = {"optimizer": fj.optim.RowwiseAdagrad(lr=0.1), "dtype": torch.uint8}


def several(folder, shapes=SHAPES, optimizer=ADAGRAD, **options):
    tables = [fj.Table(*shape, path=folder and folder / str(t)) for t, shape in enumerate(shapes)]
    return fj.TableBatchedEmbedding(tables, optimizer, seed=1, **options)


def bits(tables):
    """Every row and state. It takes no view, which would fill the files in."""
    store = tables._store
    return [
        store.read(tables, key, t, torch.arange(table.rows)).view(torch.uint8)
        for t, table in enumerate(tables.tables)
        for key in store.layout(tables.weights.dtype).parts
    ]


def assert_is_at_its_step(tables, twin, steps):
    """Trains `twin` up to the tables' step, and compares them."""
    assert tables.step >= twin.step
    assert tables.state_dict()["file_steps"].unique().tolist() == [tables.step]
    while twin.step < tables.step:
        train(twin, [steps[twin.step % len(steps)]])
    assert all(map(torch.equal, bits(tables), bits(twin)))


@pytest.mark.parametrize(
    ("options", "budget", "threads"),
    [({}, 0, 1), (ADAM, 0, 2), (BYTES, 0, 1), ({}, AMPLE, 1), (ADAM, 1 << 20, 1)],
    ids=["adagrad", "adam", "uint8", "buffered", "overflowing"],
)
def test_kills_at_random_times(tmp_path, monkeypatch, set_threads, options, budget, threads):
    set_threads(1)
    dice, rows, context = (
        random.Random(0),
        [n for n, _ in SHAPES],
        multiprocessing.get_context("fork"),
    )
    steps = [random_batch(rows, [n, n, n, 1]) for n in (4000, 30, 4000, 2500, 5)]
    twin, live, undone, saved_rows = (
        several(None, **options),
        tmp_path / "live",
        [],
        Journal.saved_rows,
    )

    def spy(*arguments):
        for ids, parts in saved_rows(*arguments):
            undone.extend([kills][: len(ids)])
            yield ids, parts

    def train_for_ever(pipe):
        torch.set_num_threads(threads)
        tables = several(live, **options, file_buffer_bytes=budget)
        for turn in itertools.count():
            began = time.perf_counter()
            train(tables, [steps[tables.step % len(steps)]])
            if budget == AMPLE:
                tables.state_dict()
            if not turn:
                pipe.send(time.perf_counter() - began)

    live.mkdir()
    with contextlib.closing(several(live, **options)) as tables:  # so that children build nothing
        train(tables, steps)
    monkeypatch.setattr(Journal, "saved_rows", spy)
    kills = 0
    # On a busy machine, two threads spend nearly all their time waiting for each other.
    least_kills, least_undone = (50, 5) if threads == 1 else (12, 0)
    while kills < least_kills or len(set(undone)) < least_undone:
        assert kills < 1000, "the kills never fall within an update"
        ours, theirs = context.Pipe()
        child = context.Process(target=train_for_ever, args=(theirs,))
        child.start(), theirs.close()
        time.sleep(dice.uniform(0, min(ours.recv(), 0.03 if threads == 1 else 0.3)))
        os.kill(child.pid, dice.choice([signal.SIGKILL, signal.SIGTERM]))
        child.join()
        assert child.exitcode < 0
        if (kills := kills + 1) % 5 == 0:
            live = shutil.copytree(live, tmp_path / str(kills))
        with contextlib.closing(several(live, **options)) as tables:
            assert_is_at_its_step(tables, twin, steps)


SMALL = (500, 3), (40, 21), (777, 21)


@pytest.mark.parametrize("budget", [0, AMPLE])
def test_a_kill_at_any_line(tmp_path, set_threads, budget):
    set_threads(1)
    twin, steps, advanced = several(None, SMALL), batches(3, [500, 40, 777], 8), set()
    with contextlib.closing(several(tmp_path, SMALL)) as tables:
        train(tables, steps)

    def die_at(line):
        tables = several(tmp_path, SMALL, file_buffer_bytes=budget)
        step = lambda: (train(tables, [steps[tables.step % 3]]), tables.flush())  # noqa: E731
        at_line(line, lambda: os._exit(9), step, [progress], lambda text: "self._file." in text)

    for line in itertools.count():
        before, status = max(int(twin.step), 3), in_child(lambda line=line: die_at(line))
        with contextlib.closing(several(tmp_path, SMALL)) as tables:
            assert_is_at_its_step(tables, twin, steps)
        advanced.add(int(twin.step) - before)
        if status != 9:
            break
    assert status == 0 and advanced == {0, 1}


def test_a_kill_while_an_update_is_undone(tmp_path, set_threads):
    set_threads(1)
    twin, steps = several(None, SMALL), batches(2, [500, 40, 777], 8)

    def die_before_the_commit():
        tables = several(tmp_path, SMALL)
        train(tables, steps[:1])
        commits.Committer.finish = lambda self, has_room=False: self._publishing and os._exit(9)
        train(tables, steps[1:])

    def die_after_one_file():
        Journal.clear = lambda _: os._exit(9)
        several(tmp_path, SMALL)

    assert in_child(die_before_the_commit) == in_child(die_after_one_file) == 9
    tables = several(tmp_path, SMALL)
    assert tables.step == 1
    assert_is_at_its_step(tables, twin, steps)


def _is_interruptible(line):
    """A tracer also stops just before a `with` block's exit, where no signal's handler runs."""
    return not line.lstrip().startswith("with ")


@pytest.mark.parametrize("budget", [0, AMPLE])
def test_ctrl_c_at_any_line(tmp_path, budget):
    twin, steps = several(None, SMALL), batches(3, [500, 40, 777], 8)
    tables = several(tmp_path, SMALL, file_buffer_bytes=budget)
    train(tables, steps)

    def interrupt():
        raise KeyboardInterrupt

    def step():
        train(tables, [steps[tables.step % 3]])
        tables.state_dict()

    for line in itertools.count():
        try:
            at_line(line, interrupt, step, has=_is_interruptible)
            break
        except KeyboardInterrupt:
            assert_is_at_its_step(tables, twin, steps)
    tables.close()
    assert line > 30
    assert_is_at_its_step(several(tmp_path, SMALL), twin, steps)


def test_a_signal_handler_may_close_the_files_and_exit(tmp_path, restart):
    twin, steps = several(None, SMALL), batches(3, [500, 40, 777], 8)
    for line in range(0, 10**6, 3):
        tables = several(tmp_path, SMALL)
        train(tables, [steps[tables.step % 3]])
        try:
            step = lambda t=tables: train(t, [steps[t.step % 3]])  # noqa: E731
            at_line(line, lambda t=tables: sys.exit(t.close()), step, has=_is_interruptible)
            break
        except SystemExit:
            restart()
            with contextlib.closing(several(tmp_path, SMALL)) as reopened:
                assert reopened.step == tables.step
                assert_is_at_its_step(reopened, twin, steps)
    assert line > 30


def test_a_write_back_that_failed_is_undone_after_more_steps(tmp_path, monkeypatch, set_threads):
    set_threads(1)
    steps = batches(4, [500, 40, 777], 40)

    def fail_twice_and_die():
        tables = several(tmp_path, SMALL, file_buffer_bytes=AMPLE)
        train(tables, steps[:2]), tables.flush()
        commits.Committer.commit = lambda *_: 1 / 0
        for batch in steps[2:]:
            train(tables, [batch])
            with pytest.raises(ZeroDivisionError):
                tables.flush()
        os._exit(9)

    assert in_child(fail_twice_and_die) == 9
    tables = several(tmp_path, SMALL)
    assert tables.step == 2
    assert_is_at_its_step(tables, several(None, SMALL), steps)


@pytest.mark.parametrize("budget", [0, AMPLE])
@pytest.mark.parametrize("lookups", [3, 40])
def test_a_step_of_many_lookups_reaches_the_files(tmp_path, budget, lookups):
    """Such a step has its features several times, or only its tables."""
    shapes, features = ((60_000, 3), (7777, 21)), [1, 0, 1]
    pair = [
        several(f, shapes, features=features, file_buffer_bytes=budget) for f in (tmp_path, None)
    ]
    steps = batches(lookups, [7777, 60_000, 7777], 5)
    for tables in pair:
        optimizer = torch.optim.SGD(tables.parameters())
        train(tables, steps)
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()
    pair[0].close()
    assert all(map(torch.equal, bits(several(tmp_path, shapes)), bits(pair[1])))


@pytest.fixture
def restart(monkeypatch):
    def change_the_boot():
        boot = os.urandom(16)
        monkeypatch.setattr(progress, "this_boot", lambda: boot)

    return change_the_boot


CHANGES = {
    "update": lambda tables: train(tables, batches(1, [5000], 9)),
    "view": lambda tables: tables.table_weights(0).zero_(),
    "load": lambda tables: tables.load_state_dict(one(None).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_after_a_restart_unflushed_changes_need_consent(tmp_path, set_threads, restart, change):
    set_threads(1)

    def change_and_die():
        tables = one(tmp_path / "t")
        train(tables, batches(2, [5000], 9)), tables.flush()
        torch.save(tables.state_dict(), tmp_path / "saved")
        change(tables)
        os._exit(9)

    assert in_child(change_and_die) == 9
    restart()
    before = digest(tmp_path / "t")
    with raises(str(tmp_path / "t"), "may have lost pages", "accept_torn_files=True"):
        one(tmp_path / "t")
    assert digest(tmp_path / "t") == before
    tables = one(tmp_path / "t", accept_torn_files=True)
    with raises("this was saved with"):
        tables.load_state_dict(torch.load(tmp_path / "saved"))
    train(tables, batches(1, [5000], 9)), tables.close()
    restart()
    assert one(tmp_path / "t").step == tables.step


@pytest.mark.parametrize("budget", [0, AMPLE])
@pytest.mark.parametrize("ending", ["flush", "close", "drop", "return"])
def test_a_file_that_was_flushed_or_left_in_order_opens_after_a_restart(
    tmp_path, set_threads, restart, ending, budget
):
    set_threads(1)
    steps, kept = batches(2, [5000], 9), []

    def train_and_end():
        kept.append(one(tmp_path / "t", seed=1, file_buffer_bytes=budget))
        train(kept[0], steps)
        if ending == "drop":
            kept.clear(), gc.collect()
        elif ending == "flush":
            kept[0].flush()
            with torch.no_grad():
                batches(1, [5000], 99)[0].feed(kept[0])
        elif ending == "close":
            kept[0].close()
        if ending != "return":
            os._exit(0)

    assert in_child(train_and_end) == 0
    restart()
    tables = one(tmp_path / "t")
    assert tables.step == 2
    assert_is_at_its_step(tables, one(None, seed=1), steps)


def test_a_view_that_outlasts_a_flush_counts_as_a_change(tmp_path, restart):
    tables = one(tmp_path / "t")
    view = tables.table_weights(0)
    tables.flush(), view.zero_()
    shutil.copy(tmp_path / "t", tmp_path / "kept")
    del view
    tables.flush()
    shutil.copy(tmp_path / "t", tmp_path / "dropped")
    restart()
    with raises("may have lost pages"):
        one(tmp_path / "kept")
    assert not one(tmp_path / "dropped").table_values(0).any()


def test_copies_from_different_moments_need_consent(tmp_path):
    tables = make(tmp_path)
    train(tables, batches(2, bags=5)), tables.flush()
    old = (tmp_path / "user").read_bytes()
    train(tables, batches(1, bags=5)), tables.close()
    (tmp_path / "user").write_bytes(old)
    with raises("at step", "at step", "different moments", "accept_torn_files=True"):
        make(tmp_path)
    make(tmp_path, accept_torn_files=True).close()
    assert make(tmp_path).state_dict()["file_steps"].tolist() == [3, 3]


def test_no_flipped_bit_of_the_header_changes_the_step(tmp_path):
    path = tmp_path / "t"
    with contextlib.closing(one(path)) as tables:
        train(tables, batches(3, [5000], 9))
    data, refused = path.read_bytes(), 0
    for at in [*range(32), *range(PROGRESS_AT, PROGRESS_AT + 332)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            with contextlib.closing(one(path)) as tables:
                assert tables.step == 3
        except fj.InputError as error:
            refused += str(path) in str(error)
    assert refused >= 20 + 1 + 76
    path.write_bytes(data[:8] + b"\1" + data[9:])
    with raises("damaged"):
        one(path)


def test_version_1_is_upgraded_by_its_first_change(tmp_path, set_threads):
    set_threads(1)
    path, (batch,) = tmp_path / "t", batches(1, [5000], 50)
    path.write_bytes(data := gzip.decompress(FIXTURE.read_bytes()))
    with contextlib.closing(one(path)) as tables:
        expected, _ = bits(tables), batch.feed(tables)
    assert path.read_bytes() == data

    def die_before_the_commit():
        commits.Committer.commit = lambda *_: os._exit(9)
        train(one(path), [batch])

    assert in_child(die_before_the_commit) == 9
    tables = one(path)
    assert path.read_bytes()[8] == 2 and tables.step == 1
    assert_same_bits(bits(tables), expected)
    train(tables, [batch]), tables.close()
    assert one(path).step == 2
