"""Which files a module and its checkpoints take for their own."""

import contextlib
import copy
import os
import pickle
import shutil

import pytest
import torch

import fbgemm_jit as fj
from tests.embedding.file_support import batches, digest, one
from tests.embedding.support import ADAGRAD, assert_same_bits, raises, train, unchanged
from tests.embedding.test_placement import contents

STEPS = batches(3, [5000, 5000], 20)


def alike(*paths, names=(None,) * 3, seed=1, **options):
    tables = [fj.Table(5000, 3, name, path=p) for p, name in zip(paths, names, strict=False)]
    return fj.TableBatchedEmbedding(tables, ADAGRAD, seed=seed, **options)


def run(*paths, steps=STEPS, **options):
    """Trains and closes these files, and gives the checkpoint."""
    with contextlib.closing(alike(*paths, **options)) as tables:
        train(tables, steps)
        return copy.deepcopy(tables.state_dict())


def assert_refused(tables, saved, path):
    with unchanged(tables), raises("this was saved with", str(path)):
        tables.load_state_dict(saved)
    with raises("this was saved with", str(path)):
        torch.nn.Sequential(tables).load_state_dict({f"0.{k}": v for k, v in saved.items()}, False)


@pytest.mark.parametrize("seed", [1, 2])
def test_another_run_at_the_same_step(tmp_path, seed):
    saved = run(tmp_path / "a", tmp_path / "b")
    run(tmp_path / "c", tmp_path / "d", steps=STEPS[::-1], seed=seed)
    tables = alike(tmp_path / "c", tmp_path / "d")
    assert_refused(tables, saved, tmp_path / "c")
    del saved["file_identities"]
    tables.load_state_dict(saved)


@pytest.mark.parametrize("steps", [0, 2])
def test_files_that_have_moved_on_must_still_be_its_own(tmp_path, steps):
    saved = run(tmp_path / "a", tmp_path / "b")
    run(tmp_path / "a", tmp_path / "b"), run(tmp_path / "c", tmp_path / "d", steps=STEPS[:steps])
    with raises("another file than"):
        alike(tmp_path / "c", tmp_path / "d").load_state_dict(saved)
    del saved["file_steps"]
    assert_refused(alike(tmp_path / "c", tmp_path / "d"), saved, tmp_path / "c")
    assert_refused(alike(tmp_path / "b", tmp_path / "a"), saved, tmp_path / "b")
    alike(tmp_path / "a", tmp_path / "b").load_state_dict(saved)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_copy_from_before_the_files_met_is_refused(tmp_path, steps):
    run(tmp_path / "a", steps=batches(steps, [5000], 9))
    old = (tmp_path / "a").read_bytes()
    run(tmp_path / "a", tmp_path / "b")
    (tmp_path / "a").write_bytes(old)
    with raises("different moments"):
        alike(tmp_path / "a", tmp_path / "b")


def test_files_that_were_loaded_or_trained_apart_open_together(tmp_path):
    paths, rows = [tmp_path / name for name in "abc"], torch.ones(5000, 3)
    with contextlib.closing(alike(*paths)) as tables:
        train(tables, batches(2, [5000] * 3, 9))
        tables.warm_start({"0": rows, "1": rows}), tables.warm_start({"0": rows})
    run(paths[0], steps=batches(1, [5000], 9))
    assert alike(*paths).state_dict()["file_steps"].tolist() == [3, 2, 2]


def test_runs_that_went_on_from_one_copy(tmp_path):
    run(tmp_path / "a", tmp_path / "b")
    shutil.copy(tmp_path / "a", tmp_path / "c"), shutil.copy(tmp_path / "b", tmp_path / "d")
    saved = run(tmp_path / "a", tmp_path / "b")
    run(tmp_path / "c", tmp_path / "d", steps=STEPS[::-1])
    assert_refused(alike(tmp_path / "c", tmp_path / "d"), saved, tmp_path / "c")


@pytest.mark.parametrize("are_made_apart", [False, True])
def test_swapped_paths(tmp_path, are_made_apart):
    for name in "ab" * are_made_apart:
        alike(tmp_path / name).close()
    saved = run(tmp_path / "a", tmp_path / "b")
    assert_refused(alike(tmp_path / "b", tmp_path / "a"), saved, tmp_path / "b")


def test_named_tables_refuse_swapped_paths_with_no_checkpoint(tmp_path):
    run(tmp_path / "a", tmp_path / "b", names=("user", "item"))
    with raises(str(tmp_path / "b"), "file of table 'item'"):
        alike(tmp_path / "b", tmp_path / "a", names=("user", "item"))
    assert alike(tmp_path / "b", tmp_path / "a", names=("item", "renamed")).step == 3


@pytest.mark.parametrize("how", ["trained", "written", "drawn"])
def test_absent_files(tmp_path, how):
    tables = alike(tmp_path / "a", tmp_path / "b", seed=7 if how == "drawn" else 1)
    if how == "trained":
        train(tables, STEPS)
    elif how == "written":
        tables.table_weights(0).fill_(1)
    assert_refused(alike(tmp_path / "c", tmp_path / "d"), tables.state_dict(), tmp_path / "c")


def test_a_checkpoint_outlasts_reads_copies_and_moves(tmp_path):
    tables = alike(tmp_path / "a", tmp_path / "b")
    for steps in ([], STEPS):
        train(tables, steps)
        saved = copy.deepcopy(tables.state_dict())
        expected = copy.deepcopy(contents(tables))
        tables.load_state_dict(saved), tables.load_state_dict(saved)
    tables.close()
    shutil.copy(tmp_path / "a", tmp_path / "c"), os.rename(tmp_path / "b", tmp_path / "d")
    tables = alike(tmp_path / "c", tmp_path / "d", seed=None)
    tables.load_state_dict(saved)
    assert_same_bits(contents(tables), expected)


