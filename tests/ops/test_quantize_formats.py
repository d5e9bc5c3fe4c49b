"""Each format's bytes and values, against its definition."""

import math

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit import ops
from fbgemm_jit.jit import target
from fbgemm_jit.ops import codecs, launch
from tests.ops import quantize_reference as reference
from tests.ops.quantize_support import E2M1, NUMBERS, WIDTHS, assert_same, hard_rows

F32, F16, BF16 = NUMBERS
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)[None]


def check_fused8(x, device, on_gpu):
    encoded = ops.FloatOrHalfToFused8BitRowwiseQuantized(x.to(device))
    assert_same(encoded, reference.to_fused8(x, on_gpu))
    decoded = ops.Fused8BitRowwiseQuantizedToFloatOrHalf(encoded, NUMBERS[x.dtype])
    assert_same(decoded, reference.from_fused(encoded.cpu(), 8, F32).to(x.dtype))
    first = encoded.roll(8, 1)
    assert_same(ops.Fused8BitRowwiseQuantizedToFloatOrHalf(first, NUMBERS[x.dtype], False), decoded)


def check_nbit(x, device, bits):
    encoded = ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(x.to(device), bits)
    assert_same(encoded, reference.to_nbit(x, bits))
    expected, options = reference.from_fused(encoded.cpu(), bits, F16), (bits, NUMBERS[x.dtype])
    for decoded in (
        ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(encoded, *options),
        ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(encoded.roll(4, 1), *options, False),
        ops.FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf(encoded.roll(4, 1), *options),
    ):
        assert_same(decoded, expected.to(x.dtype))


def check_fp8_rows(x, device, forward):
    encoded = ops.FloatToFP8RowwiseQuantized(x.to(device), forward)
    assert_same(encoded, reference.to_fp8_rows(x, forward))
    decoded = ops.FP8RowwiseQuantizedToFloat(encoded, forward, NUMBERS[x.dtype])
    assert_same(decoded, reference.from_fp8_rows(encoded.cpu(), forward).to(x.dtype))


def check_mx_cuda(size, device, dtype=F32):
    x = torch.cat([hard_rows(2 * size), torch.full((1, 2 * size), -3e38)]).view(1, -1)
    encoded = ops.quantize_mx_cuda(x[0].to(device), *E2M1, size, False, 4)
    assert_same(encoded, reference.to_mx4(x, size, 1, high_first=True)[0])
    for codes in (encoded.cpu(), torch.randint(250, encoded.shape, dtype=torch.uint8)):
        expected = reference.from_mx4(codes[None], size, high_first=True)[0].to(dtype)
        assert_same(ops.dequantize_mx_cuda(codes.to(device), size, NUMBERS[dtype]), expected)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_fused8(backend, device, dtype):
    for dim in WIDTHS:
        check_fused8(hard_rows(dim, dtype), device, backend != "cpu")


@pytest.mark.parametrize(("bits", "dtype"), [(2, F32), (4, F32), (8, F32), (4, F16), (2, BF16)])
def test_nbit(device, bits, dtype):
    for dim in WIDTHS:
        check_nbit(hard_rows(dim + -dim % (8 // bits), dtype), device, bits)


def test_nan_of_any_payload_stays_nan_in_bfloat16(device):
    scaling = torch.tensor([[0x7FFFFFFF, 0], [0, -1]], dtype=torch.int32)
    encoded = reference.as_bytes(EVERY_BYTE.expand(2, -1), scaling).to(device)
    assert ops.Fused8BitRowwiseQuantizedToBfloat16(encoded).isnan().all()


def test_8_bit_rows_with_a_float16_scaling_first(device):
    encoded = reference.to_nbit(hard_rows(21), 8)
    first = encoded.roll(4, 1).to(device)
    decoded = ops.Fused8BitRowwiseQuantizedToFloatOrHalf(first, 0, False, False)
    assert_same(decoded, reference.from_fused(encoded, 8, F16))


@pytest.mark.parametrize("dim", [6, 1100])
def test_a_given_range_clips(device, dim):
    x, ranges = torch.randn(5, dim), torch.stack([-torch.rand(5), torch.rand(5)], 1)
    encode = ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax
    assert_same(encode(x.to(device), 4, ranges.to(device)), reference.to_nbit(x, 4, ranges))


@pytest.mark.parametrize(("dtype", "offsets_dtype"), [(F32, torch.int32), (F16, torch.int64)])
def test_mixed_dimensions(device, dtype, offsets_dtype):
    parts = [reference.to_fused8(hard_rows(dim), False) for dim in (4, 1, 700, 33, 64)]
    parts.insert(2, torch.zeros(len(parts[0]), 8, dtype=torch.uint8))
    offsets = torch.tensor([0, *(part.shape[1] for part in parts)]).cumsum(0, dtype=offsets_dtype)
    decoded = ops.Fused8BitRowwiseQuantizedToFloatMixedDim(
        torch.cat(parts, 1).to(device), offsets.to(device), NUMBERS[dtype]
    )
    assert_same(decoded, torch.cat([reference.from_fused(p, 8, F32) for p in parts], 1).to(dtype))


def test_bfloat16_ties_go_away_from_zero(device):
    x = torch.cat([hard_rows(1100).flatten(), torch.tensor([math.inf, -3.4e38, -0.0])])
    is_tie = x.view(torch.int32) % 2**16 == 2**15
    x = torch.cat([x[~is_tie], torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 3 * 2**-8])])
    expected = x.bfloat16()
    expected[-3:] = torch.tensor([1 + 2**-7, -1 - 2**-7, 1 + 2**-6])
    assert_same(ops.FloatToBfloat16Quantized(x.to(device)), expected)
    assert_same(ops.Bfloat16QuantizedToFloat(expected.to(device)), expected.float())
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32, device=device).view(F32)
    assert ops.FloatToBfloat16Quantized(nans).isnan().all()


