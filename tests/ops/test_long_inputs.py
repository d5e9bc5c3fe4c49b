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


def test_combining_long_features(dtype):
    lengths = [torch.randint(1, 4, (count,), dtype=dtype) for count in (200, 1, 97)]
    offsets = [offsets_of(part, dtype) for part in lengths]
    # Each has 40 more than it uses, and the second has the other width.
    ids = [torch.randint(-(2**31), 2**31, (int(part[-1]) + 40,), dtype=dtype) for part in offsets]
    ids[1] = ids[1].to(torch.int32 if dtype is torch.int64 else torch.int64)
    weights, closed = [torch.empty(0)] * 3, torch.ones(3, dtype=torch.bool)
    found = fj.ops.tbe_input_combine(ids, offsets, weights, closed)
    assert found[0].equal(torch.cat([p[:-40] for p in ids] + [p[-40:] for p in ids]).int())
    assert found[1].equal(offsets_of(torch.cat(lengths), torch.int32))
    for position in map(torch.tensor, (1, 32, 33, 96)):
        damaged = [*offsets[:2], offsets[2].index_fill(0, position, 2**31 - 1)]
        with raises(f"offsets_list[2][{position}] is {2**31 - 1}"):
            fj.ops.tbe_input_combine(ids, damaged, weights, closed)
        for value in (2**31, -(2**31) - 1, -(2**63)):
            damaged = [*ids[:2], ids[2].long().index_fill(0, position, value)]
            with raises(f"indices_list[2][{position}] is {value}"):
                fj.ops.tbe_input_combine_with_length(damaged, lengths, weights)


def test_reordering_long_requests(dtype):
    first_ads, lengths = torch.tensor([0, 70, 70, 103]), torch.randint(2, 5, (2 * 103,))
    order = torch.cat([torch.arange(206).split([70, 70, 33, 33])[i] for i in (0, 2, 1, 3)])
    old, new = offsets_of(lengths, dtype), offsets_of(lengths[order], dtype)
    ids = torch.arange(int(old[-1]))
    found = fj.ops.reorder_batched_ad_indices(old, ids, new, first_ads, 103)
    assert found.equal(torch.cat([bags_of(ids, lengths)[i] for i in order]))
    for bag in (0, 15, 16, 63, 69, 70, 101, 150):
        damaged = new.index_fill(0, torch.tensor(bag + 1), new[bag + 1] - 1)
        with raises(f"gives bag {bag} a length of {lengths[order[bag]] - 1}"):
            fj.ops.reorder_batched_ad_indices(old, ids, damaged, first_ads, 103)
    # With one request the order stays, so equal offsets agree on every length.
    for position, value in ((0, -1), (1, torch.iinfo(dtype).min), (32, 0), (102, 0), (103, 9999)):
        damaged = old.index_fill(0, torch.tensor(position), value)
        with raises(f"cat_ad_offsets[{position}] is {value}"):
            fj.ops.reorder_batched_ad_indices(damaged, ids, damaged, torch.tensor([0, 103]), 103)
    spare = torch.cat([ids[:5], ids])
    for shift, expected in (
        (0, torch.cat([found, 0 * ids[:5]])),
        (5, torch.cat([0 * ids[:5], found])),
    ):
        assert fj.ops.reorder_batched_ad_indices(old + 5, spare, new + shift, first_ads, 103).equal(
            expected
        )


def test_pruned_lookups_check_all_of_many_offsets(dtype):
    ids, offsets = torch.randint(5, (200,), dtype=dtype), 2 * torch.arange(101, dtype=dtype)
    entries, ends = torch.randperm(5, dtype=dtype), torch.tensor([0, 5])
    assert fj.ops.pruned_array_lookup(ids, offsets, entries, ends).equal(entries[ids])
    for position, value in ((2, 1), (32, 201), (33, -1), (96, 189), (100, 199)):
        damaged = offsets.index_fill(0, torch.tensor(position), value)
        with raises(f"offsets[{position}] is {value}"):
            fj.ops.pruned_array_lookup(ids, damaged, entries, ends)


def test_inverting_a_long_permutation(dtype):
    order = torch.randperm(100, dtype=dtype)
    assert fj.ops.invert_permute(order).equal(order.argsort().to(dtype))
    for first, second in ((0, 1), (0, 99), (40, 70)):
        with raises(f"permute[{first}] and permute[{second}] are both"):
            fj.ops.invert_permute(order.index_fill(0, torch.tensor(second), order[first]))
