"""Keys, their first values, growth, and all that an ordinary table can do."""

import subprocess
import sys

import pytest
import torch

import fbgemm_jit as fj
from tests.batches import Batch, random_batch
from tests.embedding.support import (
    ADAGRAD,
    assert_same_bits,
    make,
    raises,
    raises_by_the_end,
    raises_for_contents,
    unchanged,
)
from tests.keyed.support import (
    DIM,
    EXTREMES,
    assert_same_state,
    by_key,
    first_values,
    held,
    ids,
    keyed,
    look_up,
    random_keys,
    see,
    step,
    values,
)
from tests.optim.test_builtins import CASES


def test_any_int64_is_a_key_with_a_row_of_its_own(device):
    tables, keys = keyed(device), [*EXTREMES, *(n << 40 for n in range(2, 300))]
    rows = see(tables, keys)
    assert tables.table_keys("user").tolist() == keys
    assert len(rows.unique(dim=0)) == len(keys)
    step(tables, [-1])
    changed = (values(tables, keys) != rows.cpu()).any(1)
    assert changed.tolist() == [key == -1 for key in keys]


def test_keys_in_any_form_are_the_same_keys(device):
    tables, keys = keyed(device), torch.tensor([-1, 7, -5, 7], device=device)
    with torch.no_grad():
        rows = tables(keys)
        for form in (keys.int(), keys.view(torch.uint64), keys.repeat_interleave(2)[::2]):
            assert_same_bits(tables(form), rows)
            assert_same_bits(tables.table_values(0, form), rows)
        assert tables(keys[:0]).shape == (0, DIM)
    assert held(tables) == {-1, 7, -5}


def test_first_values_depend_only_on_seed_table_and_key(device, set_threads):
    keys, tables = random_keys(9000), keyed(device)
    expected = first_values(keys)
    for threads, part in enumerate(keys.flip(0).split(3000), 1):
        set_threads(threads)
        step(tables, [0])
        see(tables, part)
    assert_same_bits(values(tables, keys), expected)
    assert not (first_values(keys, seed=2) == expected).all(1).any()
    assert not (first_values(keys, position=1) == expected).all(1).any()


@pytest.mark.parametrize("dtype", fj.embedding.store.formats.ROW_DTYPE_NAMES)
def test_first_values_fill_their_range(device, dtype):
    spec = fj.KeyedTable(21, init_range=(1, 3))
    tables = make(device, ADAGRAD, [spec], pooling="none", dtype=dtype)
    tables.update_rows(0, ids(tables, [0]), torch.full((1, 21), 2.0))
    tables.train()(ids(tables, random_keys(500)))
    drawn = tables.table_values(0)[1:].cpu()
    assert 1 <= drawn.min() < 1.01 and 2.99 < drawn.max() <= 3
    assert (drawn.mean(0) - 2).abs().max() < 0.12
    assert (drawn.T.corrcoef() - torch.eye(21)).abs().max() < 0.2
    assert_same_bits(values(tables, [0]), torch.full((1, 21), 2.0))


def test_strings_have_stable_keys():
    digests = "e4a6a0577479b2b4", "d8bb14d833d59559"  # as `b2sum -l 64` prints them
    expected = [int.from_bytes(bytes.fromhex(text), "little", signed=True) for text in digests]
    assert fj.hash_keys(["", "abc"]).tolist() == expected
    assert fj.hash_keys(iter(["é"])).equal(fj.hash_keys(["é".encode()]))
    assert fj.hash_keys([]).dtype is torch.int64
    for bad in ("abc", [1], 3):
        with raises("hash_keys takes"):
            fj.hash_keys(bad)


@pytest.mark.parametrize("how", ["eval", "freeze", "requires_grad_"])
def test_a_table_that_is_not_training_adds_nothing(device, how):
    tables = keyed(device)
    known = see(tables, [3])
    getattr(tables, how)(*{"eval": (), "freeze": (0,), "requires_grad_": (False,)}[how])
    with unchanged(tables):
        assert_same_bits(look_up(tables, [4, 3]).detach(), torch.cat([known * 0, known]))


def test_a_gradient_for_keys_that_eval_kept_out_is_refused(device):
    tables = keyed(device)
    optimizer = torch.optim.SGD(tables.parameters(), 0.1)
    before = see(tables, [3])
    step(tables.eval(), [3])
    optimizer.step()
    assert not values(tables, [3]).equal(before.cpu())
    with raises_by_the_end(tables, "'user'", "eval()", "train()"):
        step(tables, [3, 4])
    optimizer.zero_grad()
    tables.freeze(0)
    step(tables, [3, 4])
    tables.synchronize()
    assert held(tables) == {3}


