"""Served keyed tables, held to a dict."""

import copy
import json
import pickle
import random
import struct
import threading

import pytest
import safetensors.torch
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding import launch
from fbgemm_jit.embedding.store import served_keys
from fbgemm_jit.runtime import backends
from tests.batches import Batch, reference_lookup
from tests.embedding.quantized import support
from tests.embedding.support import assert_rounded

Served = fj.QuantizedTableBatchedEmbedding
USERS = fj.QuantizedTable(None, 3, "user")
EXTREMES = [0, -1, -2, 1, 2**63 - 1, -(2**63), 2**31, 2**32]


def keys_of(keys, device="cpu"):
    return torch.tensor(list(keys), dtype=torch.int64, device=device)


def draw_keys(draw, count):
    pool = EXTREMES + [i << 40 for i in range(1, 150)] + list(range(2, 150))
    return keys_of(draw.choices(pool, k=count))


def write(served, table, known, keys):
    """Gives keys random rows, in the module and in the dict of their stored bytes."""
    spec = served.tables[table]
    values = torch.randn(len(keys), spec.dim)
    served.update_rows(table, keys, values)
    known.update(zip(keys.tolist(), support.encode(values, spec.format), strict=True))


def values_of(known, spec, keys):
    zeros = torch.zeros(support.row_size(spec), dtype=torch.uint8)
    rows = torch.stack([zeros, *(known.get(key, zeros) for key in keys.tolist())])
    return support.decode(rows, spec.format)[1:]


def check_table(served, table, known, keys):
    assert served.table_keys(table).tolist() == sorted(known)
    spec = served.tables[table]
    assert_rounded(served.table_values(table, keys), values_of(known, spec, keys))
    assert_rounded(served.table_values(table), values_of(known, spec, keys_of(sorted(known))))


def check_lookup(served, dicts, draw, pooling="sum"):
    """`dicts` has one for each keyed table, by position."""
    values, ids, numbered, lengths = [], [], [], []
    for t, spec in enumerate(served.tables):
        lengths.append(keys_of(draw.randrange(9) for _ in range(7)))
        count = int(lengths[-1].sum())
        ids.append(draw_keys(draw, count) if t in dicts else torch.randint(spec.rows, (count,)))
        values.append(
            values_of(dicts[t], spec, ids[t]) if t in dicts else served.table_values(t, ids[t])
        )
        numbered.append(torch.arange(count))
    device = served.weights.device
    output = served(torch.cat(ids).to(device), lengths=torch.cat(lengths).to(device))
    served.synchronize()
    exact = reference_lookup([v.double().cpu() for v in values], Batch(numbered, lengths), pooling)
    if pooling == "max":
        bags = values[0].split(lengths[0].tolist())
        exact = torch.stack([bag.amax(0) if len(bag) else bag.sum(0) for bag in bags])
    assert_rounded(output, exact)


def filled(device, tables=(USERS,), **options):
    served, known = Served(tables, device=device, **options), {}
    write(served, 0, known, draw_keys(random.Random(0), 200))
    return served, known


def look_up_each(served, keys):
    keys = keys.to(served.weights.device)
    return served(keys, lengths=torch.ones_like(keys, dtype=torch.int64)).cpu()


@pytest.mark.parametrize("seed", range(2))
def test_it_is_a_dict_through_growth_eviction_and_copies(device, seed):
    draw, fixed = random.Random(seed), support.PRUNED_TABLES
    tables = [USERS, fixed[1], fj.QuantizedTable(None, 22, format="int4"), fj.QuantizedTable(9, 3)]
    served, dicts = Served(tables, device=device), {0: {}, 2: {}}
    served.set_remapping(1, support.random_remapping(fixed[1]))
    for t in (1, 3):
        served.update_rows(t, torch.arange(9), torch.randn(9, tables[t].dim))
    for _ in range(40):
        check_lookup(served, dicts, draw)
        table, action = draw.choice([0, 2]), draw.random()
        keys = draw_keys(draw, draw.choice([0, 1, 5, 40, 120]))
        if action < 0.5:
            write(served, table, dicts[table], keys)
        elif action < 0.8:
            assert served.evict(table, keys) == len(dicts[table].keys() & keys.tolist())
            dicts[table] = {k: row for k, row in dicts[table].items() if k not in keys.tolist()}
        elif action < 0.9:
            served = pickle.loads(pickle.dumps(served))
        else:
            saved = safetensors.torch.load(safetensors.torch.save(served.state_dict()))
            served = Served(tables, device=device, row_alignment=draw.choice([None, 16]))
            served.load_state_dict(saved)
        check_table(served, table, dicts[table], draw_keys(draw, 60))


