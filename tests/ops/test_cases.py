"""What is asked of every operator, on the calls that tests/ops/cases makes."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome, tensors_in
from tests.ops.cases import CASES, Draw
from tests.ops.pruning_support import assert_never_waits, strided, wheel_operator

SEEDS = 24


def each_case(test=lambda case: True):
    chosen = [case for case in CASES.values() if test(case)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def ours(case):
    return getattr(fj.ops, case.name)


@each_case()
def test_it_gives_what_the_reference_does_with_any_strides(case, device, backend):
    for seed in range(6 if backend == "stand-in" else SEEDS):
        arguments = case.make(Draw(case.name, seed))
        expected = outcome(case.reference, arguments)
        for layout in (torch.clone, strided):
            assert_alike(outcome(ours(case), arguments, device, layout), expected, case.exact)


@each_case(lambda case: case.wheel)
def test_it_gives_what_the_wheel_does(case):
    for seed in range(SEEDS):
        arguments = case.make(Draw(case.name, seed, for_wheel=True))
        expected = outcome(wheel_operator(case.name), arguments)
        assert_alike(outcome(ours(case), arguments), expected, case.exact)


def with_gradients(case, seed, device, dtype):
    arguments = on(device, case.make(Draw(case.name, seed, plain=True, float=dtype)))
    for tensor in tensors_in([arguments.get(name) for name in case.differentiable]):
        tensor.requires_grad_(tensor.is_floating_point())
    return arguments


@pytest.mark.only_on("cpu", "cuda")
@each_case(lambda case: case.differentiable)
def test_gradcheck(case, device):
    checked = 0
    for seed in range(6):
        leaves, form = tree_flatten(with_gradients(case, seed, device, torch.float64))
        inputs = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]

        def call(*inputs, leaves=leaves, form=form):
            given = iter(inputs)
            leaves = [next(given) if getattr(x, "requires_grad", False) else x for x in leaves]
            results = tensors_in(ours(case)(**tree_unflatten(leaves, form)))
            # The padding may be infinite.
            return [r.nan_to_num(0, 0, 0) for r in results if r.is_floating_point()]

        if inputs and any(result.numel() for result in call(*inputs)):
            assert any(result.requires_grad for result in call(*inputs))
            checked += torch.autograd.gradcheck(call, inputs, fast_mode=True, nondet_tol=1e-9)
    assert checked


@pytest.mark.only_on("cpu", "cuda")
@each_case()
def test_opcheck(case, device):
    for seed in range(2):
        arguments = with_gradients(case, seed, device, torch.float32)
        # Its tracing test cannot add up results that start with integers. The next test traces.
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(ours(case).default, (), arguments, test_utils=checks)


@pytest.mark.only_on("cpu", "cuda")
@each_case()
def test_it_compiles_whole_with_dynamic_sizes(case, device, request):
    # torch 2.4 needs these. monkeypatch would delete them afterwards.
    options = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    request.addfinalizer((undo := contextlib.ExitStack()).close)
    undo.enter_context(torch._dynamo.config.patch(options))
    operator, counter = ours(case), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda **arguments: operator(**arguments), fullgraph=True, dynamic=True, backend=counter
    )

    def results_and_gradients(function, seed):
        arguments = with_gradients(case, seed, device, torch.float32)
        results = tree_leaves(function(**arguments))
        losses = [r.nan_to_num(0, 0, 0).sin().sum() for r in tensors_in(results) if r.requires_grad]
        if losses:
            sum(losses).backward()
        return results, [(tensor, tensor.grad) for tensor in tensors_in(arguments)]

    for seed in (0, 6):
        expected = results_and_gradients(operator, seed)
        assert_alike(results_and_gradients(compiled, seed), expected, exact=False)
    assert counter.frame_count


@pytest.mark.only_on("cuda", "stand-in")
@each_case()
def test_the_host_waits_only_where_the_case_says(case, device, backend):
    calls = (case.make(Draw(case.name, seed, plain=True)) for seed in range(SEEDS))
    arguments = next((call for call in calls if not case.waits(**call)), None)
    if arguments is None:
        pytest.skip("the size of its result depends on the data")
    arguments = on(device, arguments)
    assert_never_waits(backend, lambda: tree_leaves(ours(case)(**arguments)), launches=False)
