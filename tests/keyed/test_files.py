"""Keyed tables that are trained in files."""

import contextlib
import copy
import dataclasses
import gc
import json
import mmap
import os
import pickle
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.runtime import mapping
from tests.embedding.file_support import digest, in_child
from tests.embedding.support import ADAGRAD, assert_same_bits, make, raises
from tests.keyed.support import DIM, held, keyed, look_up, random_keys, see, step, values

SPECS = (
    fj.KeyedTable(3, "user", max_rows=250, min_count=2, eviction="lfu", counter_bytes=4096),
    fj.Table(500, 5, "page"),
    fj.KeyedTable(21, "item", max_idle_steps=3, padding_idx=0),
    fj.KeyedTable(5, "word", max_rows=300),
)


def mixed(folder, specs=SPECS, optimizer=ADAGRAD, **options):
    """The first three are in files, unless there is no folder."""
    paths = [folder and folder / spec.name for spec in specs[:3]] + [None] * len(specs[3:])
    specs = [dataclasses.replace(s, path=path) for s, path in zip(specs, paths, strict=True)]
    return make("cpu", optimizer, specs, **options)


def batch(number, tables=4, size=200):
    """Some keys come back, and more and more are new."""
    draw = torch.Generator().manual_seed(number)
    ids = (torch.rand(4, size, generator=draw) ** 2 * 60 * (number + 5)).long() << 40
    ids[1] = torch.randint(500, (size,), generator=draw)
    return ids[:tables].view(-1), torch.arange(0, tables * size + 1, 2)


def train(tables, steps, size=200):
    for _ in range(steps):
        tables(*batch(int(tables.step), len(tables.tables), size)).float().sin().sum().backward()


def contents(tables):
    """All that a checkpoint would have, wherever the tables are."""
    found, store = {"step": tables.step}, tables._store
    for t, spec in enumerate(tables.tables):
        if isinstance(spec, fj.KeyedTable):
            found |= {f"{t} {name}": each for name, each in store.keyed.save(t).items()}
        else:
            found[str(t)] = tables.table_values(t)
    return found


def assert_alike(first, second):
    assert_same_bits(contents(first), contents(second))


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": fj.optim.RowwiseAdagrad(lr=0.1), "dtype": torch.uint8}],
    ids=["adagrad", "uint8"],
)
def test_files_give_the_bits_of_memory_and_resume(tmp_path, options):
    twin, tables = mixed(None, **options), mixed(tmp_path, **options)
    for turn in range(4):
        train(twin, 7), train(tables, 7)
        assert_alike(tables, twin)
        saved = copy.deepcopy(tables.state_dict())
        assert not saved["keyed_0_weights"].numel() and len(saved["keyed_3_weights"])
        tables.close()
        if turn == 2:
            tmp_path = shutil.copytree(tmp_path, tmp_path / "copy")
        tables = mixed(tmp_path, **options)
        tables.load_state_dict(saved)
    assert all(tables.table_statistics(t)["evictions"] for t in (0, 2, 3))
    probe = batch(99)  # which names rows of the ordinary file that have no values yet
    assert torch.equal(tables.eval()(*probe), twin.eval()(*probe))


def test_a_file_grows_with_its_keys_and_has_no_holes(tmp_path):
    path, twin = tmp_path / "user", keyed("cpu")
    tables, batches = keyed("cpu", path=path), random_keys(300_000).split(20_000)
    assert path.stat().st_size < 1 << 20
    for keys in batches:
        step(tables, keys), step(twin, keys)
    tables.close()
    assert path.stat().st_blocks * 512 >= path.stat().st_size
    assert path.stat().st_size < 1.7 * 300_000 * (8 * DIM + 13)
    tables = make("cpu", ADAGRAD, [fj.KeyedTable(DIM, path=path)], seed=None, pooling="none")
    step(tables, batches[0] + 1), step(twin, batches[0] + 1)
    assert_alike(tables, twin)


