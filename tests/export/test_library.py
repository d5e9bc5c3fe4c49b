"""What a library holds, what it refuses, and how it lives beside others."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.enums import PoolingMode
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.export import host
from fbgemm_jit.export.calls import calls_of
from fbgemm_jit.export.tables import native_lookup
from fbgemm_jit.jit.target import host_target
from tests.compat.inference import modules as drop_in
from tests.embedding.quantized.support import TABLES, batch_for, make
from tests.embedding.support import assert_same_bits, raises
from tests.export import replay
from tests.export.cases import native, of_fbgemm, valid_calls
from tests.export.support import Calling, assert_same_outcome, export_for, replayed

pytestmark = [
    pytest.mark.usefixtures("can_export"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning"),
]
BEST = host_target().architecture


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    @torch.no_grad()
    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        return self.tables(indices, offsets)


class Scriptable(Model):
    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        return self.tables(indices, offsets)


def lookups(*others):
    return sorted(
        f"lookup(weights=nbit<8>, output=float32, pooling=sum, max_width=16, ids={ids}) for {BEST}"
        for ids in ("int32", "int64")
    ) + [f"{each} for {BEST}" for each in others]


@pytest.mark.parametrize("kind", ["native", "FBGEMM's"])
def test_every_form_of_a_model_gives_the_same_library_with_just_its_kernels(kind, tmp_path):
    tables = make("cpu", TABLES[:1]) if kind == "native" else drop_in.ours([(10, 3, "int8")])
    call = torch.tensor([1, 2, 9]), torch.tensor([0, 1, 3])
    program = torch.export.export(Model(tables), call)
    torch.jit.script(Scriptable(tables)).save(tmp_path / "model.pt")
    forms = {
        "eager": Model(tables),
        "loaded script": torch.jit.load(tmp_path / "model.pt"),
        "traced": torch.jit.trace(Model(tables), call),
        "exported": program,
        "decomposed": program.run_decompositions(),
    }
    for name, model in forms.items():
        labels = fj.export_library(model, tmp_path / name, example_inputs=call)
        assert sorted(labels) == lookups(*["steps(CheckBounds)"] * (kind != "native")), name
    assert len({(tmp_path / name).read_bytes() for name in forms}) == 1


SERVE_REPEATEDLY = """
import sys, torch
folder = sys.argv[1]
torch.ops.load_library(folder + "/runtime.so")
ids, expected = torch.load(folder + "/call.pt")
model = torch.jit.load(folder + "/model.pt").eval()
for each in [model] * 4 + [torch.jit.freeze(model)] * 4:
    torch.testing.assert_close(each(ids), expected, rtol=0, atol=0)
"""


def test_a_script_with_keyed_tables_serves_many_calls_and_more_keys(tmp_path):
    """torch's stable ABI takes the tensors out of a list, such as that of the keyed rows."""
    table, features = fj.QuantizedTable(None, 3, "user"), {"a": "user", "b": "user"}
    tables = fj.QuantizedTableBatchedEmbedding([table], features=features)
    fj.export_library(torch.jit.script(tables), tmp_path / "runtime.so")
    keys = torch.arange(100) << 40
    tables.update_rows("user", keys, torch.randn(100, 3))
    torch.jit.script(tables).save(tmp_path / "model.pt")
    ids = {"a": keys[:4], "b": keys[-8:].view(4, 2) + torch.tensor([0, 1])}
    torch.save((ids, tables(ids)), tmp_path / "call.pt")
    subprocess.run([sys.executable, "-I", "-c", SERVE_REPEATEDLY, tmp_path], check=True)


def test_a_graph_that_has_the_old_rows_of_a_keyed_table_is_refused(tmp_path):
    tables = fj.QuantizedTableBatchedEmbedding([fj.QuantizedTable(None, 3, "user")])
    model, call = Scriptable(tables).eval(), (torch.tensor([1, 2]), torch.tensor([0, 1, 2]))
    frozen = torch.jit.freeze(torch.jit.script(model))
    graphs = torch.jit.trace(model, call), torch.export.export(model, call), frozen
    assert all(native_lookup(calls_of(graph, None)[0].arguments) for graph in graphs)
    tables.update_rows("user", torch.arange(100), torch.randn(100, 3))
    for graph in graphs:
        with raises("a keyed table has grown"):
            fj.export_library(graph, tmp_path / "runtime.so")


def test_fbgemms_weighted_lookup_takes_a_batch_with_no_ids(tmp_path):
    ((name, arguments),) = calls = of_fbgemm(weighted=True)
    export_for(calls, tmp_path / "runtime.so")
    empty = {key: arguments[key][:0] for key in ("indices", "per_sample_weights")}
    call = name, arguments | empty | {"offsets": arguments["offsets"] * 0}
    (found,) = replayed([call], tmp_path / "runtime.so")["outcomes"]
    assert_same_outcome(call, found)
    assert found[0].numel() and not found[0].any()


