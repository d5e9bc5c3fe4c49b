"""Inputs that strain a quantizer, and a call of every operator of the family."""

import pytest
import torch

import fbgemm_jit as fj

NUMBERS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}
E2M1 = (8, 2, 3, 6.0)
# Less than a vector or a pack, a whole number of them, and more than a GPU's group holds at once.
WIDTHS = (1, 3, 4, 8, 12, 16, 17, 32, 48, 50, 64, 129, 260, 1100)


def wheel():
    pytest.importorskip("fbgemm_gpu.quantize")
    return torch.ops.fbgemm


def hard_rows(dim, dtype=torch.float32):
    """All finite, and within what a scale and a bias in float16 can hold."""
    noise, steps = torch.randn(12, dim), torch.arange(dim)
    rows = [
        noise[0],
        noise[1] * 1000,
        noise[2].abs() + 5,
        -noise[3].abs() - 5,
        torch.zeros(dim),
        torch.full((dim,), -3.3),
        1 + noise[4] * 1e-7,
        noise[5] * 1e-5,
        noise[6] * 1e-9,
        noise[7] * 1e-21,
        noise[8] * 1e-39,
        noise[9] * 2 ** (-30 * torch.rand(dim)),
        torch.where(steps == dim - 1, 50, noise[10]),
        torch.where(steps == dim - 1, -50, noise[11]),
        torch.where(steps == 1, 255, steps * 7 % 510 / 2),  # ties
        (steps % 49 - 24) / 4,
    ]
    # Neither torch nor the wheel says which of two zeros is the lesser, so no row has both.
    return torch.stack(rows).to(dtype) + 0


def assert_same(actual, expected):
    """Bit for bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[actual.itemsize]
    torch.testing.assert_close(actual.cpu().view(bits), expected.cpu().view(bits), rtol=0, atol=0)


def calls(x):
    """The arguments of each operator, from float32 `x`, a matrix whose width 8 divides."""
    ops = fj.ops
    fused, nbit = (
        ops.FloatToFused8BitRowwiseQuantized(x),
        ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4),
    )
    blocks = ops.FloatToPaddedFP8RowwiseQuantized(x, True, 12)
    offsets = torch.tensor([0, fused.shape[1], 2 * fused.shape[1]], device=x.device).int()
    ranges = torch.stack([x.amin(1), x.amax(1)], 1) / 2
    return {
        "FloatToFused8BitRowwiseQuantized": (x,),
        "HalfToFused8BitRowwiseQuantized": (x.half(),),
        "FloatOrHalfToFused8BitRowwiseQuantized": (x.bfloat16(),),
        "FloatToFused8BitRowwiseQuantizedOut": (fused.new_empty(0), x),
        "Fused8BitRowwiseQuantizedToFloat": (fused,),
        "Fused8BitRowwiseQuantizedToHalf": (fused,),
        "Fused8BitRowwiseQuantizedToBfloat16": (fused,),
        "Fused8BitRowwiseQuantizedToFloatOrHalf": (fused.roll(8, 1), 1, False),
        "Fused8BitRowwiseQuantizedToFloatOut": (x.new_empty(0), fused),
        "Fused8BitRowwiseQuantizedToFloatMixedDim": (fused.repeat(1, 2), offsets, 0),
        "FloatToFusedNBitRowwiseQuantizedSBHalf": (x, 4),
        "HalfToFusedNBitRowwiseQuantizedSBHalf": (x.half(), 4),
        "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf": (x, 2),
        "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax": (x, 4, ranges),
        "FusedNBitRowwiseQuantizedSBHalfToFloat": (nbit, 4),
        "FusedNBitRowwiseQuantizedSBHalfToHalf": (nbit, 4),
        "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf": (nbit, 4, 1),
        "FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf": (nbit.roll(4, 1), 4, 0),
        "FloatToBfloat16Quantized": (x,),
        "Bfloat16QuantizedToFloat": (x.bfloat16(),),
        "FloatToHFP8Quantized": (x, 4, 7, 240.0),
        "HFP8QuantizedToFloat": (fused, 4, 7),
        "FloatToFP8RowwiseQuantized": (x, True),
        "FP8RowwiseQuantizedToFloat": (ops.FloatToFP8RowwiseQuantized(x, True), True),
        "FloatToPaddedFP8RowwiseQuantized": (x, True, 12),
        "PaddedFP8RowwiseQuantizedToFloat": (blocks, True, 12, x.shape[1]),
        "FloatToMSFPQuantized": (x, 16, 8, 7, 127, 1e-38, 1e38),
        "MSFPQuantizedToFloat": (x, 8, 7, 127),
        "quantize_mx": (x, *E2M1, 32),
        "dequantize_mx": (ops.quantize_mx(x, *E2M1, 32), 32),
        "quantize_mx_cuda": (x, *E2M1, 8),
        "dequantize_mx_cuda": (ops.quantize_mx_cuda(x, *E2M1, 8), 8),
    }


NAMES = [name for name in fj.ops.declared if "quantize" in name.lower()]
