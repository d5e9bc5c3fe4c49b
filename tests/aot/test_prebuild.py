"""Building ahead of time, and running with no compiler."""

import functools
import json
import os
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.aot import builder, models, records
from fbgemm_jit.aot.companions import with_companions
from fbgemm_jit.compat.configs import enums, row_types
from fbgemm_jit.compat.inference import module as inference
from fbgemm_jit.compat.training import split as training
from fbgemm_jit.jit import needs, target
from fbgemm_jit.ops import launch
from tests.embedding.support import make, raises
from tests.jit.workers import as_nobody, command, look_up, wait_until

IDS, LENGTHS = torch.tensor([1, 1, 4]), torch.tensor([2, 1])


def model(device="cpu"):
    tables = [fj.Table(10, 8, "secret")]
    return fj.TableBatchedEmbedding(
        tables, fj.optim.SGD(lr=0.5), pooling="none", seed=1, device=device
    )


def train(ids=IDS):
    tables = model()
    before = tables.table_values(0)
    tables(ids, fj.ops.asynchronous_complete_cumsum(LENGTHS)).sum().backward()
    return (before - tables.table_values(0)).mean(1).round(decimals=4).tolist()[:5]


TRAINED = [0, 1, 0, 0, 0.5]


def prebuild():
    fj.ops.asynchronous_complete_cumsum(LENGTHS)
    return fj.prebuild(torch.nn.Sequential(model("meta")))


def test_prebuild_copy_and_train_as_another_user_with_no_compiler(machine, public):
    builder = machine.start(prebuild, CXX="")
    assert len(builder.result()) == 7
    assert re.fullmatch(r"fbgemm_jit: \[7/7\] \w+\(.*\) for generic \.\.\. .*", builder.lines()[-1])
    copy = shutil.copytree(machine.cache, public / "copy")
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)
    deployed = {"FBGEMM_JIT_CACHE_DIR": copy, "FBGEMM_JIT_COMPILE": 0, "PATH": "", "CXX": ""}
    for ids in (IDS, IDS.int()):
        job = functools.partial(as_nobody, functools.partial(train, ids))
        worker = machine.start(job, **deployed)
        assert (worker.result(), worker.lines()) == (TRAINED, [])
    error = machine.start(functools.partial(as_nobody, look_up), **deployed).result()
    assert isinstance(error, fj.BuildError)
    assert re.search(r"lookup\(.*pooling=sum, width=8.*FBGEMM_JIT_COMPILE is 0\n", str(error), re.S)


def test_a_miss_tells_how_the_cache_differs(warm):
    error = warm.start(FBGEMM_JIT_COMPILE=0, CXX="g++").result()
    assert "it is there for the compiler '', not 'g++'" in str(error)
    assert not warm.compiler.pids()


@pytest.mark.parametrize(
    ("change", "words"), [({"compiler": "g++"}, "compiler 'g++'"), ({"files": {}}, "release")]
)
def test_the_nearest_of_several_misses_is_told(warm, change, words):
    (path,) = warm.cache.glob("*/*/manifest.json")
    inputs = json.loads(path.read_text())["inputs"] | change
    path.write_text(json.dumps({"inputs": inputs}))
    farther = shutil.copytree(path.parent, warm.cache / "torch-0" / path.parent.name)
    (farther / path.name).write_text(json.dumps({"inputs": inputs | {"architecture": "avx2"}}))
    assert words in str(warm.start(FBGEMM_JIT_COMPILE=0).result())


def prebuild_a_script():
    return fj.prebuild(torch.jit.script(nbit_module()))


def test_hidden_tables_need_a_step_first(machine):
    assert "run a step" in str(machine.start(prebuild_a_script).result())


def test_a_recorded_list_builds_in_parallel_for_a_named_target(machine):
    listing = machine.folder / "kernels.jsonl"
    for _ in range(2):
        assert machine.start(train, FBGEMM_JIT_RECORD=listing, CXX="").result() == TRAINED
    assert len(listing.read_text().splitlines()) == 3 and "secret" not in listing.read_text()
    # As an editor on Windows would save it.
    listing.write_text(listing.read_text() + "\n", "utf-8-sig", newline="\r\n")
    fresh = {"FBGEMM_JIT_CACHE_DIR": machine.folder / "fresh", "FBGEMM_JIT_COMPILE": 0}
    job = command("build", listing, listing, "-j", 3, "--target", "generic")
    builder = machine.start_stalled(job, **fresh, FBGEMM_JIT_ISA="none that this CPU has")
    wait_until(lambda: len(machine.compiler.pids()) == 3)
    machine.compiler.stall.unlink()
    assert builder.result() == (0, "") and len(builder.lines()) == 6
    assert any("CheckBounds" in line for line in builder.lines())  # which no clean batch uses
    assert machine.start(train, **fresh).result() == TRAINED
    again = machine.start(job, **fresh)
    assert again.result() == (0, "") and all("already built" in line for line in again.lines())


