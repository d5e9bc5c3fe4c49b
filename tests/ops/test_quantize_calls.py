"""What holds for every operator of the family: layouts of input, errors and tracing."""

import re

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit import ops
from tests.ops.quantize_support import E2M1, NAMES, assert_same, calls
from tests.stand_in.graph import Graph


def call(name, arguments, change=torch.clone):
    return getattr(ops, name)(*(change(a) if torch.is_tensor(a) else a for a in arguments))


def spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def transposed(tensor):
    return tensor.t().contiguous().t()


def shifted(tensor):
    return torch.nn.functional.pad(tensor, (1, 2))[..., 1:-2]


def test_every_operator_is_called_and_described(device):
    assert sorted(calls(torch.randn(3, 8, device=device))) == sorted(NAMES)
    assert len(NAMES) == 32
    assert all(ops.declared[name].__doc__ for name in NAMES)


@pytest.mark.parametrize("change", [spaced, transposed, shifted])
def test_strides_change_nothing(device, change):
    for name, arguments in calls(torch.randn(5, 40, device=device)).items():
        result = call(name, arguments, change)
        assert_same(result, call(name, arguments))
        assert result.is_contiguous()


def test_a_lazily_negated_input(device):
    x = torch.randn(5, 40, device=device)
    for name, arguments in calls(x).items():
        negated = call(name, arguments, lambda t: (-t)._neg_view() if t is x else t.clone())
        assert_same(negated, call(name, arguments))


def test_leading_axes_are_kept(device):
    for name, arguments in calls(torch.randn(6, 40, device=device)).items():
        if not name.endswith(("_cuda", "MinMax")):
            result = call(
                name, arguments, lambda t: t.view(2, 3, -1) if t.dim() == 2 else t.clone()
            )
            assert_same(result, call(name, arguments).view(2, 3, -1))


def test_no_rows(device):
    full = calls(torch.randn(3, 40, device=device))
    for name, arguments in calls(torch.randn(0, 40, device=device)).items():
        empty, usual = call(name, arguments), call(name, full[name])
        assert (len(empty), empty.dtype) == (0, usual.dtype)
        # As in FBGEMM, these keep an empty input's shape.
        keeps_shape = name.endswith("quantize_mx")
        assert empty.shape[1:] == (arguments[0] if keeps_shape else usual).shape[1:]


def test_no_columns(device):
    x, zeros = torch.empty(3, 0, device=device), torch.zeros(3, 8, dtype=torch.uint8, device=device)
    assert_same(ops.FloatToFused8BitRowwiseQuantized(x), zeros)
    assert_same(ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4), zeros[:, :4])
    assert_same(ops.FloatToFP8RowwiseQuantized(x, True), zeros)
    assert_same(ops.FloatToPaddedFP8RowwiseQuantized(x, True, 8), zeros[:, :0])
    assert_same(ops.Fused8BitRowwiseQuantizedToFloat(zeros), x)
    assert_same(ops.FusedNBitRowwiseQuantizedSBHalfToFloat(zeros[:, :4], 4), x)
    assert_same(ops.FP8RowwiseQuantizedToFloat(zeros, True), x)
    assert_same(ops.PaddedFP8RowwiseQuantizedToFloat(zeros[:, :0], True, 8), x)


def test_out_operators_fill_the_tensor_that_they_are_given(device):
    x = torch.randn(5, 12, device=device)
    encoded = ops.FloatToFused8BitRowwiseQuantized(x)
    decoded = ops.Fused8BitRowwiseQuantizedToFloat(encoded)
    for operator, source, expected in [
        (ops.FloatToFused8BitRowwiseQuantizedOut, x, encoded),
        (ops.Fused8BitRowwiseQuantizedToFloatOut, encoded, decoded),
        (ops.Fused8BitRowwiseQuantizedToFloatOut, encoded, decoded.half()),
    ]:
        blank = torch.zeros_like(expected)
        outputs = [blank.new_empty(3), blank.new_empty(99, 9), spaced(blank), blank]
        for output in [*outputs, blank.clone()._neg_view()]:
            version = output._version
            assert operator(output, source) is output
            assert output._version > version
            assert_same(output.resolve_neg(), expected)


def test_an_output_may_share_memory_with_the_input(device):
    encoded = ops.FloatToFused8BitRowwiseQuantized(torch.randn(50, 12, device=device))
    expected = ops.Fused8BitRowwiseQuantizedToFloat(encoded)
    output = torch.empty_like(expected)
    source = output.view(torch.uint8).flatten()[: encoded.numel()].view_as(encoded).copy_(encoded)
    assert_same(ops.Fused8BitRowwiseQuantizedToFloatOut(output, source), expected)


