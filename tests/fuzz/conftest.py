import pytest


@pytest.fixture
def seeds(pytestconfig):
    """Each is printed, so that a failure's captured output ends with its own."""

    def announced():
        for seed in range(1000, 1000 + pytestconfig.getoption("--fuzz-seeds")):
            print(f"seed {seed}")
            yield seed

    return announced()
