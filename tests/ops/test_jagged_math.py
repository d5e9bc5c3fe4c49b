"""What the cases of the jagged softmax and products leave out: bad input, edges and large sizes."""

import re

import pytest
import torch
from torch import tensor

import fbgemm_jit as fj
from tests.ops.calls import assert_alike
from tests.ops.cases import CASES, offsets_of
from tests.ops.test_jagged_dense import DENSE, OFFSETS, ROWS, finished

# On either side of the sizes of vectors, tiles and bands, and one that `MAX_L` cuts.
LENGTHS, MAX_L = [0, 1, 5, 16, 17, 0, 0, 31, 32, 33, 96, 97, 250, 11], 200


@pytest.fixture
def offsets(backend, set_threads):
    set_threads(3)
    return offsets_of(tensor(LENGTHS * (1 if backend == "stand-in" else 4))) + 3


def quarters(*shape, dtype=torch.float32):
    """Sums of their products are exact, in any order."""
    return (torch.randint(-8, 9, shape) / 4).to(dtype)


def assert_matches_reference(name, device, *arguments, exact=True):
    assert_alike(finished(name, device, *arguments), CASES[name].reference(*arguments), exact)


@pytest.mark.parametrize("width", [1, 3, 64, 530])
def test_softmax_of_long_segments(width, offsets, device, backend):
    values = 3 * torch.randn(offsets[-1] + 2, min(width, 70) if backend == "stand-in" else width)
    result, _ = finished("jagged_softmax", device, values, offsets, MAX_L)
    expected, _ = CASES["jagged_softmax"].reference(values, offsets, MAX_L)
    torch.testing.assert_close(result.cpu(), expected, rtol=4e-6, atol=0)
    arguments = torch.randn_like(values), expected, offsets, MAX_L
    assert_matches_reference("jagged_softmax_backward", device, *arguments, exact=False)


def test_softmax_is_accurate_over_the_whole_range(device):
    values = torch.stack([torch.zeros(1000), torch.linspace(-86, 86, 1000)])
    result, _ = finished("jagged_softmax", device, values, tensor([0, 2]), 2)
    torch.testing.assert_close(result.cpu(), values.double().softmax(0).float(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("width", [1, 2])
def test_softmax_treats_extremes_as_torch_does(width, device):
    inf, nan = torch.inf, torch.nan
    pairs = [[-inf, 1], [-inf, -inf], [inf, 1], [nan, 1], [1, nan], [3e38, -3e38], [-1e30, -1e30]]
    values = tensor(pairs).view(-1, 1).repeat(1, width)
    assert_matches_reference("jagged_softmax", device, values, torch.arange(0, 15, 2), 2)


@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [(1, 1, torch.float32), (101, 117, torch.float32), (19, 64, torch.bfloat16)],
)
def test_products_of_long_segments(depth, width, dtype, offsets, device):
    rows, count = offsets[-1] + 2, len(offsets) - 1
    x, y = quarters(rows, depth, dtype=dtype), quarters(rows, width, dtype=dtype)
    matrices = quarters(count, depth, width, dtype=dtype)
    assert_matches_reference("jagged_dense_bmm", device, x, offsets, matrices, MAX_L)
    assert_matches_reference("jagged_jagged_bmm", device, x, y, offsets, MAX_L)


def test_heads_of_long_segments(offsets, device):
    name, vectors = "batched_dense_vec_jagged_2d_mul", 2 * (len(offsets) - 1)
    arguments = quarters(vectors, MAX_L), quarters(offsets[-1] + 2, 2 * 70), offsets
    assert_matches_reference(name, device, *arguments)
    assert_matches_reference(f"{name}_backward", device, quarters(vectors, 70), *arguments)


def test_cut_rows_neither_give_nor_take_a_nan(device):
    x, offsets = tensor([[2.0], [torch.nan]]), tensor([0, 2])
    rows, _ = finished("jagged_dense_bmm", device, x, offsets, tensor([[[torch.inf]]]), 1)
    assert rows.tolist() == [[torch.inf], [0]]
    assert finished("jagged_jagged_bmm", device, x, x, offsets, 1).tolist() == [[[4]]]
    assert finished("jagged_softmax", device, x, offsets, 1)[0].tolist() == [[1], [0]]


def test_max_l_costs_no_memory(device):
    assert_matches_reference("jagged_softmax", device, ROWS, OFFSETS, 2**62, exact=False)
    assert_matches_reference("jagged_dense_bmm", device, ROWS, OFFSETS, DENSE.mT, 2**62)
    assert_matches_reference("jagged_jagged_bmm", device, ROWS, ROWS, OFFSETS, 2**62)


VECTORS = "batched_dense_vec_jagged_2d_mul"
REFUSALS = {
    "x_offsets[2] is 5, but must be from 0 to 4, the length of values": (
        ("jagged_softmax", ROWS[:4], OFFSETS, 3)
    ),
    "max_L is -1": ("jagged_softmax", ROWS, OFFSETS, -1),
    "values must be torch.float32": ("jagged_softmax", ROWS.long(), OFFSETS, 3),
    "grad_output has shape [4, 2], but needs [5, 2]": (
        ("jagged_softmax_backward", ROWS[:4], ROWS, OFFSETS, 3)
    ),
    "x_offsets[0] is -1": ("jagged_dense_bmm", ROWS, OFFSETS - 1, DENSE.mT, 3),
    "y has shape [2, 3, 2], but x_offsets has 2 segments and x_values 2 columns": (
        ("jagged_dense_bmm", ROWS, OFFSETS, DENSE, 3)
    ),
    "x_offsets[2] is 1, but the offset before it is 2": (
        ("jagged_jagged_bmm", ROWS, ROWS, tensor([0, 2, 1]), 3)
    ),
    "from 0 to 4, the length of y_values": ("jagged_jagged_bmm", ROWS, ROWS[:4], OFFSETS, 3),
    "v has 3 rows": (VECTORS, ROWS[:3], ROWS, OFFSETS),
    "a_values has 1 columns, which the 2 heads": (VECTORS, ROWS[:4], ROWS[:, :1], OFFSETS),
    "a_offsets[2] is 5, but must be from 0 to 4, the length of a_values": (
        (VECTORS, ROWS[:2], ROWS[:4], OFFSETS)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named(message, device):
    name, *arguments = REFUSALS[message]
    with pytest.raises(fj.InputError, match=re.escape(message)):
        finished(name, device, *arguments)
