"""The CPU's builds for a range of widths, beside the build that takes any."""

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding.variants import TableNeed, Usage
from tests.batches import random_batch
from tests.embedding.support import assert_same_bits, check_step, make

WIDE = fj.Table(2, 260)
# Each costs two builds for a range.
CASES = {
    "narrow": (range(1, 16, 2), None, {}),
    "narrow, avx2": (range(1, 16, 2), "avx2", {}),
    "several vectors": (range(97, 113), None, {}),
    "several vectors, generic": (range(97, 113), "generic", {}),
    "several tiles, avx2": (range(145, 161), "avx2", {}),
    "states of each element": (
        range(17, 32),
        None,
        {"optimizer": fj.optim.Adam(), "dtype": torch.bfloat16},
    ),
}


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("case", CASES)
def test_a_width_has_the_same_bits_alone_and_in_a_mix(device, use_isa, case):
    dims, isa, options = CASES[case]
    use_isa(isa)
    for dim in dims:
        table = fj.Table(60, dim)
        alone, mixed = (make(device, tables=t, **options) for t in ([table], [table, WIDE]))
        mixed.table_weights(0).copy_(alone.table_weights(0))
        # A sort, sums for the rows that recur, and sums for every row.
        for bags, longest in ((20, 1), (8, 12), (50, 12)):
            batch = random_batch([table.rows, WIDE.rows], bags, longest)
            outputs = [batch.feed(mixed)]
            del batch.ids[1], batch.lengths[1]
            outputs.append(batch.feed(alone))
            for output in outputs:
                output.backward(output.detach().cos())
            assert_same_bits(outputs[0][:, :dim], outputs[1])
            assert_same_bits(mixed.table_weights(0), alone.table_weights(0))
            assert_same_bits(mixed.table_state(0), alone.table_state(0))


@pytest.mark.only_on("cpu")
def test_the_widths_of_a_range_agree_with_the_reference_in_one_module(device):
    tables = make(device, tables=[fj.Table(30, dim) for dim in range(97, 113)])
    check_step(tables, random_batch([30] * 16, 9, 8), range(16))


@pytest.mark.parametrize("kind", ["lookup", "update"])
def test_a_thousand_widths_take_few_builds(kind):
    def build(*dims):
        plan = make("meta", tables=[fj.Table(1, dim) for dim in dims])._store.plan
        usage = Usage(kind, torch.float32, torch.int64, False, True)
        return TableNeed(plan, usage).variant_for("cpu")

    assert len({build(dim) for dim in range(1, 1001)}) == 23
    assert build(100) == build(97, 112) != build(96) != build(300) == build(10, 100)
