"""The real nvcc builds the kernels of the pruning operators and of the row update."""

import re

import pytest

from fbgemm_jit import jit
from fbgemm_jit.jit.target import cuda_target
from fbgemm_jit.ops.pruning import maps, update

pytestmark = pytest.mark.usefixtures("cuda_torch")

# Insertion is not among them, since it runs on the CPU.
OPERATIONS = [
    maps.ARRAY_LOOKUP,
    maps.ARRAY_LOOKUP_BY_TABLE,
    maps.HASHMAP_LOOKUP,
    update.PLAN_UPDATES,
    update.COPY_ROWS,
]


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.operation)
def test_it_builds_and_keeps_everything_in_registers(operation, monkeypatch, tmp_path):
    monkeypatch.setenv("FBGEMM_JIT_CACHE_DIR", str(tmp_path))
    jit.load(operation, cuda_target(9, 0))
    [library] = tmp_path.glob("*-sm_90/*/kernel.so")
    log = library.parent.with_suffix(".log").read_text()
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert set(usage) == {("0", "0", "0")}
    assert "warning" not in log
