import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.jit.workers import Machine


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    machine.close()


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("built"))
    assert machine.start(CXX="").result() == "right"
    return machine.cache


@pytest.fixture
def warm(machine, _built):
    """A machine with the default compiler, and a copy of a cache that holds `look_up`'s kernel."""
    shutil.copytree(_built, machine.cache)
    del machine.environment["CXX"]
    return machine


@pytest.fixture
def public():
    """A folder that other users can enter, as pytest's own they cannot."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
