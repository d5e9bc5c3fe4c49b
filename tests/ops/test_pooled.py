"""Pooled permutes, regrouping, recat and merge, beyond what tests/ops/cases covers."""

import pytest
import torch

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, outcome
from tests.ops.cases import offsets_of
from tests.ops.cases.pooled import moved, permuted, recatted, regroup_tables, regrouped
from tests.stand_in.graph import launches

CPU, t = torch.device("cpu"), torch.tensor
NAMED = {"keys": [["a", "b"], ["c", "d"]], "lengths": [[2, 1], [3, 1]]}
GROUPS = [["c", "a"], ["a", "b", "a"]]


def pooled_call(pooled, widths, permute):
    return {
        "pooled_embs": pooled,
        "offset_dim_list": offsets_of(widths),
        "permute_list": permute,
        "inv_offset_dim_list": offsets_of(widths[permute]),
        "inv_permute_list": permute.argsort(),
    }


def assert_as(reference, name, arguments, device):
    assert_alike(outcome(getattr(fj.ops, name), arguments, device), outcome(reference, arguments))


def test_the_tables_of_a_worked_example(device):
    *tables, widths = fj.ops.kt_regroup_arguments(t(0, device=device), **NAMED, groups=GROUPS)
    rows = [
        [1, 0, 0, 0, 3, 0],
        [0, 0, 0, 3, 2, 2],
        [0, 1, 0, 0, 2, -4],
        [0, 1, 2, 2, 1, 0],
        [0, 1, 0, 3, 2, -5],
    ]
    assert [table.tolist() for table in tables] == [rows, [3, 4], [5, 5]]
    assert widths == [5, 5]


def test_a_repeated_key_adds_its_gradients_and_an_unused_one_gets_zeros(device):
    pooled = [torch.randn(1, width, device=device, requires_grad=True) for width in (3, 4)]
    results = fj.ops.regroup_keyed_tensor(pooled, **NAMED, groups=GROUPS)
    torch.cat(results, 1).backward(2.0 ** torch.arange(10, device=device)[None])
    assert pooled[0].grad.tolist() == [[8 + 32 + 256, 16 + 64 + 512, 128]]
    assert pooled[1].grad.tolist() == [[1, 2, 4, 0]]


@pytest.mark.only_on("cpu", "cuda")
def test_gradients_have_gradients(device):
    pooled = [torch.randn(2, n, device=device).double().requires_grad_() for n in (3, 4)]
    call = pooled_call(None, t([2, 1], device=device), t([0, 0], device=device))

    def both(*pooled):
        first = fj.ops.permute_duplicate_pooled_embs(**call | {"pooled_embs": pooled[0]})
        return first, *fj.ops.regroup_keyed_tensor(pooled, **NAMED, groups=GROUPS)

    assert torch.autograd.gradgradcheck(both, pooled, fast_mode=True)


