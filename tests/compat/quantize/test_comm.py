"""`quantize_utils`, `quantize` and `QuantizedCommCodec`."""

# ruff: noqa: B023  (each lambda runs before its loop goes on)

import logging

import pytest
import torch

from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.quantize import floats as quantize_utils
from fbgemm_jit.compat.quantize import mx4
from fbgemm_jit.compat.quantize.comm import QuantizationContext, QuantizedCommCodec
from tests.compat.twins import (
    assert_same,
    assert_same_or_both_refuse,
    our_module,
    plain,
    wheel_module,
)

FORMATS = pytest.mark.parametrize(("ebits", "mbits"), [(2, 1), (3, 0)])


def spread(*shape):
    """Rows of many scales, one of zeros."""
    values = torch.randn(shape) * 10.0 ** torch.randint(-6, 6, (*shape[:-1], 1))
    values.view(-1, shape[-1])[0] = 0
    return values


@pytest.mark.parametrize("name", ["fp16", "bf16", "hfp8"])
def test_clamped_conversions(device, name):
    edges = torch.tensor([65504, 65519, 65520, 3.39e38, 3.4e38, torch.inf, 0.9375, 1e-8])
    values = torch.vstack([spread(20, 8), edges, -edges])
    results = []
    for m, place in (
        (our_module("quantize_utils"), device),
        (wheel_module("quantize_utils"), "cpu"),
    ):
        encoded = getattr(m, f"fp32_to_{name}_with_clamp")(values.to(place))
        results.append(plain([encoded, getattr(m, f"{name}_to_fp32")(encoded)]))
    assert results[0] == results[1]


def test_clamping_leaves_its_input():
    values = torch.tensor([torch.inf], dtype=torch.float16)
    assert quantize_utils.fp32_to_fp16_with_clamp(values).item() == 65504
    assert values.isinf().all()


@FORMATS
@pytest.mark.parametrize("mode", [0, 1, 2, 4, None])
@pytest.mark.parametrize(("shape", "group"), [((50, 64), 32), ((2, 9, 21), 8), ((0, 8), 8)])
def test_mx4(device, ebits, mbits, mode, shape, group):
    values = spread(*shape) if shape[0] else torch.empty(shape)
    results = []
    for m, place in (
        (our_module("quantize_utils"), device),
        (wheel_module("quantize_utils"), "cpu"),
    ):
        packed = m.fp32_to_mx4(values.to(place), group, ebits, mbits, mode)
        halves = m.mx4_to_float(packed, group, True, ebits, mbits, m.SparseType.BF16)
        results.append(plain([packed, halves, m.mx4_to_fp32(packed, group, True, ebits, mbits)]))
    assert results[0] == results[1]


@FORMATS
@pytest.mark.parametrize("largest", [4, 5, 6.5, 7.5])
def test_mx4_ties(ebits, mbits, largest):
    values = torch.stack([torch.arange(-128, 129) / 32, torch.full((257,), largest)], 1)
    assert_same("quantize_utils", lambda m: m.fp32_to_mx4(values, 2, ebits, mbits))


@pytest.mark.parametrize(("ebits", "mbits", "tie"), [(2, 1, 7.0), (3, 0, 12.0)])
def test_even_rounding_keeps_the_scale_at_a_tie(ebits, mbits, tie):
    """As FBGEMM does on a GPU. Its CPU takes a logarithm, which can round up."""
    values = torch.tensor([tie, 0, tie + 2**-20, 0])
    assert quantize_utils.fp32_to_mx4(values, 2, ebits, mbits)[1::2].tolist() == [127, 128]


@FORMATS
@pytest.mark.parametrize(("mode", "casting"), [(3, False), (1, True)])
def test_random_mx4_has_the_wheels_means(device, ebits, mbits, mode, casting):
    values = torch.tensor([7.5, 0.2, -0.6, 1.1, 2.2, -3.1, 0, 4.4]).repeat(20_000, 1)
    means = []
    for m, place in (
        (our_module("quantize_utils"), device),
        (wheel_module("quantize_utils"), "cpu"),
    ):
        packed = m.fp32_to_mx4(values.to(place), 8, ebits, mbits, mode, casting)
        assert len(packed.unique(dim=0)) > 1
        means.append(m.mx4_to_fp32(packed, 8, True, ebits, mbits).mean(0).cpu())
    torch.testing.assert_close(*means, rtol=0.02, atol=0.01)


@FORMATS
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_mx4_does_not_hide_a_bad_value(device, ebits, mbits, bad):
    values = torch.tensor([bad, 1, 2, 4], device=device)
    packed = mx4.quantize_mx4(values, 2, ebits, mbits, stochastic_casting=ebits == 2)
    finite = mx4.dequantize_mx4(packed, 2, ebits, mbits).isfinite()
    assert finite.tolist() == [False, False, True, True]


@pytest.mark.only_on("cuda")
def test_mx4_without_triton_is_the_other_dialect(device):
    values = torch.tensor([4.0, 1.0], device=device).repeat(2, 16)
    packed = quantize_utils.fp32_to_mx4(values, use_triton=False)
    assert packed.tolist() == [[0x62] * 16 + [127]] * 2
    assert torch.equal(quantize_utils.mx4_to_fp32(packed, use_triton=False), values.flatten())