def test_growth_builds_nothing_and_keeps_every_row(device, backend, monkeypatch):
    tables, count = keyed(device), 3000 if backend == "stand-in" else 300_000
    keys = random_keys(count)
    step(tables, keys[:10])
    early = by_key(tables)
    monkeypatch.setattr(fj.jit.loader, "load", None)
    for part in keys[10:].chunk(7):
        step(tables, part)
    assert tables.table_keys(0).cpu().equal(keys)
    assert_same_bits(values(tables, early["keys"]), early["values"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_growth_holds_one_copy_of_the_rows_and_little_else():
    program = """
import re, torch, fbgemm_jit as fj
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
tables = fj.TableBatchedEmbedding([fj.KeyedTable(257)], fj.optim.SGD(), pooling="none")
with torch.no_grad():
    tables(torch.arange(1000))
    before = peak()
    for keys in torch.arange(400_000).split(1000):
        tables(keys)
        print(peak() - before - 257 * 4 * int(keys[-1]))
"""
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    # The rows move when they pass 32 MiB. A chunk of that, and a huge page for each array.
    assert max(map(int, found.stdout.split())) < 30 << 20


def twins(device, optimizer, features=(2, 0, 1, 2), dims=(3, 7, 21), **options):
    """A module with two keyed tables, and one with the same rows under dense ids."""
    keys = random_keys(11)
    dense = make(
        device, optimizer, [fj.Table(11, dim) for dim in dims], features=features, **options
    )
    specs = [fj.KeyedTable(dims[0]), fj.Table(11, dims[1]), fj.KeyedTable(dims[2])]
    tables = make(device, optimizer, specs, features=features, **options)
    for t in (0, 2):
        tables.update_rows(t, keys, dense.table_values(t))
        fj.embedding.store.encode_rows(tables.table_values(t), dense.table_weights(t))
        tables.update_rows(t, keys, dense.table_values(t))

    def with_keys(batch):
        own = [i if t == 1 else keys[i] for i, t in zip(batch.ids, features, strict=True)]
        return Batch(own, batch.lengths, batch.per_sample_weights)

    return tables, dense, with_keys


def assert_trains_alike(device, optimizer, weighted=False, steps=4, clips=False, **options):
    tables, dense, with_keys = twins(device, optimizer, **options)
    holders = [torch.optim.SGD(each.parameters(), 0.1) for each in (tables, dense) if clips]
    for _ in range(steps):
        batches = [
            random_batch([11] * 4, [3, 5, 0, 2], weighted=weighted) for _ in range(1 + clips)
        ]
        results = []
        for module, convert in ((tables, with_keys), (dense, lambda batch: batch)):
            for batch in map(convert, batches):
                if weighted:
                    batch.per_sample_weights = batch.per_sample_weights.detach().requires_grad_()
                output = batch.feed(module)
                output.float().sin().sum().backward()
            norm = clips and torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            results.append((output, norm, weighted and batch.per_sample_weights.grad))
        assert_same_bits(*results)
        for holder in holders:
            holder.step()
    for t in range(3):
        assert_same_bits(tables.table_values(t), dense.table_values(t))
        assert_same_bits(tables.table_state(t), dense.table_state(t))


@pytest.mark.parametrize("case", {type(c.optimizer): c for c in CASES}.values(), ids=str)
def test_each_optimizer_trains_it_as_an_ordinary_table(device, case):
    assert_trains_alike(device, case.optimizer, steps=6)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "mean", "dtype": torch.float16},
        {"pooling": "max", "dtype": torch.bfloat16},
        {"pooling": "none", "dims": (21,) * 3, "dtype": torch.float8_e4m3fn},
        {"dtype": torch.uint8, "update": "backward"},
        {"weighted": True},
        {"clips": True},
    ],
    ids=str,
)
def test_each_format_pooling_and_way_of_updating(device, options):
    assert_trains_alike(device, ADAGRAD, **options)