# A GPU moves 16 bytes at a time if every block consists of such units.
@pytest.mark.parametrize("unit", [1, 4])
@pytest.mark.parametrize(("rows", "most"), [(70, 70), (1, 4000), (3, 1500), (0, 9)])
def test_many_blocks_on_several_threads(rows, most, unit, device, set_threads):
    set_threads(2)
    widths = torch.randint(most, (75,)) // unit * unit
    pooled = torch.randn(rows, int(widths.sum()))
    call = pooled_call(pooled, widths, torch.randperm(75))
    assert_as(permuted, "permute_pooled_embs_auto_grad", call, device)
    call = pooled_call(pooled, widths, torch.randint(75, (50,)))
    assert_as(permuted, "permute_duplicate_pooled_embs", call, device)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.complex128]
)
@pytest.mark.parametrize(("rows", "width", "unit"), [(37, 150, 1), (2, 20_000, 1), (35, 304, 8)])
def test_blocks_that_overlap_in_part_add_up(dtype, rows, width, unit, device, set_threads):
    set_threads(2)
    sizes = torch.randint(width // 5, (40, 1)) // unit * unit
    columns = (torch.rand(40, 2) * (width - sizes)).long() // unit * unit
    call = {
        "pooled_embs": [torch.randint(-5, 5, (rows, width)).to(dtype) for _ in range(3)],
        "permutes": torch.cat([torch.randint(3, (40, 2)), columns, sizes, 0 * sizes], 1),
        "in_shapes": t([width] * 3),
        "out_shapes": t([width] * 4),
        "out_lengths": [width] * 4,
    }
    assert_as(moved, "permute_multi_embedding", call, device)


@pytest.mark.parametrize("misfit", ["address", "stride", "offset"])
def test_whole_units_that_are_not_aligned(device, misfit):
    room = torch.randn(5, 21 if misfit == "stride" else 20, device=device)
    pooled = room[:, 1:17] if misfit == "address" else room[:, :16]
    widths = t([1, 8, 7] if misfit == "offset" else [4, 8, 4], device=device)
    call = pooled_call(pooled, widths, t([1, 1], device=device))
    block = pooled.split(widths.tolist(), 1)[1]
    assert torch.equal(fj.ops.permute_duplicate_pooled_embs(**call), block.repeat(1, 2))


@pytest.mark.only_on("stand-in")
def test_a_permute_takes_two_launches(device):
    call = pooled_call(torch.randn(3, 2400), torch.full((600,), 4), torch.randperm(600))
    assert len(launches(lambda: fj.ops.permute_pooled_embs(**call))) == 2


def test_more_matrices_than_one_launch_can_describe(device):
    keys = [[f"k{i}"] for i in range(70)]
    call = {
        "pooled_embs": [torch.randn(3, 1 + i % 4) for i in range(70)],
        "keys": keys,
        "lengths": [[1 + i % 4] for i in range(70)],
        "groups": keys[::-1],
    }
    assert_as(regrouped, "regroup_keyed_tensor", call, device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex64, torch.float16])
def test_any_dtype_keeps_its_bits_even_from_a_slice_of_columns(dtype, device):
    pooled = t([[1, -0.0, 2, 0, 3], [4, 5, 0, 6, 7]], device=device).to(dtype)[:, 1:4]
    call = pooled_call(pooled, t([1, 2], device=device), t([1, 0], device=device))
    expected = pooled.view(torch.uint8).roll(-dtype.itemsize, 1)
    assert torch.equal(fj.ops.permute_pooled_embs(**call).view(torch.uint8), expected)


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_a_placeholder_with_no_columns_passes_through(shape, device):
    pooled = torch.empty(shape, device=device, requires_grad=True)
    call = pooled_call(pooled, t([1, 2], device=device), t([1, 0], device=device))
    fj.ops.permute_pooled_embs_auto_grad(**call).sum().backward()
    assert pooled.grad.shape == shape


def test_a_large_recat(device, set_threads):
    set_threads(2)
    call = {"grad_output": torch.randn(300, 480), "dim_sum_per_rank": [128, 0, 40, 312]}
    assert_as(recatted, "recat_embedding_grad_output_mixed_D", call, device)


def test_merging_copies_only_what_is_elsewhere_and_changes_no_input():
    ones = torch.ones(2)
    assert fj.ops.all_to_one_device([ones], CPU)[0] is ones
    assert fj.ops.all_to_one_device([ones], torch.device("meta"))[0].is_meta
    assert fj.ops.sum_reduce_to_one([ones] * 3, CPU).tolist() == [3, 3]
    assert ones.tolist() == [1, 1]


