"""The files of keyed tables after a kill, a Ctrl-C or a restart."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import time

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding.keyed import access, in_use
from fbgemm_jit.embedding.store import files, keyed_file, segments
from fbgemm_jit.embedding.store.keyed_file import KeyedFile
from tests.embedding.file_support import at_line, in_child
from tests.embedding.support import assert_same_bits, raises
from tests.keyed.support import DIM, by_key, first_values, held, keyed, see, step, values
from tests.keyed.test_files import SPECS, assert_alike, batch, mixed, train

IN_FILES, KEYED = SPECS[:3], (0, 2)
# Most keys of a batch are new to these, so that their lookups take as long as their updates.
CHURNING = (
    fj.KeyedTable(64, "user", max_rows=9000),
    SPECS[1],
    fj.KeyedTable(21, "item", max_idle_steps=2, padding_idx=0),
)

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def one_thread(set_threads):
    set_threads(1)  # OpenMP's threads do not survive a fork


def assert_is_at_a_step(tables, twin, batch_of):
    """Each key is as at the files' step, or as the next lookup leaves it. `twin` then follows."""
    assert tables.state_dict()["file_steps"].unique().tolist() == [tables.step]
    while twin.step < tables.step:
        twin(*batch_of(int(twin.step))).sin().sum().backward()
    assert twin.step == tables.step and torch.equal(tables.table_values(1), twin.table_values(1))
    before = [by_key(twin, t) for t in KEYED]
    with torch.no_grad():
        twin(*batch_of(int(twin.step)))
    for t, early in zip(KEYED, before, strict=True):
        found, late = by_key(tables, t), by_key(twin, t)
        are_new = ~torch.isin(found["keys"], early["keys"])
        assert torch.isin(
            early["keys"][torch.isin(early["keys"], late["keys"])], found["keys"]
        ).all()
        for chosen, source in ((~are_new, early), (are_new, late)):
            places = torch.searchsorted(source["keys"], found["keys"][chosen])
            assert all(torch.equal(found[n][chosen], source[n][places]) for n in found)
        ours, saved = twin._store.keyed, tables._store.keyed.save(t)
        ours.replace({t: ours.loaded(t, saved, "a file")})  # which checks its free rows


def test_kills_at_random_times(tmp_path, monkeypatch):
    dice, context, seen = (
        random.Random(0),
        multiprocessing.get_context("fork"),
        collections.Counter(),
    )
    steps = [(torch.randint(10**5, (12_000,)), torch.arange(0, 12_001, 2)) for _ in range(7)]
    for ids, _ in steps:
        ids[4000:8000] %= 500
    twin, live, prepare, mend = (
        mixed(None, CHURNING),
        tmp_path / "0",
        KeyedFile._prepare_to_undo,
        KeyedFile._mend,
    )

    def spy_on_undoing(file, ids):
        seen["undone"] += 1
        prepare(file, ids)

    def spy_on_mending(file):
        before = file._words.tolist()
        mend(file)
        seen["mended"] += before != file._words.tolist()

    def train_for_ever(pipe):
        tables = mixed(live, CHURNING)
        for turn in itertools.count():
            began = time.perf_counter()
            tables(*steps[tables.step % 7]).sin().sum().backward()
            if turn == 1:
                pipe.send(time.perf_counter() - began)

    live.mkdir()
    with contextlib.closing(mixed(live, CHURNING)) as tables:  # so that children build nothing
        tables(*steps[0]).sin().sum().backward()
    monkeypatch.setattr(KeyedFile, "_prepare_to_undo", spy_on_undoing)
    monkeypatch.setattr(KeyedFile, "_mend", spy_on_mending)
    while seen["kills"] < 30 or min(seen["undone"], seen["mended"]) < 5:
        assert seen["kills"] < 1000, f"the kills never fall within a kernel: {seen}"
        ours, theirs = context.Pipe()
        child = context.Process(target=train_for_ever, args=(theirs,))
        child.start(), theirs.close()
        time.sleep(dice.uniform(0, min(ours.recv(), 0.03)))
        os.kill(child.pid, dice.choice([signal.SIGKILL, signal.SIGTERM]))
        child.join()
        assert child.exitcode < 0
        seen["kills"] += 1
        if seen["kills"] % 10 == 0:
            live = shutil.copytree(live, tmp_path / str(seen["kills"]))
        with contextlib.closing(mixed(live, CHURNING)) as tables:
            assert_is_at_a_step(tables, twin, lambda number: steps[number % 7])


def small_batch(number):
    return batch(number, 3)


