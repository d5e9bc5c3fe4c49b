"""Real nvcc builds each codec, each layout and each dtype of the quantize operators."""

import re

import pytest
import torch

from fbgemm_jit import jit
from fbgemm_jit.jit.target import cuda_target
from fbgemm_jit.ops import codecs

pytestmark = pytest.mark.usefixtures("cuda_torch")

CASES = [
    ("encode_rows", "Fused8", torch.float32, "Even", 9),
    ("encode_rows", "NBit<2>", torch.float16, "Even", 8),
    ("encode_rows", "ScaledFp8", torch.bfloat16, "Even", 8),
    ("encode_rows", "Mx4<false>", torch.float32, "Even", 9),
    ("encode_rows", "Msfp", torch.float16, "Even", 9),
    ("decode_rows", "Fused8", torch.float16, "Segments", 8),
    ("decode_rows", "ScaledFp8", torch.float32, "Joined", 9),
    ("decode_rows", "Mx4<true>", torch.bfloat16, "Even", 8),
]


@pytest.mark.parametrize(("primitive", "struct", "dtype", "layout", "major"), CASES)
def test_everything_stays_in_registers(
    monkeypatch, tmp_path, primitive, struct, dtype, layout, major
):
    monkeypatch.setenv("FBGEMM_JIT_CACHE_DIR", str(tmp_path))
    jit.load(codecs.operation(primitive, struct, dtype, layout), cuda_target(major, 0))
    [log] = [path.read_text() for path in tmp_path.glob(f"*-sm_{major}0/*.log")]
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert set(usage) == {("0", "0", "0")}
    assert "warning" not in log
