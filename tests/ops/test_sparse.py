"""What tests/ops/cases cannot show of the Sparse family: messages, large sizes and edges."""

import re

import pytest
import torch

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import CASES, Draw, offsets_of
from tests.ops.cases.reorder import ids, reordered_lengths

TOP32, TOP64 = 2**31 - 1, 2**63 - 1


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def int64(*values):
    return torch.tensor(values, dtype=torch.int64)


def call(name, device, arguments):
    return outcome(getattr(fj.ops, name), arguments, device)[0]


def assert_as_reference(name, device, **arguments):
    assert_alike(call(name, device, arguments), outcome(CASES[name].reference, arguments)[0])


BLOCKS = {
    "lengths": int32(3, 2),
    "indices": int32(7, 1, 23, -1, 4),
    "bucketize_pos": True,
    "sequence": True,
    "block_sizes": int32(5),
    "my_size": 2,
}
PERMUTE = {"permute": int32(1, 0), "lengths": int32([1, 0], [1, 1]), "values": int64(4, 5, 6)}
VALID = {
    "asynchronous_complete_cumsum": {},
    "asynchronous_inclusive_cumsum": {},
    "asynchronous_batched_complete_cumsum": {},
    "segment_sum_csr": {"batch_size": 2, "csr_seg": int32(0, 1), "values": int32(1, 2)},
    "offsets_range": {"offsets": int32(0, 2), "range_size": 3},
    "lengths_range": {"t_in": int32(1, 2)},
    "invert_permute": {},
    "expand_into_jagged_permute": {
        "permute": int32(1, 0),
        "input_offset": int32(0, 1, 3),
        "output_offset": int32(0, 2, 3),
        "output_size": 3,
    },
    "pack_segments": {"t_in": torch.ones(3, 2), "lengths": int32(1, 2), "max_length": 2},
    "pack_segments_v2": {"t_in": int32(1, 2, 3), "lengths": int32(1, 2), "max_length": 2},
    "pack_segments_backward": {
        "data": torch.ones(2, 2),
        "lengths": int32(1, 2),
        "total_length": 3,
        "max_length": 2,
    },
    "permute_2D_sparse_data": PERMUTE,
    "permute_2D_sparse_data_input1D": PERMUTE | {"lengths": int32(1, 0, 1, 1)},
    "permute_2D_sparse_preallocated_out": PERMUTE,
    "permute_sequence_embeddings": {"permute": int32(0), "lengths": int32([1, 2])},
    "block_bucketize_sparse_features": BLOCKS,
    "block_bucketize_sparse_features_2d_weights": BLOCKS,
    "populate_bucketized_permute": {"lengths": int32(2), "bucketized_lengths": int32(1, 1)},
    "reorder_batched_ad_indices": {
        "cat_ad_offsets": int32(0, 1, 3),
        "cat_ad_indices": int32(4, 5, 6),
        "reordered_cat_ad_offsets": int32(0, 1, 3),
        "batch_offsets": int32(0, 1, 2),
        "num_ads_in_batch": 2,
    },
    "reorder_batched_ad_lengths": {
        "cat_ad_lengths": int32(1, 2),
        "batch_offsets": int32(0, 1, 2),
        "num_ads_in_batch": 2,
    },
}
FAULTS = {
    "asynchronous_complete_cumsum": [
        ({"t_in": int32(*[1] * 10, TOP32, *[-9] * 9)}, f"t_in[10] is {TOP32}, which makes the sum"),
        (
            {"t_in": int64(-TOP64, -2, *[5] * 8)},
            "t_in[1] is -2, which makes the sum overflow int64",
        ),
        ({"t_in": int32([[1]])}, "t_in must be 1-D or 2-D"),
    ],
    "asynchronous_inclusive_cumsum": [({"t_in": int32(TOP32, 1)}, "t_in[1] is 1, which makes")],
    "asynchronous_batched_complete_cumsum": [
        ({"values": int32([TOP32, 0], [TOP32, 2])}, "values[3] is 2, which makes the sum"),
        ({"values": int64([TOP64, 2])}, "values[1] is 2, which makes the sum overflow int64"),
    ],
    "segment_sum_csr": [
        ({"csr_seg": int32(0, 2)}, "csr_seg[1] is 2, but must be from 0 to 1"),
        ({"values": int32(TOP32, 1)}, "the sum of values[0:2] overflows int32"),
        ({"batch_size": -1}, "batch_size is -1"),
    ],
    "offsets_range": [
        ({"offsets": int32(2, 1)}, "offsets[1] is 1, but the offset before it is 2"),
        ({"range_size": 1}, "offsets[1] is 2, but must be from 0 to 1"),
    ],
    "lengths_range": [
        ({"shape": [2, 2]}, "the sum of t_in is 3, but the product of shape is 4"),
        ({"t_in": int32(1, -2)}, "t_in[1] is -2"),
    ],
    "invert_permute": [
        ({"permute": int32(1, 0, 1)}, "permute[0] and permute[2] are both 1"),
        ({"permute": int64(*range(20), 19)}, "permute[19] and permute[20] are both 19"),
        ({"permute": int32(0, 2)}, "permute[1] is 2, but must be at least 0 and below 2"),
    ],
    "expand_into_jagged_permute": [
        ({"output_size": 4}, "output_size is 4, but output_offset ends with 3"),
        (
            {"permute": int32(0, 1)},
            "segment 0 a length of 2, but its source, segment 0, has only 1",
        ),
        ({"permute": int32(1, -1)}, "permute[1] is -1"),
    ],
    "pack_segments": [
        ({"lengths": int32(2, 2)}, "the sum of lengths is 4, but the length of t_in is 3"),
        ({"lengths": int32(2, -1)}, "lengths[1] is -1"),
        ({"max_length": -1}, "max_length is -1"),
    ],
    "pack_segments_v2": [({"pad_minf": True}, "pad_minf is set, but t_in is torch.int32")],
    "pack_segments_backward": [
        ({"total_length": 2}, "the sum of lengths is 3, but total_length is 2"),
        ({"max_length": 3}, "max_length is 3, but the bags of data have 2 rows"),
    ],
    "permute_2D_sparse_data": [
        ({"lengths": int32([0] * 70, [0] * 5 + [-3] + [0] * 64)}, "lengths[75] is -3"),
        ({"lengths": int64([0] * 64, [2**62] * 2 + [0] * 62)}, f"lengths[65] is {2**62}, which"),
        ({"lengths": int64([TOP64, 0], [0, 1])}, "lengths[3] is 1, which makes the sum overflow"),
        ({"lengths": int32([1, 1], [1, 1])}, "the sum of lengths is 4, but the length of values"),
        ({"permute": int32(0, 2)}, "permute[1] is 2"),
        ({"permuted_lengths_sum": 2}, "permuted_lengths_sum is 2, but the data make it 3"),
        ({"weights": torch.ones(2)}, "the sum of lengths is 3, but the length of weights is 2"),
        ({"values": torch.ones(3, 2)}, "in values (jagged_index_select moves rows) is 6"),
    ],
    "permute_2D_sparse_data_input1D": [
        ({"stride": 3}, "stride is 3"),
        ({"stride": 0}, "stride is"),
    ],
    "permute_2D_sparse_preallocated_out": [
        ({"permuted_indices_out": int64(0, 0)}, "permuted_indices_out has 2 elements, but needs 3")
    ],
    "permute_sequence_embeddings": [
        ({"embeddings": torch.ones(3, 2)}, "is 3, but the number of elements in embeddings")
    ],
    "block_bucketize_sparse_features": [
        ({"my_size": 0}, "my_size is 0"),
        ({"lengths": int32(3, 1)}, "the sum of lengths is 4, but the length of indices is 5"),
        ({"lengths": int64(5, TOP64, TOP64, 2, 5)}, f"lengths[1] is {TOP64}, which makes the sum"),
        ({"block_sizes": int32(-5)}, "block_sizes[0] is -5"),
        ({"block_sizes": int32(5, 5, 5)}, "the 3 features of block_sizes cannot share evenly"),
        ({"block_sizes": int64(TOP64), "my_size": 3}, "3 such blocks overflow 64 bits"),
        ({"total_num_blocks": int32(0)}, "total_num_blocks[0] is 0"),
        ({"total_num_blocks": int32(3)}, "total_num_blocks[0] is 3, but must be a multiple"),
        ({"block_bucketize_pos": [int32(1, 2, 3)]}, "block_bucketize_pos[0][0] is 1"),
        ({"block_bucketize_pos": [int32(0, 4, 3)]}, "block_bucketize_pos[0][2] is 3"),
        ({"block_bucketize_pos": [int32(0, 1, 2, 4)]}, "block_bucketize_pos[0] has 4 entries"),
        ({"batch_size_per_feature": int32(1)}, "the sum of batch_size_per_feature is 1"),
    ],
    "block_bucketize_sparse_features_2d_weights": [
        ({"weights": torch.ones(5, 2)}, "weights_dim is 1, but weights has shape [5, 2]")
    ],
    "populate_bucketized_permute": [
        ({"bucket_mapping": int32(0, 2)}, "bucket_mapping[1] is 2"),
        ({"bucket_mapping": int32(1, 1)}, "bucketized_lengths[1] is 1, but bucket_mapping sends"),
    ],
    "reorder_batched_ad_indices": [
        ({"reordered_cat_ad_offsets": int32(0, 2, 3)}, "bag 0 a length of 2, but its source has 1"),
        ({"batch_offsets": int32(1, 1, 2)}, "batch_offsets[0] is 1, but must be 0"),
        ({"batch_offsets": int32(0, 1, 1)}, "num_ads_in_batch is 2, but batch_offsets ends with 1"),
        (
            {"cat_ad_indices": torch.ones(3, 2)},
            "is 3, but the number of elements in cat_ad_indices",
        ),
        ({"broadcast_indices": True}, "num_indices_after_broadcast is -1"),
    ],
    "reorder_batched_ad_lengths": [
        ({"max_batch_size": 1}, "max_batch_size is 1, but num_ads_in_batch is 2"),
        ({"cat_ad_lengths": int32(), "max_batch_size": TOP64}, f"max_batch_size is {TOP64}, but"),
        ({"cat_ad_lengths": int32(1, 2, 3)}, "cat_ad_lengths has 3 bags"),
    ],
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_error_names_the_argument_and_the_value(name, device):
    for changes, message in FAULTS[name]:
        with pytest.raises(fj.InputError, match=re.escape(message)):
            call(name, device, VALID[name] | changes)


def test_an_exclusive_sum_leaves_out_the_total_and_so_its_overflow(device):
    sums = call("asynchronous_exclusive_cumsum", device, {"t_in": int32(TOP32, 1)})
    assert_alike(sums, [int32(0, TOP32)])


def test_half_precision_sums_are_rounded_once(device):
    ones = torch.ones(3000, dtype=torch.float16)
    arguments = {"batch_size": 3000, "csr_seg": int32(0, 1), "values": ones}
    assert call("segment_sum_csr", device, arguments)[0].item() == 3000
    assert call("asynchronous_inclusive_cumsum", device, {"t_in": ones})[0][-1].item() == 3000


def test_a_cut_bag_leaves_later_gradients_in_place(device):
    rows = torch.ones(5, device=device, requires_grad=True)
    packed = fj.ops.pack_segments(rows, int32(3, 2).to(device), 2)
    packed.backward(torch.tensor([[1.0, 2], [3, 4]], device=device))
    assert rows.grad.tolist() == [1, 2, 0, 3, 4]


def test_bucketizing_by_example(device):
    lengths, new_ids, _, positions, places = call("block_bucketize_sparse_features", device, BLOCKS)
    assert lengths.tolist() == [1, 1, 2, 1]
    assert new_ids.tolist() == [1, 4, 2, 11, TOP32]
    assert positions.tolist() == [1, 1, 0, 2, 0]
    assert places.tolist() == [2, 0, 3, 4, 1]


def test_bucketizing_divides_exactly_around_every_edge(device):
    sizes = [1, 3, 7, 2**31, 2**32 - 1, 2**32 + 1, 10**18, 2**62, (2**64 - 1) // 3]
    edges = [[k * size + step for k in range(4) for step in (-1, 0, 1)] for size in sizes]
    signed = [(edge + 2**63) % 2**64 - 2**63 for bag in edges for edge in bag]
    changes = {"lengths": int64(*map(len, edges)), "indices": int64(*signed), "my_size": 3}
    arguments = BLOCKS | changes | {"block_sizes": int64(*sizes)}
    assert_as_reference("block_bucketize_sparse_features", device, **arguments)


@pytest.fixture
def many(backend):
    """Enough for several threads, or for several blocks of the slow stand-in."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield 1500 if backend == "stand-in" else 402_000
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", [0, 1])
def test_large_sums(seed, many, device):
    terms = Draw("sums", seed).ints(1000, many + 3, least=-900)
    assert_as_reference("asynchronous_complete_cumsum", device, t_in=terms)
    terms = terms.abs()
    terms[-40] = torch.iinfo(terms.dtype).max
    with pytest.raises(fj.InputError, match=rf"t_in\[{len(terms) - 40}\]"):
        call("asynchronous_complete_cumsum", device, {"t_in": terms})


def test_large_ranges_permutes_and_packs(many, device):
    draw, count = Draw("ranges", 1), max(many // 10, 500)
    lengths, order = draw.lengths(count), draw.permutation(count)
    values = draw.floats(int(lengths.sum()))
    assert_as_reference("lengths_range", device, t_in=lengths, shape=None)
    assert_as_reference("invert_permute", device, permute=draw.permutation(many))
    bags = {"permute": order, "lengths": lengths, "values": values}
    assert_as_reference("permute_1D_sparse_data", device, **bags, weights=-values)
    features = {"permute": int32(3, 0, 3, 1), "lengths": lengths.view(5, -1), "values": values}
    assert_as_reference("permute_2D_sparse_data", device, **features)
    assert_as_reference("pack_segments", device, t_in=values, lengths=lengths // 2, max_length=2)


@pytest.mark.parametrize("is_uneven", [False, True])
def test_large_bucketizing_keeps_the_order(is_uneven, many, device):
    draw, bags = Draw("bucketize", 0), max(many // 60, 100) * 4
    lengths = draw.lengths(bags)
    indices = draw.ints(1000, int(lengths.sum()), least=-20)
    arguments = BLOCKS | {"lengths": lengths, "indices": indices, "my_size": 5}
    arguments["block_sizes"] = int64(200, 7, 0, 150)
    if is_uneven:
        arguments["batch_size_per_feature"] = int64(3, 0, 300, bags - 303)
        arguments["weights"] = draw.floats(len(indices))
    assert_as_reference("block_bucketize_sparse_features", device, **arguments)


@pytest.mark.parametrize("ranks", [1, 3, 70])
@pytest.mark.parametrize("usual", [0, 2, 30, 200])
def test_bucketizing_bags_of_very_different_lengths(usual, ranks, device):
    draw, lengths = Draw("bucketize", 0), torch.randint(2 * usual + 1, (12 if usual > 9 else 100,))
    lengths[[3, 4]] = torch.tensor([333, 64])
    indices = draw.ints(1000, int(lengths.sum()), least=-20)
    arguments = BLOCKS | {"lengths": lengths, "indices": indices, "my_size": ranks}
    arguments |= {"block_sizes": int64(200, 7, 0, 15), "bucketize_pos": True, "sequence": True}
    assert_as_reference("block_bucketize_sparse_features", device, **arguments)
    name, arguments["return_bucket_mapping"] = "block_bucketize_sparse_features_inference", True
    new_lengths, *_, places, mapping = getattr(fj.ops, name)(**on(device, arguments))
    found = fj.ops.populate_bucketized_permute(lengths.to(device), new_lengths, mapping)
    assert torch.equal(found, places)


@pytest.mark.parametrize("broadcasts", [False, True])
def test_large_reordering(broadcasts, many, device):
    draw, requests = Draw("reorder", 0), max(many // 1000, 5)
    batch_offsets = offsets_of(draw.lengths(requests, most=100))
    total = int(batch_offsets[-1])
    ads = {
        "cat_ad_lengths": draw.lengths(3 * (requests if broadcasts else total)),
        "batch_offsets": batch_offsets,
        "num_ads_in_batch": total,
        "broadcast_lengths": broadcasts,
        "max_batch_size": 0,
    }
    assert_as_reference(
        "reorder_batched_ad_lengths", device, **ads | {"max_batch_size": total + 99}
    )
    hint = {"num_indices_after_broadcast": int(reordered_lengths(**ads).sum())}
    assert_as_reference("reorder_batched_ad_indices", device, **ids(draw, ads), **hint)


def test_flat_arguments_may_come_as_matrices(device):
    lengths, values = (
        torch.tensor([[1, 0], [2, 1]], device=device),
        torch.arange(4.0, device=device),
    )
    permute = torch.tensor([2, 0, 3], device=device)
    new_lengths, moved, _ = fj.ops.permute_1D_sparse_data(permute, lengths, values)
    assert (new_lengths.tolist(), moved.tolist()) == ([2, 1, 1], [1, 2, 0, 3])
    bounds = torch.tensor([0, 1, 4], device=device)
    assert fj.ops.segment_sum_csr(1, bounds, lengths).tolist() == [1, 3]


def test_more_int32_ids_than_their_places_can_count():
    ids = torch.empty(2**31, dtype=torch.int32, device="meta")
    with pytest.raises(fj.InputError, match="2147483648 entries, whose places overflow int32"):
        fj.ops.block_bucketize_sparse_features(ids[:1], ids, False, True, ids[:1], 2)