def test_features_by_name_with_their_own_pooling_rule_and_padding(device):
    specs = [fj.KeyedTable(3, "item", padding_idx=-1), fj.KeyedTable(21, "user", optimizer=ADAGRAD)]
    features = {
        "user": "user",
        "mean": fj.Feature("item", "mean"),
        "each": fj.Feature("item", "none"),
    }
    tables = make(device, fj.optim.SGD(lr=1), specs, features=features)
    batch = {
        "user": ids(tables, [-1, 2**62]).view(torch.uint64),
        "mean": ids(tables, [[5, -1, 6], [-1, -1, -1]]),
        "each": ids(tables, [[5, -1]]),
    }
    out = tables(batch)
    assert held(tables, "item") == {5, 6} and held(tables, "user") == {-1, 2**62}
    five, six = values(tables, [5, 6])
    torch.testing.assert_close(out["mean"].cpu(), torch.stack([(five + six) / 2, six * 0]))
    assert out["each"].tolist() == [[five.tolist(), [0] * 3]]
    sum(each.sum() for each in out.values()).backward()
    torch.testing.assert_close(values(tables, [5, 6]), torch.stack([five - 1.5, six - 0.5]))
    assert tables.table_state("user")["sum"].tolist() == [[1] * 21] * 2


def test_values_by_key_can_have_a_gradient(device):
    tables = keyed(device, fj.optim.SGD(lr=1))
    rows = see(tables, [8, 9])
    (tables.table_values(0, differentiable=True).sum() + look_up(tables, [9]).sum()).backward()
    torch.testing.assert_close(tables.table_values(0), rows - rows.new_tensor([[1], [2]]))


def test_written_rows_owe_no_decay(device):
    tables = keyed(device, fj.optim.GlobalDecayRowwiseAdagrad(lr=0.5, weight_decay=0.5))
    step(tables, [1], [2], [2], [2])
    assert_same_bits(see(tables, [7]), first_values([7]))
    tables.update_rows(0, ids(tables, [1]), torch.ones(1, DIM))
    torch.testing.assert_close(see(tables, [1]).cpu(), torch.ones(1, DIM))


def test_a_bad_batch_adds_no_key(device):
    tables = make(device, ADAGRAD, [fj.KeyedTable(3), fj.Table(5, 21, "item")])
    for keys, offsets, words in (([9, 5], [0, 1, 2], "'item'"), ([9, 1], [0, 2, 1], "offsets[2]")):
        with raises_for_contents(tables, words):
            tables(ids(tables, keys), ids(tables, offsets))


def test_threads_do_not_change_a_bit(set_threads):
    options = {"max_rows": 30_000, "min_count": 2, "max_idle_steps": 3}
    universe = random_keys(60_000)
    batches = [universe[torch.randint(60_000, (25_000,))] for _ in range(8)]
    modules = keyed("cpu", **options), keyed("cpu", **options)
    for threads, tables in zip((1, 3), modules, strict=True):
        set_threads(threads)
        step(tables, *batches)
    assert modules[0].table_statistics(0)["evictions"] > 10_000
    assert_same_state(*modules)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dim": 0}, "dim"),
        ({"name": 3}, "name"),
        ({"max_rows": 0}, "max_rows"),
        ({"min_count": 256}, "min_count"),
        ({"min_count": None}, "min_count"),
        ({"max_idle_steps": 1.5}, "max_idle_steps"),
        ({"padding_idx": 2**64}, "padding_idx"),
        ({"eviction": "fifo"}, "eviction"),
        ({"init_range": 0.1}, "init_range"),
        ({"init_range": (1, 0)}, "init_range"),
        ({"init_range": (0, 1e39)}, "init_range"),
        ({"counter_bytes": 1}, "counter_bytes"),
    ],
)
def test_bad_options(options, words):
    with raises(words):
        fj.KeyedTable(**{"dim": 4, **options})


def test_what_a_keyed_table_cannot_do():
    tables, ordinary = keyed("cpu", padding_idx=0), make("cpu")
    one = torch.tensor([1])
    with unchanged(tables):
        for call, words in (
            (lambda: keyed("cpu", None), "fused optimizer"),
            (lambda: tables.table_weights(0), "table_values"),
            (lambda: ordinary.table_keys(0), "KeyedTable"),
            (lambda: tables.update_rows(0, one, torch.ones(2, DIM)), "shape"),
            (lambda: tables.update_rows(0, one * 0, torch.ones(1, DIM)), "padding"),
            (lambda: tables.update_rows(0, one, torch.ones(1, DIM) / 0), "finite"),
            (lambda: tables.evict(0, one.float()), "int64"),
            (lambda: fj.to_torch(tables), "table_keys"),
            (tables.share_memory, "grows"),
        ):
            with raises(words):
                call()