def test_failures_are_counted(machine):
    machine.compiler.fail.write_text("error: the cause")
    error = machine.start(prebuild_only).result()
    assert isinstance(error, fj.BuildError)
    assert re.match(r"6 of 6 builds failed.*the cause", str(error), re.S)


def prebuild_only():
    return fj.prebuild(model(), "generic", jobs=2)


def nbit_module(**options):
    specs = [("", 10, 4, row_types.SparseType.INT8, enums.EmbeddingLocation.HOST)] * 2
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **options)
    module.fill_random_weights()
    return module


def every_kind_of_module(folder):
    host, cpu = enums.EmbeddingLocation.HOST, enums.ComputeDevice.CPU
    trained = [fj.Table(10, 3, placement="cached"), fj.Table(10, 21, path=folder / "secret")]
    served = [fj.QuantizedTable(10, 4, kept_rows=3), fj.QuantizedTable(10, 8, format="fp16")]
    maps = [torch.arange(10, dtype=torch.int32)] * 2
    return [
        fj.TableBatchedEmbedding(trained, fj.optim.Adagrad(lr=0.5, eps=1.0)),
        fj.QuantizedTableBatchedEmbedding(served),
        training.SplitTableBatchedEmbeddingBagsCodegen([(10, 4, host, cpu)] * 2),
        nbit_module(output_dtype=row_types.SparseType.INT8),
        nbit_module(index_remapping=maps),
        nbit_module(index_remapping=maps, use_array_for_index_remapping=False),
    ]


def use_every_kind(folder):
    """Gives the labels of kernels that `needs_of` left out, and whether the record reads back."""
    missing = []
    for module in every_kind_of_module(folder):
        before = set(needs.met)
        for factors in (None, torch.ones(3, requires_grad=True)):
            output = module(IDS.int(), torch.tensor([0, 2, 3], dtype=torch.int32), factors)
            if output.requires_grad:
                output.sum().backward()
        listed = {need.variant_for("cpu") for need in with_companions(models.needs_of(module))}
        used = {need.variant_for("cpu") for need in set(needs.met) - before}
        missing += [variant.label() for variant in used - listed] if used else ["none was used"]
    recorded = records.read(folder / "list")
    return missing, [
        {need.variant_for(backend) for need in recorded}
        == {n.variant_for(backend) for n in needs.met}
        for backend in ("cpu", "cuda")
    ]


def test_what_modules_use_is_foreseen_and_recorded(machine):
    shared = {
        name: os.environ.get(name, "") for name in ("FBGEMM_JIT_CACHE_DIR", "FBGEMM_JIT_ISA", "CXX")
    }
    job = functools.partial(use_every_kind, machine.folder)
    worker = machine.start(job, FBGEMM_JIT_RECORD=machine.folder / "list", **shared)
    assert worker.result() == ([], [True, True])
    assert "secret" not in (machine.folder / "list").read_text()


def use_features_by_name(folder):
    poolings = {"secret": "sum", "b": "mean", "c": "none", "d": "max"}
    features = {name: fj.Feature(1, pooling) for name, pooling in poolings.items()}
    tables = make("cpu", features=features)
    served, holder = fj.quantize(tables), torch.optim.SGD(tables.parameters(), 1)
    before, batch = set(needs.met), dict.fromkeys(features, IDS)
    served(batch)
    for _ in range(2):
        sum(each.sum() for each in tables(batch).values()).backward()
    torch.nn.utils.clip_grad_norm_(tables.parameters(), 1)
    holder.step()
    listed = with_companions(models.needs_of(torch.nn.Sequential(tables, served)))
    used = {need.variant_for("cpu") for need in set(needs.met) - before}
    missing = used - {need.variant_for("cpu") for need in listed}
    return (
        len(used) > 6,
        [variant.label() for variant in missing],
        bool(records.read(folder / "list")),
    )


