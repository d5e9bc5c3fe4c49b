"""Trained tables in files: lookups, updates, views and checkpoints."""

import copy
import gzip
import mmap
import os
import pickle
import shutil
import signal
import struct
import sys
import threading
from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.runtime import mapping
from tests.embedding.file_support import (
    FIXTURE,
    ROWS,
    batches,
    digest,
    in_child,
    make,
    one,
)
from tests.embedding.support import ADAGRAD, assert_same_bits, raises, train
from tests.embedding.test_placement import contents


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (ADAGRAD, {}),
        (fj.optim.PartialRowwiseAdam(lr=0.1), {"dtype": torch.float16, "pooling": "mean"}),
        (fj.optim.RowwiseAdagrad(lr=0.1), {"dtype": torch.uint8}),
    ],
)
def test_a_file_gives_the_bits_of_memory(tmp_path, optimizer, options):
    features = [2, 0, 1, 0]
    pair = [make(folder, optimizer, features=features, **options) for folder in (tmp_path, None)]
    rows = [ROWS[table] for table in features]
    steps = batches(3, rows) + batches(2, rows, [3, 1, 0, 2]) + batches(1, rows, 0)
    for batch in steps:
        assert_same_bits(*(batch.feed(tables) for tables in pair))
        for tables in pair:
            train(tables, [batch])
    assert_same_bits(*map(contents, pair))


def test_reopening_resumes_bit_for_bit(tmp_path):
    options = {
        "optimizer": fj.optim.PartialRowwiseAdam(lr=0.1),
        "dtype": torch.float16,
        "pooling": "mean",
    }
    steps, tables = batches(4, [5000]), one(tmp_path / "t", seed=9, **options)
    train(tables, steps[:2])
    del tables
    tables, expected = one(tmp_path / "t", **options), one(None, seed=9, **options)
    train(tables, steps[2:]), train(expected, steps)
    assert_same_bits(contents(tables), contents(expected))


def test_64_gibibytes_cost_what_is_touched(tmp_path):
    tables = one(tmp_path / "t", 2**28, 64, fj.optim.RowwiseAdagrad(lr=0.1))
    ids = torch.cat([torch.randint(2**28, (998,)), torch.tensor([0, 2**28 - 1])])
    first = tables.table_values(0, ids) * 2**14
    assert first.abs().max() <= 1 and abs(first.mean()) < 0.01 and abs(3 * first.var() - 1) < 0.02
    assert torch.corrcoef(first.T).fill_diagonal_(0).abs().max() < 0.16
    tables(ids, lengths=torch.ones_like(ids)).sum().backward()
    torch.testing.assert_close(tables.table_values(0, ids), first / 2**14 - 0.1)
    tables.flush()
    saved = tables.state_dict()
    assert sum(tensor.nbytes for tensor in saved.values()) < 1000 and repr(tables)
    status = os.stat(tmp_path / "t")
    assert status.st_size > 64 << 30 and status.st_blocks * 512 < 40 << 20


def test_first_rows_are_splitmix64():
    def scramble(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> shift) * factor % 2**64
        return x

    key, row = scramble(scramble(2**62 + 5) + 2), 776
    words = [scramble((key + (row * 11 + i + 1) * 0x9E3779B97F4A7C15) % 2**64) for i in range(11)]
    halves = torch.tensor(struct.unpack("<22i", struct.pack("<11Q", *words)))
    expected = halves[:21].float() * (777**-0.5 / 2**31)
    assert_same_bits(make(None, seed=2**62 + 5).table_values(2)[row], expected)


