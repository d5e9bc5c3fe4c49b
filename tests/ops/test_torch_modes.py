"""The operators among torch's other machinery: autocast, wrappers, and further derivatives."""

import pytest
import torch
from torch import tensor
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import CASES, Draw

X, OFFSETS, LENGTHS = torch.arange(6.0).view(3, 2), tensor([0, 2, 3]), tensor([2, 1])
ELEMENTWISE = [name for name in CASES if "elementwise" in name]
COMPOSITES = [
    *ELEMENTWISE,
    *("jagged_to_padded_dense", "dense_to_jagged", "jagged_softmax"),
    *("jagged_dense_bmm", "jagged_jagged_bmm", "permute102_baddbmm_permute102"),
    *("merge_pooled_embeddings", "sum_reduce_to_one"),
]


@pytest.mark.parametrize("name", COMPOSITES)
def test_any_one_tensor_may_be_a_wrapper(name):
    operator, arguments = getattr(fj.ops, name), CASES[name].make(Draw(name, 0, plain=True))
    expected, _ = outcome(operator, arguments)
    leaves, form = tree_flatten(arguments)
    for i, leaf in enumerate(leaves):
        if torch.is_tensor(leaf):
            wrapped = [*leaves[:i], TwoTensor(leaf.clone(), leaf.clone()), *leaves[i + 1 :]]
            results = tree_leaves(operator(**tree_unflatten(wrapped, form)))
            for half in ("a", "b"):
                halves = tree_map_only(TwoTensor, lambda t, half=half: getattr(t, half), results)
                assert_alike(halves, expected)


def test_a_lazy_conjugate_is_padded_as_what_it_shows():
    values = tensor([1 + 2j]).conj()
    assert fj.ops.jagged_to_padded_dense(values, [tensor([0, 1])], [1]).item() == 1 - 2j


@pytest.mark.parametrize(
    "name",
    [
        "stacked_jagged_2d_to_dense_backward",
        "cat_reorder_batched_ad_indices",
        "merge_pooled_embeddings",
    ],
)
def test_autocast_leaves_joined_float16_alone(name):
    arguments = CASES[name].make(Draw(name, 0, plain=True, float=torch.float16))
    if "cat_ad_indices" in arguments:
        arguments["cat_ad_indices"] = [part.half() for part in arguments["cat_ad_indices"]]
    with torch.autocast("cpu", torch.bfloat16):
        actual = outcome(getattr(fj.ops, name), arguments)
    assert_alike(actual, outcome(CASES[name].reference, arguments))


def test_autocast_lets_a_linear_layer_keep_float32_parameters():
    bias, rows, matrices = torch.ones(1, 2), torch.ones(2, 1, 2).bfloat16(), torch.ones(1, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        result = fj.ops.permute102_baddbmm_permute102(bias, rows, matrices)
    assert_alike(result, torch.full((2, 1, 2), 3, dtype=torch.bfloat16))


@pytest.mark.parametrize("narrow", ["x_values", "y"])
@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if "backward" not in name])
def test_elementwise_arithmetic_is_in_the_wider_dtype(name, narrow, device):
    arguments = CASES[name].make(Draw(name, 0, plain=True, float=torch.float32))
    narrow = narrow if narrow in arguments else "y_1"
    mixed = {**arguments, narrow: arguments[narrow].bfloat16()}
    expected, _ = outcome(CASES[name].reference, {**arguments, narrow: mixed[narrow].float()})
    assert_alike(outcome(getattr(fj.ops, name), mixed, device)[0], expected, exact=False)


def test_one_block_size_may_be_a_scalar(device):
    arguments = on(device, (tensor([2]), tensor([1, 7]), False, False, tensor(5), 2))
    lengths, ids, *_ = fj.ops.block_bucketize_sparse_features(*arguments)
    assert (lengths.tolist(), ids.tolist()) == ([1, 1], [1, 2])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fj.ops.index_select_dim0(x, tensor([1])),
        lambda x: fj.ops.jagged_to_padded_dense(x, [OFFSETS], [2]),
    ],
)
def test_a_tangent_is_refused_and_not_dropped(call):
    with forward_ad.dual_level():
        call(X)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            call(forward_ad.make_dual(X, X))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(call, (X,), (X,))


def test_torch_func_may_differentiate_past_a_constant_jagged_tensor():
    def loss(scale):
        return (fj.ops.jagged_to_padded_dense(X, [OFFSETS], [2]) * scale).sum()

    assert torch.func.grad(loss)(tensor(1.0)) == 15


def test_packing_has_a_second_derivative():
    x = X.double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: fj.ops.pack_segments(x, LENGTHS, 1) ** 3, x)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fj.ops.jagged_softmax(x, OFFSETS, 2)[0],
        lambda x: fj.ops.batched_dense_vec_jagged_2d_mul(torch.ones(2, 2), x, OFFSETS),
    ],
)
def test_a_missing_second_derivative_is_an_error_and_not_zero(call):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad((call(x) ** 3).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.sum().backward()
