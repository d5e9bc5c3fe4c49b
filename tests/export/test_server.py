"""The example's C++ server gives Python's scores, as TorchScript and as AOTInductor."""

import importlib.util
import os
import re
import subprocess
import sys

import filelock
import pytest
import torch

from examples.deploy import ask
from tests.compat.processes import ENVIRONMENT


def run_module(root, *arguments):
    command = sys.executable, "-m", *arguments
    options = {"cwd": root, "env": os.environ | ENVIRONMENT, "capture_output": True, "text": True}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def demo(can_export, tmp_path_factory, pytestconfig):
    """The folder of `make demo-cpp`, which runs once however many workers there are."""
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "demo"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "output").exists():
            options = "--epochs", "2", "--folder", folder
            output = run_module(pytestconfig.rootpath, "examples.deploy", *options)
            (folder / "output").write_text(output)
    return folder


def test_the_demo_serves_a_native_model(demo):
    output = (demo / "output").read_text()
    errors = {name: float(rmse) for name, rmse in re.findall(r"(\w+) +test RMSE (\S+)", output)}
    assert errors["Python"] == errors["TorchScript"] < 0.95
    assert errors["AOTInductor"] == pytest.approx(errors["Python"], abs=2e-6)
    assert output.count("is 1000000, but feature 1 (table 'movie') has rows 0 to 9065") == 2
    for program in ("server", "runtime.so"):
        assert "python" not in re.sub(r"=>.*", "", subprocess.getoutput(f"ldd {demo / program}"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_threads_get_the_answers_to_their_own_requests(demo):
    script = torch.jit.load(demo / "model.pt")
    requests = [(torch.randint(20, (3 * n,)), torch.arange(3 * n + 1)) for n in range(2, 200)]
    for indices, _ in requests[::3]:
        indices[0] = -len(indices)
    for name in ("model.pt", "model.pt2"):
        replies = ask([demo / "server", demo / "runtime.so", demo / name, "8"], requests)
        for request, reply in zip(requests, replies, strict=True):
            if request[0][0] < 0:
                assert f"indices[0] is {request[0][0]}, but feature 0" in reply
            else:
                torch.testing.assert_close(reply, script(*request))


def test_a_package_gets_only_the_inputs_that_it_was_compiled_for(demo):
    ids, offsets = torch.arange(3), torch.arange(4)
    requests = [(ids.int(), offsets), (ids[:, None], offsets), (ids,)]
    replies = ask([demo / "server", demo / "runtime.so", demo / "model.pt2", "1"], requests)
    assert replies == ["error: this model takes int64 any; int64 any"] * 3


def test_a_quantized_torchrec_dlrm(demo, tmp_path, pytestconfig):
    if not importlib.util.find_spec("torchrec"):
        pytest.skip("needs TorchRec")
    run_module(pytestconfig.rootpath, "tests.export.torchrec_model", tmp_path)
    requests, expected = torch.load(tmp_path / "requests.pt")
    dense, values, lengths = requests[2]
    bad = dense, values[:-1], lengths
    for model in ("plain.pt", "sharded.pt", "exported.pt2"):
        library = (tmp_path / model).with_suffix(".so")
        refusal, *found = ask([demo / "server", library, tmp_path / model, "4"], [bad, *requests])
        assert f"the sum of lengths is {len(values)}" in refusal, model
        torch.testing.assert_close(found, expected)
