import os

import hypothesis
import pytest
import torch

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


def pytest_configure(config):
    # Tests leave the user's own cache alone, and share one among themselves.
    os.environ.setdefault("FBGEMM_JIT_CACHE_DIR", str(config.rootpath / "build" / "test-kernels"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
