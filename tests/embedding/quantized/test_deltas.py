"""Deltas, held to quantizing afresh."""

import copy
import io
import pickle
import random
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn

import fbgemm_jit as fj
from fbgemm_jit.embedding.deltas import changes
from tests.batches import Batch
from tests.embedding import support
from tests.embedding.quantized.test_keyed import draw_keys
from tests.embedding.support import ADAGRAD, SGD, assert_same_bits, raises, unchanged

TABLES = fj.Table(100, 3, "user"), fj.Table(200, 21, "item")
DECAY = fj.optim.GlobalDecayRowwiseAdagrad(lr=0.1, weight_decay=0.1)


def make(device="cpu", optimizer=ADAGRAD, tables=TABLES, **options):
    return support.make(device, optimizer, tables, **options)


def step(trainer):
    support.train(trainer, [support.batch_for(trainer, 2)])


def rows_in(served):
    return {k: v for k, v in served.state_dict().items() if not k.startswith("delta_")}


def check_fresh(served, trainer, *args, **options):
    """Of a copy where it can, since `quantize` has the trainer look at its rows."""
    has_files = hasattr(trainer, "_store") and trainer._store.plan.has_files
    source = trainer if has_files else copy.deepcopy(trainer)
    assert_same_bits(rows_in(served), rows_in(fj.quantize(source, *args, **options)))


def follow(trainer, *servers):
    delta = safetensors.torch.load(safetensors.torch.save(trainer.take_delta()))
    for served in servers:
        served.apply_delta(delta)
    return delta


