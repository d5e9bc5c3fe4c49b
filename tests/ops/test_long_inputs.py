"""Inputs that are long enough for the loops that take many entries at a time."""

import pytest
import torch

import fbgemm_jit as fj
from tests.embedding.support import raises
from tests.ops.cases import bags_of, offsets_of

pytestmark = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)


@pytest.mark.parametrize("largest", [9, 2**25 - 1, 2**25, -7])
def test_sums_of_long_segments(dtype, largest):
    lengths = torch.tensor([0, 1, 15, 16, 17, 127, 128, 129, 300])
    values = torch.randint(9, (int(lengths.sum()),), dtype=dtype)
    values[:: 1 if dtype is torch.int64 else 5] = largest
    expected = [int(bag.sum()) for bag in bags_of(values, lengths)]
    assert fj.ops.segment_sum_csr(1, offsets_of(lengths), values).tolist() == expected
    if dtype is torch.int32:
        with raises("values[0:128] overflows int32"):
            fj.ops.segment_sum_csr(128, torch.arange(2), values.new_full((128,), 2**25 - 1))


def test_ranges_of_many_segments(dtype):
    lengths = torch.randint(40, (3000,)) * torch.randint(2, (3000,))
    starts, total = offsets_of(lengths, dtype)[:-1], int(lengths.sum())
    expected = torch.cat([torch.arange(length, dtype=dtype) for length in lengths])
    assert torch.equal(fj.ops.offsets_range(starts, total), expected)
    for position in (1, 16, 17, 40, 1023, 1024, 2999):
        for value in (-1, total + 1, *[0] * bool(starts[position - 1])):
            with raises(f"offsets[{position}] is {value}"):
                damaged = starts.index_fill(0, torch.tensor(position), value)
                fj.ops.offsets_range(damaged, total)


@pytest.mark.parametrize("bags", [300, 20_000, 70_000])
def test_permutations_of_many_bags(dtype, bags):
    lengths = (torch.randint(8, (bags,)) * torch.randint(2, (bags,))).to(dtype)
    lengths[::100] = 50
    order, total = torch.randint(bags, (bags,), dtype=dtype), int(lengths.sum())
    values, weights = torch.arange(total), torch.rand(total, 3)
    chosen = lengths[order]
    shifts = offsets_of(lengths)[order] - offsets_of(chosen)[:-1]
    expected = torch.arange(int(chosen.sum())) + shifts.repeat_interleave(chosen)
    for hint in (None, len(expected)):
        found = fj.ops.permute_1D_sparse_data(order, lengths, values, weights, hint)
        assert all(map(torch.equal, found, (chosen, expected, weights[expected])))
