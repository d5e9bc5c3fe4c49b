"""`install()` and the companion distribution. Both last for a process, so each test starts one."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.compat.processes import ENVIRONMENT


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | ENVIRONMENT | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


INSTALL = """
import sys, pytest, torch, fbgemm_jit as fj
assert not hasattr(torch.ops.fbgemm, "offsets_range")
fj.install()
import fbgemm_gpu
finders = list(sys.meta_path)
fj.install()
assert sys.meta_path == finders and sys.modules["fbgemm_gpu"] is fbgemm_gpu

assert fbgemm_gpu.split_embedding_configs.SparseType.__module__.startswith("fbgemm_jit.")
assert not hasattr(fbgemm_gpu, "absent")
with pytest.raises(ModuleNotFoundError):
    import fbgemm_gpu.docs  # which the wheel has
assert not torch.ops.loaded_libraries

ops = torch.ops.fbgemm
assert all(hasattr(ops, name) for name in fj.ops.declared)
values = torch.ones(3, 1, requires_grad=True)
padded = ops.jagged_2d_to_dense(values, ops.asynchronous_complete_cumsum(torch.tensor([1, 2])), 1)
padded.sum().backward()
assert values.grad.flatten().tolist() == [1, 1, 0]

unified = ops.new_unified_tensor(torch.ones(1, dtype=torch.int32), [2, 1], False)
assert unified.tolist() == [[0], [0]] and unified.dtype == torch.int32
assert ops.is_uvm_tensor(unified) is False

with pytest.raises(NotImplementedError, match="TensorQueue"):
    torch.classes.fbgemm.TensorQueue(values)
with pytest.raises(RuntimeError, match="Absent"):
    torch.classes.fbgemm.Absent
assert torch.classes.c10d.ProcessGroup
"""


def test_install_provides_the_modules_and_operators_and_is_safe_twice():
    python("-c", INSTALL)


TOO_LATE = """
import pytest, fbgemm_gpu, fbgemm_jit as fj
with pytest.raises(fj.Error, match="already imported.*before importing"):
    fj.install()
from fbgemm_gpu.split_embedding_configs import SparseType
assert SparseType.__module__.startswith("fbgemm_gpu.")
"""


@needs("fbgemm_gpu")
def test_install_refuses_and_changes_nothing_once_the_wheel_is_imported():
    python("-c", TOO_LATE)


@needs("torchrec")
def test_every_operator_that_torchrec_names_exists():
    folder = Path(importlib.util.find_spec("torchrec").origin).parent
    named = {
        name
        for path in folder.rglob("*.py")
        if not re.search("test|benchmark", str(path.relative_to(folder)))
        for name in re.findall(r"torch\.ops\.fbgemm\.(\w+)", path.read_text(encoding="utf-8"))
    }
    script = "import sys, torch, fbgemm_jit; fbgemm_jit.install()\n"
    script += "print(*(name for name in sys.argv[1:] if not hasattr(torch.ops.fbgemm, name)))"
    absent = python("-c", script, *sorted(named)).stdout.split()
    assert named
    assert absent == []


@pytest.fixture(scope="module")
def companion(tmp_path_factory, pytestconfig):
    """The built distribution, unpacked. On PYTHONPATH it comes before any FBGEMM wheel."""
    folder = tmp_path_factory.mktemp("companion")
    ignore = shutil.ignore_patterns("build", "*.egg-info")
    source = shutil.copytree(pytestconfig.rootpath / "companion", folder / "source", ignore=ignore)
    python("-m", "build", "--no-isolation", "--wheel", source)
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@needs("torchrec")
def test_the_companion_meets_torchrecs_requirement_and_requires_this_package(companion):
    (built,) = importlib.metadata.distributions(path=[str(companion)])
    required = [Requirement(line) for line in importlib.metadata.requires("torchrec")]
    (met,) = (each for each in required if each.name == canonicalize_name(built.name))
    assert built.version in met.specifier & "==1.9.0"
    assert [canonicalize_name(name) for name in built.requires] == ["fbgemm-jit"]


SPAWN = """
import multiprocessing
from fbgemm_gpu.split_embedding_configs import SparseType
import fbgemm_gpu, torch

def work(kind):
    sums = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2]))
    print(kind is SparseType.INT4, type(kind).__module__.split(".")[0], sums.tolist())

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work, args=[SparseType.INT4])
    worker.start()
    worker.join()
    import fbgemm_jit
    fbgemm_jit.install()
    print(fbgemm_gpu.__version__)
"""


def test_the_companion_needs_no_line_of_code_even_in_a_spawned_worker(companion, tmp_path):
    (tmp_path / "program.py").write_text(SPAWN)
    done = python(tmp_path / "program.py", PYTHONPATH=companion)
    assert done.stdout.splitlines() == ["True fbgemm_jit [0, 1, 3]", "1.9.0"], done.stderr


@needs("torchrec")
def test_the_dlrm_example_learns_through_the_companion_and_its_ranks_build_each_kernel_once(
    companion, tmp_path, pytestconfig
):
    example = pytestconfig.rootpath / "examples/dlrm.py"
    assert "fbgemm_jit" not in example.read_text()
    done = python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *("--nproc-per-node=2", example, "--steps=100"),
        PYTHONPATH=companion,
        FBGEMM_JIT_CACHE_DIR=tmp_path,
        FBGEMM_JIT_SIDE_BUILDS="1",
    )
    built = re.findall(r"fbgemm_jit: building (\w+)", done.stderr)
    assert "update" in built
    assert len(built) == len(list(tmp_path.glob("*/*/kernel.so")))
    first, _, last = map(float, re.findall(r"loss (\d\.\d+)", done.stdout))
    # The dense features alone give about 0.65.
    assert first > 0.65 and last < 0.5