def stored(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_delta_has_just_the_rows_that_changed(device):
    trainer = make(device)
    served = fj.quantize(trainer, deltas=True)
    batch = support.batch_for(trainer, 3)
    support.train(trainer, [batch])
    delta = follow(trainer, served)
    for t, ids in enumerate(batch.ids):
        assert delta[f"ids_{t}"].tolist() == sorted(set(ids.tolist()))
        assert_same_bits(delta[f"rows_{t}"], trainer.table_values(t, delta[f"ids_{t}"]))
    check_fresh(served, trainer)
    assert not any(len(each) for key, each in follow(trainer, served).items() if "_" in key)


@pytest.mark.parametrize("dim", [1, 7, 8, 9, 67])
def test_a_change_of_any_bit_shows(device, dim):
    trainer = make(device, tables=[fj.Table(8 * (dim + 8) + 2, dim)], dtype=torch.uint8)
    rows = trainer.table_weights(0).zero_()
    before, bits = changes.first_look(trainer, 0), torch.arange(len(rows) - 2, device=device)
    rows[bits, bits // 8] = (1 << bits % 8).byte()
    rows[-1, 0], rows[-2, 1] = 3, 3
    after = changes.first_look(trainer, 0)
    assert len(changes.differences(before, after)) == len(after.fingerprints.unique()) == len(rows)


def write_through_numpy(trainer):
    if trainer.weights.is_cpu:
        trainer.weights.numpy().reshape(-1)[5] += 1


CHANGES = [
    step,
    step,
    write_through_numpy,
    lambda trainer: trainer.weights.data[:9].mul_(2),
    lambda trainer: trainer.table_weights("item")[7].add_(1),
    lambda trainer: trainer.reset_parameters(),
    lambda trainer: trainer.warm_start({"user": torch.randn(50, 3)}),
    lambda trainer: trainer.load_state_dict(make(seed=5).state_dict()),
    lambda trainer: trainer.bfloat16().float(),
]


@pytest.mark.parametrize("seed", range(2))
def test_servers_follow_a_trainer_whatever_happens_to_either(device, seed):
    draw, trainer = random.Random(seed), make(device)
    servers, checkpoints = [fj.quantize(trainer, deltas=True)], [stored(trainer.state_dict())]
    for _ in range(70):
        action, s = draw.randrange(12), draw.randrange(len(servers))
        if action < 4:
            draw.choice(CHANGES)(trainer)
        elif action == 4:
            checkpoints.append(stored(trainer.state_dict()))
        elif action == 5:
            trainer.load_state_dict(draw.choice(checkpoints))
        elif action == 6:
            servers = [*servers[-2:], fj.quantize(trainer)]
        elif action == 7:
            saved, trainer = stored(trainer.state_dict()), make(device, seed=9)
            trainer.load_state_dict(saved)
        elif action == 8:
            trainer, servers[s] = pickle.loads(pickle.dumps((trainer, servers[s])))
        elif action == 9:
            saved = stored(servers[s].state_dict())
            servers[s] = fj.QuantizedTableBatchedEmbedding(servers[s].tables, device=device)
            servers[s].load_state_dict(saved)
        else:
            follow(trainer, *servers)
            for served in servers:
                check_fresh(served, trainer)


KEYED = fj.KeyedTable(3, "user", max_rows=60, padding_idx=5), TABLES[1], fj.KeyedTable(21, "tag")


def step_keyed(trainer, draw):
    ids = draw_keys(draw, 12), torch.randint(200, (12,)), draw_keys(draw, 12)
    support.train(trainer, [Batch(ids, [torch.full((4,), 3)] * 3)])


@pytest.mark.parametrize("seed", range(2))
def test_servers_follow_keys_that_come_and_go(device, seed):
    draw, trainer = random.Random(seed), make(device, tables=KEYED)
    servers, checkpoints = [fj.quantize(trainer, deltas=True)], [stored(trainer.state_dict())]
    for _ in range(70):
        action, table = draw.randrange(14), draw.choice(["user", "tag"])
        keys = draw_keys(draw, 20)
        if action < 4:
            step_keyed(trainer, draw)
        elif action == 4:
            trainer.evict(table, keys)
        elif action == 5:
            trainer.update_rows("tag", keys, torch.randn(20, 21))
        elif action == 6:  # a lookup with no backward adds keys too
            trainer(keys.to(device), lengths=torch.tensor([0, 0, 20], device=device))
        elif action == 7:
            checkpoints.append(stored(trainer.state_dict()))
        elif action == 8:
            trainer.load_state_dict(draw.choice(checkpoints))
        elif action == 9:
            servers = [*servers[-2:], fj.quantize(trainer)]
        elif action == 10:
            saved, trainer = stored(trainer.state_dict()), make(device, tables=KEYED)
            trainer.load_state_dict(saved)
            saved = stored(servers[0].state_dict())
            servers[0] = fj.QuantizedTableBatchedEmbedding(servers[0].tables, device=device)
            servers[0].load_state_dict(saved)
        elif action == 11:
            trainer, servers[0] = pickle.loads(pickle.dumps((trainer, servers[0])))
        else:
            follow(trainer, *servers)
            for served in servers:
                check_fresh(served, trainer)
                assert served.table_keys(table).tolist() == sorted(
                    trainer.table_keys(table).tolist()
                )


def test_a_keyed_delta_has_just_what_changed():
    trainer = make(tables=KEYED[2:])
    trainer.update_rows(0, torch.arange(50), torch.randn(50, 21))
    served = fj.quantize(trainer, deltas=True)
    trainer.evict(0, torch.tensor([3, 4, 7]))
    trainer.update_rows(0, torch.tensor([4, 9, -1, 77]), torch.randn(4, 21))
    trainer.evict(0, torch.tensor([77]))
    rows = {key: value for key, value in trainer.state_dict().items() if "delta" not in key}
    trainer.load_state_dict(rows)
    delta = follow(trainer, served)
    assert (delta["ids_0"].tolist(), delta["evicted_0"].tolist()) == ([-1, 4, 9], [3, 7])
    trainer.reset_parameters()
    follow(trainer, served)
    check_fresh(served, trainer)


def test_keyed_tables_under_global_decay():
    draw, trainer = random.Random(0), make(optimizer=DECAY, tables=KEYED)
    served = fj.quantize(trainer, deltas=True)
    for _ in range(9):
        step_keyed(trainer, draw)
        follow(trainer, served)
        check_fresh(served, trainer)


def with_options(**options):
    return [fj.Table(table.rows, table.dim, table.name, **options) for table in TABLES]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
        {"dtype": torch.uint8},
        {"dtype": torch.float8_e4m3fn},
        {"optimizer": None},
        {"optimizer": DECAY},
        {"update": "step"},
        {"tables": with_options(placement="host")},
        {"tables": with_options(placement="cached"), "cache_rows": 32},
        {"tables": with_options(max_norm=0.3, padding_idx=1)},
        {"tables": [TABLES[0], fj.Table(200, 21, optimizer=SGD)]},
    ],
    ids=lambda options: str(options)[:70],
)
@pytest.mark.only_on("cpu", "cuda")
def test_every_kind_of_table(device, options):
    trainer = make(device, **options)
    served = fj.quantize(trainer, deltas=True)
    steps_itself = options.keys().isdisjoint({"update"}) and trainer.anchor is not None
    optimizer = None if steps_itself else torch.optim.Adam(trainer.parameters())
    for _ in range(3):
        step(trainer)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        assert len(follow(trainer, served)["ids_1"])
        check_fresh(served, trainer)
    batch = support.batch_for(trainer, 50)
    assert_same_bits(batch.feed(served), batch.feed(fj.quantize(trainer)))


