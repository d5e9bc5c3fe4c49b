"""Against the FBGEMM wheel, wherever that runs and is right."""

import math

import pytest
import torch

from fbgemm_jit import ops
from tests.ops.quantize_support import E2M1, WIDTHS, assert_same, hard_rows, wheel


@pytest.fixture
def both(device):
    def check(name, *arguments):
        expected = getattr(wheel(), name)(
            *(a.clone() if torch.is_tensor(a) else a for a in arguments)
        )
        moved = (a.to(device) if torch.is_tensor(a) else a for a in arguments)
        assert_same(getattr(ops, name)(*moved), expected)
        return expected

    return check


@pytest.mark.only_on("cpu")  # CUDA has another layout
@pytest.mark.parametrize("dim", WIDTHS)
def test_fused8_encoders(both, dim):
    x, half = (hard_rows(dim, dtype).view(2, -1, dim) for dtype in (torch.float32, torch.float16))
    both("FloatToFused8BitRowwiseQuantized", x)
    both("HalfToFused8BitRowwiseQuantized", half)
    both("FloatOrHalfToFused8BitRowwiseQuantized", half)
    both("FloatToFused8BitRowwiseQuantizedOut", torch.empty(0, dtype=torch.uint8), x)


@pytest.mark.parametrize("dim", WIDTHS)
def test_fused8_decoders(both, dim):
    encoded = wheel().FloatToFused8BitRowwiseQuantized(hard_rows(dim))
    both("Fused8BitRowwiseQuantizedToFloat", encoded)
    both("Fused8BitRowwiseQuantizedToHalf", encoded)
    both("Fused8BitRowwiseQuantizedToFloatOut", torch.empty(0), encoded)
    both("Fused8BitRowwiseQuantizedToFloatOrHalf", encoded.roll(8, 1), 0, False)
    served = wheel().FloatToFusedNBitRowwiseQuantizedSBHalf(hard_rows(2 * dim), 8).roll(4, 1)
    both("Fused8BitRowwiseQuantizedToFloatOrHalf", served, 0, False, False)


@pytest.mark.parametrize("dim", WIDTHS)
def test_fused8_to_bfloat16(device, dim):
    x = torch.cat([hard_rows(dim), torch.full((1, dim), 1 + 2**-8)])
    encoded = wheel().FloatToFused8BitRowwiseQuantized(x)
    exact = wheel().Fused8BitRowwiseQuantizedToFloat(encoded)
    ours = ops.Fused8BitRowwiseQuantizedToBfloat16(encoded.to(device)).cpu()
    assert_same(ours, exact.bfloat16())
    # The wheel rounds ties away from zero, except in the columns that it narrows with AVX-512.
    # There they go to even, and subnormals are flushed.
    theirs, bits = wheel().Fused8BitRowwiseQuantizedToBfloat16(encoded), exact.view(torch.int32)
    flushed = (exact.abs() < 2**-126) & (theirs == 0)
    away = (bits % 2**16 == 2**15) & (theirs.float().view(torch.int32) == bits + 2**15)
    assert_same(ours[~(flushed | away)], theirs[~(flushed | away)])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("dim", [8, 24, 64, 136, 1104])
def test_nbit(both, bits, dim):
    x = hard_rows(dim)
    encoded = both("FloatToFusedNBitRowwiseQuantizedSBHalf", x, bits)
    both("FusedNBitRowwiseQuantizedSBHalfToFloat", encoded, bits)
    both("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", encoded, bits)
    ranges = torch.stack(x.aminmax(dim=1), 1) / 2
    both("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax", x, bits, ranges)
    if bits == 4:
        half = hard_rows(dim, torch.float16)
        both("HalfToFusedNBitRowwiseQuantizedSBHalf", half, bits)
        both("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", half, bits)
        both("FusedNBitRowwiseQuantizedSBHalfToHalf", encoded, bits)


@pytest.mark.parametrize(
    ("name", "options"),
    [("FloatToFused8BitRowwiseQuantized", ()), ("FloatToFusedNBitRowwiseQuantizedSBHalf", (4,))],
)
@pytest.mark.parametrize("highest", [0.0, 1.0])
def test_the_bias_of_a_row_with_both_zeros_is_the_negative_one(device, name, options, highest):
    """The wheel's depends on the columns that they are in. No other bit may differ."""
    x = torch.zeros(36, 40).fill_diagonal_(-0.0)
    x[:, -1] = highest
    expected = getattr(wheel(), name)(x, *options)
    assert set(expected[:, -1].tolist()) == {0, 128}
    expected[:, -1] = 128
    assert_same(getattr(ops, name)(x.to(device), *options), expected)


@pytest.mark.only_on("cpu")
@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
@pytest.mark.parametrize(("dtype", "bits"), [("quint8", 8), ("quint4x2", 4), ("quint2x4", 2)])
def test_quantized_tensors(backend, dtype, bits):
    served = wheel().FloatToFusedNBitRowwiseQuantizedSBHalf(hard_rows(24), bits).roll(4, 1)
    shape = len(served), served.shape[1] * 8 // bits
    tensor = torch.quantize_per_tensor(torch.zeros(shape), 0.5, 1, getattr(torch, dtype))
    tensor.untyped_storage().copy_(served.untyped_storage())
    name = "FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf"
    assert_same(getattr(ops, name)(tensor, bits, 0), getattr(wheel(), name)(tensor, bits, 0))


def test_bfloat16_and_hfp8(both):
    x = hard_rows(1100)
    x[0, :4] = torch.tensor([math.inf, -math.inf, math.nan, 1 + 2**-8])
    both("Bfloat16QuantizedToFloat", both("FloatToBfloat16Quantized", x))
    for ebits, bias, largest in [(4, 7, 240.0), (4, 15, 0.9375), (5, 31, 0.875), (2, 1, 3.3)]:
        encoded = both("FloatToHFP8Quantized", x, ebits, bias, largest)
        both("HFP8QuantizedToFloat", encoded, ebits, bias)


@pytest.mark.parametrize("mode", [None, 0, 1, 2, 4])
@pytest.mark.parametrize(("dim", "size"), [(64, 32), (45, 32), (50, 8)])
def test_mx(both, mode, dim, size):
    # The wheel's logarithm misplaces a largest magnitude that is at a threshold, so none is.
    x = (hard_rows(dim) * 1.01).view(2, -1, dim)
    both("dequantize_mx", both("quantize_mx", x, *E2M1, size, mode), size)
    both("dequantize_mx", both("quantize_mx", x[:0], *E2M1, size, mode), size)
