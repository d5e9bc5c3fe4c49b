"""The primitives, at sizes that take several threads and blocks, and their messages."""

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.ops import segments
from fbgemm_jit.ops.jagged.levels import level, padded, unpadded
from tests.ops.cases import offsets_of
from tests.ops.pruning_support import WIDTHS, assert_same


def refused(message, call, device):
    with pytest.raises(fj.InputError, match=message):
        call()
        fj.ops.synchronize(device)


@pytest.fixture
def many(backend, set_threads):
    set_threads(3)
    return 3_001 if backend == "stand-in" else 700_001


@pytest.mark.parametrize("dtype", WIDTHS)
def test_offsets_of_many_lengths(device, many, dtype):
    lengths = torch.randint(9, (many,), dtype=dtype, device=device)
    assert_same(segments.offsets_of("sizes", lengths, dtype=dtype), offsets_of(lengths))
    for position in (0, many // 2, many - 1):
        bad = lengths.clone()
        bad[position] = -3
        message = rf"sizes\[{position}\] is -3, but a length cannot"
        refused(message, lambda bad=bad: segments.offsets_of("sizes", bad), device)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_sum_that_overflows_is_blamed_on_the_first_length_that_does_it(device, dtype):
    most = torch.iinfo(dtype).max
    lengths = torch.tensor([most - 5, 5, 0, 1, 7], dtype=dtype, device=device)
    assert segments.offsets_of("sizes", lengths[:3], dtype=dtype)[-1] == most
    message = rf"sizes\[3\] is 1, which makes the sum overflow int{8 * dtype.itemsize}"
    refused(message, lambda: segments.offsets_of("sizes", lengths, dtype=dtype), device)


@pytest.mark.parametrize(("size", "exact"), [(5, False), (5, True), (7, True)])
def test_a_sum_that_disagrees_with_a_size(device, size, exact):
    lengths = torch.tensor([2, 4], device=device)
    message = f"the sum of sizes is 6, but total is {size}"
    refused(
        message, lambda: segments.offsets_of("sizes", lengths, ("total", size), exact=exact), device
    )


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([-1, 2], r"at\[0\] is -1, but must be from 0 to 4"),
        ([0, 5, 4], r"at\[1\] is 5, but must be from 0 to 4"),
        ([0, 3, 2], r"at\[2\] is 2, but the offset before it is 3"),
    ],
)
def test_bad_offsets(device, offsets, message):
    offsets, values = torch.tensor(offsets, device=device), torch.ones(4, device=device)
    refused(message, lambda: segments.checked_offsets("at", offsets, 4), device)
    levels, dense = [level("at", offsets, offsets.device)], values.new_ones(len(offsets) - 1, 2)
    refused(message, lambda: padded("values", values, levels, [2], 0), device)
    refused(message, lambda: unpadded("dense", dense, levels, ("total_L", 4)), device)