@pytest.mark.parametrize("buffer", [0, 1 << 20])
def test_a_trained_file_is_read_only_where_it_may_have_changed(tmp_path, monkeypatch, buffer):
    tables = [TABLES[0], fj.Table(5000, 21, "item", path=tmp_path / "item")]
    trainer = make(tables=tables, file_buffer_bytes=buffer)
    served, read, counts = fj.quantize(trainer, deltas=True), changes._fingerprints, []

    def counting(*args, **named):
        counts.append(len(found := read(*args, **named)))
        return found

    def rows_read():
        step(trainer)
        follow(trainer, served)
        count = counts[-1]
        check_fresh(served, trainer)
        return count

    monkeypatch.setattr(changes, "_fingerprints", counting)
    assert rows_read() < 50
    view = trainer.table_weights("item")
    for row in (3, 4):
        view.data[row] += 1
        assert rows_read() == 5000
    view[5] += 1
    del view
    assert rows_read() == 5000 and rows_read() < 50
    step(trainer)
    saved = stored(trainer.state_dict())
    trainer.close()
    trainer = make(tables=tables)
    trainer.load_state_dict(saved)
    assert rows_read() == 5000 and rows_read() < 50
    trainer.close()


@pytest.mark.parametrize("remapping", ["array", "hash"])
def test_every_format_and_pruning(remapping):
    names = ["fp32", "fp16", "fp8", "int8", "int4", "int2"]
    trainer = make(tables=[fj.Table(40, 12 + 8 * t) for t in range(6)])
    keep = {t: torch.rand(40) < 0.5 for t in (1, 4)}
    options = {"formats": dict(enumerate(names)), "keep": keep, "remapping": remapping}
    served = fj.quantize(trainer, deltas=True, **options)
    support.train(trainer, [support.batch_for(trainer, 9)])
    follow(trainer, served)
    check_fresh(served, trainer, fp8_exponent_bias=int(served.fp8_exponent[1]), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fused_modules(dtype):
    model = nn.ModuleDict({"bag": nn.EmbeddingBag(30, 21, max_norm=2), "plain": nn.Embedding(5, 3)})
    bag = fj.fuse(model.to(dtype), SGD, ["bag"]).bag
    served, optimizer = fj.quantize(model, deltas=True), torch.optim.SGD(model.parameters(), 0.1)

    def train():
        bag(torch.randint(30, (2, 3))).sum().backward()
        optimizer.step()

    for change in (train, lambda: bag.weight.data[3].zero_(), lambda: setattr(bag, "max_norm", 1)):
        change()
        model.load_state_dict(stored(model.state_dict()))
        follow(bag.tables, served.bag.tables)
        check_fresh(served, model)
    model = copy.deepcopy(model)
    follow(model.bag.tables, served.bag.tables)
    with raises("fuse()"):
        fj.quantize(model.plain, deltas=True)


def test_a_server_that_starts_late_gets_a_row_that_changes_back():
    trainer = make()
    early, before = fj.quantize(trainer, deltas=True), trainer.table_values(0)
    trainer.table_weights(0)[3] += 1
    late = fj.quantize(trainer)
    trainer.table_weights(0).copy_(before)
    follow(trainer, early, late)
    check_fresh(late, trainer)


def test_a_resumed_trainer_serves_its_old_servers_and_its_new_ones():
    trainer, resumed = make(), make(seed=2)
    old, new = (fj.quantize(each, deltas=True) for each in (trainer, resumed))
    step(trainer)
    resumed.load_state_dict(trainer.state_dict())
    follow(resumed, old, new)
    check_fresh(old, resumed)
    check_fresh(new, resumed)


@pytest.mark.parametrize("carry", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_delta_out_of_turn_is_refused(carry):
    trainer, other = make(), make()
    served = fj.quantize(trainer, deltas=True)
    fj.quantize(other, deltas=True)
    first = follow(trainer, served)
    served, trainer, twin = carry(served), carry(trainer), copy.deepcopy(trainer)
    step(trainer)
    late = fj.quantize(trainer)
    second, third, others = trainer.take_delta(), trainer.take_delta(), other.take_delta()
    for delta, words in ((first, "repeated"), (third, "2 is missing"), (others, "another model")):
        with unchanged(served), raises(words):
            served.apply_delta(delta)
    with raises("gone another way"):
        late.apply_delta(twin.take_delta())
    served.apply_delta(second)
    with raises("gone another way"):
        served.apply_delta(twin.take_delta())
    served.apply_delta(third)
    check_fresh(served, trainer)


@pytest.mark.parametrize(
    "write",
    [
        lambda served: served.update_rows(0, torch.arange(1), torch.ones(1, 3)),
        lambda served: served.load_state_dict(fj.quantize(make(seed=2)).state_dict()),
    ],
)
def test_a_server_with_other_rows_takes_no_delta(write):
    trainer = make()
    write(served := fj.quantize(trainer, deltas=True))
    with raises("follow no trainer"):
        follow(trainer, served)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda d: d.pop("rows_1"), "lacks ['rows_1']"),
        (lambda d: d.pop("follows"), "follows must be"),
        (lambda d: d.update(rows_2=d["rows_1"]), "['rows_2'] besides"),
        (lambda d: d.update(rows_1=d["rows_1"][1:]), "of shape"),
        (lambda d: d.update(ids_1=d["ids_1"].float()), "torch.int64"),
        (lambda d: d["ids_1"][-1:].fill_(200), "rows 0 to 199"),
        (lambda d: d["ids_1"][-1:].fill_(0), "ascending"),
        (lambda d: d["rows_1"][-1].fill_(torch.nan), "of table 'item' holds NaN"),
        (lambda d: d["rows_1"].mul_(1e-6), "too small for int8"),
    ],
)
def test_a_bad_delta_changes_nothing(damage, words):
    trainer = make()
    served = fj.quantize(trainer, deltas=True)
    trainer.weights.mul_(2)
    delta = trainer.take_delta()
    damage(damaged := copy.deepcopy(delta))
    with unchanged(served), raises(words):
        served.apply_delta(damaged)
    served.apply_delta(delta)
    check_fresh(served, trainer)


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:0], torch.Tensor.float])
def test_a_trainer_with_a_damaged_ledger_loads_and_gives_no_delta(damage):
    trainer, resumed = make(), make(seed=2)
    fj.quantize(trainer, deltas=True)
    saved = trainer.state_dict()
    resumed.load_state_dict(saved | {"delta_ledger": damage(saved["delta_ledger"])})
    assert_same_bits(resumed.weights, trainer.weights)
    with raises("deltas=True"):
        resumed.take_delta()


