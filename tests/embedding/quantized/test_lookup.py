"""Quantized lookups, against rows that plain torch has decoded."""

import pytest
import torch
from torch import bfloat16, float16

import fbgemm_jit as fj
from fbgemm_jit.embedding.variants import reads_pieces
from tests.batches import random_batch
from tests.embedding.quantized.support import (
    BITS,
    EVERY_FORMAT,
    PRUNED_TABLES,
    batch_for,
    check_lookup,
    decode,
    decode_fused,
    encode,
    exact_lookup,
    fp8_values,
    make,
    one_id_a_bag,
    random_remapping,
    stored_bytes,
)
from tests.embedding.support import assert_rounded, assert_same_bits


def table(format, dim, rows=9, **options):
    return fj.QuantizedTable(rows, dim, format=format, **options)


def widths(format):
    """Whole bytes, around the ends of vectors and of tiles, and past FBGEMM's limits."""
    unit = max(8 // BITS[format], 1)
    near = [mark + step * unit for mark in (8, 16, 64, 128, 256) for step in (-1, 0, 1)]
    return [unit, 3 * unit, *near, 2048 + unit, 4096 + 3 * unit]


@pytest.mark.parametrize("alignment", [1, 16, 128])
@pytest.mark.parametrize("bags", [1, 7, [3, 0, 9, 1, 2, 5, 0, 4]], ids=str)
def test_every_format_in_one_module_with_shared_tables(device, bags, alignment):
    features = [5, 1, 0, 3, 1, 2, 4, 0]
    tables = make(device, EVERY_FORMAT, features=features, row_alignment=alignment)
    check_lookup(tables, batch_for(tables, bags, features, max_length=11), features)


@pytest.mark.parametrize(
    ("format", "isa"),
    [(format, None) for format in BITS]
    + [(format, isa) for format in ("int4", "int2", "fp8") for isa in ("generic", "avx2")],
)
def test_any_width_that_fills_whole_bytes(device, use_isa, format, isa):
    use_isa(isa)
    other = EVERY_FORMAT[format == "int8"]
    specs = [table(format, dim) for dim in widths(format)] + [other] * (isa is None)
    tables = make(device, specs, row_alignment=1)
    check_lookup(tables, batch_for(tables, 3))
    check_lookup(tables, one_id_a_bag(*[[8, 0]] * len(specs)))


@pytest.mark.parametrize(
    ("format", "dim"),
    [
        ("int2", 8),
        ("fp8", 16),
        ("fp16", 32),
        ("int8", 64),
        ("int4", 128),
        ("fp32", 256),
        ("int2", 20),
        ("int8", 49),
        ("int4", 250),
    ],
)
def test_widths_that_have_kernels_of_their_own(device, format, dim):
    for alignment in (1, 16):
        tables = make(device, [table(format, dim), table(format, dim, 30)], row_alignment=alignment)
        check_lookup(tables, batch_for(tables, 9, max_length=40))
        check_lookup(tables, one_id_a_bag([8, 0, 3], [29, 29, 0]))


@pytest.mark.only_on("cuda", "stand-in")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8"])
def test_rows_in_pieces_of_16_bytes_give_the_bits_of_unaligned_rows(device, format, weighted):
    # Rows that end just before, at and just after the end of a piece.
    dims = [8, 12, 16, 24, 32, 40, 48, 56, 112, 120, 128]
    specs, outputs = [fj.QuantizedTable(9, dim, format=format) for dim in dims], []
    batch = random_batch([9] * len(dims), 6, max_length=40, weighted=weighted)
    batch.ids[2][::3] = 9
    for alignment in (16, 1):
        torch.manual_seed(1)
        tables = make(device, specs, row_alignment=alignment, bad_ids="skip")
        assert reads_pieces(tables._store.plan, format) == (alignment == 16)
        outputs.append(batch.feed(tables))
    assert outputs[0].count_nonzero() and torch.equal(*outputs)


@pytest.mark.parametrize("bags", [5, [2, 7, 0]], ids=str)
def test_wide_packs_whose_columns_another_format_has_shifted(device, bags):
    tables = make(device, [table("int8", 3), table("int4", 128), table("int4", 128)])
    check_lookup(tables, batch_for(tables, bags))


@pytest.mark.parametrize("bags", [6, [4, 0, 9]], ids=str)
def test_a_weighted_mean_in_float16_of_narrow_ids(device, bags):
    specs = [table("int4", 134), table("fp8", 7), table("int8", 21)]
    tables = make(device, specs, pooling="mean", output_dtype=float16)
    batch = batch_for(tables, bags, weighted=True)
    assert check_lookup(tables, batch, pooling="mean", ids=torch.int32).dtype == float16


@pytest.mark.parametrize("bags", [6, [4, 0, 9]], ids=str)
def test_no_pooling_in_bfloat16(device, bags):
    specs, features = [table("int2", 140), table("fp16", 140, kept_rows=5)], [1, 0, 1]
    tables = make(device, specs, features=features, pooling="none", output_dtype=bfloat16)
    batch = batch_for(tables, bags, features)
    assert check_lookup(tables, batch, features, "none", torch.int32).dtype == bfloat16


def test_one_feature_without_pooling_needs_no_bags(device):
    tables, ids = make(device, [table("int8", 21)], pooling="none"), torch.tensor([8, 0, 8])
    assert_rounded(tables(ids.to(device)), decode(stored_bytes(tables, 0), "int8")[ids])


def test_a_table_that_no_feature_reads(device):
    tables = make(device, EVERY_FORMAT, features=["int4", "int8"])
    check_lookup(tables, features=[1, 0])


@pytest.mark.parametrize("samples", [1, 401])
def test_one_id_in_every_bag(device, set_threads, samples):
    set_threads(3)
    batch = one_id_a_bag(*(torch.randint(spec.rows, (samples,)) for spec in EVERY_FORMAT))
    check_lookup(make(device, EVERY_FORMAT), batch)


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("specs", [EVERY_FORMAT, PRUNED_TABLES], ids=["formats", "pruned"])
def test_a_large_batch_has_the_same_bits_on_any_threads(device, set_threads, specs):
    tables = make(device, specs)
    batch = batch_for(tables, 20_000)
    set_threads(1)
    alone = check_lookup(tables, batch)
    set_threads(5)
    assert_same_bits(batch.feed(tables), alone)


@pytest.mark.parametrize("fp8", [(4, 7), (5, 15), (2, -3)], ids=str)
def test_every_fp8_code(device, fp8):
    tables = make(
        device, [table("fp8", 1, 256)], fp8_exponent_bits=fp8[0], fp8_exponent_bias=fp8[1]
    )
    tables.table_weights(0)[:, 0] = torch.arange(256)
    expected = fp8_values(*fp8)[:, None]
    assert_same_bits(one_id_a_bag(range(256)).feed(tables).double(), expected)
    assert_same_bits(tables.table_values(0).double(), expected)


def test_the_default_fp8_is_torchs_with_480_in_the_place_of_nan():
    cast = torch.arange(256).byte().view(torch.float8_e4m3fn).double()
    cast[127], cast[255] = 480, -480
    assert_same_bits(fp8_values(), cast)


def test_rows_of_known_bytes(device):
    specs = [table("int8", 1, 1), table("int4", 2, 1), table("int2", 4, 1)]
    tables = make(device, specs)
    for position, code in enumerate([200, 0xF1, 0b11_10_00_01]):
        # A scale of 0.5 and a bias of -2.
        tables.table_weights(position)[0, :5] = torch.tensor([0x00, 0x38, 0x00, 0xC0, code])
    assert one_id_a_bag([0], [0], [0]).feed(tables).tolist() == [
        [98, -1.5, 5.5, -1.5, -2, -1, -0.5]
    ]


def assert_requantized(rows, exact):
    values, scale = decode_fused(rows)
    assert_rounded(scale.float(), (exact.amax(1, True) - exact.amin(1, True)) / 255, atol=1e-7)
    assert ((values - exact).abs() <= scale / 2 + 2e-5).all()


@pytest.mark.parametrize("features", [[1, 0, 1], [1, 1, 1]], ids=["mixed dims", "one dim"])
@pytest.mark.parametrize("bags", [5, 0, [4, 0, 7]], ids=str)
def test_a_uint8_output_has_a_scaling_for_each_vector(device, features, bags):
    tables = make(device, features=features, output_dtype=torch.uint8)
    batch = batch_for(tables, bags, features)
    output, exact = batch.feed(tables), exact_lookup(tables, batch, features)
    dims = [tables.tables[t].dim for t in features]
    assert output.dtype == torch.uint8
    if batch.batch_sizes is None:
        blocks = output.split([dim + 8 for dim in dims], 1), exact.split(dims, 1)
    else:
        blocks = (
            whole.split([n * (dim + extra) for n, dim in zip(bags, dims, strict=True)])
            for whole, extra in ((output, 8), (exact, 0))
        )
    for dim, rows, values in zip(dims, *blocks, strict=True):
        assert_requantized(rows.view(-1, dim + 8), values.view(-1, dim))


def test_a_uint8_output_without_pooling(device):
    specs = [table("int8", 21), table("int8", 21)]
    tables = make(device, specs, pooling="none", output_dtype=torch.uint8)
    batch = batch_for(tables)
    assert_requantized(batch.feed(tables), exact_lookup(tables, batch, pooling="none"))


@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize(
    ("format", "dim"), [("int8", 133), ("int4", 6), ("int2", 4), ("fp8", 3), ("fp32", 3)]
)
def test_stored_rows_come_back_byte_for_byte(device, format, dim, alignment):
    specs = [table(format, dim, 300), table("fp16", 5), table(format, dim, kept_rows=4)]
    options = {"features": [0, 2], "pooling": "none", "row_alignment": alignment}
    tables = make(device, specs, output_dtype="stored", **options)
    tables.table_weights(0).random_(256)
    kept = stored_bytes(tables, 2)
    pruned = torch.cat([kept, torch.zeros_like(kept[:1])])[random_remapping(specs[2])]
    output = one_id_a_bag(range(300), range(9)).feed(tables)
    assert_same_bits(output, torch.cat([stored_bytes(tables, 0), pruned]))


def test_a_new_module_gives_zeros(device):
    tables = fj.QuantizedTableBatchedEmbedding(EVERY_FORMAT, device=device)
    assert not batch_for(tables).feed(tables).any()


@pytest.mark.only_on("cpu", "cuda")
def test_a_table_past_two_to_the_31st_bytes(device):
    specs = [table("int8", 1021, 2**31 // 1025 + 1000), table("int4", 22)]
    tables = fj.QuantizedTableBatchedEmbedding(specs, row_alignment=1, device=device)
    ids = [torch.tensor([specs[0].rows - 1, 2**31 // 1025, 0]), torch.tensor([8, 0, 1])]
    expected = []
    for position, spec in enumerate(specs):
        values = torch.randn(3, spec.dim)
        tables.update_rows(position, ids[position], values)
        expected.append(decode(encode(values, spec.format), spec.format))
    assert_rounded(one_id_a_bag(*ids).feed(tables), torch.cat(expected, 1))
    assert_rounded(tables.table_values(1)[ids[1]], expected[1])