@pytest.mark.parametrize(
    ("ebits", "bias", "largest"),
    [
        (4, 7, 240.0),
        (4, 7, 100.0),
        (4, 7, math.inf),
        (5, 15, 57344.0),
        (1, -109, math.inf),
        (1, 121, 1.0),
        (7, 0, math.inf),
        (7, 127, 1.0),
    ],
)
def test_hfp8_at_every_code_and_every_tie(device, ebits, bias, largest):
    table = reference.minifloats(ebits, bias)
    ties = ((table[1:] + table[:-1]) / 2).float()
    beside = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, math.inf)]
    x = torch.cat([table.float(), ties, *beside, torch.tensor([1e-45, 3e38, math.inf, math.nan])])
    x = torch.stack([x, -x])
    encoded = ops.FloatToHFP8Quantized(x.to(device), ebits, bias, largest)
    assert_same(encoded, reference.to_hfp8(x, ebits, bias, largest))
    decoded = ops.HFP8QuantizedToFloat(EVERY_BYTE.to(device), ebits, bias)
    assert_same(decoded, reference.from_hfp8(EVERY_BYTE, ebits, bias))


@pytest.mark.parametrize(("forward", "dtype"), [(True, F32), (False, F32), (True, BF16)])
def test_fp8_rows(device, forward, dtype):
    for dim in WIDTHS:
        check_fp8_rows(hard_rows(dim, dtype), device, forward)
    for count in (20, 21):
        check_fp8_rows(torch.zeros(count, 5, dtype=dtype), device, forward)


@pytest.mark.parametrize(("forward", "dtype"), [(True, F32), (False, F16)])
@pytest.mark.parametrize(("dim", "size"), [(1, 4), (32, 32), (96, 32), (100, 32), (5, 600)])
def test_fp8_blocks(device, forward, dtype, dim, size):
    for x in (hard_rows(dim), torch.randn(1, dim)):
        encoded = ops.FloatToPaddedFP8RowwiseQuantized(x.to(device), forward, size)
        assert_same(encoded, reference.to_fp8_blocks(x, forward, size))
        expected = reference.from_fp8_blocks(encoded.cpu(), forward, size).to(dtype)
        assert expected.shape == x.shape
        for hint in (-1, dim):
            options = forward, size, hint, NUMBERS[dtype]
            assert_same(ops.PaddedFP8RowwiseQuantizedToFloat(encoded, *options), expected)


def test_joined_fp8_blocks_decode_to_their_joined_values(device):
    pieces = [torch.randn(dim, device=device) for dim in (5, 64, 1, 700, 31)]
    encoded = [ops.FloatToPaddedFP8RowwiseQuantized(piece, True, 32) for piece in pieces]
    expected = [reference.from_fp8_blocks(each.cpu()[None], True, 32)[0] for each in encoded]
    decoded = ops.PaddedFP8RowwiseQuantizedToFloat(torch.cat(encoded), True, 32)
    assert_same(decoded, torch.cat(expected))


