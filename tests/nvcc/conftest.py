import pytest
import torch


@pytest.fixture
def cuda_torch():
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch, as `make test-cuda` has")
