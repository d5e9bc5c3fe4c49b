"""Unmodified TorchRec gives the same results here as on the FBGEMM wheel.

Importing TorchRec is slow, so a program runs all its scenarios at once, and tests read the results.
"""

import copy
import functools
import importlib.util
import os
import subprocess
import sys

import filelock
import pytest
import torch

from tests.compat.processes import ENVIRONMENT, NEWEST
from tests.compat.torchrec_programs import cases, plain

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torchrec", "fbgemm_gpu"])),
    reason="needs TorchRec and the FBGEMM wheel",
)

RANKS = range(cases.RANKS)
# The run whose files another one reads.
PREREQUISITES = {
    ("ours", "ranks"): ("wheel", "ranks"),
    ("newest", "ranks"): ("wheel", "ranks"),
    ("ours", "reload"): ("ours", "single"),
}
needs_newest = pytest.mark.skipif(not NEWEST.exists(), reason="needs the newest TorchRec")
# This package under both releases of TorchRec. The wheel runs under the older one.
both_releases = pytest.mark.parametrize(
    "side", ["ours", pytest.param("newest", marks=needs_newest)]
)

load = functools.cache(torch.load)


class Programs:
    """Runs each program once, however many pytest workers ask for it."""

    def __init__(self, root, folder):
        self.root, self.folder = root, folder

    def log(self, side, program):
        return self.folder / f"{side}-{program}.log"

    def result(self, side, program, scenario, rank=0):
        self.run(side, program)
        path = self.folder / side / f"{program}{rank}.pt"
        assert path.exists(), self.log(side, program).read_text()
        result = copy.copy(load(path)[scenario])
        assert not isinstance(result, str), result
        return result

    def run(self, side, program):
        if (side, program) in PREREQUISITES:
            self.run(*PREREQUISITES[side, program])
        log = self.log(side, program)
        with filelock.FileLock(f"{log}.lock"):
            if not log.exists():
                with log.open("a") as output:
                    self._start_and_wait(side, program, output)

    def _start_and_wait(self, side, program, output):
        command = [sys.executable, "-m", "tests.compat.torchrec_programs", side, program]
        processes = [
            subprocess.Popen(
                [*command, self.folder, f"--rank={rank}"],
                cwd=self.root,
                env=os.environ | ENVIRONMENT,
                stdout=output,
                stderr=output,
            )
            for rank in (RANKS if program in ("ranks", "stepped", "remapped") else [0])
        ]
        try:
            codes = [process.wait(timeout=1200) for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert not any(codes), self.log(side, program).read_text()


@pytest.fixture(scope="session")
def programs(tmp_path_factory, pytestconfig):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "torchrec"
    folder.mkdir(exist_ok=True)
    return Programs(pytestconfig.rootpath, folder)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "scenario",
    ["keyed jagged tensors", "keyed jagged tensors variable", "keyed tensors", "tensor pool"],
)
def test_torchrecs_tensors_match_the_wheel(programs, scenario):
    assert_equal(*(programs.result(side, "single", scenario) for side in ("ours", "wheel")))


@pytest.mark.parametrize("writes", [False, True])
def test_a_load_loses_neither_cached_updates_nor_rows_written_in_place(programs, writes):
    assert_equal(*programs.result("ours", "single", f"partial load {writes}"))


def test_a_copy_of_a_model_trains_the_same_cached_rows(programs):
    assert_equal(*programs.result("ours", "single", "copied model"))


def test_forwards_load_the_cache_after_it_was_stashed(programs):
    loaded, rows = programs.result("ours", "single", "stashed cache")
    assert loaded == [True] * 3
    assert_equal(*rows)


def test_a_pool_gives_back_the_integers_that_it_keeps_in_float_rows(programs):
    assert programs.result("ours", "single", "integer pool").tolist() == cases.POOLED_INTEGERS


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_dlrm_trains_with_a_fused_optimizer(programs, optimizer):
    ours = programs.result("ours", "single", f"dlrm {optimizer}")
    assert_close(ours, programs.result("wheel", "single", f"dlrm {optimizer}"))
    for table, rows in cases.first_rows().items():
        assert (ours["rows"][table] - rows).abs().max() > 1e-3