def test_two_libraries_serve_their_own_models_and_no_other(tmp_path):
    shapes = [[fj.QuantizedTable(rows, 3) for rows in pair] for pair in ((5, 7), (7, 5), (6, 6))]
    first, second, third = (native(tables)[0] for tables in shapes)
    sums, ranges = (
        valid_calls(name)[0] for name in ("asynchronous_complete_cumsum", "offsets_range")
    )
    export_for([first], tmp_path / "first.so")
    export_for([second, sums], tmp_path / "second.so")
    weighted = first[0], first[1] | {"per_sample_weights": torch.rand(len(first[1]["indices"]))}
    unserved = "fbgemm::invert_permute", {"permute": torch.tensor([0])}
    calls = [first, second, sums, ("fbgemm::asynchronous_complete_cumsum", sums[1])]
    calls += third, weighted, ranges, unserved
    found = replayed(calls, tmp_path / "first.so", tmp_path / "second.so")
    assert found["errors"] == ["", ""]
    for call, outcome in zip([first, second, sums, sums], found["outcomes"], strict=False):
        assert_same_outcome(call, outcome)
    words = "no open library was exported", "weighted)", "kernel CheckOffsets", unserved[0]
    for part, error in zip(words, found["outcomes"][4:], strict=True):
        assert part in error


def test_a_library_of_another_release_says_why_it_is_not_in_use(tmp_path, monkeypatch):
    call = valid_calls("asynchronous_complete_cumsum")[0]
    export_for([call], tmp_path / "first.so")
    other = host.host_code()._replace(release="other")
    monkeypatch.setattr(host, "host_code", lambda: other)
    export_for([call], tmp_path / "second.so")
    found = replayed([call], tmp_path / "first.so", tmp_path / "second.so")
    assert not found["errors"][0] and "another release" in found["errors"][1]
    assert_same_outcome(call, found["outcomes"][0])


@pytest.mark.skipif(BEST == "generic", reason="needs a CPU with two instruction sets")
def test_it_picks_the_best_target_that_the_machine_has(tmp_path):
    (call,), path = valid_calls("permute_1D_sparse_data", 1), tmp_path / "both.so"
    export_for([call], path, targets=[BEST, "generic"])
    for isa, environment in ((BEST, {}), ("generic", {"FBGEMM_JIT_ISA": "generic"})):
        found = replayed([call], path, **environment)
        assert_same_outcome(call, found["outcomes"][0])
        assert {name.split()[0] for name in found["opened"]} == {"host", isa}
    (error,) = replayed([call], path, FBGEMM_JIT_ISA="other")["outcomes"]
    assert f"for generic {BEST}, and none of those runs on this cpu" in error


def test_beside_the_package_it_stands_aside(tmp_path):
    tables = make("cpu", TABLES[:1])
    batch, scripted = batch_for(tables), torch.jit.script(tables)
    fj.export_library(scripted, path := tmp_path / "runtime.so")
    assert "the package serves the model" in replay.open_library(path)
    assert_same_bits(scripted(batch.indices, batch.offsets), batch.feed(tables))
    code = "import sys, torch; torch.ops.load_library(sys.argv[1]); import fbgemm_jit"
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "import fbgemm_jit before" in done.stderr.splitlines()[-1]


def test_without_libtorch_it_says_so(tmp_path):
    export_for(valid_calls("all_to_one_device"), path := tmp_path / "runtime.so")
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    done = subprocess.run(
        [sys.executable, "-c", code, path], env={}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "needs libtorch 2.10 or later" in done.stderr


def test_names_are_data_and_never_source(tmp_path):
    name = 'a")"; #error {0} {} %s \\ é'
    (call,) = native([fj.QuantizedTable(10, 3, name)])
    export_for([call], path := tmp_path / "a $(b) 'c'.so")
    call[1]["indices"][0] = 10
    (found,) = replayed([call], path)["outcomes"]
    assert_same_outcome(call, found)
    assert repr(name) in found


def test_a_process_that_has_the_old_file_open_keeps_it(tmp_path):
    calls, path = valid_calls("all_to_one_device"), tmp_path / "runtime.so"
    path.write_bytes(b"old")
    with path.open("rb") as old:
        export_for(calls, path)
        assert old.read() == b"old"
    assert os.listdir(tmp_path) == ["runtime.so"] and ctypes.CDLL(str(path))
    with raises("missing/runtime.so' cannot be written"):
        export_for(calls, tmp_path / "missing" / "runtime.so")


def test_what_a_library_cannot_serve_is_named(tmp_path):
    call, path = (torch.tensor([1]), torch.tensor([0, 1])), tmp_path / "runtime.so"
    placed = fj.QuantizedTable(10, 3, "far", placement="host")
    codes = {"pooling_mode": PoolingMode.NONE, "output_dtype": SparseType.INT4}
    for model, words in [
        (Calling(lambda ids, _: fj.ops.invert_permute(ids - 1)), "fbgemm_jit::invert_permute"),
        (torch.jit.script(fj.TableBatchedEmbedding([fj.Table(10, 3)])), "quantize the trained"),
        (torch.jit.script(fj.QuantizedTableBatchedEmbedding([placed])), "'far' has placement"),
        (torch.jit.script(drop_in.ours([(9, 16, "int4")], **codes)), "output_dtype=INT4"),
        (nn.EmbeddingBag(10, 3), "needs no library"),
        ("model.pt", "must be a torch.nn.Module or an ExportedProgram"),
    ]:
        with raises(words):
            fj.export_library(model, path, example_inputs=call)
    with raises("pass example_inputs"):
        fj.export_library(make("cpu"), path)
    with raises("a target is"):
        fj.export_library(torch.jit.script(make("cpu")), path, "fastest")
    assert not os.listdir(tmp_path)