@pytest.mark.only_on("cpu", "cuda")
def test_every_format(device):
    tables = [fj.QuantizedTable(None, dim, format=name) for name, dim in support.ODD_DIMS.items()]
    served, draw, dicts = Served(tables, device=device), random.Random(0), {}
    for t in range(len(tables)):
        write(served, t, dicts.setdefault(t, {}), draw_keys(draw, 200))
    check_lookup(served, dicts, draw)


@pytest.mark.parametrize("pooling", ["mean", "max", "none"])
def test_an_unknown_key_is_a_row_of_zeros(device, pooling):
    served, known = filled(device, pooling=pooling)
    check_lookup(served, {0: known}, random.Random(1), pooling)


def test_its_rows_take_the_alignment_of_a_new_device(monkeypatch):
    served, known = filled("cpu")
    for alignment, stride in ((16, 16), (1, 7)):
        monkeypatch.setattr(backends.CPU, "row_alignment", alignment)
        assert served.cpu().keyed_rows_0.shape[1] == stride
        write(served, 0, known, torch.arange(300))
        check_lookup(served, {0: known}, random.Random(0))


@pytest.mark.parametrize("padding", [0, -1, 2**64 - 3])
def test_the_padding_key_counts_in_no_bag(device, padding):
    table = fj.QuantizedTable(None, 3, format="int8", padding_idx=padding)
    served, key = Served([table], pooling="mean", device=device), table.padding_idx
    with pytest.raises(fj.InputError, match="is the padding"):
        served.update_rows(0, keys_of([7, key]), torch.full((2, 3), 6.0))
    served.update_rows(0, keys_of([7]), torch.full((1, 3), 6.0))
    output = served(keys_of([7, key, 7, -2, key, key], device), lengths=keys_of([2, 3, 1], device))
    assert output[:, 0].tolist() == [6, 3, 0]


def test_keys_may_be_narrow_unsigned_or_strided(device):
    served, known = filled(device)
    write(served, 0, known, keys := keys_of([-1, 5, -7, 2**31 - 1]))
    expected = look_up_each(served, keys)
    assert_rounded(expected, values_of(known, USERS, keys))
    for given in (keys.int(), keys.repeat_interleave(2)[::2]):
        assert torch.equal(look_up_each(served, given), expected)
        assert_rounded(served.table_values(0, given), expected.double())
    served.evict(0, keys.view(torch.uint64))
    assert not look_up_each(served, keys).any()


def test_a_bad_id_of_another_table_is_named(device):
    served, _ = filled(device, (USERS, fj.QuantizedTable(9, 3, "shop")))
    with pytest.raises(fj.InputError, match=r"indices\[1\] is 9.*'shop'"):
        served(keys_of([-1, 9], device), lengths=keys_of([1, 1], device))
        served.synchronize()


def test_rows_are_used_again_and_growth_is_amortized(monkeypatch):
    served, made = Served([USERS]), []
    empty = served_keys.KeyedRows.empty
    monkeypatch.setattr(
        served_keys.KeyedRows, "empty", lambda *args: made.append(args[0]) or empty(*args)
    )
    for start in range(0, 3000, 10):
        served.update_rows(0, torch.arange(start, start + 10), torch.randn(10, 3))
    assert 3000 <= made[-1] <= 4500 and sum(made) <= 3 * made[-1]
    made.clear()
    for start in range(0, 30_000, 1000):
        served.evict(0, torch.arange(start, start + 1000))
        served.update_rows(0, torch.arange(start + 3000, start + 4000), torch.randn(1000, 3))
    assert not made and served.table_keys(0).tolist() == list(range(30_000, 33_000))