def test_the_format_is_as_the_manual_has_it(tmp_path):
    tables = keyed("cpu", path=tmp_path / "user", max_rows=10**6)
    step(tables, *random_keys(40_000).split(4000))
    tables.evict(0, tables.table_keys(0)[::7]), tables.flush()
    data = (tmp_path / "user").read_bytes()
    sections = json.loads(data[32:][: int.from_bytes(data[12:16], "little")])["sections"]
    pad = lambda size: size + -size % 65536  # noqa: E731
    found = {name: data[at : at + pad(size)] for name, (at, size) in sections.items()}
    assert [*found] == [
        "numbers",
        "counts",
        "growth",
        "weights",
        "state_sum",
        "keys",
        "status",
        "ticks",
        "free_rows",
    ]
    at = pad(sum(sections["free_rows"]))
    for rows, _ in struct.iter_unpack("<2q", found["growth"]):
        for name in [*found][3:] if rows else ():
            more = pad(rows * sections[name][1] // 64) - len(found[name])
            found[name], at = found[name] + data[at : at + more], at + more
    assert at == len(data)
    used, free = struct.unpack_from("<2q", found["numbers"], 64)

    def column(name, dtype, width=1):
        return torch.frombuffer(bytearray(found[name]), dtype=dtype)[: used * width].view(used, -1)

    is_live = column("status", torch.uint8)[:, 0] != 0
    assert (used, free) == (40_000, 5715)
    assert torch.equal(column("keys", torch.int64)[is_live, 0], tables.table_keys(0))
    assert torch.equal(column("weights", torch.float32, DIM)[is_live], tables.table_values(0))


def test_a_checkpoint_names_its_file_and_its_step(tmp_path):
    tables = keyed("cpu", path=tmp_path / "user")
    step(tables, [1, 2, 3])
    saved = copy.deepcopy(tables.state_dict())
    with raises("has no rows of table 'user', which were in a file"):
        keyed("cpu").load_state_dict(saved)
    with raises("saved with another file"):
        keyed("cpu", path=tmp_path / "new").load_state_dict(saved)
    for edit in (
        lambda keys: tables.evict(0, keys),
        lambda keys: tables.update_rows(0, keys, torch.ones(1, DIM)),
    ):
        tables.load_state_dict(saved := copy.deepcopy(tables.state_dict()))
        edit(torch.tensor([2]))
        with raises("saved with another file"):
            tables.load_state_dict(saved)
    step(tables, [4])
    with raises("saved with a file at step 1"):
        tables.load_state_dict(saved)
    assert held(tables) == {1, 2, 3, 4}


def test_a_checkpoint_from_memory_replaces_what_files_have(tmp_path):
    twin, tables = mixed(None), mixed(tmp_path)
    train(twin, 4), train(tables, 12, size=240)
    tables.load_state_dict(twin.state_dict())
    assert_alike(tables, twin)
    tables.close()
    tables = mixed(tmp_path, SPECS[:3])
    train(tables, 5), train(twin, 5)
    assert_same_bits(
        contents(tables), {k: v for k, v in contents(twin).items() if not k.startswith("3")}
    )


def test_warm_start_and_reset(tmp_path):
    twin, tables = keyed("cpu"), keyed("cpu", path=tmp_path / "user")
    see(tables, [7])
    tables.reset_parameters()
    step(twin, random_keys(500))
    tables.warm_start(twin.state_dict())
    saved = copy.deepcopy(tables.state_dict())
    tables.close()
    tables = keyed("cpu", path=tmp_path / "user")
    tables.warm_start(saved)
    with raises("wipe out"):
        tables.reset_parameters()
    assert tables.step == 1 and held(tables) == held(twin)
    assert torch.equal(tables.table_values(0), twin.table_values(0))


def test_a_pickle_has_only_the_paths(tmp_path):
    twin, tables = mixed(None), mixed(tmp_path)
    train(twin, 6), train(tables, 6)
    saved = pickle.dumps(tables)
    assert len(saved) < len(pickle.dumps(twin)) / 2
    with raises("already has a writer"):
        pickle.loads(saved)
    tables.close()
    tables = pickle.loads(saved)
    train(twin, 2), train(tables, 2)
    assert_alike(tables, twin)


def test_it_is_quantized_and_gives_deltas(tmp_path):
    tables = mixed(tmp_path)
    train(tables, 3)
    served = fj.quantize(tables, "int8", deltas=True)
    train(tables, 8)
    tables.evict("user", tables.table_keys("user")[:9])
    served.apply_delta(tables.take_delta())
    fresh = fj.quantize(tables, "int8", paths={"item": tmp_path / "item.int8"})
    for probe in map(batch, (0, 10)):
        assert torch.equal(served(*probe), fresh(*probe))
        torch.testing.assert_close(fresh(*probe).float(), tables.eval()(*probe), atol=0.02, rtol=0)


def test_only_changes_mark_a_file(tmp_path, monkeypatch):
    """After a restart, a file that was left marked is refused."""
    path, keys = tmp_path / "user", torch.tensor([1, 2])
    tables = keyed("cpu", path=path, max_rows=9)

    def is_refused_after(action):
        tables.flush()
        action()
        shutil.copy(path, tmp_path / "copy")
        with monkeypatch.context() as patch:
            patch.setattr("fbgemm_jit.embedding.store.progress.this_boot", lambda: b"1" * 16)
            try:
                keyed("cpu", path=tmp_path / "copy", max_rows=9).close()
            except fj.InputError as error:
                return "may have lost pages" in str(error)
        return False

    assert is_refused_after(lambda: see(tables, [1, 2, 3]))
    assert is_refused_after(lambda: see(tables, [1]))
    assert is_refused_after(lambda: tables.update_rows(0, keys, torch.ones(2, DIM)))
    assert is_refused_after(lambda: tables.evict(0, keys))
    tables.flush()
    before = digest(path)
    assert not is_refused_after(
        lambda: (see(tables.eval(), [3, 4]), tables.table_values(0), tables.prefetch(keys))
    )
    tables.close()
    keyed("cpu", path=path, max_rows=9).close()
    assert digest(path) == before


@pytest.mark.parametrize(
    ("options", "section", "data", "words"),
    [
        ({"max_rows": 99}, None, None, "has used 5000 rows, but max_rows is 99"),
        ({"max_rows": None}, None, None, "has_max_rows=True, not False"),
        ({"eviction": "lfu"}, None, None, "eviction='lru', not 'lfu'"),
        ({"min_count": 2}, None, None, "has_min_count=False, not True"),
        ({"padding_idx": 7}, None, None, "has a row for the key 7, the padding"),
        ({"optimizer": fj.optim.SGD()}, None, None, "optimizer="),
        ({}, "growth", bytes(16), "its count of keys cannot be"),
        ({}, "growth", b"\1", "lost track of its size"),
        ({}, "keys", b"\1", "has a key twice"),
        ({}, "end", None, "is truncated"),
    ],
)
def test_a_wrong_file_is_refused_and_left_alone(tmp_path, options, section, data, words):
    path = tmp_path / "user"
    with contextlib.closing(keyed("cpu", path=path, max_rows=9000)) as tables:
        see(tables, range(5000))
        offset = data and tables._store.files.keyed[0].file.start_of(section)
    with open(path, "r+b") as file:
        if data:
            os.pwrite(file.fileno(), data, offset)
        elif section:
            file.truncate(path.stat().st_size - 1)
    before = digest(path)
    with raises(words):
        keyed("cpu", path=path, **{"max_rows": 9000} | options)
    assert digest(path) == before


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    tables = mixed(tmp_path)
    train(tables, 1), tables.flush()
    shutil.copy(tmp_path / "item", tmp_path / "early")
    train(tables, 1), tables.close()
    with raises("content='keyed', not 'trained'"):
        make("cpu", ADAGRAD, [fj.Table(64, 3, path=tmp_path / "user")])
    swapped = [dataclasses.replace(SPECS[0], name="a", path=tmp_path / "user"), SPECS[0]]
    with raises("are the tables' paths swapped"):
        make("cpu", ADAGRAD, swapped)
    (tmp_path / "item").unlink()
    with raises("was trained beside a file that these tables lack"):
        mixed(tmp_path)
    (tmp_path / "early").rename(tmp_path / "item")
    with raises("different moments of training"):
        mixed(tmp_path)
    train(mixed(tmp_path, accept_torn_files=True), 1)


def test_what_is_refused_makes_no_file(tmp_path):
    with raises("file_buffer_bytes cannot hold"):
        mixed(tmp_path, file_buffer_bytes=1 << 20)
    with raises("needs the CPU"):
        keyed("meta", path=tmp_path / "user")
    with pytest.raises(FileNotFoundError):
        make("cpu", ADAGRAD, [fj.KeyedTable(3, path=tmp_path / p) for p in ("a", "no/b")])
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_closed_file_is_let_go(tmp_path):
    gc.collect()
    before, tables = len(os.listdir("/proc/self/fd")), keyed("cpu", path=tmp_path / "user")
    step(tables, *random_keys(9000).split(1000))
    assert len(os.listdir("/proc/self/fd")) == before + 2
    fj.quantize(tables, "int8", deltas=True)
    output = look_up(tables, [1])
    tables.close()
    assert len(os.listdir("/proc/self/fd")) == before
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    for use in (
        output.sum().backward,
        lambda: see(tables, [1]),
        lambda: held(tables),
        lambda: values(tables, [1]),
        lambda: tables.evict(0, torch.tensor([1])),
        lambda: tables.update_rows(0, torch.tensor([1]), torch.ones(1, DIM)),
        lambda: tables.prefetch(torch.tensor([1])),
        lambda: fj.quantize(tables, "int8"),
        tables.take_delta,
        tables.state_dict,
    ):
        with raises("are closed"):
            use()


def test_a_file_that_is_overwritten_while_open_is_not_used(tmp_path):
    tables = keyed("cpu", path=tmp_path / "user")
    step(tables, [1, 2]), tables.flush()
    old, saved = (tmp_path / "user").read_bytes(), copy.deepcopy(tables.state_dict())
    tables.evict(0, torch.tensor([1])), step(tables, [3])
    (tmp_path / "user").write_bytes(old)
    for use in (lambda: values(tables, [3]), lambda: tables.load_state_dict(saved), tables.close):
        with raises("overwritten while open"):
            use()
    assert held(keyed("cpu", path=tmp_path / "user")) == {1, 2}


@pytest.mark.parametrize("max_rows", [None, 2])
def test_a_forked_worker_never_reads_another_keys_row(tmp_path, forks, max_rows):
    tables, (ready, go) = keyed("cpu", path=tmp_path / "user", max_rows=max_rows), os.pipe()
    step(tables, [1, 2])
    expected = values(tables, [1, 2])

    def work():
        with raises("call eval"):
            see(tables, [1])
        assert torch.equal(see(tables.eval(), [1, 2]), expected)

    assert in_child(work) == 0
    if not (child := os.fork()):
        status = 1
        try:
            os.read(ready, 1)
            with raises("fork again") if max_rows else contextlib.nullcontext():
                assert torch.equal(see(tables.eval(), [1, 2]), expected)
            status = 0
        finally:
            os._exit(status)
    step(tables, *torch.arange(3, 203).split(2))
    os.write(go, b"1"), os.close(go), os.close(ready)
    assert os.waitpid(child, 0)[1] == 0


def test_prefetch_asks_for_the_rows_of_its_keys(tmp_path, monkeypatch):
    tables, asked = keyed("cpu", path=tmp_path / "user"), []
    see(tables, -torch.arange(5000))
    monkeypatch.setattr(mapping, "advise", lambda *call: asked.append(call))
    tables.prefetch(torch.tensor([-4000, 77, -3, -2, -3]))
    table, size = tables._store.keyed.tables[0], 4 * DIM
    assert asked == [
        (mmap.MADV_WILLNEED, table.address(key) + row * size, count * size)
        for key in ("weights", "state_sum")
        for row, count in ((2, 2), (4000, 1))
    ]
    assert len(held(tables)) == 5000


def test_a_scan_reads_ahead(tmp_path, monkeypatch):
    tables, sizes = keyed("cpu", path=tmp_path / "user"), []
    see(tables, range(50_000))
    monkeypatch.setattr(mapping, "advise", lambda *call: sizes.append(call[2]))
    values(tables, range(0, 50_000, 6))
    tables.table_values(0)
    assert sum(sizes) == 50_000 * 4 * DIM


FILLS_THE_DISK = """
import errno, shutil, subprocess, sys
from tests.keyed.support import held, keyed, see, step, torch
def is_full(action):
    try:
        action()
    except OSError as error:
        return error.errno == errno.ENOSPC
def fill(name):
    with open(sys.argv[1] + name, "wb", buffering=0) as rest:
        rest.write(bytes(shutil.disk_usage(sys.argv[1]).free))
first, copy, batches = sys.argv[1] + "/t", sys.argv[1] + "/u", torch.arange(10**6).split(500)
tables = keyed("cpu", path=first)
see(tables, *batches[:20]), tables.flush()
subprocess.run(["cp", "--sparse=always", first, copy], check=True)
assert is_full(lambda: step(tables, *batches))
assert len(held(tables)) - 500 * tables.step in (0, 500) and tables.step > 30
is_full(lambda: step(tables, batches[0]))
fill("/rest")
assert see(tables, batches[3]).any()
tables.close()
tables = keyed("cpu", path=copy)
fill("/more")
assert see(tables.eval(), batches[3]).any() and is_full(lambda: step(tables.train(), batches[3]))
print(len(held(tables)))
"""


def test_a_disk_that_is_really_full(tmp_path):
    mount = 'mount -t tmpfs -o size=4m x "$0" && exec "$@"'
    mounted = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    command = [*mounted, sys.executable, "-c", FILLS_THE_DISK, tmp_path]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == "10000\n"
