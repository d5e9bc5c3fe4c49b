"""Checkpoints, copies and moves of keyed tables."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, load_model, save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import fbgemm_jit as fj
from tests.embedding.support import ADAGRAD, assert_same_bits, make, raises, unchanged
from tests.keyed.support import (
    DIM,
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

ALL_OPTIONS = {"max_rows": 40, "min_count": 2, "max_idle_steps": 5}


def stream(batches, size=20, universe=90):
    keys = random_keys(universe)
    return [keys[torch.randint(universe, (size,))] for _ in range(batches)]


@pytest.mark.parametrize(("eviction", "size"), [("lru", 20), ("lfu", 20), ("lru", 700)])
def test_a_run_resumes_bit_for_bit(device, eviction, size):
    """Rounding at random, and the sample for eviction, depend on which row each key has."""

    def new(seed):
        options = ALL_OPTIONS | {"max_rows": 2 * size, "eviction": eviction, "counter_bytes": 4096}
        spec = fj.KeyedTable(DIM, **options)
        return make(device, ADAGRAD, [spec], seed, pooling="none", dtype=torch.float16)

    batches, straight, resumed = stream(14, size, 5 * size), new(1), new(1)
    for i, keys in enumerate(batches):
        for tables in (straight, resumed):
            step(tables, keys)
            tables.evict(0, keys[: i % 3])
        saved, resumed = load(save(resumed.state_dict())), new(2)
        resumed.load_state_dict(saved)
    assert straight.table_statistics(0)["evictions"] > size / 2
    assert_same_state(resumed, straight)


def test_a_checkpoint_has_only_live_rows_and_is_a_copy(device):
    tables, keys = keyed(device, min_count=2), random_keys(1000)
    step(tables, keys.repeat(2))
    tables.evict(0, keys[10:])
    saved, before = tables.state_dict(), values(tables, keys[:10])
    step(tables, keys[:10])
    assert saved["keyed_0_keys"].equal(keys[:10]) and saved["keyed_0_weights"].equal(before)
    assert saved["keyed_0_state_sum"].shape == (10, DIM)
    assert sum(tensor.nbytes for tensor in saved.values()) < 100 * len(keys)


def test_an_average_in_place_is_refused_rather_than_lost():
    tables = keyed("cpu")
    step(tables, [1, 2])
    rows = tables.state_dict()["keyed_0_weights"]
    with unchanged(tables), torch.no_grad(), pytest.raises(RuntimeError, match="clone"):
        rows.lerp_(torch.zeros_like(rows), 0.5)


def test_loading_replaces_the_keys_and_takes_other_limits(device):
    source, tables = keyed(device), keyed(device, max_rows=3, max_idle_steps=1)
    step(source, range(9))
    source.evict(0, ids(source, range(6)))
    step(tables, [77])
    tables.load_state_dict(source.state_dict())
    assert_same_bits(by_key(tables), by_key(source))
    step(tables, [6, 1], [1])
    assert held(tables) == {1}


@pytest.mark.parametrize(
    ("entry", "change", "words"),
    [
        ("keys", lambda keys: keys * 0 + 5, "a key twice"),
        ("keys", lambda keys: keys.where(keys != keys[0], 0), "padding"),
        ("keys", lambda keys: keys.int(), "torch.int64"),
        ("keys", lambda keys: random_keys(41), "max_rows"),
        ("weights", lambda rows: rows[1:], "shape"),
        ("weights", lambda rows: rows.long(), "torch.int64"),
        ("state_sum", lambda rows: rows[:, 1:], "shape"),
        ("state_sum", lambda rows: None, "lacks"),
        ("free_rows", lambda rows: torch.tensor([99]), "free rows"),
        ("idle_steps", lambda steps: steps[1:], "shape"),
        ("counts", lambda counts: counts - 2**40, "damaged"),
        ("progress", lambda words: words + 2**30, "counter_bytes"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(entry, change, words):
    source, tables = (keyed("cpu", padding_idx=0, **ALL_OPTIONS) for _ in range(2))
    step(source, *stream(4)), step(tables, *stream(3))
    saved = source.state_dict()
    saved[f"keyed_0_{entry}"] = change(saved[f"keyed_0_{entry}"])
    with unchanged(tables), raises("'user'", words):
        tables.load_state_dict(saved)


def test_keyed_and_ordinary_tables_do_not_load_as_each_other():
    ordinary = make("cpu", tables=[fj.Table(64, DIM, "user")], pooling="none")
    for target, source in ((ordinary, keyed("cpu")), (keyed("cpu"), ordinary)):
        with raises("warm_start"):
            target.load_state_dict(source.state_dict())


def test_a_load_waits_for_the_step():
    tables = keyed("cpu")
    optimizer, saved = torch.optim.SGD(tables.parameters(), 1), tables.state_dict()
    step(tables, [1])
    with raises("waiting", "load_state_dict"):
        tables.load_state_dict(saved)
    optimizer.zero_grad()
    tables.load_state_dict(saved)
    assert not held(tables)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_as_the_manual_has_it(tmp_path):
    model, fresh = (nn.Sequential(keyed("cpu", **ALL_OPTIONS)) for _ in range(2))
    step(model[0], *stream(4))
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    saved = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    state = {key: value.new_empty(saved[key].size) for key, value in fresh.state_dict().items()}
    dcp.load(state, checkpoint_id=tmp_path)
    fresh.load_state_dict(state)
    assert_same_state(fresh, model)


@pytest.mark.parametrize("way", ["to_empty", "assign", "attributes"])
def test_a_module_from_the_meta_device(way):
    source, tables = keyed("cpu", **ALL_OPTIONS), keyed("meta", **ALL_OPTIONS)
    step(source, *stream(4))
    assert look_up(tables, [1, 2]).shape == (2, DIM)
    if way == "attributes":
        for key, value in source.state_dict().items():
            setattr(tables, key, nn.Parameter(value) if key == "anchor" else value.clone())
    else:
        tables = tables.to_empty(device="cpu") if way == "to_empty" else tables
        tables.load_state_dict(source.state_dict(), assign=way == "assign")
    for each in (source, tables):
        step(each, [3, 3])
    assert_same_state(tables, source)


def test_a_module_on_the_meta_device_is_saved_and_copied():
    tables, real = keyed("meta", **ALL_OPTIONS), keyed("cpu", **ALL_OPTIONS)
    saved = tables.state_dict()
    assert {k: (v.shape, v.dtype, v.is_meta) for k, v in saved.items()} == {
        k: (v.shape, v.dtype, True) for k, v in real.state_dict().items()
    }
    twin = copy.deepcopy(tables).to_empty(device="cpu")
    twin.reset_parameters()
    assert_same_state(twin, real)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("place", ["cpu", "meta", "file"])
def test_a_checkpoint_loads_shard_by_shard(place, order, tmp_path):
    source, path = keyed("cpu", **ALL_OPTIONS), tmp_path / "user" if place == "file" else None
    tables = keyed("meta" if place == "meta" else "cpu", path=path, **ALL_OPTIONS)
    step(source, *stream(4))
    saved = nn.Sequential(source).state_dict()
    shards = [{key: value} for key, value in saved.items() if "keyed" in key]
    shards.append({key: value.clone() for key, value in saved.items() if "keyed" not in key})
    for shard in shards[::order]:
        # As torch's set_model_state_dict does.
        shard = {f"0.{k}": v for k, v in tables.named_buffers() if "keyed" in k} | shard
        nn.Sequential(tables).load_state_dict(shard, strict=False, assign=place == "meta")
    for each in (source, tables):
        step(each, [3, 3])
    assert_same_bits(by_key(tables), by_key(source))


def test_accelerate_saves_the_entries_that_are_empty(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    source, model = (nn.ModuleList([keyed("cpu"), make("cpu"), make("cpu")]) for _ in range(2))
    step(source[0], [1, 2])
    accelerate.utils.save(source.state_dict(), tmp_path / "model", safe_serialization=True)
    load_model(model, tmp_path / "model")
    assert_same_state(model, source)


def test_a_table_that_was_loaded_in_part_is_not_used():
    source, tables = keyed("cpu"), keyed("cpu")
    step(source, [1, 2])
    saved = nn.Sequential(source).state_dict()
    last = {"0.keyed_0_state_sum": saved.pop("0.keyed_0_state_sum")}
    nn.Sequential(tables).load_state_dict(saved, strict=False)
    for use in (lambda: look_up(tables, [1]), tables.eval, lambda: tables.table_keys(0)):
        with raises("'user'", "keyed_0_state_sum", "warm_start"):
            use()
    nn.Sequential(tables).load_state_dict(last, strict=False)
    assert_same_state(tables, source)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8])
def test_small_rows_are_pickled(device, dtype):
    tables = make(device, ADAGRAD, [fj.KeyedTable(DIM)], dtype=dtype)
    tables.update_rows(0, random_keys(9), torch.randn(9, DIM))
    assert_same_bits(by_key(pickle.loads(pickle.dumps(tables))), by_key(tables))


def test_a_cast_keeps_keys_states_and_the_gradient_that_waits(device):
    tables = keyed(device, fj.optim.SGD(lr=1), max_rows=9)
    optimizer = torch.optim.SGD(tables.parameters(), 1)
    look_up(tables, [4, 5]).sum().backward()
    tables.half()
    assert_same_bits(values(tables, [4, 5]), first_values([4, 5]).half().float())
    optimizer.step()
    torch.testing.assert_close(values(tables, [4, 5]), first_values([4, 5]) - 1, atol=1e-3, rtol=0)


def test_reset_parameters_empties_it(device):
    tables = keyed(device, **ALL_OPTIONS)
    step(tables, *stream(4))
    tables.reset_parameters()
    assert_same_state(tables, keyed(device, **ALL_OPTIONS))


def test_a_warm_start_takes_keyed_tables_by_name_and_ids_as_keys():
    old = make("cpu", tables=[fj.Table(4, 3, "item"), fj.KeyedTable(21, "user")])
    old(torch.tensor([2, -9, 8]), torch.tensor([0, 1, 3])).sum().backward()
    new = make("cpu", tables=[fj.KeyedTable(21, "user", max_rows=5), fj.KeyedTable(3, "item")])
    assert new.warm_start(old.state_dict()).rows == {"user": 2, "item": 4}
    assert_same_bits(by_key(new, "user"), by_key(old, "user"))
    assert_same_bits(values(new, range(4), "item"), old.table_values("item"))
    assert_same_bits(new.table_state("item"), old.table_state("item"))
    with unchanged(new), raises("keys of its own"):
        new.warm_start(old.state_dict())
    with unchanged(old), raises("'item'", "keyed in the checkpoint"):
        old.warm_start(new.state_dict(), sources={"user": None})


def test_what_inference_mode_has_grown_still_trains(device):
    tables, keys = keyed(device), random_keys(500)
    with torch.inference_mode():
        look_up(tables, keys)
    tables.evict(0, keys[:1])
    step(tables, keys)
    assert len(held(copy.deepcopy(tables))) == 500


def test_lookups_on_another_thread_go_on_while_it_grows():
    tables, known = keyed("cpu"), random_keys(300)
    expected, wrong, done = see(tables, known), [], threading.Event()

    def read():
        while not done.is_set():
            wrong.extend([True] * (not see(tables, known).equal(expected)))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        step(tables, *random_keys(200_000).split(2000))
    finally:
        done.set()
        reader.join()
    assert not wrong


def test_its_memory_goes_with_its_module():
    tables = keyed("cpu")
    step(tables, [1])
    rows = weakref.ref(tables._store.keyed.tables[0])
    gc.disable()
    try:
        del tables
        assert rows() is None
    finally:
        gc.enable()