@pytest.mark.parametrize(("mode", "dtype"), [(None, F32), (0, F32), (1, F32), (4, F32), (2, F16)])
def test_mx(device, mode, dtype):
    edges = torch.tensor([1, 2**0.5, 1.75, 2, 2**-126, 3e38 if dtype is F32 else 1])
    edges = torch.cat([edges, *(edges.nextafter(torch.tensor(to)) for to in (0.0, math.inf))])
    cases = [(hard_rows(dim), size) for dim, size in [(64, 32), (45, 32), (7, 2), (1100, 1030)]]
    for x, size in [*cases, (edges[:, None], 2)]:
        encoded = ops.quantize_mx(x.to(device, dtype), *E2M1, size, mode)
        assert_same(encoded, reference.to_mx4(x.to(dtype), size, 2 if mode is None else mode))
        assert_same(ops.dequantize_mx(encoded, size), reference.from_mx4(encoded.cpu(), size))


def test_mx_rounds_its_exponent_at_random_and_repeatably(device):
    x = torch.tensor([1.5, 1.6, 1.9], device=device)[:, None].expand(3, 4000)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(ops.quantize_mx(x, *E2M1, 2, 3)[:, 1::2].cpu())
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    assert draws[0].unique().tolist() == [125, 126]
    assert (draws[0] == 126).float().mean(1).tolist() == pytest.approx([0, 0.2, 0.8], abs=0.04)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_mx_cuda(device, dtype):
    for size in (6, 32, 96, 1024):
        check_mx_cuda(size, device, dtype)


@pytest.mark.parametrize(
    ("size", "mbits", "bias", "largest"),
    [
        (16, 7, 127, 3e38),
        (5, 3, 3, 6.0),
        (1, 1, 200, 1e4),
        (700, 23, 140, 1e30),
        (32, 20, -2, 99.0),
    ],
)
def test_msfp(device, size, mbits, bias, largest):
    for dim in (3, 50, 1100):
        x = hard_rows(dim)
        rounded = ops.FloatToMSFPQuantized(x.to(device), size, 8, mbits, bias, 1e-38, largest)
        assert_same(rounded, reference.to_msfp(x, size, mbits, bias, largest))
        assert_same(ops.MSFPQuantizedToFloat(rounded, 8, mbits, bias), rounded)


def test_msfp_keeps_nan_and_caps_infinity(device):
    x = torch.tensor([[math.nan, -math.inf, -0.0]], device=device)
    rounded = ops.FloatToMSFPQuantized(x, 1, 8, 7, 127, 1e-38, 5.0)
    assert str(rounded.tolist()) == "[[nan, -5.0, -0.0]]"


