"""Fits fused tables into a DistributedDataParallel.

It follows DDP's reducer and not its `forward`, which `replicate` and Lightning go around.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel.distributed import _find_tensors

from fbgemm_jit.embedding.updates.ranks import Ranks
from fbgemm_jit.embedding.updates.same_start import start_alike
from fbgemm_jit.embedding.updates.updater import Updater, updaters_by_anchor
from fbgemm_jit.errors import InputError

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_by_reducer: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def construct(
    original: Callable[..., None], ddp: Any, /, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Wraps DDP's constructor to hide the tables' buffers, which each forward would broadcast."""
    ignored = getattr(module, _IGNORED, ())
    named = module.named_parameters() if isinstance(module, nn.Module) else ()
    updaters = _updaters_of(parameter for name, parameter in named if name not in ignored)
    updaters = [updater for updater in updaters if updater.mode != "backward"]
    if not updaters:
        return original(ddp, module, *args, **kwargs)
    # Not by setattr, which a compiled module would hand on to the one inside it.
    state = vars(module)
    had_own, state[_IGNORED] = _IGNORED in state, [*ignored, *_buffer_names(module, updaters)]
    try:
        with _showing_anchors(module, updaters):
            original(ddp, module, *args, **kwargs)
    finally:
        state.update({_IGNORED: ignored}) if had_own else state.pop(_IGNORED)
    if getattr(ddp, "_use_python_reducer", False) or _updaters_of(ddp._delay_all_reduce_params):
        raise InputError(
            "fused tables need DDP's usual reducer; leave them out of "
            'delay_all_reduce_named_params, and do not set optimize_ddp to "python_reducer"'
        )
    for updater in updaters if kwargs.get("init_sync", True) else ():
        start_alike(updater, ddp.process_group)
    return None


def restore(original: Callable[..., None], ddp: Any, /, state: dict[str, Any]) -> None:
    """Wraps how a copy of a DDP is restored, so that it sees the anchors."""
    module = state["_modules"]["module"]
    with _showing_anchors(module, _updaters_of(state["_module_parameters"])):
        original(ddp, state)


@contextlib.contextmanager
def _showing_anchors(model: nn.Module, updaters: Iterable[Updater]) -> Iterator[None]:
    """Puts anchors in the place of fused weights, for which DDP would make buckets as large."""
    anchors = {u.shown: u.anchor for u in updaters if u.shown.requires_grad}
    places = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter in anchors
    ]
    try:
        for parameters, name, parameter in places:
            parameters[name] = anchors[parameter]
        yield
    finally:
        for parameters, name, parameter in places:
            parameters[name] = parameter


def make_reducer(original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps the making of DDP's reducer, in a new DDP or a copy, and joins its tables' ranks."""
    updaters = _updaters_of(ddp._module_parameters)
    _keeping_gradients(updaters, lambda: original(ddp, *args, **kwargs))
    if updaters:
        _by_reducer[ddp.reducer] = ranks = Ranks(ddp, updaters)
        for updater in updaters:
            updater.ranks = ranks
            if updater.mode == "backward" or _has_buffers(ddp, updater):
                ranks.waived.add(updater)
        if _after_forward not in ddp._forward_hooks.values():
            ddp.register_forward_hook(_after_forward)


def rebuild_buckets(original: Callable[..., Any], reducer: Any) -> Any:
    """Wraps the reducer's method, to ready the tables for a forward that records gradients.

    That runs before DDP broadcasts buffers.
    """
    if not (ranks := _by_reducer.get(reducer)):
        return original(reducer)
    ddp: Any = ranks.ddp()
    join = ddp._join_config
    for updater in ranks.updaters:
        updater.ranks = ranks  # a model may be in several DDPs
        if updater.mode == "backward":
            continue
        if join.enable and not join.throw_on_early_termination and updater.shown.requires_grad:
            raise InputError(
                "fused tables cannot join uneven inputs; give all ranks as many batches, or pass "
                "throw_on_early_termination=True"
            )
        if updater in ranks.waived:
            ranks.waived.remove(updater)
            ddp.parameters_to_ignore.update(_buffer_names(ddp.module, [updater]))
            ddp._assign_modules_buffers()
            start_alike(updater, ddp.process_group)
    return _keeping_gradients(ranks.updaters, lambda: original(reducer))


def prepare_for_backward(original: Callable[..., None], reducer: Any, outputs: Any) -> None:
    """Wraps the reducer's method, to note that the coming backward pass exchanges gradients."""
    original(reducer, outputs)
    if ranks := _by_reducer.get(reducer):
        ranks.is_due = True
        _join_passes(ranks, outputs if isinstance(outputs, list) else [outputs])


@_disable_dynamo
def _after_forward(ddp: Any, _: object, output: object) -> None:
    """Hooks a DDP's output, so that this rank joins the exchange of its backward pass."""
    if ranks := _by_reducer.get(ddp.reducer):
        _join_passes(ranks, _find_tensors(output))


def _join_passes(ranks: Ranks, outputs: Iterable[Tensor]) -> None:
    """Has a rank take part in the exchange even if it has not used the tables."""

    def join(_: object) -> None:
        ranks.updaters[0].join_pass()

    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(join)


def _keeping_gradients(updaters: Iterable[Updater], make_buckets: Callable[[], Any]) -> Any:
    """Runs `make_buckets`, and puts the pending gradients back afterwards.

    With gradient_as_bucket_view, DDP replaces each `.grad` by a view of its new bucket.
    """
    before = [(updater, updater.pending) for updater in updaters]
    result = make_buckets()
    for updater, pending in before:
        if pending is not updater.pending:
            updater.show(pending)
    return result


def _updaters_of(parameters: Iterable[Tensor]) -> list[Updater]:
    by_anchor = updaters_by_anchor()
    return [by_anchor[key] for key in map(id, parameters) if key in by_anchor]


def _buffer_names(model: nn.Module, updaters: Iterable[Any]) -> list[str]:
    ours = {id(buffer) for updater in updaters for buffer in updater.module()._buffers.values()}
    return [name for name, buffer in model.named_buffers() if id(buffer) in ours]


def _has_buffers(ddp: Any, updater: Any) -> bool:
    """Whether a DDP still broadcasts some buffer of an updater's module."""
    return not ddp.parameters_to_ignore.issuperset(_buffer_names(ddp.module, [updater]))
