"""Worked examples, large batches, and the messages of the utilities around a lookup."""

import pytest
import torch
from torch import tensor

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import Draw, offsets_of

VBE, TRANSPOSE = "generate_vbe_metadata", "transpose_embedding_input"
UNARY, BOTTOM_K, INFOS = "batched_unary_embeddings", "bottom_k_per_row", "get_infos_metadata"
CALLS = {
    INFOS: {"unused": tensor([]), "B": 5, "T": 4},
    VBE: {
        "B_offsets": tensor([0, 3, 4]),
        "B_offsets_rank_per_feature": tensor([[0, 1, 3], [0, 1, 1]]),
        "output_offsets_feature_rank": tensor([0, 4, 12, 20, 20]),
        "D_offsets": tensor([0, 4, 12]),
        "D": 2,
        "nobag": False,
        "max_B_feature_rank": 2,
        "info_B_num_bits": 4,
        "total_B": 4,
    },
    TRANSPOSE: {
        "hash_size_cumsum": tensor([0, 4, 7]),
        "total_hash_size_bits": 3,
        "indices": tensor([3, -1, 3, 2, 0]),
        "offsets": tensor([0, 2, 3, 3, 5]),
        "info_B_num_bits": 4,
    },
    UNARY: {
        "weight": tensor([[[1.0], [2], [4], [8]]]),
        "table_offsets": tensor([0, 3, 4]),
        "offsets": tensor([0, 2, 3, 3, 5]),
        "indices": tensor([0, 2, 1, 0, 0]),
    },
    BOTTOM_K: {
        "input": tensor([[9, 9, 4, 1], [5, 3, 5, 5]]),
        "k_offsets": tensor([0, 2]),
        "requires_unique": True,
    },
}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        (VBE, {}, [[0, 12, 16, 4], [0, 1, 2, 16]]),
        (VBE, {"nobag": True}, [[0, 12, 14, 4], [0, 1, 2, 16]]),
        (VBE, {"vbe_output_offsets": tensor([[50, 0], [30, 9]])}, [[50, 30, 34, 0], [0, 1, 2, 16]]),
        (
            TRANSPOSE,
            {},
            [
                *([3, -1, 3, 6, 4], [3, 3, 4, 6, -1], [0, 1, 17, 17, 0]),
                *([3, 4, 6, -1, 0], [2, 1, 1, 1, 0], [4], [0, 2, 3, 4, 5, 5]),
            ],
        ),
        (UNARY, {}, [[[[5, 0], [2, 16]]]]),
        (BOTTOM_K, {}, [[[[4, 9]], [[3, 5]]]]),
        (BOTTOM_K, {"k_offsets": tensor([0, 3, 4]), "requires_unique": False}, [[9, 9, 4, 5]]),
    ],
)
def test_worked_examples(device, name, changes, expected):
    results, _ = outcome(getattr(fj.ops, name), CALLS[name] | changes, device)
    assert [result.tolist() for result in results] == expected


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (INFOS, {"T": 0}, "T is 0"),
        (INFOS, {"B": 2**29}, "B is 536870912"),
        (VBE, {"total_B": 5}, r"B_offsets\[2\] is 4, but must be 5"),
        (VBE, {"info_B_num_bits": 1}, "feature 0 and sample 2 do not fit"),
        (VBE, {"info_B_num_bits": 32}, "feature 1 and sample 0 do not fit"),
        (
            VBE,
            {"D_offsets": tensor([0, 2**63 - 1, 0])},
            "the place of feature 0 on rank . overflows",
        ),
        (VBE, {"vbe_output_offsets": tensor([[0, 1]])}, r"has shape \[1, 2\], but needs \[2, 2\]"),
        (
            VBE,
            {"B_offsets_rank_per_feature": tensor([[0, 1, 2], [0, 1, 1]])},
            r"B_offsets_rank_per_feature\[0, 2\] is 2, but must be from 3 to 3",
        ),
        (
            TRANSPOSE,
            {"total_hash_size_bits": 2, "indices": tensor([3, 0, 3, -1, 0])},
            r"\[4\] is 0",
        ),
        (TRANSPOSE, {"indices": tensor([0, 0, 0, 0, -2])}, r"indices\[4\] is -2"),
        (TRANSPOSE, {"offsets": tensor([0, 2, 3, 3, 4])}, r"offsets\[4\] is 4, but must be 5"),
        (TRANSPOSE, {"offsets": tensor([0, 2, 3, 5])}, "offsets has 4 entries"),
        (TRANSPOSE, {"total_unique_indices": 3}, "is 3, but the data make it 4"),
        (TRANSPOSE, {"is_index_select": True}, "needs total_L_offsets"),
        (TRANSPOSE, {"vbe_b_t_map": tensor([0, 1, 2, 16])}, "info_B_mask is 0, but must be 15"),
        (TRANSPOSE, {"vbe_b_t_map": tensor([0, 1, 2, 32]), "info_B_mask": 15}, "names feature 2"),
        (UNARY, {"indices": tensor([0, 3, 1, 0, 0])}, r"indices\[1\] is 3, but table 0 has 3 rows"),
        (UNARY, {"table_offsets": tensor([0, 3, 5])}, r"table_offsets\[2\] is 5"),
        (UNARY, {"offsets": tensor([0, 2, 3, 3, 6])}, r"^offsets\[4\] is 6"),
        (UNARY, {"weight": torch.ones(1, 4, 2)}, r"weight has shape \[1, 4, 2\]"),
        (BOTTOM_K, {"k_offsets": tensor([0, 3])}, "3 values from row 1 of input, but it has 2 dis"),
        (BOTTOM_K, {"k_offsets": tensor([0, 5]), "requires_unique": False}, "but it has 4$"),
        (BOTTOM_K, {"k_offsets": tensor([0, 2, 1])}, r"k_offsets\[2\] is 1"),
        (BOTTOM_K, {"k_offsets": tensor([1, 2, 3])}, r"k_offsets\[0\] is 1"),
    ],
)
def test_an_error_names_its_cause(device, name, changes, message):
    with pytest.raises(fj.InputError, match=message):
        outcome(getattr(fj.ops, name), CALLS[name] | changes, device)