# Each gives a matrix back, with the largest error as a share of a row's largest magnitude.
ROUND_TRIPS = {
    "fused8": (
        lambda x: ops.Fused8BitRowwiseQuantizedToFloat(ops.FloatToFused8BitRowwiseQuantized(x)),
        1 / 254,
    ),
    "4 bits": (
        lambda x: ops.FusedNBitRowwiseQuantizedSBHalfToFloat(
            ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4), 4
        ),
        1 / 14.9,
    ),
    "fp8": (
        lambda x: ops.FP8RowwiseQuantizedToFloat(ops.FloatToFP8RowwiseQuantized(x, True), True),
        1 / 29.9,
    ),
    "mx": (lambda x: ops.dequantize_mx(ops.quantize_mx(x, *E2M1, x.shape[1]), x.shape[1]), 1 / 4),
    "mx_cuda": (
        lambda x: ops.dequantize_mx_cuda(
            ops.quantize_mx_cuda(x, *E2M1, x.shape[1]), x.shape[1]
        ).view(x.shape),
        1 / 4,
    ),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_round_trip_error(device, name):
    round_trip, share = ROUND_TRIPS[name]
    x = torch.randn(50, 36, device=device) * torch.logspace(-3, 3, 50, device=device)[:, None]
    assert ((round_trip(x) - x).abs() <= share * x.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("name", ROUND_TRIPS)
@pytest.mark.parametrize("dim", [36, 2**14])
def test_nan_or_infinity_spoils_its_own_row_and_no_other(device, set_threads, name, dim):
    set_threads(7)
    round_trip, x = ROUND_TRIPS[name][0], torch.randn(6, dim, device=device)
    clean = round_trip(x)
    x[0, 0], x[2, -1], x[3, 17], x[5, -3] = math.nan, math.inf, -math.inf, -math.nan
    decoded = round_trip(x)
    assert not decoded[[0, 2, 3, 5]].isfinite().any()
    assert_same(decoded[[1, 4]], clean[[1, 4]])


def test_a_few_long_rows_are_shared_out(backend, device, set_threads):
    set_threads(3)
    x = torch.randn(2, 70_002) + torch.tensor([[3], [-3]])
    check_fused8(x, device, backend != "cpu")
    check_nbit(x, device, 4)
    check_fp8_rows(x, device, True)


@pytest.mark.only_on("cpu", "cuda")
def test_many_rows_on_several_threads(backend, device, set_threads):
    set_threads(3)
    x = torch.randn(3001, 100)
    check_fused8(x, device, backend != "cpu")
    encoded = ops.quantize_mx(x.to(device), *E2M1, 32)
    assert_same(encoded, reference.to_mx4(x, 32, 2))
    assert_same(ops.dequantize_mx(encoded, 32), reference.from_mx4(encoded.cpu(), 32))


@pytest.mark.parametrize("shift", range(1, 5))
@pytest.mark.parametrize("codec", [codecs.Fused8(), codecs.NBit(4), codecs.Minifloat(4, 7, 240)])
def test_views_at_any_alignment_leave_their_surroundings_alone(device, codec, shift):
    x, size = hard_rows(44), codec.scaling_bytes
    if isinstance(codec, codecs.Minifloat):
        encoded = reference.to_hfp8(x, 4, 7, 240)
        decoded = reference.from_hfp8(encoded, 4, 7)
    else:
        encoded = reference.to_fused8(x, True) if size == 8 else reference.to_nbit(x, 4)
        decoded = reference.from_fused(encoded, codec.bits, F32 if size == 8 else F16)

    def framed(matrix):
        return torch.nn.functional.pad(matrix, (shift, 3), value=77).to(device)

    rows, values = framed(torch.full_like(encoded, 99)), framed(x)
    codes, scaling = rows[:, shift : -3 - size], rows[:, -3 - size : -3] if size else None
    codecs.encode_rows(codec, values[:, shift:-3], codes, scaling)
    assert_same(rows, framed(encoded))
    codecs.decode_rows(codec, codes, scaling, values[:, shift:-3])
    assert_same(values, framed(decoded))


def test_views_that_do_not_fit_are_refused(device):
    x, rows = torch.zeros(3, 8, device=device), torch.zeros(3, 32, dtype=torch.uint8, device=device)
    for codes, scaling in [
        (rows[:, :7], rows[:, 8:16]),
        (rows[:2, :8], rows[:2, 8:16]),
        (rows[:, :8], rows[:, 8:12]),
        (rows[:, :8], None),
        (rows[:, :16:2], rows[:, 16:24]),
        (x, rows[:, :8]),
    ]:
        with pytest.raises(fj.InputError, match=r"cannot hold|must be adjacent"):
            codecs.encode_rows(codecs.Fused8(), x, codes, scaling)
        with pytest.raises(fj.InputError, match=r"cannot hold|must be adjacent"):
            codecs.decode_rows(codecs.Fused8(), codes, scaling, x)


@pytest.mark.parametrize("isa", ["generic", "avx2", "avx512"])
def test_every_instruction_set(monkeypatch, request, isa):
    if isa not in target._available_isas():
        pytest.skip(f"this CPU lacks {isa}")
    monkeypatch.setenv("FBGEMM_JIT_ISA", isa)
    assert target.host_target().architecture == isa
    launch.cpu_kernel.cache_clear()
    request.addfinalizer(launch.cpu_kernel.cache_clear)
    for dim in WIDTHS:
        check_fused8(hard_rows(dim), "cpu", False)
        check_nbit(hard_rows(2 * dim, F16), "cpu", 4)
        check_nbit(hard_rows(4 * dim, BF16), "cpu", 2)
        check_mx_cuda(2 * dim, "cpu")
        check_mx_cuda(2 * dim, "cpu", BF16)
    x = torch.randn(101).bfloat16()
    assert_same(ops.FloatToBfloat16Quantized(x.float()), x)


@pytest.mark.only_on("cpu", "cuda")
def test_past_2_to_the_31_elements(backend, device):
    sample = torch.randn(1021, 256).half()
    repeats = 2**31 // sample.numel() + 2
    x = sample.to(device).repeat(repeats, 1)
    encoded = ops.HalfToFused8BitRowwiseQuantized(x)
    del x
    decoded = ops.Fused8BitRowwiseQuantizedToHalf(encoded)
    assert decoded.numel() > 2**31 + sample.numel()
    expected = reference.to_fused8(sample, backend != "cpu")
    for part in (0, repeats // 2, repeats - 2, repeats - 1):
        rows = slice(part * len(sample), (part + 1) * len(sample))
        assert_same(encoded[rows], expected)
        assert_same(decoded[rows], reference.from_fused(expected, 8, F32).half())