def trained(programs, side, scenario, rank):
    """The numbers of a sharded run, and the kernels that gave them."""
    result = programs.result(side, "ranks", scenario, rank)
    return result, result.pop("kernels")


@both_releases
@pytest.mark.parametrize("name", [name for name in cases.CASES if name != "collectives fp8"])
def test_two_ranks_train_to_the_oracles_numbers_with_the_chosen_kernel(programs, name, side):
    case = cases.CASES[name]
    kind = "dense" if case.dense_kernel or case.sharding == "data_parallel" else "fused"
    for rank in RANKS:
        ours, kernels = trained(programs, side, name, rank)
        assert kernels == [(kind, "fbgemm_jit")]
        if case.oracle == "wheel":
            expected, kernels = trained(programs, "wheel", name, rank)
            assert kernels == [(kind, "fbgemm_gpu")]
        else:
            expected = plain.train(case)[rank]
            del ours["states"]
        assert_close(ours, expected)


def test_fp8_collectives_lose_no_more_than_their_rounding(programs):
    for rank, exact in enumerate(plain.train(cases.CASES["collectives fp8"])):
        ours, _ = trained(programs, "ours", "collectives fp8", rank)
        # Three bits of fraction are within 1/16, on the way out and on the way back.
        for name, output in exact["outputs"][0].items():
            assert 0 < (ours["outputs"][0][name] - output).norm() < output.norm() / 16
        for table, first in cases.first_rows().items():
            rows = exact["rows"][table]
            assert 0 < (ours["rows"][table] - rows).norm() < (rows - first).norm() / 8


@both_releases
@pytest.mark.parametrize(
    ("optimizer", "way"),
    [
        *((name, "resumed") for name in ("rowwise_adagrad", "adam", "lion", "cowclip", "counter")),
        ("adam", "in memory"),
        ("adam", "without counts"),
    ],
)
def test_training_resumes_exactly_from_a_checkpoint(programs, optimizer, way, side):
    for rank in RANKS:
        resumed, _ = trained(programs, side, f"checkpoint {optimizer} {way}", rank)
        assert resumed["states"]
        assert_equal(resumed, trained(programs, side, f"checkpoint {optimizer}", rank)[0])


@both_releases
def test_adam_resumes_under_another_sharding(programs, side):
    resumed, unbroken = (
        trained(programs, side, f"checkpoint adam{way}", 0)[0] for way in (" resharded", "")
    )
    assert_close(resumed["rows"], unbroken["rows"])


@both_releases
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "cowclip"])
def test_training_resumes_from_the_wheels_checkpoint(programs, optimizer, side):
    for rank in RANKS:
        resumed, _ = trained(programs, side, f"checkpoint {optimizer} of the wheel", rank)
        assert_close(resumed, trained(programs, "wheel", f"checkpoint {optimizer}", rank)[0])


@both_releases
@pytest.mark.parametrize("sequences", [False, True])
def test_an_eviction_resets_its_own_rows_when_features_share_a_table(programs, sequences, side):
    # For each table, the rows that have changed, and those whose sum is zero.
    expected = {"goods": [[], []], "users": [[2], [2]], "tags": [[1, 3], [1, 3]]}
    for rank in RANKS:
        assert programs.result(side, "ranks", f"eviction {sequences}", rank) == expected


MODULES = [
    *("feature processed", "feature processed twice", "bag", "fused bags", "tower", "towers"),
    *("collisions bags", "collisions sequences", "prioritized", "table and row", "grid"),
]
PIPELINES = [
    *("base", "sparse dist", "lite", "fused", "semi-sync", "semi-sync with position weights"),
    *("prefetch", "evaluation", "fused evaluation", "hybrid", "threaded", "step in the backward"),
    *("accumulating", "staged"),
]


