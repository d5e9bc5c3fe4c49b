"""Bytes and outputs, against the FBGEMM wheel's."""

import dataclasses

import pytest
import torch

import fbgemm_jit as fj
from tests.embedding.quantized.support import (
    EVERY_FORMAT,
    batch_for,
    make,
    random_remapping,
    row_size,
    stored_bytes,
)
from tests.embedding.support import assert_same_bits

fbgemm = pytest.importorskip(
    "fbgemm_gpu.split_table_batched_embeddings_ops_inference",
    reason="the wheel, the oracle here, is not installed",
)


def wheel_like(tables, output="fp32", **options):
    """The rows go in through the wheel's own views, so the layout is the wheel's."""
    host = fbgemm.EmbeddingLocation.HOST
    specs = [
        ("", t.kept_rows or t.rows, t.dim, fbgemm.SparseType(t.format), host) for t in tables.tables
    ]
    wheel = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=fbgemm.SparseType(output), **options
    )
    wheel.initialize_weights()
    wheel.weights_host.zero_()
    for position, (rows, _) in enumerate(wheel.split_embedding_weights(split_scale_shifts=False)):
        rows.copy_(tables.table_weights(position))
    return wheel


def assert_same_output(tables, wheel, batch, ids=torch.int64):
    factors = batch.per_sample_weights
    ours = tables(batch.indices.to(ids), batch.offsets.to(ids), factors)
    torch.testing.assert_close(ours, wheel(batch.indices.int(), batch.offsets.int(), factors))


@pytest.mark.parametrize("alignment", [1, 16])
def test_the_storage_and_the_sums_of_mixed_formats(alignment):
    features = [0, 1, 1, 2, 3, 4, 5]
    tables = make("cpu", EVERY_FORMAT, features=features, row_alignment=alignment)
    wheel = wheel_like(tables, row_alignment=alignment, feature_table_map=features)
    assert_same_bits(tables.weights, wheel.weights_host)
    assert_same_output(tables, wheel, batch_for(tables, 9, features))


def test_a_weighted_mean_in_float16():
    specs = [EVERY_FORMAT[t] for t in (0, 1, 4)]
    tables = make("cpu", specs, pooling="mean", output_dtype=torch.float16)
    wheel = wheel_like(tables, "fp16", pooling_mode=fbgemm.PoolingMode.MEAN)
    assert_same_output(tables, wheel, batch_for(tables, 9, weighted=True), torch.int32)


def test_another_fp8_exponent():
    options = {"fp8_exponent_bits": 5, "fp8_exponent_bias": 15}
    tables = make("cpu", [EVERY_FORMAT[4]], **options)
    assert_same_output(tables, wheel_like(tables, **options), batch_for(tables))


def test_stored_int8_rows():
    tables = make("cpu", [fj.QuantizedTable(9, 20)], pooling="none", output_dtype="stored")
    wheel = wheel_like(tables, "int8", pooling_mode=fbgemm.PoolingMode.NONE)
    assert_same_output(tables, wheel, batch_for(tables))


@pytest.mark.parametrize("remapping", ["array", "hash"])
def test_pruned_tables(remapping):
    # The wheel loses the bags that follow a pruned id of an fp8 table.
    specs = [
        table
        if table.format == "fp8"
        else dataclasses.replace(table, rows=90, kept_rows=table.rows)
        for table in EVERY_FORMAT
    ]
    tables = make("cpu", specs, remapping=remapping)
    maps = [t.kept_rows and random_remapping(t).int() for t in specs]
    wheel = wheel_like(tables, index_remapping=maps)
    assert_same_bits(tables.weights, wheel.weights_host)
    assert_same_output(tables, wheel, batch_for(tables, 20))
    if remapping == "array":
        assert_same_bits(tables.remapping, wheel.index_remappings_array)


def test_the_hash_tables_bytes():
    specs = [fj.QuantizedTable(1000, 3, kept_rows=kept) for kept in (16, 17, 700)]
    tables = make("cpu", specs, remapping="hash")
    # The wheel's module keeps a private map on the CPU, but its operator fills the real one.
    slots = torch.tensor([0, 32, 32 + 64, 32 + 64 + 1408])
    pairs = torch.full((int(slots[-1]), 2), -1, dtype=torch.int32)
    rows = torch.cat([random_remapping(spec) for spec in specs]).int()
    ids, offsets = torch.arange(1000).repeat(3).int(), torch.arange(4).int() * 1000
    torch.ops.fbgemm.pruned_hashmap_insert(ids, rows, offsets, pairs, slots)
    assert_same_bits(tables.remapping, pairs)


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8"])
def test_encoded_rows(format):
    values = torch.randn(400, 24) * torch.logspace(-9, 1.5, 400)[:, None]
    values[::7] += 3
    values[::11] = values[::11, :1].clone()
    spec = fj.QuantizedTable(*values.shape, format=format)
    tables = fj.QuantizedTableBatchedEmbedding([spec])
    tables.update_rows(0, torch.arange(400), values)
    if format == "fp8":
        rows = torch.ops.fbgemm.FloatToHFP8Quantized(values, 4, 7, 480.0)
    else:
        rows = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, int(format[3]))
        rows = rows.roll(4, 1)
    assert rows.shape[1] == row_size(spec)
    assert_same_bits(stored_bytes(tables, 0), rows)