def test_prefetch_asks_for_the_pages_of_filled_rows(tmp_path, monkeypatch):
    tables, asked = one(tmp_path / "t", seed=1), []
    monkeypatch.setattr(mapping, "advise", lambda *call: asked.append(call))
    ids, lengths = torch.tensor([300, 4999, 7, 8]), torch.tensor([4])
    tables(ids, lengths=lengths).backward(torch.zeros(1, 3))
    tables.prefetch(torch.cat([ids, torch.tensor([2000])]), lengths=lengths + 1)
    spans = (7, 294), (4999, 1)  # less than a page lies between rows 8 and 300
    assert [call[1:] for call in asked if call[0] == mmap.MADV_WILLNEED] == [
        (start + 12 * row, 12 * count)
        for start in tables._store.files.addresses[0].starts
        for row, count in spans
    ]
    tables.prefetch(torch.tensor([-1, 5000]), torch.tensor([9, -3]))
    assert_same_bits(tables(ids, lengths=lengths), one(None, seed=1)(ids, lengths=lengths))


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
def test_only_an_update_writes(tmp_path, forks, budget, ids):
    features, rows = [2, 0, 1, 0], [777, 5000, 40, 5000]
    pair = [make(f, features=features, file_buffer_bytes=budget) for f in (tmp_path, None)]
    steps, (batch,) = batches(1, rows), batches(1, rows, [40, 0, 3, 9])
    train(pair[0], steps), train(pair[1], steps), pair[0].flush()
    before = [(digest(path), path.stat().st_blocks) for path in tmp_path.iterdir()]
    strided = batch.indices.to(ids).repeat_interleave(2)[::2]

    def read(tables):
        factors = torch.linspace(0, 1, len(strided)).requires_grad_()
        tables.prefetch(strided, batch.offsets, batch_sizes=batch.batch_sizes)
        with torch.no_grad():
            found = [tables(strided, batch.offsets, batch_sizes=batch.batch_sizes)]
        output = tables.eval()(strided, batch.offsets, factors, batch_sizes=batch.batch_sizes)
        output.sum().backward()
        some = tables.table_values(0, torch.tensor([4999, 3, 3, 2500], dtype=ids))
        return [*found, output, factors.grad, some, tables.table_values(2)]

    expected = read(pair[1])
    assert_same_bits(read(pair[0]), expected)
    assert in_child(lambda: assert_same_bits(read(pair[0]), expected)) == 0
    assert [(digest(path), path.stat().st_blocks) for path in tmp_path.iterdir()] == before
    assert torch.equal(strided, batch.indices.to(ids))


def test_writes_through_views_last(tmp_path):
    tables = one(tmp_path / "t")
    tables.table_state(0)["sum"].fill_(2)
    tables.table_weights(0).zero_()
    tables.close()
    tables = one(tmp_path / "t")
    assert not batches(1, [5000], 50)[0].feed(tables).any()
    assert (tables.table_state(0)["sum"] == 2).all()


def test_the_gradient_of_weights_notices_a_write_through_a_view(tmp_path):
    tables, ids, offsets = one(tmp_path / "t"), torch.tensor([7]), torch.tensor([0, 1])
    output = tables(ids, offsets, torch.ones(1, requires_grad=True))
    tables.table_weights(0)[7] += 1
    with raises("the tables have changed since"):
        output.sum().backward()