def test_a_large_batch_is_transposed_and_summed(device, backend, set_threads):
    set_threads(3)
    draw, batch, rows = Draw("large", 0), 150 if backend == "stand-in" else 10_000, 500
    lengths = draw.lengths(3 * batch)
    bags = torch.arange(3 * batch).repeat_interleave(lengths)
    indices, weight = draw.ints(rows, len(bags)), draw.ints(9, 2, 3 * rows, 1).float()
    keys, tables = bags // batch * rows + indices, torch.arange(4) * rows
    tables, offsets, indices, table = on(device, [tables, offsets_of(lengths), indices, weight])

    _, ordered, infos, distinct, counts, total, _ = fj.ops.transpose_embedding_input(
        tables, 11, indices, offsets
    )
    words = (bags // batch * 2**26 + bags % batch).int()
    assert_alike([ordered, infos], [keys.sort().values, words[keys.argsort(stable=True)]])
    assert_alike((distinct[:total], counts[:total].long()), keys.unique(return_counts=True))

    sums = torch.zeros(2, 3 * batch).index_add_(1, bags, weight[:, keys, 0])
    result = fj.ops.batched_unary_embeddings(table, tables, offsets, indices)
    assert_alike(result, sums.view(2, 3, batch).transpose(1, 2))


def test_a_16_bit_unary_gradient_is_summed_in_float32(device):
    weight = torch.ones(1, 1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    bag = on(device, [tensor([0, 1]), tensor([0, 1024]), torch.zeros(1024, dtype=torch.int32)])
    result = fj.ops.batched_unary_embeddings(weight, *bag)
    result.sum().backward()
    assert result.item() == weight.grad.item() == 1024
