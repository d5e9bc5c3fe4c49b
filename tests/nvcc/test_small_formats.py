"""The real nvcc builds the quantized lookups, remapping, 8-bit training and torch's options."""

import re

import pytest
import torch
from torch import float8_e4m3fn as float8
from torch import int32, int64, uint8

import fbgemm_jit as fj
from fbgemm_jit import jit, optim
from fbgemm_jit.embedding.variants import TableNeed, Usage
from fbgemm_jit.jit.target import cuda_target

pytestmark = pytest.mark.usefixtures("cuda_torch")


@pytest.fixture
def check_build(monkeypatch, tmp_path):
    """In an empty cache, with the pack that a call would take: no warning, and no spill."""

    def check(plan, usage, major):
        monkeypatch.setenv("FBGEMM_JIT_CACHE_DIR", str(tmp_path))
        jit.meet(TableNeed(plan, usage), cuda_target(major, 0))
        [log] = [path.read_text() for path in tmp_path.glob(f"*-sm_{major}0/*.log")]
        used = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
        assert set(used) == {("0", "0", "0")}
        assert "warning" not in log

    return check


def plan_of(tables, **options):
    module = fj.QuantizedTableBatchedEmbedding(tables, row_alignment=16, device="meta", **options)
    return module._store.plan


@pytest.mark.parametrize(
    ("formats", "dim", "weighted", "options", "major"),
    [
        ("int8", 128, False, {}, 9),
        ("int8 fp16", 21, True, {"pooling": "mean"}, 8),
        ("int4", 128, True, {"output_dtype": torch.float16}, 8),
        ("int4 int8", 22, False, {}, 9),
        ("int2", 64, False, {"pooling": "none", "output_dtype": torch.bfloat16}, 9),
        ("fp8", 128, False, {"fp8_exponent_bits": 5, "fp8_exponent_bias": 15}, 8),
        ("fp16 fp32", 64, False, {"pooling": "mean"}, 9),
        ("int4", 120, False, {"pooling": "none", "output_dtype": "stored"}, 8),
    ],
    ids=str,
)
def test_the_lookup_of_the_first_format(check_build, formats, dim, weighted, options, major):
    tables = [fj.QuantizedTable(10, dim, format=format) for format in formats.split()]
    usage = Usage("lookup", uint8, int32 if weighted else int64, weighted, False, tables[0].format)
    check_build(plan_of(tables, **options), usage, major)


@pytest.mark.parametrize(
    ("remapping", "rows", "major"), [("array", 10, 8), ("hash", 10, 9), ("hash", 2**32 - 1, 8)]
)
def test_the_remapping(check_build, remapping, rows, major):
    plan = plan_of([fj.QuantizedTable(rows, 8, kept_rows=5)], remapping=remapping)
    check_build(plan, Usage("remap", int64 if rows > 2**31 else int32, int64, False, False), major)


def test_the_remapping_of_keys(check_build):
    check_build(
        plan_of([fj.QuantizedTable(None, 8)]), Usage("remap", int32, int64, False, False), 9
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "optimizer", "dim", "options", "major"),
    [
        ("lookup", uint8, optim.SGD(), 128, {}, 9),
        ("lookup", float8, optim.SGD(), 64, {"pooling": "mean"}, 8),
        ("sample_gradient", uint8, optim.SGD(), 128, {}, 8),
        ("update", uint8, optim.RowwiseAdagrad(), 128, {}, 9),
        ("update", uint8, optim.Adagrad(), 2051, {"stochastic_rounding": False}, 8),
        ("update", float8, optim.Adam(), 64, {}, 9),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, optim.Optimizer) else str(value),
)
def test_training(check_build, kind, dtype, optimizer, dim, options, major):
    specs = [fj.Table(10, dim)]
    tables = fj.TableBatchedEmbedding(specs, optimizer, dtype=dtype, device="meta", **options)
    check_build(
        tables._store.plan, Usage(kind, dtype, int64, kind == "sample_gradient", True), major
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "pooling", "major"),
    [
        ("lookup", torch.float32, "mean", 9),
        ("lookup", torch.float16, "max", 8),
        ("sample_gradient", torch.float32, "mean", 8),
        ("update", torch.float32, "mean", 9),
        ("update", torch.bfloat16, "max", 8),
        ("renorm", torch.float16, "sum", 9),
        ("renorm", uint8, "sum", 8),
        ("frequencies", torch.float32, "sum", 9),
    ],
    ids=str,
)
def test_the_options_of_torchs_modules(check_build, kind, dtype, pooling, major):
    specs = [fj.Table(10, 128, padding_idx=0, max_norm=1, scale_grad_by_freq=True)]
    options = {"dtype": dtype, "pooling": pooling, "device": "meta"}
    plan = fj.TableBatchedEmbedding(specs, optim.RowwiseAdagrad(), **options)._store.plan
    check_build(plan, Usage(kind, dtype, int64, kind != "lookup", True), major)


@pytest.mark.parametrize(
    ("format", "pooling"), [("int4", "mean"), ("int2", "sum"), ("int8", "max")]
)
def test_a_quantized_lookup_with_padding(check_build, format, pooling):
    plan = plan_of([fj.QuantizedTable(10, 128, format=format, padding_idx=0)], pooling=pooling)
    check_build(plan, Usage("lookup", uint8, int64, pooling == "sum", False, format), 9)