def test_every_lookup_of_features_by_name_is_foreseen(machine):
    shared = {
        name: os.environ.get(name, "") for name in ("FBGEMM_JIT_CACHE_DIR", "FBGEMM_JIT_ISA", "CXX")
    }
    job = functools.partial(use_features_by_name, machine.folder)
    worker = machine.start(job, FBGEMM_JIT_RECORD=machine.folder / "list", **shared)
    assert worker.result() == (True, [], True)
    assert "secret" not in (machine.folder / "list").read_text()


@pytest.mark.parametrize(
    "call",
    [
        lambda t: fj.ops.invert_permute(t([1, 0])),
        lambda t: fj.ops.segment_sum_csr(1, t([0, 2]), t([3, 4])),
        lambda t: fj.ops.reorder_batched_ad_lengths(t([3, 4]), t([0, 2]), 2),
        lambda t: fj.ops.reorder_batched_ad_indices(t([0, 2]), t([3, 4]), t([0, 2]), t([0, 1]), 1),
        lambda t: fj.ops.group_index_select_dim0([t([3, 4])], [t([1, 0])]),
    ],
    ids=["invert", "sums", "ad lengths", "ad indices", "group"],
)
def test_a_list_recorded_on_usual_input_serves_any_other(call, monkeypatch):
    def needs_of(tensor):
        launch.cpu_kernel.cache_clear()
        monkeypatch.setattr(needs, "met", {})
        call(tensor)
        return set(needs.met)

    usual, strided = (
        needs_of(torch.tensor),
        needs_of(lambda x: torch.tensor([x, x]).T.contiguous()[:, 0]),
    )
    assert usual != strided
    assert strided <= set(with_companions(usual))


def test_8_bit_rows_bring_their_codec():
    tables = fj.TableBatchedEmbedding(
        [fj.Table(10, 8)], fj.optim.SGD(), dtype=torch.uint8, device="meta"
    )
    labels = {need.variant_for("cpu").label() for need in with_companions(models.needs_of(tables))}
    assert {
        f"{way}code_rows(Rows<ops::Fused8, float32, ops::Even>)" for way in ("en", "de")
    } < labels


def record(**changes):
    need = next(models.needs_of(model("meta")))
    return {"format": 1, **need.to_record(), **changes}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (lambda: "lookup(width=8)", "JSONDecodeError"),
        (lambda: "[]", "TypeError"),
        (lambda: record(format=needs.FORMAT + 1), "newer"),
        (lambda: record(pack="4; int x"), "its pack"),
        (lambda: record(usage=record()["usage"] | {"kind": "x.h"}), "its kind"),
        (lambda: record(tables=record()["tables"] | {"pooling": "sum; int x"}), "pooling must be"),
        (lambda: record(operation=["map", "upload", "Upload>; int x"]), "not the name of a type"),
        (lambda: record(operation=["map", "../common/call", "Upload"]), "not the name of a type"),
        (lambda: record(operation=["map", "upload", "Renamed"]), "has no Renamed"),
        (lambda: record(operation=["map", "gone", "Upload"]), "FileNotFoundError"),
    ],
)
def test_a_list_adds_no_code(tmp_path, line, words):
    text = line() if isinstance(line(), str) else json.dumps(line())
    (tmp_path / "list").write_text(f"{json.dumps(record())}\n{text}\n")
    with raises("line 2 of", words):
        records.read(tmp_path / "list")


def test_bad_arguments(tmp_path):
    (tmp_path / "empty").touch()
    for words, attempt in {
        "must be a torch.nn.Module": lambda: fj.prebuild([]),
        "not 'sm90'": lambda: fj.prebuild(model(), ["generic", "sm90"]),
        "targets is empty": lambda: fj.prebuild(model(), []),
        "jobs must be": lambda: fj.prebuild(model(), jobs=0),
        "lists no kernels": lambda: records.read(tmp_path / "empty"),
        "No such file": lambda: records.read(tmp_path / "missing"),
    }.items():
        with raises(words):
            attempt()
    assert target.named_target("sm_100") == target.cuda_target(10, 0)


def test_builds_keep_to_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7}, raising=False)
    with mock.patch("concurrent.futures.ThreadPoolExecutor") as pool:
        builder.build_all([], [], jobs=None)
    pool.assert_called_once_with(3)