def test_lookups_see_all_of_a_write_while_the_table_grows():
    served, keys, seen = Served([USERS]), torch.arange(4), []
    served.update_rows(0, keys, torch.zeros(4, 3))
    done = threading.Event()

    def read():
        while not done.is_set():
            seen.append(look_up_each(served, keys).unique().tolist())

    look_up_each(served, keys)
    reader = threading.Thread(target=read)
    reader.start()
    try:
        for step in range(1, 16):
            more = torch.arange(step**4 + 4)
            served.update_rows(0, more, torch.full((len(more), 3), float(step)))
    finally:
        done.set()
        reader.join()
    assert len(seen) > 1 and all(len(each) == 1 for each in seen) and seen == sorted(seen)


def test_a_call_follows_a_table_that_grows_under_it(monkeypatch):
    served, known = filled("cpu")
    keys, runs, look_up = torch.arange(990, 999), [], launch._look_up
    inputs = served._inputs(keys, torch.arange(10), None, None, None)
    for size in (500, 1000):
        write(served, 0, known, torch.arange(size))
    monkeypatch.setattr(launch, "_look_up", lambda *args: runs.append(1) or look_up(*args))
    assert_rounded(launch.lookup(served._store, inputs), values_of(known, USERS, keys))
    assert len(runs) == 1  # since no write is under way


