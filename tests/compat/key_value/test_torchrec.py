"""TorchRec's key-value kernels, which no public build of FBGEMM can run for comparison."""

import importlib.util
import os
import subprocess
import sys

import filelock
import pytest
import torch

from tests.compat.key_value.plain import CASES
from tests.compat.processes import ENVIRONMENT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="needs TorchRec")


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    """Runs the program once, however many pytest workers ask for it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "key_value"
    folder.mkdir(exist_ok=True)
    log = folder / "log"
    with filelock.FileLock(folder / "lock"):
        if not log.exists():
            with log.open("a") as output:
                run_ranks(folder, pytestconfig.rootpath, output)
    assert all((folder / f"{rank}.pt").exists() for rank in (0, 1)), log.read_text()
    return folder, [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def run_ranks(folder, root, output):
    command = [sys.executable, "-m", "tests.compat.key_value.programs", folder]
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(folder)}
    options = {"cwd": root, "env": environment, "stdout": output, "stderr": output}
    processes = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        for process in processes:
            process.wait(timeout=1200)
    finally:
        for process in processes:
            process.kill()


def assert_passed(results, scenario):
    for rank in results[1]:
        assert rank[scenario] is None, rank[scenario]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "scenario",
    [
        "trains alone",
        "trains on two ranks",
        "resumes on more ranks",
        "resumes on fewer ranks",
        "resumes from each rank's file",
    ],
)
def test_each_kernel(results, case, scenario):
    assert_passed(results, f"{case} {scenario}")


@pytest.mark.parametrize(
    "scenario",
    [
        "torchrecs_entries",
        "load_in_place",
        "wrong_checkpoints",
        "loads_that_lack_rows",
        "old_state_dict",
        "one_file",
        "whole_tables",
        "beside_other_tables",
        "refusals",
        "replicas",
        "evict_by_time",
        "evict_by_count",
        "evict_by_both",
        "spare_rows_in_use",
        "serve",
        "serve_from_float",
    ],
)
def test_scenario(results, scenario):
    assert_passed(results, scenario)


def test_files_go_with_their_process(results):
    assert [list(each.iterdir()) for each in results[0].glob("ssd?")] == [[], []]
