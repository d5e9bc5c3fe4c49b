"""The jagged operators that select: worked examples, bad input, and large sizes."""

import re

import pytest
import torch

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import CASES, offsets_of

t = torch.tensor
VALUES = torch.arange(6.0)
KEYED = {
    "values": VALUES,
    "lengths": t([1, 2, 0, 3]),
    "offsets": t([0, 1, 3, 3, 6]),
    "indices": t([1, 1]),
    "batch_size": 2,
    "weights": None,
    "selected_lengths_sum": 10,
}
# A valid call of each operator, and what it gives.
EXAMPLES = {
    "jagged_index_select": (
        {"values": VALUES, "lengths": t([1, 2, 3]), "indices": t([2, 0, 2])},
        [[3, 4, 5, 0, 3, 4, 5], [3, 1, 3]],
    ),
    "jagged_index_select_2d_forward_v2": (
        {
            "values": VALUES,
            "indices": t([2, 0]),
            "input_offsets": t([1, 3, 6]),
            "output_offsets": t([3, 4]),
        },
        [[3, 4, 5, 0]],
    ),
    "jagged_index_add_2d_forward": (
        {
            "values": VALUES,
            "indices": t([1, 1]),
            "input_offsets": t([3, 6]),
            "output_offsets": t([1, 4]),
            "num_dense_input_rows": 6,
            "num_output_rows": 4,
        },
        [[0, 3, 5, 7]],
    ),
    "keyed_jagged_index_select_dim1_forward": (
        KEYED,
        [[1, 2, 1, 2, 3, 4, 5, 3, 4, 5], [2, 2, 3, 3], [2, 4, 7, 10], [10, 6, 2, 2]],
    ),
    "keyed_jagged_index_select_dim1_backward": (
        {
            "grad": torch.arange(10.0),
            "indices": t([1, 1]),
            "grad_offsets": t([2, 4, 7, 10]),
            "output_offsets": KEYED["offsets"],
            "saved_tensor": t([10, 6, 2, 2]),
        },
        [[0, 2, 4, 11, 13, 15]],
    ),
    "jagged_slice": (
        {"x_values": VALUES, "x_lengths": t([2, 4]), "start": t([2, 1]), "slice_length": 2},
        [[3, 4], [0, 2]],
    ),
    # FBGEMM would leave the rows around the slices uninitialised.
    "jagged_slice_forward": (
        {
            "x_values": VALUES,
            "x_lengths": t([2, 4]),
            "src_start": t([1, 0]),
            "output_lengths": t([3, 3]),
            "tgt_start": t([1, 1]),
            "num_output_rows": 6,
            "slice_length": 3,
            "fill_zeros": False,
        },
        [[0, 1, 0, 0, 2, 3]],
    ),
    "jagged_1d_to_truncated_values": (
        {"values": VALUES, "lengths": t([3, 1, 2]), "max_truncated_length": 2},
        [[0, 1, 3, 4, 5]],
    ),
    # The last value is in no segment.
    "masked_select_jagged_1d": (
        {"values": VALUES, "lengths": t([2, 3]), "mask": t([0, 1, 1, 0, 1, 1]).bool()},
        [[1, 2, 4], [1, 2]],
    ),
    "repeat_arange": ({"lengths": t([3, 0, 2])}, [[0, 1, 2, 0, 1]]),
    "get_source_mask": (
        {"num_sources": t([2, 0]), "num_targets": t([1, 2]), "output_size": 5},
        [[True, True, False, False, False]],
    ),
    "jagged_acc_weights_and_counts": (
        {"weights": t([1.0, 2.0, 4.0]), "reverse_indices": t([2, 0, 2]), "num_unique_indices": 3},
        [[[2, 1], [0, 0], [5, 2]]],
    ),
    "jagged_hash_size_cumsum": (
        {"offsets": t([0, 2, 2, 3]), "indices": t([4, 1, 6]), "batch_size": 1},
        [[0, 5, 5, 12], [0, 1, 2, 3]],
    ),
    "jagged_unique_indices": (
        {
            "hash_size_cumsum": t([0, 0, 5, 9]),
            "hash_size_offsets": t([0, 2, 3, 3]),
            "offsets": t([0, 2, 2, 3, 4, 6, 7]),
            "indices": t([4, 0, 2, 4, 70, 0, 70]),
        },
        [[1, 1, 1, 0, 1, 1], [0, 1, 2, 3, 3, 4, 5], [0, 2, 4, 0, 70], [2, 0, 1, 2, 4, 3, 4]],
    ),
}
FAULTS = {
    "jagged_index_select": [
        ({"indices": t([0, 3])}, "indices[1] is 3, but must be at least 0 and below 3"),
        ({"lengths": t([1, -2, 3])}, "lengths[1] is -2"),
        ({"lengths": t([1, 2, 4])}, "the sum of lengths is 7, but the length of values is 6"),
        ({"num_dense_output_rows": 6}, "num_dense_output_rows is 6, but the data make it 7"),
        ({"num_dense_output_rows": 7, "values": VALUES[:0]}, "is 7, but there are no rows"),
    ],
    "jagged_index_select_2d_forward_v2": [
        ({"indices": t([2, -1])}, "indices[1] is -1"),
        ({"input_offsets": t([1, 3, 7])}, "input_offsets[2] is 7, but must be from 0 to 6"),
        ({"output_offsets": t([3, 2**40])}, f"output_offsets[1] is {2**40}, but the chosen"),
        ({"output_offsets": t([3])}, "output_offsets has 1 entries, but needs 2"),
        ({"num_dense_output_rows": 5}, "num_dense_output_rows is 5, but the data make it 4"),
    ],
    "jagged_index_add_2d_forward": [
        ({"indices": t([1, 2])}, "indices[1] is 2"),
        ({"num_output_rows": 3}, "output_offsets[1] is 4, but must be from 0 to 3"),
        ({"num_output_rows": -1}, "num_output_rows is -1"),
        ({"indices": t([1, 0])}, "input_offsets[1] is 6, but the chosen segment has only 1 rows"),
        ({"values": torch.ones(5, 1)}, "the length of values is 5, but the data make it 6"),
    ],
    "keyed_jagged_index_select_dim1_forward": [
        ({"indices": t([1, 2])}, "indices[1] is 2, but must be at least 0 and below 2"),
        ({"offsets": t([0, 1, 3, 2, 6])}, "offsets[3] is 2, but the offset before it is 3"),
        ({"lengths": t([1, 2, 0, -3])}, "lengths[3] is -3, but offsets allow it from 0 to 3"),
        ({"lengths": t([1, 2, 0, 4])}, "lengths[3] is 4, but offsets allow it from 0 to 3"),
        ({"batch_size": 0}, "batch_size is 0, which does not divide the 4 segments"),
        ({"batch_size": 3}, "batch_size is 3"),
        ({"weights": VALUES[1:]}, "weights has 5 entries, but needs 6"),
        ({"selected_lengths_sum": 11}, "selected_lengths_sum is 11, but the data make it 10"),
        (
            {
                "values": torch.empty(2**30, 0),
                "lengths": t([0, 2**30]),
                "offsets": t([0, 0, 2**30]).int(),
                "selected_lengths_sum": None,
            },
            f"add up to {2**31}, which overflows the int32 of offsets",
        ),
    ],
    "keyed_jagged_index_select_dim1_backward": [
        ({"grad_offsets": t([2, 4, 7, 9])}, "the length of grad is 10, but the data make it 9"),
        ({"grad_offsets": t([2, 5, 7, 10])}, "grad_offsets[1] is 5, but the chosen segment has"),
        ({"saved_tensor": t([10, 6, 2, 3])}, "grad_offsets has 4 entries, but needs 6"),
        ({"saved_tensor": t([10, -6, 2, 2])}, "saved_tensor is [10, -6, 2, 2]"),
    ],
    "jagged_slice": [
        ({"start": t([3, 1])}, "start[0] is 3, but must be from 0 to the segment's length of 2"),
        ({"start": t([0, -1])}, "start[1] is -1"),
        ({"slice_length": -2}, "slice_length is -2"),
    ],
    "jagged_slice_forward": [
        ({"src_start": t([-1, 0])}, "src_start[0] is -1"),
        ({"tgt_start": t([1, -1])}, "tgt_start[1] is -1"),
        ({"num_output_rows": 5}, "the sum of output_lengths is 6, but num_output_rows is 5"),
    ],
    "jagged_1d_to_truncated_values": [({"max_truncated_length": -1}, "max_truncated_length is -1")],
    "masked_select_jagged_1d": [
        ({"mask": torch.ones(4).bool()}, "the sum of lengths is 5, but the length of mask is 4"),
        ({"mask": torch.ones(5).bool(), "check_length": True}, "mask has 5 entries, but needs 6"),
    ],
    "repeat_arange": [
        ({"lengths": t([3, -1])}, "lengths[1] is -1"),
        ({"lengths": t([2**63 - 1])}, "more than any memory"),
    ],
    "get_source_mask": [
        ({"num_targets": t([-1, 4])}, "num_targets[0] is -1"),
        ({"output_size": 6}, "(num_sources + num_targets) is 5, but output_size is 6"),
    ],
    "jagged_acc_weights_and_counts": [
        ({"reverse_indices": t([2, 3, 2])}, "reverse_indices[1] is 3")
    ],
    "jagged_hash_size_cumsum": [
        ({"indices": t([4, -1, 6])}, "indices[1] is -1"),
        ({"indices": t([2**30, 1, 2**30]).int()}, "makes the sum overflow int32"),
        ({"batch_size": 2}, "batch_size is 2"),
    ],
    "jagged_unique_indices": [
        # FBGEMM would take this for row 0 of the next table.
        (
            {"indices": t([5, 0, 2, 4, 70, 0, 70])},
            "indices[0] is 5, but must be at least 0 and below 5",
        ),
        ({"indices": t([4, 0, 2, 4, 70, -1, 70])}, "indices[5] is -1"),
        (
            {"offsets": t([0, 2, 2, 3, 4, 6, 6])},
            "the length of indices is 7, but offsets ends with 6",
        ),
        ({"offsets": t([0, 2, 7])}, "offsets has 2 bags, which the 3 features"),
        ({"hash_size_offsets": t([1, 2, 3, 3])}, "hash_size_offsets[0] is 1, but must be 0"),
        ({"hash_size_cumsum": t([0, 6, 5, 9])}, "hash_size_cumsum[2] is 5"),
    ],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_worked_example(name, device):
    arguments, expected = EXAMPLES[name]
    results, _ = outcome(getattr(fj.ops, name), arguments, device)
    assert [result.tolist() for result in results] == expected


@pytest.mark.parametrize("name", FAULTS)
def test_bad_input_is_named(name, device):
    for change, message in FAULTS[name]:
        with pytest.raises(fj.InputError, match=re.escape(message)):
            outcome(getattr(fj.ops, name), EXAMPLES[name][0] | change, device)


def test_bad_input_is_named_for_a_matrix_too(device):
    arguments = EXAMPLES["jagged_index_select"][0] | {"values": VALUES[:, None]}
    for change, message in FAULTS["jagged_index_select"]:
        with pytest.raises(fj.InputError, match=re.escape(message)):
            outcome(fj.ops.jagged_index_select, arguments | change, device)


@pytest.mark.parametrize("has_hint", [False, True])
def test_a_large_selection(has_hint, device):
    lengths, indices = torch.randint(20, (900,)), torch.randint(900, (1100,)).int()
    arguments = {
        "values": torch.randn(lengths.sum(), 24),
        "lengths": lengths,
        "indices": indices,
        "num_dense_output_rows": int(lengths[indices].sum()) if has_hint else None,
    }
    expected = outcome(CASES["jagged_index_select"].reference, arguments)
    assert_alike(outcome(fj.ops.jagged_index_select, arguments, device), expected)


def test_large_keyed_selections_and_their_gradients(device):
    keys, batch_size = 300, 200
    lengths, indices = torch.randint(4, (keys, batch_size)), torch.randint(batch_size, (250,))
    values = torch.arange(lengths.sum()).float()
    arguments = {
        "values": values,
        "lengths": lengths.flatten(),
        "offsets": offsets_of(lengths),
        "indices": indices,
        "batch_size": batch_size,
    }
    chosen = lengths[:, indices].flatten()
    shifts = offsets_of(lengths)[:-1].view(keys, -1)[:, indices].flatten() - offsets_of(chosen)[:-1]
    sources = shifts.repeat_interleave(chosen) + torch.arange(chosen.sum())

    arguments = on(device, arguments)
    arguments["values"].requires_grad_()
    results = fj.ops.keyed_jagged_index_select_dim1(**arguments)
    results[0].sum().backward()
    assert_alike(results, [values[sources], chosen])
    assert_alike(arguments["values"].grad, sources.bincount(minlength=len(values)).float())


def test_large_slices(device):
    lengths = torch.randint(9, (70_000,))
    start, values = torch.randint(9, lengths.shape) % (lengths + 1), torch.randn(lengths.sum())
    places = torch.arange(len(values)) - (offsets_of(lengths)[:-1] + start).repeat_interleave(
        lengths
    )
    results = fj.ops.jagged_slice(*on(device, (values, lengths, start)), 3)
    assert_alike(results, (values[(places >= 0) & (places < 3)], (lengths - start).clamp(max=3)))


def test_many_indices_are_made_unique_by_their_own_hash_sizes(device):
    lengths = torch.randint(9, (5, 4000))
    lengths[2] = 0
    offsets, indices = offsets_of(lengths), torch.randint(9000, (lengths.sum(),))
    bases, groups = fj.ops.jagged_hash_size_cumsum(*on(device, (offsets, indices)), 4000)
    arguments = {
        "hash_size_cumsum": bases,
        "hash_size_offsets": groups,
        "offsets": offsets,
        "indices": indices,
    }
    results = outcome(fj.ops.jagged_unique_indices, arguments, device)
    assert_alike(results, outcome(CASES["jagged_unique_indices"].reference, arguments))
    _, _, unique, reverse = results[0]
    assert_alike(unique[reverse], indices)


@pytest.mark.only_on("cpu")
def test_a_slice_and_its_gradient_compile_once_for_all_sizes(device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *jagged: fj.ops.jagged_slice(*jagged, 2)[0].sum(),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for count in (3, 5):
        values = torch.ones(4 * count, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled(values, torch.full((count,), 4), torch.full((count,), 1)).backward()
        assert values.grad.tolist() == [0, 1, 1, 0] * count
