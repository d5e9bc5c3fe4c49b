import sys

import pytest
import torch


@pytest.fixture(scope="session")
def can_export():
    if sys.platform != "linux" or torch.__version__ < (2, 10):
        pytest.skip("a library needs Linux and torch 2.10")