def assert_trains_as_on_the_wheel(programs, side, scenario, oracle):
    for rank in RANKS:
        ours, kernels = trained(programs, side, scenario, rank)
        wheel, wheels_kernels = trained(programs, "wheel", oracle, rank)
        assert (kernels, wheels_kernels) == ([("fused", "fbgemm_jit")], [("fused", "fbgemm_gpu")])
        assert_close(ours, wheel)


@both_releases
@pytest.mark.parametrize(
    "scenario", [*map("module {}".format, MODULES), *map("pipeline {}".format, PIPELINES)]
)
def test_each_sharded_module_and_each_pipeline_matches_the_wheel(programs, scenario, side):
    assert_trains_as_on_the_wheel(programs, side, scenario, scenario)


@pytest.mark.parametrize("name", ["compiled", "compiled autograd"])
def test_a_compiled_pipeline_matches_the_wheels_eager_one(programs, name):
    assert_trains_as_on_the_wheel(programs, "ours", f"pipeline {name}", "pipeline base")


@both_releases
@pytest.mark.parametrize("name", ["pool", "jagged pool"])
def test_a_sharded_pool_matches_the_wheel(programs, name, side):
    for rank in RANKS:
        found = (programs.result(each, "ranks", f"module {name}", rank) for each in (side, "wheel"))
        assert_equal(*found)


@pytest.mark.parametrize("kind", ["int8", "int4", "fp16", "weighted", "sequences"])
def test_quantized_inference_matches_the_wheel(programs, kind):
    ours, wheel = (programs.result(side, "single", f"serve {kind}") for side in ("ours", "wheel"))
    assert ours["shapes"] == wheel["shapes"]
    assert_close(ours["outputs"], wheel["outputs"])


@pytest.mark.parametrize(
    "way", ["table_wise", "row_wise", "column_wise", "table_wise sequences", "row_wise sequences"]
)
def test_sharded_quantized_inference_matches_the_wheel_and_the_unsharded_model(programs, way):
    ours = programs.result("ours", "single", f"serve {way}")
    assert_close(ours, programs.result("wheel", "single", f"serve {way}"))
    unsharded = "serve sequences" if "sequences" in way else "serve int8"
    assert_close(ours, programs.result("wheel", "single", unsharded)["outputs"])


@pytest.mark.parametrize("kind", ["position weights", "collisions bags", "collisions sequences"])
def test_the_other_sharded_quantized_modules_match_the_wheel(programs, kind):
    ours, wheel = (programs.result(side, "single", f"serve {kind}") for side in ("ours", "wheel"))
    assert wheel.unique().numel() > 20
    assert_close(ours, wheel)


@pytest.mark.parametrize("scenario", ["script plain", "script sharded"])
def test_a_traced_and_scripted_model_serves_in_another_process(programs, scenario):
    ours = programs.result("ours", "single", scenario)
    assert_close(ours, programs.result("wheel", "single", scenario))
    assert_equal(ours["converted"], ours["eager"])
    assert_equal(programs.result("ours", "reload", scenario), ours["eager"])


@pytest.mark.parametrize("scenario", ["export", "export strict"])
def test_an_exported_model_serves_another_batch(programs, scenario):
    ours = programs.result("ours", "single", scenario)
    assert_close(ours, programs.result("wheel", "single", "export"))
    assert_equal(ours["converted"], ours["eager"])


@pytest.mark.parametrize(
    "scenario",
    [
        "accumulated",
        "clipped",
        "clipped by the largest",
        "a rank with no shard",
        "beside unfused tables",
        "sequences",
        "pipeline_with_warm_up",
        "the_manuals_example",
        "refusals",
        "the_default_is_as_before",
        "replicas_under_plain_ddp",
    ],
)
def test_update_at_the_step_on_two_ranks(programs, scenario):
    for rank in RANKS:  # each has compared itself with its twin
        assert programs.result("ours", "stepped", scenario, rank) is None