X, BYTES = torch.zeros(3, 8), torch.zeros(3, 16, dtype=torch.uint8)
OFFSETS = torch.tensor([0, 8, 16])
BAD_CALLS = [
    ("FloatToFused8BitRowwiseQuantized", (X.double(),), "but is torch.float64"),
    ("FloatToFused8BitRowwiseQuantized", (X[0, 0],), "at least 1 dimension"),
    ("FloatToFused8BitRowwiseQuantizedOut", (X, X), "output must be torch.uint8"),
    ("Fused8BitRowwiseQuantizedToFloatOut", (BYTES, BYTES), "output must be torch.float32"),
    ("Fused8BitRowwiseQuantizedToFloat", (X,), "input must be torch.uint8"),
    ("Fused8BitRowwiseQuantizedToFloat", (BYTES[:, :7],), "scaling alone takes 8"),
    ("Fused8BitRowwiseQuantizedToFloatOrHalf", (BYTES, 2), "output_dtype must be"),
    ("Fused8BitRowwiseQuantizedToFloatOrHalf", (BYTES, 0, True, False), "needs scale_bias_last"),
    ("Fused8BitRowwiseQuantizedToFloatMixedDim", (BYTES, OFFSETS[:0], 0), "has 0 entries"),
    ("Fused8BitRowwiseQuantizedToFloatMixedDim", (BYTES[:, 1:], OFFSETS, 0), "rows of 15 bytes"),
    ("Fused8BitRowwiseQuantizedToFloatMixedDim", (BYTES, X[0], 0), "D_offsets must be"),
    ("FloatToFusedNBitRowwiseQuantizedSBHalf", (X, 3), "must be 2, 4 or 8"),
    ("FloatToFusedNBitRowwiseQuantizedSBHalf", (X[:, :6], 2), "do not fill whole bytes"),
    ("FusedNBitRowwiseQuantizedSBHalfToFloat", (BYTES, 0), "must be 2, 4 or 8"),
    ("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax", (X, 4, X[:2, :2]), "[3, 2]"),
    ("Bfloat16QuantizedToFloat", (X,), "must be torch.bfloat16"),
    ("FloatToHFP8Quantized", (X, 8, 7, 1.0), "1 to 7 exponent bits"),
    ("FloatToHFP8Quantized", (X, 4, 7, float("nan")), "must be above 0"),
    ("HFP8QuantizedToFloat", (BYTES, 4, 125), "from -106 to 124"),
    ("FloatToPaddedFP8RowwiseQuantized", (X, True, 6), "multiple of 4"),
    ("PaddedFP8RowwiseQuantizedToFloat", (BYTES, True, 4), "each block takes 12"),
    ("PaddedFP8RowwiseQuantizedToFloat", (BYTES, True, 8, 9), "only 8 codes"),
    ("FloatToMSFPQuantized", (X, 0, 8, 7, 127, 1.0, 2.0), "bounding_box_size"),
    ("FloatToMSFPQuantized", (X, 4, 8, 24, 127, 1.0, 2.0), "mbits 1 to 23"),
    ("FloatToMSFPQuantized", (X, 4, 8, 7, 127, 2.0, 2.0), "min_pos < max_pos"),
    ("quantize_mx", (X, *E2M1, 3), "positive and even"),
    ("quantize_mx", (X, *E2M1, 32, 5), "rounding_mode"),
    ("dequantize_mx", (BYTES, 32), "each block takes 17"),
    ("quantize_mx_cuda", (X, *E2M1, 32), "24 values"),
    ("quantize_mx_cuda", (X, *E2M1, 0), "positive and even"),
    ("quantize_mx_cuda", (X, 8, 3, 0, 16.0, 8), "format arguments"),
    ("quantize_mx_cuda", (X, *E2M1, 8, True), "flush_fp32_subnorms"),
]