def test_threads_may_fill_at_once(tmp_path):
    pair = [one(path, 200_000, seed=1) for path in (tmp_path / "t", None)]
    steps, outputs = batches(8, [200_000], 30), {}
    threads = [
        threading.Thread(target=lambda i=i: outputs.update({i: steps[i].feed(pair[0])}))
        for i in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same_bits(outputs, {i: batch.feed(pair[1]) for i, batch in enumerate(steps)})
    assert_same_bits(*map(contents, pair))


@pytest.mark.parametrize("flushes", [True, False])
def test_rows_and_state_survive_a_kill(tmp_path, forks, flushes):
    steps, expected = batches(3, [5000]), one(None, seed=1)
    train(expected, steps)

    def train_and_die():
        tables = one(tmp_path / "t", seed=1)
        train(tables, steps)
        if flushes:
            tables.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(train_and_die) == -signal.SIGKILL
    tables = one(tmp_path / "t")
    assert tables.step == 3
    assert_same_bits(contents(tables), contents(expected))


def test_a_checkpoint_is_the_files_and_a_state_dict(tmp_path):
    live, kept = tmp_path / "live", tmp_path / "kept"
    live.mkdir()
    tables, expected, steps = make(live), make(None), batches(4)
    train(tables, steps[:2]), train(expected, steps)
    tables.flush()
    shutil.copytree(live, kept)
    saved = copy.deepcopy(tables.state_dict())
    train(tables, batches(1))
    with raises("at step 2", "is at step 3"):
        tables.load_state_dict(saved)
    tables.load_state_dict({key: value for key, value in saved.items() if key != "file_steps"})
    with raises("no rows of table 0"):
        make(None).load_state_dict(saved)
    tables = make(kept, seed=None)
    tables.load_state_dict(saved)
    train(tables, steps[2:])
    assert_same_bits(contents(tables), contents(expected))


def test_an_ordinary_checkpoint_loads_into_files(tmp_path):
    source, tables = make(None, seed=5), make(tmp_path)
    train(source, batches(2))
    tables.load_state_dict(source.state_dict())
    assert_same_bits(contents(tables), contents(source))
    tables.close()
    assert make(tmp_path).step == 2


def test_a_pickle_reopens_its_files(tmp_path):
    tables = make(tmp_path)
    train(tables, batches(2))
    expected, pickled = copy.deepcopy(contents(tables)), pickle.dumps(tables)
    with raises("already has a writer"):
        copy.deepcopy(tables)
    tables.close()
    tables = pickle.loads(pickled)
    assert_same_bits(contents(tables), expected)
    train(tables, batches(1))
    tables.close()
    with raises("is at step 3"):
        pickle.loads(pickled)
    os.remove(tmp_path / "user")
    with pytest.raises(FileNotFoundError):
        pickle.loads(pickled)


def test_compiled(tmp_path):
    tables, expected, steps = make(tmp_path), make(None), batches(3)
    compiled = torch.compile(tables, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in steps:
        compiled(batch.indices, batch.offsets).sin().sum().backward()
    train(expected, steps)
    assert_same_bits(contents(tables), contents(expected))


def test_bad_ids(tmp_path):
    ids, lengths = torch.tensor([4000, -1, 5000, 2**40]), torch.tensor([4])
    with raises("indices[1] is -1"):
        one(tmp_path / "a")(ids, lengths=lengths)
    pair = [one(path, bad_ids="skip", seed=1) for path in (tmp_path / "b", None)]
    assert_same_bits(*(tables(ids, lengths=lengths) for tables in pair))


def test_version_1_still_opens(tmp_path):
    """It was trained on ids 3 and 4999 for one step, with a gradient of ones."""
    (tmp_path / "t").write_bytes(gzip.decompress(FIXTURE.read_bytes()))
    tables = one(tmp_path / "t")
    assert (tables.step, tables.seed) == (1, 7)
    expected, ids = one(None, seed=7), torch.tensor([3, 4999])
    expected.table_weights(0)[ids] -= 0.25
    expected.table_state(0)["sum"][ids] = 1
    assert_same_bits(contents(tables), contents(expected))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_a_closed_file_is_no_longer_mapped(tmp_path, budget):
    tables = one(tmp_path / "t", file_buffer_bytes=budget)
    train(tables, batches(2, [5000], 5))
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    tables.close()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_view_sent_to_a_process_leaves_the_table_in_its_file(tmp_path):
    tables, expected, steps = make(tmp_path), make(None), batches(2)
    tables.table_weights(0).share_memory_()  # as a queue does
    train(tables, steps), train(expected, steps)
    tables.close()
    assert_same_bits(contents(make(tmp_path))[0], contents(expected)[0])


def test_a_copy_may_be_written_over_an_open_file(tmp_path):
    tables = one(tmp_path / "t", seed=1)
    saved, data = copy.deepcopy(tables.state_dict()), (tmp_path / "t").read_bytes()
    (batch,) = batches(1, [5000], 200)
    train(tables, [batch])
    (tmp_path / "t").write_bytes(data)
    tables.load_state_dict(saved)
    assert_same_bits(batch.feed(tables), batch.feed(one(None, seed=1)))


@pytest.mark.parametrize("reopens", [False, True])
def test_a_file_that_was_read_stays_sparse(tmp_path, reopens):
    tables = one(tmp_path / "t", 10**7)
    tables.close() if reopens else tables.flush()
    digest(tmp_path / "t")
    tables = one(tmp_path / "t", 10**7) if reopens else tables
    train(tables, batches(10, [10**7]))
    assert os.stat(tmp_path / "t").st_blocks * 512 < 8 << 20