def test_a_pickle_refuses_another_runs_file(tmp_path):
    with contextlib.closing(alike(tmp_path / "a", tmp_path / "b")) as tables:
        train(tables, STEPS)
        pickled = pickle.dumps(tables)
    os.remove(tmp_path / "a"), os.remove(tmp_path / "b")
    run(tmp_path / "a", tmp_path / "b", steps=STEPS[::-1])
    with raises("another file than", str(tmp_path / "a")):
        pickle.loads(pickled)


@pytest.mark.parametrize("lost", "ab")
@pytest.mark.parametrize("how", ["trained", "written", "added", "warm"])
def test_a_lost_file_is_not_made_anew(tmp_path, lost, how):
    if how == "added":
        run(tmp_path / "a", steps=batches(1, [5000], 9))
    with contextlib.closing(alike(tmp_path / "a", tmp_path / "b")) as tables:
        train(tables, STEPS) if how in ("trained", "warm") else tables.table_weights(1).fill_(1)
        if how == "warm":
            tables.warm_start({"0": torch.ones(5000, 3)})
    os.remove(tmp_path / lost)
    (kept,) = tmp_path.iterdir()
    before = digest(kept)
    with raises(f"there is no {str(tmp_path / lost)!r}", str(kept), "accept_torn_files"):
        alike(tmp_path / "a", tmp_path / "b")
    assert [*tmp_path.iterdir()] == [kept] and digest(kept) == before
    alike(tmp_path / "a", tmp_path / "b", accept_torn_files=True).close()
    train(alike(tmp_path / "a", tmp_path / "b"), STEPS)


@pytest.mark.parametrize("order", ["abc", "cab"])
def test_a_new_table_may_join_trained_ones(tmp_path, order):
    run(tmp_path / "a", tmp_path / "b")
    with contextlib.closing(alike(tmp_path / "a")) as part:
        expected = part.table_values(0)
    paths = [tmp_path / name for name in order]
    with contextlib.closing(alike(*paths)) as tables:
        assert_same_bits(tables.table_values(order.index("a")), expected)
        tables.table_weights(order.index("c")).zero_()
    assert run(*paths, steps=batches(1, [5000] * 3, 9))["file_steps"].tolist() == [4] * 3


def test_tables_of_different_runs_may_be_put_together(tmp_path):
    run(tmp_path / "a", tmp_path / "b"), run(tmp_path / "c", tmp_path / "d", steps=STEPS[:1])
    assert run(tmp_path / "a", tmp_path / "d")["file_steps"].tolist() == [6, 6]


def put_a_copy_in_its_place(path):
    os.rename(path, path.with_name("aside"))
    shutil.copy(path.with_name("aside"), path)


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path, _: put_a_copy_in_its_place(path), "was replaced while open"),
        (lambda path, _: os.truncate(path, 0), "truncated or overwritten"),
        (lambda path, _: os.truncate(path, 140_000), "truncated or overwritten"),
        (lambda path, old: path.write_bytes(old), "truncated or overwritten"),
    ],
    ids=["replaced", "emptied", "cut", "overwritten"],
)
def test_flush_and_close_tell_when_the_rows_are_not_kept(tmp_path, harm, words, budget):
    tables, twin = (
        alike(tmp_path / "a", tmp_path / "b", file_buffer_bytes=budget),
        alike(None, None),
    )
    train(tables, STEPS[:2]), train(twin, STEPS), tables.state_dict()
    old = (tmp_path / "a").read_bytes()
    train(tables, STEPS[2:])
    harm(tmp_path / "a", old)
    before = digest(tmp_path / "a")
    for attempt in (tables.flush, tables.close):
        with raises(str(tmp_path / "a"), words):
            attempt()
    tables.close()
    assert digest(tmp_path / "a") == before
    assert_same_bits(one(tmp_path / "b").table_values(0), twin.table_values(1))
    if (tmp_path / "aside").exists():
        assert_same_bits(one(tmp_path / "aside").table_values(0), twin.table_values(0))


def test_an_update_refuses_a_file_that_was_overwritten(tmp_path):
    tables = alike(tmp_path / "a", tmp_path / "b")
    old = (tmp_path / "a").read_bytes()
    train(tables, STEPS)
    (tmp_path / "a").write_bytes(old)
    with raises("truncated or overwritten"):
        train(tables, STEPS)
    assert (tmp_path / "a").read_bytes() == old


def test_a_served_module_refuses_the_checkpoint_of_other_rows(tmp_path):
    def serve(name):
        spec = fj.QuantizedTable(5000, 3, format="int8", path=tmp_path / name)
        return fj.QuantizedTableBatchedEmbedding([spec])

    trained = one(None, seed=1)
    saved = fj.quantize(trained, "int8", paths={0: tmp_path / "a"}).state_dict()
    fj.quantize(trained, "int8", paths={0: tmp_path / "same"})
    trained.table_weights(0)[4321] += 1
    fj.quantize(trained, "int8", paths={0: tmp_path / "other"})
    os.rename(tmp_path / "a", tmp_path / "moved")
    serve("moved").load_state_dict(saved), serve("same").load_state_dict(saved)
    assert_refused(serve("other"), saved, tmp_path / "other")
    del saved["file_identities"]
    serve("other").load_state_dict(saved)