@pytest.mark.parametrize(("name", "arguments", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_arguments(device, name, arguments, message):
    with pytest.raises(fj.InputError, match=re.escape(message)):
        call(name, arguments, lambda tensor: tensor.to(device))


def test_freed_storage_is_refused(device):
    for name, arguments in calls(torch.randn(3, 8, device=device)).items():
        for position, tensor in enumerate(arguments):
            if torch.is_tensor(tensor) and tensor.numel():
                freed = spaced(tensor)
                freed.untyped_storage().resize_(0)
                with pytest.raises(fj.InputError, match="has been freed"):
                    getattr(ops, name)(*arguments[:position], freed, *arguments[position + 1 :])


@pytest.mark.parametrize(
    "offsets",
    [[1, 20, 40], [0, 7, 40], [0, 33, 40], [0, 20, 41], [0, -(2**63), 40], [0, 2**62, 40]],
)
def test_bad_segment_offsets(device, offsets):
    encoded = torch.zeros(3, 40, dtype=torch.uint8, device=device)
    with pytest.raises(fj.InputError, match=r"D_offsets\[\d\] is .* input's width, 40"):
        offsets = torch.tensor(offsets, device=device)
        ops.Fused8BitRowwiseQuantizedToFloatMixedDim(encoded, offsets, 0)
        ops.synchronize(device)


@pytest.mark.parametrize(
    ("marker", "hint", "message"),
    [
        (0, 19, "hold 20 values, but the output's width is 19"),
        (0, 24, "hold 20 values, but the output's width is 24"),
        (3, -1, "row 1 hold 17 values, but the output's width is 20"),
        (9, 20, "marked as having 9 unused codes|hold 11 values"),
        (2**31 - 1, -1, "marked as having 2147483647 unused codes|hold -2147483627 values"),
    ],
)
def test_markers_that_do_not_add_up(backend, device, marker, hint, message):
    encoded = ops.FloatToPaddedFP8RowwiseQuantized(torch.randn(2, 20, device=device), True, 8)
    encoded.view(torch.int32)[1, 3] = marker
    with pytest.raises(fj.InputError, match=message):
        decoded = ops.PaddedFP8RowwiseQuantizedToFloat(encoded, True, 8, hint)
        assert backend != "cpu" and decoded.isfinite().all()
        ops.synchronize(device)


@pytest.mark.only_on("cuda", "stand-in")
def test_every_operator_can_be_captured_and_so_never_waits(backend, device):
    arguments, results = calls(torch.randn(5, 40, device=device)), {}

    def call_all():
        results.update({name: getattr(ops, name)(*arguments[name]) for name in NAMES})

    call_all()  # which also gives the Out operators' outputs their sizes
    if backend == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call_all()
    else:
        graph = Graph(call_all)
    others = calls(torch.randn(5, 40, device=device))
    for name in NAMES:
        for old, new in zip(arguments[name], others[name], strict=True):
            if torch.is_tensor(new) and new.numel():
                old.copy_(new)
    graph.replay()
    for name in NAMES:
        assert_same(results[name], call(name, others[name]))


def test_meta_tensors(device):
    for name, arguments in calls(torch.randn(5, 40, device=device)).items():
        meta, real = call(name, arguments, lambda t: t.to("meta")), call(name, arguments)
        assert (meta.shape, meta.dtype, meta.is_meta) == (real.shape, real.dtype, True)


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    torch.library.opcheck(
        getattr(ops, name).default, calls(torch.randn(5, 40, device=device))[name]
    )


@pytest.mark.only_on("cpu", "cuda")
def test_one_compiled_graph_serves_every_size(device):
    def round_trips(x, output):
        fused = ops.FloatToFused8BitRowwiseQuantized(x)
        nbit = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4)
        blocks = ops.FloatToPaddedFP8RowwiseQuantized(x, True, 8)
        return (
            ops.Fused8BitRowwiseQuantizedToFloatOut(output, fused),
            ops.FusedNBitRowwiseQuantizedSBHalfToFloat(nbit, 4),
            ops.FP8RowwiseQuantizedToFloat(ops.FloatToFP8RowwiseQuantized(x, True), True),
            ops.PaddedFP8RowwiseQuantizedToFloat(blocks, True, 8),
            ops.dequantize_mx(ops.quantize_mx(x, *E2M1, 8), 8),
        )

    torch.compiler.reset()
    compiled = torch.compile(round_trips, fullgraph=True, dynamic=True, backend="aot_eager")
    options = {"error_on_recompile": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(options):
        for shape in [(5, 44), (30, 64), (7, 20)]:
            x, output = torch.randn(shape, device=device), torch.empty(shape, device=device)
            expected = round_trips(x, torch.empty_like(x))
            for actual, wanted in zip(compiled(x, output), expected, strict=True):
                assert_same(actual, wanted)
            assert_same(output, expected[0])