def test_mx4_under_other_names_and_defaults():
    values = spread(4, 64)
    assert_same("triton.quantize_ref", lambda m: m.py_dequantize_mx4(m.py_quantize_mx4(values)))
    assert_same("quantize", lambda m: m.dequantize_mx(m.quantize_mx(values, mx_group_size=8), 8))
    assert_same("quantize_utils", lambda m: m.fp32_to_mx4(values, use_triton=False))


def test_bad_mx4_arguments():
    packed = torch.zeros(17, dtype=torch.uint8)
    with pytest.raises(NotImplementedError, match="E4M1"):
        quantize_utils.fp32_to_mx4(torch.ones(32), ebits=4)
    with pytest.raises(ValueError, match="rounding_mode"):
        quantize_utils.fp32_to_mx4(torch.ones(32), 32, 3, 0, 7)
    with pytest.raises(ValueError, match="FP32 or BF16"):
        quantize_utils.mx4_to_float(packed, output_dtype=SparseType.FP16)


def test_fp16_error_is_logged(caplog):
    caplog.set_level(logging.INFO)
    quantize_utils.measure_fp16_quant_error(torch.tensor([torch.nan, 0, 1e-9, 2049]))
    assert caplog.messages[0] == "1 of 4 values are NaN"
    assert caplog.messages[3] == "3 absolute errors: from 0 to 1, mean 0.333333"
    assert caplog.messages[5].startswith("1 magnitudes that become zero: from 1e-09")


CODECS = [
    ("FP32", {"loss_scale": 8.0}),
    ("FP16", {}),
    ("FP16", {"loss_scale": 100.0}),
    ("BF16", {"loss_scale": 3.0}),
    ("FP8", {}),
    ("INT8", {"row_dim": 8}),
    ("MX4", {}),
    ("MX4", {"row_dim": 8, "rounding_mode": 1}),
]


def round_trip(codec, values):
    ctx = codec.create_context()
    encoded = codec.encode(values, ctx)
    assert encoded.numel() == codec.calc_quantized_size(values.numel(), ctx)
    assert encoded.dtype == codec.quantized_dtype
    return encoded, codec.decode(encoded, ctx), ctx


@pytest.mark.parametrize(("name", "options"), CODECS)
def test_codec(device, name, options):
    values, theirs = spread(6, 64), wheel_module("quantize_comm")
    found = round_trip(QuantizedCommCodec(SparseType[name], **options), values.to(device))
    wanted = round_trip(theirs.QuantizedCommCodec(theirs.SparseType[name], **options), values)
    assert plain(found) == plain(wanted)


@pytest.mark.parametrize(("is_fwd", "error"), [(True, 2**-4), (False, 2**-3)])
@pytest.mark.parametrize("output", [SparseType.FP32, SparseType.BF16])
def test_codec_with_fp8_rows(device, is_fwd, error, output):
    """The CPU wheel has no kernel for these."""
    values = spread(6, 16).to(device)
    codec = QuantizedCommCodec(SparseType.FP8, None, 16, is_fwd, output_dtype=output)
    encoded, decoded, ctx = round_trip(codec, values.flatten())
    expected = torch.ops.fbgemm_jit.FloatToFP8RowwiseQuantized(values, is_fwd)
    assert torch.equal(encoded, expected.flatten())
    assert (decoded.dtype, ctx.row_dim_quant) == (output.as_dtype(), 24)
    assert ((decoded.view(6, 16) - values).abs() <= error * values.abs().amax(1, True)).all()


@pytest.mark.parametrize(("name", "options"), [*CODECS[2:], ("FP8", {"row_dim": 8})])
def test_codec_compiles(name, options):
    codec, values = QuantizedCommCodec(SparseType[name], **options), spread(4, 32)
    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    assert plain(compiled(codec, values)) == plain(round_trip(codec, values))


@pytest.mark.parametrize("name", SparseType.__members__)
def test_codec_without_a_context_or_with_bad_input(name):
    for call in (
        lambda codec: codec.decode(codec.encode(torch.randn(2, 32))),
        lambda codec: codec.decode(torch.ones(17, dtype=torch.int16)) if name != "MX4" else None,
        lambda codec: codec.calc_quantized_size(64),
        lambda codec: codec.calc_quantized_size(33, codec.create_context()),
    ):
        assert_same_or_both_refuse(
            "quantize_comm", lambda m: call(m.QuantizedCommCodec(m.SparseType[name]))
        )
    with pytest.raises(RuntimeError, match="context that encode was given"):
        QuantizedCommCodec(SparseType.INT8).decode(torch.zeros(40).byte(), QuantizationContext())


@pytest.mark.parametrize("name", ["FP16", "FP8", "INT8", "MX4"])
@pytest.mark.parametrize("pads_fp8", "01")
@pytest.mark.parametrize("row_dim", [None, 8])
def test_padded_size(monkeypatch, name, pads_fp8, row_dim):
    monkeypatch.setenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", pads_fp8)

    def program(m, shape):
        codec = m.QuantizedCommCodec(m.SparseType[name], row_dim=row_dim)
        ctx = codec.create_context()
        return codec.padded_size(torch.empty(shape), [8, 11, 0], 1, ctx), ctx

    for shape in ((7,), (2, 11), (2, 8), (2, 11, 1)):
        assert_same_or_both_refuse("quantize_comm", lambda m: program(m, shape))
