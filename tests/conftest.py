import ctypes
import os
import shutil
import subprocess
import zlib

import hypothesis
import pytest
import torch

from fbgemm_jit.ops import launch
from tests.stand_in import backend as stand_in

# A first example may wait for the compiler, so there is no deadline.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cuda-stand-in",
        action="store_true",
        help="run the CUDA kernels on the host; `python -m tests.stand_in` passes this",
    )
    parser.addoption("--fuzz-seeds", type=int, default=0, help="`python -m tests.fuzz` passes this")
    parser.addoption(
        "--managed-memory",
        action="store_true",
        help="also run the tests that allocate CUDA managed memory, which can hang a shared GPU",
    )


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "fuzz" and not config.getoption("--fuzz-seeds")) or None


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*backends): of 'cpu', 'cuda' and 'stand-in'")
    config.addinivalue_line("markers", "gpu: set on each case that runs on a real GPU")
    config.addinivalue_line("markers", "managed_memory: on a real GPU, needs --managed-memory")
    if config.getoption("--cuda-stand-in") and not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise pytest.UsageError("--cuda-stand-in needs a sanitizer: run python -m tests.stand_in")
    # Tests leave the user's own cache alone, and share one among themselves.
    os.environ.setdefault("FBGEMM_JIT_CACHE_DIR", str(config.rootpath / "build" / "test-kernels"))
    # They keep all cores busy, and many a lookup of theirs has no backward pass.
    os.environ.setdefault("FBGEMM_JIT_SIDE_BUILDS", "0")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    backends = ["cpu"]
    if metafunc.config.getoption("--cuda-stand-in"):
        backends = (
            ["cpu", "stand-in"] if metafunc.config.getoption("--fuzz-seeds") else ["stand-in"]
        )
    elif torch.cuda.is_available():
        backends.append(pytest.param("cuda", marks=pytest.mark.gpu))
    metafunc.parametrize("backend", backends, indirect=True)


def pytest_collection_modifyitems(config, items):
    kept, left_out = [], []
    for item in items:
        backend = item.callspec.params["backend"] if "backend" in item.fixturenames else None
        only_on = item.get_closest_marker("only_on")
        if backend is None:
            fits = not config.getoption("--cuda-stand-in")
        elif backend == "stand-in" and only_on and only_on.args == ("cuda",):
            fits = True
            item.add_marker(pytest.mark.skip("needs a real GPU"))
        else:
            fits = only_on is None or backend in only_on.args
        if item.get_closest_marker("managed_memory") and backend in ("cuda", None):
            fits = fits and config.getoption("--managed-memory")
        (kept if fits else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch):
    """Whose kernels run: "cpu", "cuda", or "stand-in" for CUDA's on the host."""
    if request.param == "stand-in":
        stand_in.install(monkeypatch, seed=zlib.crc32(request.node.nodeid.encode()))
    yield request.param
    if request.param == "cuda":
        torch.cuda.synchronize()
    # Operators share a mailbox, so a test that fails could leave its fault to the next.
    launch._mailboxes.clear()


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "cuda" else "cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def forks(set_threads):
    set_threads(1)  # OpenMP's threads do not survive a fork


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and the start of a command that sees a disk of 1 MiB there."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=1m,mode=755 x "$0" && exec "$@"'
    start = ["unshare", "-rm", "sh", "-c", mount, folder]
    if not shutil.which("unshare") or subprocess.run([*start, "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    return folder, start