@pytest.mark.parametrize(
    ("dtype", "width", "fill"),
    [
        (torch.uint8, 3, 7),
        (torch.float16, 1, -1.5),
        (torch.float32, 4, 0),
        (torch.int64, 9, -(2**62) - 1),
    ],
)
def test_padding_and_back(device, many, dtype, width, fill):
    lengths = torch.randint(9, (many // 8,), device=device)
    lengths[5] = 1000
    offsets = offsets_of(lengths) + 2
    values = torch.randint(100, (int(offsets[-1]) + 3, width), device=device).to(dtype)
    places = offsets[:-1, None] + torch.arange(6, device=device)
    there = places < offsets[1:, None]
    expected = torch.full((*places.shape, width), fill, dtype=dtype, device=device)
    expected[there] = values[places[there]]
    dense = segments.copy_segments(values, offsets, expected.shape, 6, len(lengths), fill=fill)
    assert_same(dense, expected)

    kept = torch.zeros_like(values)
    kept[places[there]] = values[places[there]]
    back = segments.copy_segments(dense.flatten(0, 1), 6, values.shape, offsets, len(lengths))
    assert_same(back, kept)


@pytest.mark.parametrize("width", [1, 3, 700, 2500])
@pytest.mark.parametrize("empty_share", [0, 0.5, 0.99])
def test_segments_of_any_density_across_a_gpus_tiles(device, width, empty_share):
    count = int((6 + 1500 // width) / (1 - empty_share))
    sizes = torch.randint(1, 5, (count,)) * (torch.rand(count) >= empty_share)
    target, source = offsets_of(sizes) + 2, offsets_of(torch.randint(5, (count,)))
    values = torch.randint(1, 100, (int(source[-1]), width), dtype=torch.int32)
    expected = values.new_full((int(target[-1]) + 2, width), -1)
    for i in sizes.nonzero()[:, 0].tolist():
        rows = values[source[i] : source[i + 1]][: sizes[i]]
        expected[target[i] : target[i] + len(rows)] = rows
    values, source, target = (tensor.to(device) for tensor in (values, source, target))
    copy = segments.copy_segments(values, source, expected.shape, target, count, fill=-1)
    assert_same(copy.cpu(), expected)


def test_skips(device):
    values = torch.arange(12, device=device)
    target, skips = (torch.tensor(x, device=device) for x in ([0, 2, 5, 6], [1, 1, 3]))
    copy = segments.copy_segments(values, 3, (6,), target, 3, skips=skips, fill=-1)
    assert copy.tolist() == [1, 2, 4, 5, -1, -1]
    assert segments.copy_segments(values, 0, (6,), target, 3, skips=skips).tolist() == [
        1,
        2,
        1,
        2,
        3,
        3,
    ]


@pytest.mark.parametrize(("dtype", "fill"), [(torch.int32, 2.0**31), (torch.int64, float("nan"))])
def test_a_padding_that_the_dtype_cannot_hold(dtype, fill):
    with pytest.raises(fj.InputError, match=f"the padding value is {fill}, which {dtype}"):
        segments.copy_segments(torch.ones(1, dtype=dtype), 1, (2,), 2, 1, fill=fill)


def test_selecting_many_segments(device, many):
    lengths = torch.randint(5, (many,), device=device)
    permute = torch.randint(many, (many,), device=device)
    owners = torch.arange(many, device=device).repeat_interleave(lengths)
    values = owners * 8 + torch.arange(len(owners), device=device) - offsets_of(lengths)[owners]
    new_lengths, new_values, _ = fj.ops.permute_1D_sparse_data(permute, lengths, values)
    owners = torch.arange(many, device=device).repeat_interleave(lengths[permute])
    within = torch.arange(len(owners), device=device) - offsets_of(lengths[permute])[owners]
    assert_same((new_lengths, new_values), (lengths[permute], permute[owners] * 8 + within))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"permute": [1, 2]}, r"permute\[1\] is 2, but must be at least 0 and below 2"),
        ({"lengths": [1, -2]}, r"lengths\[1\] is -2"),
        ({"lengths": [1, 3]}, "the sum of lengths is 4, but the length of values is 3"),
        ({"permuted_lengths_sum": 4}, "permuted_lengths_sum is 4, but the data make it 3"),
        ({"permuted_lengths_sum": -1}, "permuted_lengths_sum is -1, but cannot be negative"),
        ({"weights": [1.0]}, "the sum of lengths is 3, but the length of weights is 1"),
    ],
)
def test_a_bad_selection(device, changes, message):
    given = {"permute": [1, 0], "lengths": [1, 2], "values": [7, 8, 9]} | changes
    given = {
        k: torch.tensor(v, device=device) if isinstance(v, list) else v for k, v in given.items()
    }
    refused(message, lambda: fj.ops.permute_1D_sparse_data(**given), device)


def test_a_gradient_notices_that_its_indices_have_changed(device):
    permute, values = torch.tensor([1, 0], device=device), torch.ones(2, device=device)
    lengths = torch.ones_like(permute)
    _, moved, _ = fj.ops.permute_1D_sparse_data(permute, lengths, values.requires_grad_())
    permute.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        moved.sum().backward()