def test_a_file_has_the_index_that_the_manual_describes(tmp_path):
    served, known = filled("cpu")
    served.save_table(0, tmp_path / "user")
    data = (tmp_path / "user").read_bytes()
    header = json.loads(data[32:][: int.from_bytes(data[12:16], "little")])
    rows, index = (data[at:][:size] for at, size in header["sections"].values())
    buckets = list(struct.iter_unpack("<5q5I4B", index))
    assert (header["keys"], len(buckets)) == (len(known), -(-len(known) // 4))

    def holds(bucket, slot, key):
        return bucket[slot] == key and bucket[5 + slot]

    for key, row in known.items():
        h = key % 2**64
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            h = (h ^ h >> 33) * factor % 2**64
        b = (h >> 32) * len(buckets) >> 32
        while not (found := [buckets[b][5 + i] for i in range(5) if holds(buckets[b], i, key)]):
            assert buckets[b][10 + (h >> 30) % 4]
            b = (b + 1) % len(buckets)
        assert rows[7 * (found[0] - 1) :][:7] == bytes(row.tolist())


@pytest.mark.parametrize("count", [0, 200])
def test_a_file_serves_the_same(tmp_path, count):
    served, known, path = Served([USERS]), {}, tmp_path / "user"
    write(served, 0, known, draw_keys(random.Random(0), count))
    served.evict(0, gone := keys_of(sorted(known)[::3]))
    known = {key: row for key, row in known.items() if key not in gone.tolist()}
    served.save_table(0, path)
    opened = Served([fj.QuantizedTable(None, 3, "user", path=path)])
    opened.load_state_dict(opened.state_dict())
    for module in (opened, copy.deepcopy(opened)):
        check_table(module, 0, known, draw_keys(random.Random(1), 99))
        check_lookup(module, {0: known}, random.Random(2))
    assert sum(buffer.nbytes for buffer in opened.buffers()) < 500
    with pytest.raises(fj.InputError, match="read-only"):
        opened.evict(0, gone)
    with pytest.raises(fj.InputError, match="rows=None, not 200"):
        Served([fj.QuantizedTable(200, 3, "user", path=path)])


@pytest.mark.parametrize("in_file", [False, True])
def test_quantize_takes_a_trained_tables_keys(tmp_path, in_file):
    tables = [fj.KeyedTable(3, "user", padding_idx=-1), fj.KeyedTable(7, "empty"), fj.Table(9, 3)]
    trainer, draw = (
        fj.TableBatchedEmbedding(tables, fj.optim.SGD(), pooling="mean"),
        random.Random(0),
    )
    keys = draw_keys(draw, 200).unique()
    keys = keys[keys != -1]
    trainer.update_rows(0, keys, values := torch.randn(len(keys), 3))
    trainer.evict(0, keys[:30])
    known = dict(zip(keys[30:].tolist(), support.encode(values[30:], "int8"), strict=True))
    paths = {name: tmp_path / name for name in ("user", "empty") if in_file}
    served = fj.quantize(trainer, formats={"empty": "fp8"}, paths=paths)
    check_table(served, 0, known, keys)
    check_table(served, 1, {}, keys)
    batch = (
        torch.cat([keys, keys_of([-1, 4, 8])]),
        keys_of([0, *[len(keys) + i for i in (1, 2, 3)]]),
    )
    with torch.no_grad():
        torch.testing.assert_close(served(*batch), trainer.eval()(*batch), rtol=0, atol=0.01)
    with pytest.raises(fj.InputError, match="keyed; evict"):
        fj.quantize(trainer, keep={"user": torch.ones(5, dtype=torch.bool)})


def test_a_checkpoint_has_only_the_live_rows(device):
    served, known = filled(device)
    saved = served.state_dict()
    assert saved["keys_0"].tolist() == sorted(known)
    assert torch.equal(saved["rows_0"].cpu(), torch.stack([known[key] for key in sorted(known)]))
    empty = Served([USERS], device="meta")
    empty.load_state_dict(saved, assign=True)
    check_table(empty, 0, known, keys_of(known))
    check_lookup(empty.to("cpu"), {0: known}, random.Random(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.pop("keys_0"), "lacks"),
        (lambda saved: saved["keys_0"][1:2].copy_(saved["keys_0"][5:6]), "twice"),
        (lambda saved: saved.update(rows_0=saved["rows_0"][1:]), "shape"),
        (lambda saved: saved.update(keys_0=saved["keys_0"].float()), "int64"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(change, message):
    served, known = filled("cpu")
    other = Served([USERS])
    write(other, 0, {}, torch.arange(9))
    change(saved := other.state_dict())
    with pytest.raises(fj.InputError, match=message):
        served.load_state_dict(saved)
    check_table(served, 0, known, keys_of(known))


def test_it_compiles_once_and_exports():
    served, known = filled("cpu")
    graphs, draw = [], random.Random(0)
    compiled = torch.compile(
        served, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    batch = draw_keys(draw, 50), torch.arange(51)
    for size in (300, 900, 2700):
        write(served, 0, known, torch.arange(size))
        assert_rounded(compiled(*batch), values_of(known, USERS, batch[0]))
    assert len(graphs) == 1
    assert torch.equal(torch.export.export(served, batch).module()(*batch), served(*batch))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.table_weights(0), "no order"),
        (lambda m: m.table_keys(1), "not keyed"),
        (lambda m: m.evict(1, torch.arange(2)), "not keyed"),
        (lambda m: m.evict(0, torch.ones(2)), "int64"),
        (lambda m: m.update_rows(0, torch.arange(2), torch.full((2, 3), torch.nan)), "NaN"),
        (lambda m: m.update_rows(0, torch.arange(2), torch.randn(2, 3) / 1e7), "too small"),
        (lambda m: m.share_memory(), "use a file"),
        (lambda m: fj.to_torch(m), "keyed"),
        (lambda m: fj.QuantizedTable(None, 4, kept_rows=2), "kept_rows"),
        (lambda m: fj.QuantizedTable(None, 4, placement="host"), "placement"),
        (lambda m: fj.QuantizedTable(None, 4, padding_idx=2**64), "64 bits"),
        (lambda m: fj.QuantizedTable(None, 0), "dim"),
    ],
)
def test_refusals(call, message):
    served = Served([USERS, fj.QuantizedTable(9, 3)])
    with pytest.raises(fj.InputError, match=message):
        call(served)
    assert not len(served.table_keys(0))
