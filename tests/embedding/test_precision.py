"""16-bit rows and outputs: conversion, and stochastic rounding."""

import itertools
import math

import pytest
import torch
from torch import bfloat16, float16, float32

import fbgemm_jit as fj
from tests.batches import Batch
from tests.embedding.support import assert_same_bits, make

ISAS = [None, "generic", "avx2"]
# Odd, so that rows end in a part of a vector.
DIM = 37


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def each_row_once(tables):
    rows = [table.rows for table in tables.tables]
    return Batch([torch.arange(n) for n in rows], [torch.ones(n).long() for n in rows]).feed(tables)


def assert_converts_as_torch_does(device, values, dtype):
    values = torch.cat([values, values[: -len(values) % DIM]]).view(-1, DIM)
    tables = make(device, None, [fj.Table(*values.shape)], dtype=values.dtype, output_dtype=dtype)
    tables.table_weights(0).copy_(values)
    output = each_row_once(tables).cpu()
    torch.testing.assert_close(output, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_every_16_bit_value_is_read_as_torch_reads_it(device, use_isa, dtype, isa):
    use_isa(isa)
    assert_converts_as_torch_does(device, every_value(dtype), float32)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_outputs_round_as_torch_rounds(device, use_isa, dtype, isa):
    use_isa(isa)
    exact = every_value(dtype).double()
    ties = (exact[1:] + exact[:-1]) / 2
    largest = exact[exact.isfinite()].unique()[-2:]
    overflow = largest[1:] + largest.diff() / 2
    bits = torch.cat([exact, ties, overflow, -overflow]).float().view(torch.int32)
    anything = torch.randint(-(2**31), 2**31, (100_000,), dtype=torch.int32)
    values = torch.cat([bits - 1, bits, bits + 1, anything]).view(float32)
    assert_converts_as_torch_does(device, values, dtype)


def rounding_tables(device, dtype, count=1, **options):
    specs = [fj.Table(2000, DIM)] * count
    return make(device, fj.optim.SGD(lr=1), specs, dtype=dtype, output_dtype=float32, **options)


def store(tables, value):
    """Has an update compute `value` for every element, and gives what it stored."""
    tables.weights.zero_()
    output = each_row_once(tables)
    output.backward(torch.full_like(output, -value))
    return tables.weights.cpu().double().view(len(tables.tables), -1, DIM)


# A value of the format, and the distance to the next one away from zero.
GAPS = {
    float16: [
        (1.0, 2**-10),
        (2 - 2**-10, 2**-10),
        (65472.0, 32.0),
        (2**-14, 2**-24),
        # Subnormals.
        (2**-14 - 2**-24, 2**-24),
        (5 * 2**-24, 2**-24),
        (0.0, 2**-24),
    ],
    bfloat16: [(1.0, 2**-7), (2 - 2**-7, 2**-7), (2.0**100, 2.0**93), (2**-120, 2**-127)],
}


@pytest.mark.parametrize(
    ("dtype", "isa"), [(float16, None), (bfloat16, None), (float16, "generic"), (bfloat16, "avx2")]
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(device, use_isa, dtype, isa):
    use_isa(isa)
    tables = rounding_tables(device, dtype)
    for (low, gap), sign, part in itertools.product(
        GAPS[dtype], (1, -1), (0, 1 / 256, 0.25, 0.875)
    ):
        ups = (sign * store(tables, sign * (low + part * gap)) - low) / gap
        assert ((ups == 0) | (ups == 1)).all()
        deviation = math.sqrt(part * (1 - part) / ups.numel())
        assert abs(ups.mean() - part) <= 4.5 * deviation


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_stochastic_rounding_at_the_ends_of_the_range(device, dtype):
    tables, largest = rounding_tables(device, dtype), torch.finfo(dtype).max
    assert store(tables, -largest * (1 + 2**-13)).eq(-largest).all()
    assert store(tables, math.inf).eq(math.inf).all()
    assert store(tables, math.nan).isnan().all()


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_the_noise_is_independent_across_seeds_steps_tables_rows_and_columns(device, dtype):
    def coins(tables):
        return store(tables, 1 + torch.finfo(dtype).eps / 2) > 1

    tables = rounding_tables(device, dtype, 2)
    first = coins(tables)
    assert_same_bits(coins(rounding_tables(device, dtype, 2)), first)
    pairs = [(first, coins(tables)), (first, coins(rounding_tables(device, dtype, 2, seed=2)))]
    pairs.append((first[0], first[1]))
    for lag in (1, 4, 8, 16):
        pairs += [(first[:, lag:], first[:, :-lag]), (first[..., lag:], first[..., :-lag])]
    for one, other in pairs:
        assert abs((one == other).double().mean() - 0.5) < 4.5 * 0.5 / math.sqrt(one.numel())


def test_without_stochastic_rounding_rows_round_to_nearest(device):
    tables = rounding_tables(device, bfloat16, stochastic_rounding=False)
    for part, expected in ((0.25, 1), (0.5, 1), (0.75, 1 + 2**-7)):
        assert store(tables, 1 + part * 2**-7).eq(expected).all()