def test_a_kill_at_any_line_of_a_step_that_grows_and_evicts(tmp_path):
    start, words, steps = (
        tmp_path / "start",
        ("file.", "_numbers[", "launch.", "keyed.begin"),
        set(),
    )
    start.mkdir()
    with contextlib.closing(mixed(start, IN_FILES)) as tables:
        train(tables, 3, size=30)
    ids = torch.arange(1000)
    lookup = torch.cat([ids % 200, ids % 500, ids]), torch.arange(0, 3001, 2)

    def die_at(line, folder):
        tables = mixed(folder, IN_FILES)
        work = lambda: tables(*lookup).sin().sum().backward()  # noqa: E731
        has = lambda text: any(word in text for word in words)  # noqa: E731
        at_line(line, lambda: os._exit(9), work, [keyed_file, segments, in_use], has)

    for line in itertools.count():
        folder, twin = shutil.copytree(start, tmp_path / str(line)), mixed(None, IN_FILES)
        status = in_child(lambda line=line, folder=folder: die_at(line, folder))
        train(twin, 3, size=30)
        with contextlib.closing(mixed(folder, IN_FILES)) as tables:
            steps.add((int(tables.step), status))
            if tables.step == 4:  # then its idle keys are gone too, in the same order
                twin(*lookup).sin().sum().backward()
                assert_alike(tables, twin)
            assert_is_at_a_step(tables, twin, lambda _: lookup)
        if status != 9:
            break
    assert steps == {(3, 9), (4, 9), (4, 0)}
    assert (folder / "item").stat().st_size > (start / "item").stat().st_size


def test_update_rows_is_undone_by_a_kill(tmp_path):
    path, keys, outcomes = tmp_path / "user", torch.tensor([1, 2]), []
    with contextlib.closing(keyed("cpu", path=path)) as tables:
        step(tables, keys)
        old = values(tables, keys)

    def die_at(line):
        tables = keyed("cpu", path=path)
        write = lambda: tables.update_rows(0, keys, torch.ones(2, DIM))  # noqa: E731
        at_line(line, lambda: os._exit(9), write, [access], lambda text: "for chunk" in text)

    for line in (1, 2):  # once the rows are written, and never
        in_child(lambda line=line: die_at(line))
        with contextlib.closing(keyed("cpu", path=path)) as tables:
            outcomes.append(values(tables, keys))
    assert_same_bits(outcomes, [old, torch.ones(2, DIM)])


def test_a_killed_load_leaves_no_key_with_the_row_of_another(tmp_path):
    source, path, sizes = keyed("cpu"), tmp_path / "user", set()
    see(source, range(100, 300))

    def die_at(line):
        load = lambda: keyed("cpu", path=path).load_state_dict(source.state_dict())  # noqa: E731
        at_line(line, lambda: os._exit(9), load, [keyed_file], lambda text: " fill(" in text)

    for line in range(9):
        with contextlib.closing(keyed("cpu", path=path)) as tables:
            see(tables, range(100))
        in_child(lambda line=line: die_at(line))
        with contextlib.closing(keyed("cpu", path=path)) as tables:
            sizes.add(len(keys := tables.table_keys(0)))
            assert torch.equal(tables.table_values(0), first_values(keys))
    assert sizes == {0, 200}


@pytest.mark.parametrize("action", ["flush", "close", "interrupt"])
def test_a_signal_at_any_line(tmp_path, action):
    """A handler may flush or close the files, or raise KeyboardInterrupt."""
    twin, words = mixed(None, IN_FILES), ("yield", "run(", "keyed.begin", "_settle()", "file.")

    def interrupt():
        raise KeyboardInterrupt

    def work():
        with contextlib.suppress(KeyboardInterrupt):
            try:
                train(tables, 1)
            except fj.InputError as error:
                assert action == "close" and "are closed" in str(error)

    for line in itertools.count():
        tables = mixed(tmp_path, IN_FILES)
        handler = getattr(tables, action, interrupt)
        has = lambda text: any(word in text for word in words)  # noqa: E731
        was_called = at_line(line, handler, work, [files, in_use, segments], has)
        tables.close()
        with contextlib.closing(mixed(tmp_path, IN_FILES)) as tables:
            assert_is_at_a_step(tables, twin, small_batch)
        if not was_called:
            break
    assert line > 8


@pytest.mark.parametrize("lost", ["growth", "keys", "end"])
def test_lost_pages_can_be_accepted(tmp_path, monkeypatch, lost):
    path, tables = tmp_path / "copy", keyed("cpu", path=tmp_path / "user")
    step(tables, range(1, 41), range(41, 9001))
    shutil.copy(tmp_path / "user", path)
    with open(path, "r+b") as file:
        if lost == "end":
            file.truncate(1 << 19)
        else:
            start = tables._store.files.keyed[0].file.start_of(lost)
            os.pwrite(file.fileno(), bytes(4096), start)
    monkeypatch.setattr("fbgemm_jit.embedding.store.progress.this_boot", lambda: b"1" * 16)
    with raises("may have lost pages"):
        keyed("cpu", path=path)
    specs = [fj.KeyedTable(DIM, "user", path=path)]
    torn = fj.TableBatchedEmbedding(
        specs, fj.optim.Adagrad(), pooling="none", accept_torn_files=True
    )
    kept = sorted(held(torn) - {0})
    assert kept == [*(range(513, 9001) if lost == "keys" else range(1, 65))]
    assert torch.equal(values(torn, kept), values(tables, kept))
    see(torn, range(9001))
    torn.close()
    assert len(held(keyed("cpu", path=path))) == 9001