X, PAIR = torch.zeros(2, 3), [torch.zeros(2, 3), torch.zeros(2, 4)]
PERMUTES, IN_SHAPES, OUT_SHAPES, _ = regroup_tables(**NAMED, groups=GROUPS)
VALID = {
    "permute_pooled_embs": pooled_call(X, t([1, 2]), t([1, 0])),
    "permute_duplicate_pooled_embs": pooled_call(X, t([1, 2]), t([1, 1])),
    "regroup_keyed_tensor": {"pooled_embs": PAIR, **NAMED, "groups": GROUPS},
    "permute_multi_embedding": {
        "pooled_embs": PAIR,
        "permutes": PERMUTES,
        "in_shapes": IN_SHAPES,
        "out_shapes": OUT_SHAPES,
        "out_lengths": [5, 5],
    },
    "recat_embedding_grad_output_mixed_D": {"grad_output": X, "dim_sum_per_rank": [1, 2]},
    "recat_embedding_grad_output_mixed_D_batch": {
        "grad_output": X,
        "dim_sum_per_rank": t([1, 2]),
        "cumsum_dim_sum_per_rank": t([0, 1]),
    },
    "merge_pooled_embeddings": {
        "pooled_embeddings": PAIR,
        "uncat_dim_size": 2,
        "target_device": CPU,
    },
    "sum_reduce_to_one": {"input_tensors": [X, X], "target_device": CPU},
    "permute102_baddbmm_permute102": {"bias": X, "A": torch.zeros(5, 2, 1), "B": X[:, None]},
}
FAULTS = {
    "permute_pooled_embs": [
        ("permute_list", t([2, 0]), "permute_list[0] is 2, but must be at least 0 and below 2"),
        ("offset_dim_list", t([0, 1, 2]), "permute_list have 2 columns, but pooled_embs has 3"),
        ("offset_dim_list", t([0, 1, 4]), "offset_dim_list[2] is 4, but must be from 0 to 3"),
        ("offset_dim_list", t([0, 2, 1]), "offset_dim_list[2] is 1, but the offset before it is 2"),
    ],
    "permute_duplicate_pooled_embs": [("permute_list", t([0, -1]), "permute_list[1] is -1")],
    "regroup_keyed_tensor": [
        ("groups", [["a"], ["e"]], "groups[1] has 'e', which is not in keys"),
        ("lengths", [[4, -1], [3, 1]], "lengths[0][1] is -1"),
        ("lengths", [[3], [3, 1]], "lengths has lists of [1, 2], but keys of [2, 2]"),
        (
            "lengths",
            [[2, 1], [3, 2]],
            "pooled_embs[1] has 4 columns, but the sum of lengths[1] is 5",
        ),
        ("pooled_embs", [X, torch.zeros(1, 4)], "pooled_embs[1] has 1 rows"),
        ("pooled_embs", [X, PAIR[1].half()], "pooled_embs[1] must be torch.float32"),
    ],
    "permute_multi_embedding": [
        ("permutes", t([[0, 2, 0, 0, 1, 0]]), "permutes[0, 1] is 2, but must be at least 0"),
        ("permutes", t([[0, 0, 2, 0, 2, 0]]), "permutes[0, 2] is 2 and its width is 2"),
        ("out_lengths", [5, -5], "out_lengths[1] is -5"),
    ],
    "recat_embedding_grad_output_mixed_D": [
        ("dim_sum_per_rank", [4, -1], "dim_sum_per_rank[1] is -1"),
        ("dim_sum_per_rank", [1, 1], "the sum of dim_sum_per_rank is 2"),
    ],
    "recat_embedding_grad_output_mixed_D_batch": [
        ("dim_sum_per_rank", t([1, 3]), "the sum of dim_sum_per_rank is 4"),
        ("cumsum_dim_sum_per_rank", t([0, 2]), "cumsum_dim_sum_per_rank[1] is 2"),
    ],
    "merge_pooled_embeddings": [
        ("cat_dim", 2, "cat_dim is 2"),
        ("cat_dim", 0, "axis 1 of pooled_embeddings[1] is 4"),
    ],
    "sum_reduce_to_one": [
        ("input_tensors", [X[:1], X], "input_tensors[1] is [2, 3], which cannot be added"),
        ("input_tensors", [X.long(), X], "input_tensors[1] is torch.float32, which cannot"),
    ],
    "permute102_baddbmm_permute102": [("bias", X[:1], "bias has shape [1, 3], but needs [2, 3]")],
}


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [(name, *fault) for name, faults in FAULTS.items() for fault in faults],
)
def test_bad_input_is_named(name, argument, value, message, device):
    with pytest.raises(fj.InputError) as raised:
        outcome(getattr(fj.ops, name), VALID[name] | {argument: value}, device)
    assert message in str(raised.value)
