"""The real nvcc builds the kernels of keyed tables."""

import pytest

from fbgemm_jit import jit
from fbgemm_jit.embedding.keyed.in_use import EVICT_IDLE
from fbgemm_jit.embedding.store import key_index
from fbgemm_jit.embedding.variants import Keys
from fbgemm_jit.jit.target import cuda_target

pytestmark = pytest.mark.usefixtures("cuda_torch")


@pytest.mark.parametrize("variant", [Keys(), EVICT_IDLE, key_index.USE], ids=lambda v: v.label())
def test_it_builds_with_no_spill_or_warning(variant, monkeypatch, tmp_path):
    monkeypatch.setenv("FBGEMM_JIT_CACHE_DIR", str(tmp_path))
    jit.load(variant, cuda_target(9, 0))
    [library] = tmp_path.glob("*-sm_90/*/kernel.so")
    log = library.parent.with_suffix(".log").read_text()
    assert log.count(" 0 bytes spill stores") == log.count("spill stores") > 0
    assert "warning" not in log
