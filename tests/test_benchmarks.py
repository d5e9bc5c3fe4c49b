"""The benchmarks run, and notice a contender that computes something else."""

import pytest
import torch

from benchmarks import (
    codecs,
    fused,
    gpu,
    keyed,
    keyed_peers,
    library,
    limits,
    loops,
    names,
    newest,
    operators,
    placement,
    serial,
    serving,
    throughput,
    timing,
    widths,
)
from benchmarks.contenders import EmbeddingBag, Ours, Wheel
from benchmarks.shapes import Shape, make_batches

SHAPE = Shape("small", 50, (4, 4, 12), 8, 3, zipf=1.5, ragged=True)
HAS_NEWEST = newest.is_installed()


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    monkeypatch.setattr(newest, "is_installed", lambda: False)


def test_every_pass_is_reported(capsys):
    throughput.run([SHAPE], [torch.get_num_threads()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    passes = [row[1] for row in rows if row[0] == "| small"]
    assert passes == ["forward", "SGD step", "rowwise Adagrad step"]


@pytest.mark.skipif(not HAS_NEWEST, reason="`make test-newest` installs it")
def test_the_newest_wheel_is_timed_in_its_own_environment(capsys, monkeypatch):
    monkeypatch.setattr(newest, "is_installed", lambda: True)
    throughput.run([SHAPE], [torch.get_num_threads()])
    serving.run([SHAPE], [torch.get_num_threads()], ["int8"])
    rows = [line.strip(" |").split(" | ") for line in capsys.readouterr().out.splitlines()]
    ratios = [(float(row[5]), float(row[-1])) for row in rows if row[0] == "small"]
    assert len(ratios) == 4 and all(newest >= fastest > 0 for newest, fastest in ratios)
    sides = {"ours": Ours(SHAPE, "sgd"), "newest": newest.Remote(Wheel, SHAPE, "adagrad")}
    with pytest.raises(AssertionError, match="not close"):
        throughput.check_agreement(SHAPE, sides, make_batches(SHAPE, 1)[0], torch.ones(8, 20))


def test_a_width_is_set_against_its_neighbours(capsys):
    widths.run([torch.get_num_threads()], [Shape("small", 50, (24,), 8, 3)])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["width 16", "1.0"], ["width 32", "2.0"], ["small", "2.0"]]
    assert rows[0][4] == rows[1][6] == "1.00"


def test_a_fused_model_is_reported(capsys):
    fused.run([Shape("small", 50, (8, 8), 8, 3)])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == ["forward", "forward, recorded", "step"]


def test_loops_are_reported(capfd):
    shape = Shape("small", 50, (8, 8), 8, 3)
    loops.run_costs([shape])
    loops.run_models([shape])
    assert capfd.readouterr().out.count("| small |") == 4


def test_calls_by_name_are_reported(capsys):
    names.run([Shape("small", 50, (8, 8), 8, 3)], [torch.get_num_threads()])
    assert capsys.readouterr().out.splitlines()[-1].count("|") == 10


def test_keyed_tables_are_reported(capsys):
    shape = Shape("small", 400, (8,), 8, 3)
    keyed.run([shape], [torch.get_num_threads()])
    assert capsys.readouterr().out.splitlines()[-1].count("|") == 11
    keyed.run_sizes(shape)
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 400 |")
    keyed_peers.run(shape)
    assert "| `KeyedTable`, full |" in capsys.readouterr().out


def test_every_format_is_served(capsys):
    serving.run([SHAPE], [torch.get_num_threads()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    passes = [row[1] for row in rows if row[0] == "| small"]
    assert passes == ["int8 forward", "int4 forward", "int2 forward", "fp16 forward"]


def test_conversions_are_reported_both_ways(capsys):
    codecs.run([torch.get_num_threads()], [(8, 32)])
    output = capsys.readouterr().out
    assert output.count("| to ") >= 8 and output.count("| from ") >= 8


def test_the_gpu_benchmarks_own_code_runs_on_the_cpu(capsys):
    gpu.run([SHAPE], "cpu")
    gpu.run_serving([SHAPE], "cpu")
    output = capsys.readouterr().out
    assert all(w in output for w in ("| forward |", "| backward |", "| step |", "cold", "| int4 |"))


def test_placements_are_reported(capsys):
    placement.run_files([SHAPE], huge=SHAPE)
    placement.run_cache(SHAPE, warm_up=2)
    placement.run_on_gpu([SHAPE], "cpu", warm_up=2)
    output = capsys.readouterr().out
    assert all(w in output for w in ("| forward |", "never used", "on disk", "| lfu |", "| host |"))


def test_limits_are_reported(capsys):
    shape = Shape("small", 50, (64,), 8, 3)
    limits.run([shape], [torch.get_num_threads()])
    limits.run_lopsided([shape])
    assert capsys.readouterr().out.count("| small |") == 2


def test_a_batch_too_small_to_share_is_all_serial(capsys):
    serial.run([SHAPE, Shape("shared", 50, (64,), 1024, 8)])
    small, shared = capsys.readouterr().out.splitlines()[2:]
    assert small.count("100.0%") == 2 and "100.0%" not in shared


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore:The TorchScript type")
def test_a_library_is_timed_from_cpp_and_agrees_with_the_wheels(capsys, tmp_path):
    pytest.importorskip("fbgemm_gpu")
    library.build_program(library.SOURCE, program := tmp_path / "library", *library.LINKING)
    library.run_lookups(program, [Shape("small", 50, (12, 12), 8, 3)], ["int8"], [32])
    library.run_operators(program, [2])
    output = capsys.readouterr().out
    assert "| small | int8 | 32 |" in output and output.count("| `") == 8


def test_disagreement_is_noticed():
    sides = {"ours": Ours(SHAPE, "sgd"), "torch": EmbeddingBag(SHAPE, "sgd")}
    sides["ours"].module.hyperparameters["lr"] *= 1.1
    with pytest.raises(AssertionError, match="not close"):
        throughput.check_agreement(SHAPE, sides, make_batches(SHAPE, 1)[0], torch.ones(8, 20))


def test_every_operator_is_timed_and_agrees_with_the_wheel(capsys):
    pytest.importorskip("fbgemm_gpu")
    operators.run([torch.get_num_threads()], None, operators.TINY)
    names = [line.split(" | ")[0][2:] for line in capsys.readouterr().out.splitlines()[2:]]
    assert names == [*operators.CALLS, "geometric mean"]
