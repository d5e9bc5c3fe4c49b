"""The lookup as torch sees it: its operators, their fake kernels, and its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import faults, launch
from fbgemm_jit.embedding.inputs import AnyInputs, Inputs, check_integers, output_shape
from fbgemm_jit.embedding.placed.launch import rows_write_count
from fbgemm_jit.embedding.plan import plan_from_text
from fbgemm_jit.ops.declare import define, own_library

# The fields of `Inputs`.
_INPUTS = (
    "Tensor weights, Tensor[] states, Tensor hyperparameters, Tensor step, Tensor seed, "
    "Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, "
    "str plan, bool training"
)
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))


def _define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], inputs: str = _INPUTS
) -> Any:
    count = len(Inputs._fields)

    def bundled(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: function(*args[:-count], Inputs(*args[-count:]))

    name = define(schema.replace("...", inputs), bundled(kernel), bundled(fake))
    return getattr(torch.ops.fbgemm_jit, name).default


def _fake_lookup(_: Tensor | None, inputs: Inputs) -> tuple[Tensor, Tensor]:
    plan = plan_from_text(inputs.plan)
    dtype = plan.output_for(inputs.weights.dtype)
    output = inputs.weights.new_empty(output_shape(inputs, plan), dtype=dtype)
    return output, inputs.step.new_empty(inputs.step.shape)


# `anchor` is an empty parameter that makes autograd call the backward of fused tables. The second
# result is the step at the time of the lookup.
_lookup_op = _define(
    "embedding_lookup(Tensor? anchor, ...) -> (Tensor, Tensor)",
    lambda _, inputs: (launch.lookup(inputs), launch.copy_step(inputs)),
    _fake_lookup,
)
_sample_gradient_op = _define(
    "embedding_sample_gradient(Tensor grad, Tensor lookup_step, ...) -> Tensor",
    launch.sample_gradient,
    lambda grad, _, inputs: grad.new_empty(inputs.indices.shape, dtype=torch.float32),
)
# Declaring the writes to rows and states would make torch.compile copy whole tables, and Inductor
# reorders what is only declared an ordered effect. So the write to the step stands for them all,
# which keeps updates in order. Taking the results of its lookup's reads puts it after those.
_update_op = _define(
    "embedding_update(Tensor grad, Tensor? lookup_step, Tensor? sample_grad, ...) -> ()",
    launch.update,
    lambda *_: None,
    _INPUTS.replace("Tensor step", "Tensor(a!) step"),
)
_weight_gradient_op = _define(
    "embedding_weight_gradient(Tensor grad, ...) -> Tensor",
    launch.weight_gradient,
    lambda grad, inputs: inputs.weights.new_empty(inputs.weights.shape),
)


def may_skip_dispatcher(tensor: Tensor, inputs: AnyInputs) -> bool:
    """Whether these are real tensors, and nothing is recording or intercepting operators."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and type(inputs.offsets) is Tensor
        and type(inputs.weights) in _PLAIN_TYPES
        and type(inputs.per_sample_weights) in _PLAIN_TYPES
        and not inputs.weights.is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._get_tracing_state()
    )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        weights: Tensor,
        per_sample_weights: Tensor | None,
        inputs: Inputs,
        direct: bool,
    ) -> Any:
        # Saving the batch has autograd check that it is unchanged. The tables are only referred
        # to: they may change before the backward, and a saved-tensor hook would copy them.
        ctx.save_for_backward(inputs.indices, inputs.offsets, per_sample_weights)
        ctx.around_batch = inputs[:5], inputs[8:]
        ctx.is_operator = not direct
        reads_rows_again = ctx.needs_input_grad[2]
        if reads_rows_again:
            ctx.version = rows_write_count(inputs)
        if direct:
            ctx.lookup_step = launch.copy_step(inputs) if reads_rows_again else None
            return launch.lookup(inputs)
        with torch._C._AutoDispatchBelowAutograd():
            output, ctx.lookup_step = _lookup_op(anchor, *inputs)
        return output, ctx.lookup_step

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        # The guard against second derivatives is slow, and matters only under create_graph=True.
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> Any:
    before, after = ctx.around_batch
    inputs = Inputs._make(before + ctx.saved_tensors + after)
    direct = may_skip_dispatcher(grad, inputs)

    def call(function: Callable[..., Any], op: Any, *args: Tensor | None) -> Any:
        return function(*args, inputs) if direct else op(*args, *inputs)

    is_fused, wants_weights, wants_samples = ctx.needs_input_grad[:3]
    weights_grad = sample_grad = None
    if wants_samples:
        if ctx.version != rows_write_count(inputs):
            raise faults.stale_rows()
        sample_grad = call(launch.sample_gradient, _sample_gradient_op, grad, ctx.lookup_step)
    if is_fused and inputs.training:
        call(launch.update, _update_op, grad, ctx.lookup_step, sample_grad)
    elif wants_weights:
        weights_grad = call(launch.weight_gradient, _weight_gradient_op, grad)
    # Older releases of torch.compile detach an input that gets no gradient, and so lose the update.
    anchor_grad = grad.new_zeros(0) if is_fused and ctx.is_operator else None
    return anchor_grad, weights_grad, sample_grad, None, None


_guarded_backward = torch.autograd.function.once_differentiable(_backward)


def _needs_backward(anchor: Tensor | None, inputs: Inputs) -> bool:
    factors = inputs.per_sample_weights
    return torch.is_grad_enabled() and (
        (inputs.weights if anchor is None else anchor).requires_grad
        or (factors is not None and factors.requires_grad)
    )


def _lookup_with_autograd(anchor: Tensor | None, *args: Any) -> Any:
    inputs = Inputs(*args)
    if _needs_backward(anchor, inputs):
        return _Lookup.apply(anchor, inputs.weights, inputs.per_sample_weights, inputs, False)
    with torch._C._AutoDispatchBelowAutograd():
        return _lookup_op(anchor, *args)


own_library.impl("embedding_lookup", _lookup_with_autograd, "Autograd")


def check_are_tensors(inputs: AnyInputs) -> None:
    """Gives the error in our words, and not in the schema's."""
    for name, value in (("indices", inputs.indices), ("offsets", inputs.offsets)):
        if not isinstance(value, (Tensor, torch.fx.Proxy)):
            check_integers(value, name, inputs.weights.device)


def lookup(anchor: Tensor | None, inputs: Inputs) -> Tensor:
    """Eager calls go straight to the launch code, which halves the cost of a small one."""
    output: Tensor
    if not may_skip_dispatcher(inputs.indices, inputs):
        check_are_tensors(inputs)
        output, _ = torch.ops.fbgemm_jit.embedding_lookup(anchor, *inputs)
    elif _needs_backward(anchor, inputs):
        output = _Lookup.apply(anchor, inputs.weights, inputs.per_sample_weights, inputs, True)
    else:
        output = launch.lookup(inputs)
    return output
