import pytest
import torch
from torch.testing import assert_close

from fbgemm_jit.compat.configs.row_types import FP8QuantizationConfig, SparseType
from fbgemm_jit.compat.quantize import rows as ours
from tests.compat.inference.modules import for_wheel

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
CONFIG = FP8QuantizationConfig(4, 7)


@pytest.mark.parametrize("name", ["fp32", "fp16", "fp8", "int8", "int4", "int2"])
def test_bytes_and_values_are_the_wheels(name):
    wheel, kind = pytest.importorskip("fbgemm_gpu.tbe.utils.quantize"), SparseType(name)
    values = torch.randn(50, 24)
    results = []
    for side, its_kind in ((ours, kind), (wheel, for_wheel(kind))):
        codes, scaling = side.quantize_embs(values, its_kind, CONFIG)
        decoded = side.dequantize_embs(codes, scaling, its_kind, True, CONFIG)
        faked = codes.clone(), scaling, values * 3
        side.fake_quantize_embs(*faked, its_kind, True, CONFIG)
        results.append([codes, scaling, decoded, faked])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        (SparseType.FP8, AssertionError, "FP8QuantizationConfig"),
        (SparseType.BF16, RuntimeError, "no bf16 rows"),
        (SparseType.INT2, RuntimeError, "whole bytes"),
    ],
)
def test_refusals(kind, error, words):
    with pytest.raises(error, match=words):
        ours.quantize_embs(torch.ones(2, 6), kind)
