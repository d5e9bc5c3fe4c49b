"""A library with CUDA targets builds and links, and still serves a machine that has no GPU."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from tests.export.cases import native, valid_calls
from tests.export.support import assert_same_outcome, export_for, replayed

pytestmark = pytest.mark.usefixtures("cuda_torch")
HEADER = Path(fj.__file__).parent / "csrc/host/gpu.h"


def test_a_library_for_a_cpu_and_a_gpu(tmp_path):
    if torch.__version__ < (2, 10):
        pytest.skip("a library needs torch 2.10")
    calls = [*native(row_alignment=16), *valid_calls("offsets_range", 1)]
    labels = export_for(calls, path := tmp_path / "both.so", targets=["generic", "sm_90"])
    assert sum(label.endswith("for sm_90") for label in labels) == len(labels) / 2 == 4
    assert re.search(rb"-arch sm_90", path.read_bytes())
    found = replayed(calls, path)
    assert found["errors"] == [""]
    for call, outcome in zip(calls, found["outcomes"], strict=True):
        assert_same_outcome(call, outcome)


@pytest.mark.parametrize(
    "name", ["aoti_torch_get_current_cuda_stream", "torch_cuda_stream_synchronize"]
)
def test_torch_has_the_functions_that_a_library_looks_for(name):
    assert f'"libtorch_cuda.so", "{name}"' in " ".join(HEADER.read_text().split())
    assert hasattr(ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD | os.RTLD_LAZY), name)
