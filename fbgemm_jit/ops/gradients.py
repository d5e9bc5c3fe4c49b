"""Gives an operator a gradient, at less cost to calls that need none than torch's own way."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fbgemm_jit.ops.checks import holds
from fbgemm_jit.runtime.dispatch import refuse_tangents

# Takes the result's gradient, in the result's own form, and gives those of arguments by name. Its
# other parameters say what to keep for it: an argument, `result`, or as NAME_shape or NAME_device
# that of an argument or of each in a list. One that the operator lacks keeps its default. It may
# call only operators, so that it can be traced, and takes a size that depends on the data from
# `result_shape`: torch cannot partition a graph that reads it from the result's gradient.
Gradient = Callable[..., dict[str, Any]]

_Key, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
# With these, nothing lies between autograd and the kernel.
_PLAIN_KEYS = (
    _Keys(_Key.CPU) | _Keys(_Key.AutogradCPU),
    _Keys(_Key.CUDA) | _Keys(_Key.AutogradCUDA),
)
_signature = functools.cache(inspect.signature)


def _any_requires_grad(*args: Any, **kwargs: Any) -> bool:
    return any(t.requires_grad for value in (*args, *kwargs.values()) for t in _tensors(value))


# torch's own is quicker, but 2.4 lacks it.
any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_requires_grad)


def autograd_kernel(
    namespace: str, name: str, function: Callable[..., Any], gradient: Gradient
) -> Any:
    """Makes the kernel that records an operator's gradient, if a call needs one."""

    def redispatch(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(getattr(torch.ops, namespace), name).default(*args, **kwargs)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_tangents(name, args)
        below = function if keys in _PLAIN_KEYS else redispatch
        if not (torch.is_grad_enabled() and any_requires_grad(*args, **kwargs)):
            return below(*args, **kwargs)
        bound = _signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = [t for value in bound.arguments.values() for t in _tensors(value)]
        forms: list[pytree.TreeSpec] = []
        results = _Differentiated.apply(below, gradient, bound, forms, *inputs)
        return pytree.tree_unflatten(results, forms[0])

    return kernel


def no_second_derivative(grad: Any) -> dict[str, Any]:
    """Refuses the gradient of a backward operator, which torch would take to be zero."""
    raise NotImplementedError("this operator of fbgemm_jit has no second derivative")


def fitted(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Pads a gradient with zeros, or cuts it, for an argument of which only a part was used."""
    gaps = [wanted - size for size, wanted in zip(grad.shape, shape, strict=True)]
    if not any(holds(gap != 0) for gap in gaps):
        return grad
    return torch.constant_pad_nd(grad, [pad for gap in reversed(gaps) for pad in (0, gap)])


def _tensors(value: Any) -> list[Tensor]:
    return [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, Tensor)]


class _Differentiated(torch.autograd.Function):
    """Runs an operator, and keeps for the backward what its `Gradient` asks for."""

    @staticmethod
    def forward(
        ctx: Any,
        below: Callable[..., Any],
        gradient: Gradient,
        bound: inspect.BoundArguments,
        forms: list[pytree.TreeSpec],
        *inputs: Tensor,
    ) -> tuple[Any, ...]:
        result = below(*bound.args, **bound.kwargs)
        known = {**bound.arguments, "result": result}
        _, *wanted = _signature(gradient).parameters.values()
        kept = [_kept(parameter, known) for parameter in wanted]
        # Tensors go through autograd, which notices if one is changed before the backward.
        ctx.save_for_backward(*(tensor for value in kept for tensor in _tensors(value)))
        ctx.kept = [_replace_tensors(value, lambda: Tensor) for value in kept]
        ctx.counts = {name: len(_tensors(value)) for name, value in bound.arguments.items()}
        results, ctx.form = pytree.tree_flatten(result)
        ctx.gradient = gradient
        forms.append(ctx.form)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        kept = [_replace_tensors(value, lambda: next(saved)) for value in ctx.kept]
        found = ctx.gradient(pytree.tree_unflatten(grads, ctx.form), *kept)
        flat: list[Tensor | None] = [None] * 4
        for name, count in ctx.counts.items():
            given = found.get(name)
            flat += given if isinstance(given, list | tuple) else [given] * count
        return tuple(flat)


def _kept(parameter: inspect.Parameter, known: dict[str, Any]) -> Any:
    """Gives what a gradient's parameter names: an argument, the result, or an attribute of one."""
    if parameter.name in known or parameter.default is not parameter.empty:
        return known.get(parameter.name, parameter.default)
    name, _, attribute = parameter.name.rpartition("_")
    value = known[name]
    if isinstance(value, list | tuple):
        return [getattr(tensor, attribute, None) for tensor in value]
    return getattr(value, attribute, None)


def _replace_tensors(value: Any, replacement: Callable[[], Any]) -> Any:
    """Replaces each tensor in a value. The class `Tensor` stands for one that was taken out."""
    if isinstance(value, list):
        return [_replace_tensors(item, replacement) for item in value]
    return replacement() if value is Tensor or isinstance(value, Tensor) else value