def test_processes_that_share_a_server_share_its_turn():
    trainer = make()
    served = fj.quantize(trainer, deltas=True).share_memory()
    twin = ForkingPickler.loads(ForkingPickler.dumps(served))
    step(trainer)
    delta = follow(trainer, twin)
    check_fresh(served, trainer)
    with raises("repeated"):
        served.apply_delta(delta)


def test_a_served_file_has_to_stay_as_it_is(tmp_path):
    trainer = make()
    served = fj.quantize(trainer, deltas=True, paths={"item": tmp_path / "item"})
    trainer.table_weights("user").add_(1)
    follow(trainer, served)
    assert_same_bits(served.table_values("user"), fj.quantize(trainer).table_values("user"))
    step(trainer)
    with unchanged(served), raises("'item'", "read-only", "no path"):
        follow(trainer, served)


def test_a_module_that_is_not_asked_keeps_nothing(monkeypatch):
    trainer = make()
    with raises("int4"):
        fj.quantize(trainer, "int4", deltas=True)
    monkeypatch.delattr(changes, "_fingerprints")
    served = fj.quantize(trainer)
    assert not [key for key in trainer.state_dict() | served.state_dict() if "delta" in key]
    with raises("deltas=True"):
        trainer.take_delta()


def test_a_delta_that_fails_loses_nothing(monkeypatch):
    trainer = make()
    served = fj.quantize(trainer, deltas=True)
    step(trainer)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fbgemm_jit.embedding.row_values.read", lambda *_: 1 / 0)
        trainer.take_delta()
    with torch.inference_mode():
        follow(trainer, served)
    check_fresh(served, trainer)


def test_lookups_see_all_of_a_delta_or_none():
    trainer = make(tables=[fj.Table(20_000, 3), fj.Table(20_000, 3)])
    trainer.weights.zero_()
    served, seen, done = fj.quantize(trainer, deltas=True), [], threading.Event()
    batch = torch.arange(0, 20_000, 10).repeat(2), torch.arange(4001)

    def read():
        while not done.is_set():
            seen.append(served(*batch).unique().tolist())

    served(*batch)
    reader = threading.Thread(target=read)
    reader.start()
    try:
        for _ in range(12):
            trainer.weights.add_(1)
            served.apply_delta(trainer.take_delta())
    finally:
        done.set()
        reader.join()
    assert len(seen) > 1 and all(len(each) == 1 for each in seen) and seen == sorted(seen)


def test_a_module_that_a_loader_fills_in_from_the_meta_device_follows_no_trainer():
    specs = [fj.QuantizedTable(10, 4)]
    source, served = (fj.QuantizedTableBatchedEmbedding(specs, device=d) for d in ("cpu", "meta"))
    for key, value in source.state_dict().items():
        setattr(served, key, value)
    served.delta_position = torch.tensor([7, 7, 7])  # as from empty_like
    assert "delta_position" not in served.eval().state_dict()
