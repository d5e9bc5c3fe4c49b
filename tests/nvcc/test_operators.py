"""The real nvcc builds each kernel that an operator's cases reach."""

import re
from unittest import mock

import pytest

import fbgemm_jit as fj
from fbgemm_jit import jit
from fbgemm_jit.embedding.deltas.changes import FINGERPRINT
from fbgemm_jit.embedding.store import cache as row_cache
from fbgemm_jit.jit.target import cuda_target
from fbgemm_jit.ops import launch
from fbgemm_jit.ops.cache import policy
from fbgemm_jit.runtime import backends
from fbgemm_jit.runtime.backends import CPU, CUDA
from fbgemm_jit.runtime.threads import thread_team
from tests.ops.cases import CASES, Draw

pytestmark = pytest.mark.usefixtures("cuda_torch")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


def operations_of(case, monkeypatch):
    """Takes the GPU's way through Python, while the CPU's kernels give the results."""
    reached = set()

    def run_on_cpu(operation, result, fields, names, fault):
        reached.add(operation)
        kernel, pack = launch.cpu_kernel(operation)
        return kernel(launch._pack(pack, [*thread_team()], fields), fault)

    with monkeypatch.context() as patch:
        patch.setattr(backends, "_of_cpu_tensors", CUDA)
        patch.setattr(policy, "backend_of", lambda tensor: CPU)  # whose kernel needs sorted keys
        patch.setattr(launch, "_run_on_gpu", run_on_cpu)
        patch.setattr(launch, "_mailbox", lambda device: mock.Mock(is_due=bool))
        # These seeds share their dtypes, since each dtype costs a build.
        for seed in range(1, 48, 6):
            getattr(fj.ops, case.name)(**case.make(Draw(case.name, seed)))
    return reached


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_builds_with_no_spill_or_warning(case, cache, monkeypatch):
    operations = operations_of(case, monkeypatch)
    if not operations:
        pytest.skip("it is made of torch's own operators")
    check_builds(operations, cache, monkeypatch)


def test_the_row_cache_builds(cache, monkeypatch):
    check_builds(row_cache.OPERATIONS, cache, monkeypatch)


def test_the_fingerprints_build(cache, monkeypatch):
    check_builds([FINGERPRINT], cache, monkeypatch)


def test_the_cpus_own_kernels_build_since_a_recorded_list_serves_any_target(cache, monkeypatch):
    of_each_header = {operation.header: operation for operation in launch.FALLBACKS}
    check_builds(of_each_header.values(), cache, monkeypatch)


def check_builds(operations, cache, monkeypatch):
    monkeypatch.setenv("FBGEMM_JIT_CACHE_DIR", str(cache))
    before = set(cache.glob("*/*.log"))
    for operation in operations:
        jit.load(operation, cuda_target(9, 0))
    for path in set(cache.glob("*/*.log")) - before:
        assert set(re.findall(r"(\d+) bytes spill", path.read_text())) == {"0"}
        assert "warning" not in path.read_text()
