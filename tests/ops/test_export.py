"""What tracers make of the operators: the nodes of an exported graph, and their gradients."""

import pytest
import torch
from torch.testing._internal.optests import aot_autograd_check
from torch.utils._pytree import tree_flatten, tree_unflatten

import fbgemm_jit as fj
from fbgemm_jit.ops import declare
from tests.ops.calls import assert_alike, outcome, tensors_in
from tests.ops.cases import CASES, Draw
from tests.ops.pruning_support import wheel_operator
from tests.ops.test_cases import with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def renamed():
    """The operators under a second name, as `install` gives them FBGEMM's."""
    declare.register_all("fbgemm_renamed")
    return torch.ops.fbgemm_renamed


def exported(operator, arguments):
    leaves, form = tree_flatten(arguments)

    class Call(torch.nn.Module):
        def forward(self, *tensors):
            given = iter(tensors)
            return operator(
                **tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], form)
            )

    return torch.export.export(Call(), tuple(tensors_in(leaves))).run_decompositions()


def nodes(program, namespace):
    names = (str(node.target).split(".") for node in program.graph.nodes)
    return [name[1] for name in names if name[0] == namespace]


# Those that FBGEMM builds from others. Any other operator is its own node by its registration.
BUILT = [
    *(name for name in CASES if "elementwise" in name),
    *("jagged_to_padded_dense", "dense_to_jagged", "jagged_softmax", "jagged_dense_bmm"),
    *("jagged_jagged_bmm", "merge_pooled_embeddings", "sum_reduce_to_one"),
]


@pytest.mark.parametrize("name", BUILT)
def test_a_decomposed_graph_keeps_the_operator_or_the_wheels_part_of_it(name, renamed):
    arguments = CASES[name].make(Draw(name, 0, for_wheel=True, plain=True))
    program = exported(getattr(renamed, name), arguments)
    theirs = nodes(exported(wheel_operator(name), arguments), "fbgemm")
    assert nodes(program, "fbgemm_renamed") in ([name], theirs)
    assert not nodes(program, "fbgemm_jit")
    results = tensors_in(program.module()(*tensors_in(arguments)))
    assert_alike(results, outcome(CASES[name].reference, arguments)[0], exact=False)


def test_only_operators_that_must_are_seen_through():
    """The others return an argument or a number, or else the wheel cannot export them."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    composites = [
        n for n in fj.ops.declared if has(f"fbgemm_jit::{n}", "CompositeImplicitAutograd")
    ]
    for name in set(composites) - {"permute102_baddbmm_permute102", "all_to_one_device"}:
        schema = getattr(fj.ops, name).default._schema
        kinds = [str(result.type) for result in schema.returns]
        assert name in BUILT or schema.is_mutable or "Tensor" not in kinds, name


@pytest.mark.parametrize("hint", [None, 8])
def test_a_jagged_selection_is_differentiated_with_dynamic_sizes(hint):
    values = torch.randn(6, 3, requires_grad=True)
    arguments = values, torch.tensor([2, 1, 3]), torch.tensor([2, 0, 2]), hint
    torch.library.opcheck(fj.ops.jagged_index_select.default, arguments)


@pytest.mark.parametrize(
    "name",
    [
        *("jagged_slice", "keyed_jagged_index_select_dim1", "permute_duplicate_pooled_embs"),
        *("permute_1D_sparse_data", "permute_2D_sparse_data", "permute_2D_sparse_data_input1D"),
    ],
)
def test_any_result_of_unknown_size_is_differentiated_with_dynamic_sizes(name):
    calls = (with_gradients(CASES[name], seed, "cpu", torch.float32) for seed in range(24))
    arguments = next(
        call
        for call in calls
        if CASES[name].waits(**call) and any(t.requires_grad for t in tensors_in(call))
    )

    def floats(**arguments):  # opcheck's own test cannot add up results that start with integers
        return [r for r in tensors_in(getattr(fj.ops, name)(**arguments)) if r.is_floating_point()]

    aot_autograd_check(floats, (), arguments, dynamic=True)
