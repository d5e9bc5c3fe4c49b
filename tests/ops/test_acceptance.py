"""Odd calls that FBGEMM computes rightly give its results here. Each changes a usual call."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome, tensors_in
from tests.ops.cases import CASES, Draw
from tests.ops.pruning_support import wheel_operator
from tests.ops.test_pruning import Case as PrunedTables


def each(change, names):
    """Changes the arguments that the call has of these, or every tensor in them."""

    def apply(call):
        present = [name for name in names.split() if call.get(name) is not None]
        return call | {name: tree_map_only(torch.Tensor, change, call[name]) for name in present}

    return apply


def as_row(names):
    return each(lambda tensor: tensor[None], names)


def as_column(names):
    return each(lambda tensor: tensor[..., None], names)


def longer(names):
    return each(lambda tensor: torch.cat([tensor, tensor[:1]]), names)


def wider(names):
    return each(lambda tensor: torch.cat([tensor, tensor[:, :1] + 1], 1), names)


def more(*names):
    return lambda call: call | {n: call[n] + call[n][-1:] for n in names if call.get(n)}


def given(**arguments):
    return lambda call: call | arguments


def in_rows_of_two(call):
    """Ids in a matrix, with offsets that count its elements."""
    sizes = ["cat_ad_offsets", "reordered_cat_ad_offsets", "num_indices_after_broadcast"]
    doubled = {name: 2 * call[name] for name in sizes if name in call}
    ids = call["cat_ad_indices"]
    return call | doubled | {"cat_ad_indices": torch.stack([ids, ids + 1], 1)}


def cut_short(call):
    """Takes at most one row of each chosen segment."""
    ends = call["output_offsets"]
    ends = ends.diff(prepend=ends.new_zeros(1)).clamp(max=1).cumsum(0)
    return call | {"output_offsets": ends, "num_dense_output_rows": int(ends[-1])}


def with_idle_ranks(call):
    """Boundaries for the first two of four ranks. The third takes all larger ids."""
    features, ids = len(call["block_sizes"]), call["indices"] % 12
    boundaries = [ids.new_tensor([0, 2 + t % 5, 9]) for t in range(features)]
    blocks = {"block_sizes": ids.new_ones(features), "total_num_blocks": None, "my_size": 4}
    return call | blocks | {"indices": ids, "block_bucketize_pos": boundaries}


def mixed_terms(call):
    first = call["input_tensors"][0]
    return call | {"input_tensors": [first, first.double(), first.long(), first[:1].half()]}


PER_FEATURE = "batch_size_per_feature total_num_blocks keep_orig_idx_per_feature"
BLOCKS = [
    as_row(f"{PER_FEATURE} block_sizes block_bucketize_pos"),
    as_column("indices"),
    as_row("indices weights"),
    longer(PER_FEATURE),
    with_idle_ranks,
    more("block_bucketize_pos"),
    given(max_B=1),
]
PERMUTES = [as_row("permute values indices weights"), longer("values indices"), longer("weights")]
ADS = "cat_ad_offsets reordered_cat_ad_offsets batch_offsets"
LENGTHS = [each(lambda t: t + 9, "lengths_list"), each(lambda t: -t, "lengths_list")]
OFFSETS = each(lambda t: torch.cat([7 - 5 * t[:-1], t[-1:]]), "offsets_list")
SHAPES = "in_shapes out_shapes"
MULTI = [each(torch.zeros_like, SHAPES), each(lambda t: t[:0], SHAPES), wider("permutes")]
IN_DEPTH = each(lambda t: torch.stack([t, -t], 2), "pooled_embs")
ODD_CALLS = {
    "bucketize_sparse_features": [as_row("indices weights")],
    "block_bucketize_sparse_features": BLOCKS,
    "block_bucketize_sparse_features_inference": BLOCKS,
    "block_bucketize_sparse_features_2d_weights": [
        *BLOCKS,
        each(torch.flatten, "weights"),
        longer("weights"),
    ],
    "populate_bucketized_permute": [as_row("bucket_mapping")],
    "tbe_input_combine_with_length": LENGTHS,
    "padding_fused_tbe_input_combine_with_length": LENGTHS,
    "tbe_input_combine": [OFFSETS],
    "padding_fused_tbe_input_combine": [OFFSETS],
    "zero_collision_hash": [
        wider("identities"),
        as_row("local_sizes offsets"),
        each(lambda t: t[:0], "input"),
    ],
    "batch_index_select_dim0": [as_column("inputs")],
    "batch_index_select_dim0_tensor": [as_column("inputs input_num_indices")],
    "jagged_2d_to_dense": [each(lambda t: t[:, 0], "values")],
    "stacked_jagged_1d_to_dense": [more("offset_per_key", "max_lengths_per_key")],
    "stacked_jagged_2d_to_dense": [more("offset_per_key", "max_lengths_per_key")],
    "jagged_dense_elementwise_add_jagged_output": [as_row("x_values")],
    "jagged_dense_dense_elementwise_add_jagged_output": [as_row("x_values")],
    "jagged_dense_elementwise_mul": [as_row("x_values")],
    "jagged_dense_bmm": [longer("y")],
    "jagged_jagged_bmm": [longer("x_values"), longer("y_values")],
    "jagged_index_select": [each(lambda t: t.to(torch.uint8), "lengths")],
    "jagged_index_select_2d_forward": [cut_short],
    "jagged_index_add_2d_forward": [given(num_dense_input_rows=0)],
    "jagged_slice_forward": [longer("src_start tgt_start")],
    "jagged_acc_weights_and_counts": [longer("reverse_indices")],
    "get_source_mask": [as_column("num_sources num_targets")],
    "permute_1D_sparse_data": PERMUTES,
    "permute_2D_sparse_data": PERMUTES,
    "permute_2D_sparse_data_input1D": [*PERMUTES, as_row("lengths")],
    "permute_sparse_features": PERMUTES,
    "permute_pooled_embs": [
        as_column("permute_list offset_dim_list"),
        IN_DEPTH,
    ],
    "permute_duplicate_pooled_embs": [IN_DEPTH],
    "repeat_arange": [as_column("lengths")],
    "regroup_keyed_tensor": [more("pooled_embs", "lengths"), wider("pooled_embs")],
    "permute_multi_embedding": [*MULTI, more("pooled_embs"), wider("pooled_embs")],
    "merge_pooled_embeddings": [given(uncat_dim_size=-1)],
    "sum_reduce_to_one": [mixed_terms],
    "reorder_batched_ad_lengths": [as_row("batch_offsets")],
    "reorder_batched_ad_indices": [as_row(f"{ADS} cat_ad_indices"), in_rows_of_two],
    "cat_reorder_batched_ad_indices": [as_row(f"{ADS} cat_ad_indices")],
    "segment_sum_csr": [as_row("csr_seg")],
    "invert_permute": [as_row("permute")],
    "expand_into_jagged_permute": [as_row("permute input_offset output_offset")],
    "bounds_check_indices": [given(max_B=0, bounds_check_version=0)],
    "generate_vbe_metadata": [
        each(lambda t: torch.full_like(t, -1), "D_offsets"),
        each(lambda t: -t, "D_offsets output_offsets_feature_rank"),
        given(max_B_feature_rank=0),
    ],
    "batched_unary_embeddings": [as_row("table_offsets offsets indices"), as_column("weight")],
}


def odd_calls(name, dtype=torch.float32):
    for seed in range(8):
        call = CASES[name].make(Draw(name, seed, for_wheel=True, plain=True, float=dtype))
        yield from (change(call) for change in ODD_CALLS[name])


@pytest.mark.parametrize("name", ODD_CALLS)
def test_it_gives_what_the_wheel_does(name, device):
    for call in odd_calls(name):
        expected = outcome(wheel_operator(name), call)
        assert_alike(outcome(getattr(fj.ops, name), call, device), expected, CASES[name].exact)


@pytest.mark.parametrize("name", [name for name in ODD_CALLS if CASES[name].differentiable])
def test_the_gradient_has_the_odd_shape_and_is_right(name):
    checked = 0
    for call in odd_calls(name, torch.float64):
        call = on("cpu", call)
        inputs = tensors_in([call.get(argument) for argument in CASES[name].differentiable])
        inputs = [tensor.requires_grad_() for tensor in inputs if tensor.dtype is torch.float64]

        def results(*_, call=call):
            return [r for r in tensors_in(getattr(fj.ops, name)(**call)) if r.requires_grad]

        if inputs and any(result.numel() for result in results()):
            checked += torch.autograd.gradcheck(results, inputs, fast_mode=True)
    assert checked


def test_on_the_cpu_a_plain_pooled_permute_may_repeat_blocks():
    name = "permute_pooled_embs"
    call = CASES[name].make(Draw(name, 0, for_wheel=True, plain=True))
    call = each(torch.ones_like, "permute_list")(call)
    assert_alike(outcome(getattr(fj.ops, name), call), outcome(wheel_operator(name), call))


def test_pruned_ids_keep_their_shape(device):
    name = "pruned_array_lookup"
    call = PrunedTables(torch.int32, bags=2).arguments(name)
    call = as_column("indices offsets index_remappings index_remappings_offsets")(call)
    assert_alike(outcome(getattr(fj.ops, name), call, device), outcome(wheel_operator(name), call))


def test_lengths_may_cut_the_samples_of_a_keyed_selection_short(device):
    values = torch.arange(6.0, device=device).requires_grad_()
    bags = on(device, (torch.tensor([1, 2]), torch.tensor([0, 2, 6]), torch.tensor([1, 0])))
    chosen, lengths = fj.ops.keyed_jagged_index_select_dim1(values, *bags, 2)
    chosen.sum().backward()
    assert (chosen.tolist(), lengths.tolist()) == ([2, 3, 0], [2, 1])
    assert values.grad.tolist() == [1, 0, 1, 1, 0, 0]


def test_a_permutation_of_bags_may_be_int64(device):
    arguments = on(device, (torch.tensor([1, 0]), torch.tensor([1, 2]).int(), torch.arange(3)))
    assert fj.ops.permute_1D_sparse_data(*arguments)[1].tolist() == [1, 2, 0]


def test_a_cache_lookup_declares_that_it_gives_back_its_output(device):
    rows, tags, output = on(
        device, (torch.tensor([5]), torch.tensor([[4, 5]]), torch.ones(1).int())
    )
    assert fj.ops.lxu_cache_lookup(rows, tags, lxu_cache_locations_output=output) is output
    schema = fj.ops.lxu_cache_lookup.default._schema
    assert schema.returns[0].alias_info.before_set == schema.arguments[-1].alias_info.before_set


CPU, META = torch.device("cpu"), torch.empty(2, 3, device="meta")
# The wheel cannot trace these at all.
NO_FAKE = "permute102_baddbmm_permute102", "lengths_range_out"


def described(results):
    return [(t.shape, t.dtype, t.device.type) for t in tensors_in(results)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("merge_pooled_embeddings", ([META, META], 2, CPU, 1)),
        ("merge_pooled_embeddings", ([torch.ones(2, 1), META], 2, CPU, 1)),
        ("all_to_one_device", ([META, META], CPU)),
        ("sum_reduce_to_one", ([META, torch.ones(2, 3)], CPU)),
        ("pack_segments", (META, torch.tensor([1, 1]), 4)),
        ("repeat_arange", (torch.empty(3, dtype=torch.int32, device="meta"),)),
        ("jagged_dense_elementwise_add", (torch.ones(2, 3), [torch.tensor([0, 2])], META[None])),
        ("batched_dense_vec_jagged_2d_mul", (META[:1], torch.ones(2, 3), torch.tensor([0, 2]))),
        ("jagged_softmax_backward", (META, torch.ones(2, 3), torch.tensor([0, 2]), 2)),
        ("get_source_mask", (torch.tensor([1, 2, 0]), META[0].long(), 5)),
        ("expand_into_jagged_permute", (torch.arange(2), META[0].long(), torch.arange(3), 2)),
        (
            "bounds_check_indices",
            (META[0].long(), torch.arange(3), torch.arange(4), 0, META.long()),
        ),
        ("jagged_to_padded_dense", (META, [torch.tensor([0, 2])], [4])),
        (
            "permute_2D_sparse_data",
            (torch.tensor([0]).int(), torch.tensor([[2]]), META[0], None, 2),
        ),
    ],
)
def test_meta_tensors_mix_with_real_ones(name, arguments):
    ours = getattr(fj.ops, name)(*arguments)
    expected = described(wheel_operator(name)(*arguments))
    if name == "permute_2D_sparse_data":  # whose lengths the wheel leaves uninitialised on the CPU
        expected[0] = *expected[0][:2], "meta"
    assert described(ours) == expected


def test_a_real_result_is_not_made_up_from_meta_lengths():
    with pytest.raises(fj.InputError, match="lengths is on meta, but must be on cpu"):
        fj.ops.pack_segments(torch.ones(2), torch.tensor([1, 1], device="meta"), 4)


@pytest.mark.parametrize(
    "name", [n for n, case in CASES.items() if case.wheel and n not in NO_FAKE]
)
def test_any_one_tensor_may_be_meta_while_tracing(name):
    leaves, form = tree_flatten(CASES[name].make(Draw(name, 0, plain=True)))

    def ranks(meta):
        mode = FakeTensorMode(shape_env=ShapeEnv())
        moved = [leaf.to("meta") if leaf is meta else leaf for leaf in leaves]
        fakes = tree_map_only(torch.Tensor, mode.from_tensor, moved)
        with mode:
            results = tree_leaves(getattr(fj.ops, name)(**tree_unflatten(fakes, form)))
        return [(result.dim(), result.dtype) for result in tensors_in(results)]

    expected = ranks(object())
    for tensor in tensors_in(leaves):
        assert ranks(tensor) == expected
