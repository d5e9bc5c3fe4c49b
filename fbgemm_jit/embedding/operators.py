"""The lookup as torch sees it: its operators, their fake kernels, and its gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from fbgemm_jit import jit
from fbgemm_jit.embedding import faults, forecast, launch, loss_scale, shortcut
from fbgemm_jit.embedding.checks import check_integers, encoded_shape, output_shape
from fbgemm_jit.embedding.keyed import in_use
from fbgemm_jit.embedding.keyed.pin import Pin
from fbgemm_jit.embedding.keyed.retention import retains_graph
from fbgemm_jit.embedding.keyed.search import tables_of
from fbgemm_jit.embedding.launcher import launcher_for
from fbgemm_jit.embedding.store import Inputs, Plan, Store, make_inputs
from fbgemm_jit.embedding.store.batch_sizes import feature_sizes, order_by_feature
from fbgemm_jit.embedding.store.inputs import SCHEMA
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.declare import define, own_library
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher, refuse_tangents
from fbgemm_jit.runtime.memory import write_count


def lookup(store: Store, anchor: Tensor | None, inputs: Inputs) -> Tensor:
    """Looks up a batch for any module. `anchor` makes autograd call the backward of fused tables.

    An eager call goes straight to the launch code, and any other through an operator.
    """
    indices, offsets, per_sample_weights, _, _, _, weights = inputs[:7]
    if may_skip_dispatcher(indices, offsets, per_sample_weights, weights) and indices is not None:
        if inputs.step is None or not (torch.is_grad_enabled() and _needs_backward(anchor, inputs)):
            if store.keyed:
                return _look_up_keys(store, inputs, copies_step=False)[0]
            return launch.lookup(store, inputs)
        if inputs.plan not in store.prepared:
            return _record_first(store, anchor, inputs)
        is_usual = anchor is not None and anchor.requires_grad and not weights.requires_grad
        if is_usual and not store.keyed and (made := _try_usual_lookup(store, inputs)):
            return _record_usual(anchor, made)  # type: ignore[no-any-return]
        return _record(anchor, weights, per_sample_weights, inputs, store)  # type: ignore[no-any-return]
    for name, value in (("indices", indices), ("offsets", offsets)):
        if not isinstance(value, (Tensor, torch.fx.Proxy)):  # in our words, and not the schema's
            check_integers(value, name, weights.device)
    if inputs.step is None:
        return torch.ops.fbgemm_jit.quantized_embedding_forward(*inputs)  # type: ignore[no-any-return]
    if store.plan.sparse and torch.compiler.is_compiling() and torch.is_grad_enabled():
        # A compiled graph cannot hold a sparse gradient.
        return torch.compiler.disable(_look_up_by_operator)(anchor, inputs)  # type: ignore[no-any-return]
    return _look_up_by_operator(anchor, inputs)


def _record_first(store: Store, anchor: Tensor | None, inputs: Inputs) -> Tensor:
    """Makes a plan's first lookup for autograd. If that takes a build, its backward's run too."""
    with jit.expecting(functools.partial(forecast.kernels_of_step, store, anchor, inputs)):
        output = _Lookup.apply(anchor, inputs.weights, inputs.per_sample_weights, inputs, store)
    store.prepared[inputs.plan] = None
    return output  # type: ignore[no-any-return]


def _look_up_by_operator(anchor: Tensor | None, inputs: Inputs) -> Tensor:
    return torch.ops.fbgemm_jit.embedding_forward(anchor, *inputs)[0]  # type: ignore[no-any-return]


def fake_lookup(inputs: Inputs) -> Tensor:
    """Gives an output with no contents. It needs only the plan, so sizes may be symbolic."""
    plan = Plan.from_text(inputs.plan)
    shape, dtype = output_shape(inputs, plan), plan.kernel_output(inputs.weights.dtype)
    if plan.output == "uint8":
        shape, dtype = encoded_shape(shape, inputs, plan), torch.uint8
    return inputs.weights.new_empty(shape, dtype=dtype)


def _define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    inputs: str = SCHEMA,
    tags: tuple[torch.Tag, ...] = (),
) -> Any:
    """Registers an operator whose last arguments, `...`, are the fields of `Inputs`."""
    count = len(Inputs._fields)

    def real(*args: Any) -> Any:
        bundle = Inputs._make(args[-count:])
        return kernel(Store.of(bundle.handle, bundle.plan), *args[:-count], bundle)

    def faked(*args: Any) -> Any:
        return fake(*args[:-count], Inputs._make(args[-count:]))

    name = define(schema.replace("...", inputs), real, faked, tags=tags)
    return getattr(torch.ops.fbgemm_jit, name).default


def _serve(store: Store, inputs: Inputs) -> Tensor:
    """Runs the serving operator, whose lists may come as None."""
    refuse_tangents("a lookup", inputs.per_sample_weights)
    if inputs.states is None:
        lists = "states", "hyperparameters", "host", "cache", "files"
        inputs = inputs._replace(**{name: getattr(inputs, name) or () for name in lists})
    return launch.lookup(store, inputs)


def _look_up_to_train(store: Store, inputs: Inputs, copies_step: bool) -> tuple[Tensor, Any]:
    """Looks up a batch, and gives the output and a note for the backward pass.

    The note is the winners of max pooling, or else a copy of the step if it `copies_step`.
    """
    if store.updater and torch._C._current_graph_task_id() >= 0:
        # A checkpoint recomputes this, and may then run a backward pass within the one that is on.
        store.updater.join_pass()
    if launcher_for(store, inputs).plan.pooling == "max":
        return launch.look_up_maxima(store, inputs)
    return launch.lookup(store, inputs), launch.copy_step(inputs) if copies_step else None


def _look_up_keys(
    store: Store, inputs: Inputs, copies_step: bool
) -> tuple[Tensor, Any, Pin | None]:
    """Runs `_look_up_to_train` for a module with keyed tables, and gives the lookup's pin too."""
    launch.check(store, inputs)
    with tables_of(store).turn():
        rows, pin = in_use.rows_for_lookup(store, inputs)
        return *_look_up_to_train(store, make_inputs((rows, *inputs[1:])), copies_step), pin


def _look_up_in_graph(store: Store, _: Tensor | None, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Runs the training operator's lookup, and gives the output and the backward's note."""
    if (plan := launcher_for(store, inputs).plan).has_max_norm:
        # A compiled backward saves the rows in any case, and would refuse them after a write.
        inputs = inputs._replace(weights=inputs.weights.data)
    if not plan.has_keys:
        return _look_up_to_train(store, inputs, copies_step=True)
    output, note, pin = _look_up_keys(store, inputs, copies_step=True)
    in_use.attach(pin, note)
    return output, note


def _fake_lookup_in_graph(_: Tensor | None, inputs: Inputs) -> tuple[Tensor, Tensor]:
    assert inputs.step is not None
    output, has_winners = fake_lookup(inputs), Plan.from_text(inputs.plan).pooling == "max"
    return output, inputs.step.new_empty(output.shape if has_winners else inputs.step.shape)


def _loss_scale(store: Store) -> Tensor | None:
    return store.updater.loss_scale() if store.updater else loss_scale.current()


def _sample_gradient(
    store: Store, grad: Tensor, lookup_step: Tensor, inputs: Inputs, pin: Pin | None = None
) -> Tensor:
    """Gives the gradient of `per_sample_weights`, after turning any keys into their rows."""
    if not store.keyed:
        return _sample_gradient_of_rows(store, grad, lookup_step, inputs)
    with store.keyed.turn():
        rows = in_use.rows_as_read(store, inputs, pin or in_use.attached_to(lookup_step))
        return _sample_gradient_of_rows(store, grad, lookup_step, inputs._replace(indices=rows))


def _sample_gradient_of_rows(
    store: Store, grad: Tensor, lookup_step: Tensor, inputs: Inputs
) -> Tensor:
    if launcher_for(store, inputs).plan.takes_changed_rows:
        lookup_step = launch.copy_step(inputs)
    gradient = functools.partial(launch.sample_gradient, store, grad, lookup_step)
    return loss_scale.clipped_gradient(gradient, grad, inputs, _loss_scale(store))


def _weight_gradient(store: Store, grad: Tensor, inputs: Inputs) -> Tensor:
    gradient = functools.partial(launch.weight_gradient, store, grad)
    return loss_scale.clipped_gradient(gradient, grad, inputs, _loss_scale(store))


def _update(
    store: Store,
    grad: Tensor,
    lookup_step: Tensor | None,
    sample_grad: Tensor | None,
    inputs: Inputs,
    pin: Pin | None = None,
    is_borrowed: bool = False,
) -> None:
    """Has the module's updater take a lookup's gradient, or else applies it at once."""
    grad = launch.checked_gradient(store, grad, inputs)
    plan, sizes = launcher_for(store, inputs).plan, inputs.batch_sizes
    dims = plan.feature_dims
    if store.updater and sizes and len(sizes) > len(dims):  # it joins batches feature by feature
        grad = order_by_feature(grad, sizes, dims) if plan.sums_bags else grad
        inputs = inputs._replace(batch_sizes=feature_sizes(sizes, len(dims)))
    if store.keyed and (inputs.training or store.updater.trains_in_eval()):
        with store.keyed.turn():
            rows = in_use.rows_for_update(store, inputs, pin or in_use.attached_to(lookup_step))
        inputs = make_inputs((rows, *inputs[1:]))
    inputs = launch.with_frequencies(store, inputs)
    # A GPU cannot raise in time, so the update after a refused gradient has to stop itself.
    step = None if sample_grad is None or plan.takes_changed_rows else lookup_step
    if (
        not (store.updater and store.updater.takes(grad, inputs, step, is_borrowed))
        and inputs.training
    ):
        if plan.part_of:
            raise InputError(
                "these features take several lookups, whose gradients only their module can make "
                "into one update; train the module itself, and not a program exported from it"
            )
        launch.update(store, grad, inputs, step)


# None stands for an empty list. AOTInductor passes that, and in C++ it saves a microsecond.
_define(
    "quantized_embedding_forward(...) -> Tensor",
    _serve,
    fake_lookup,
    SCHEMA.replace("Tensor[] ", "Tensor[]? "),
)
own_library.impl("quantized_embedding_forward", torch.library.fallthrough_kernel, "Autograd")
_lookup_op = _define(
    "embedding_forward(Tensor? anchor, ...) -> (Tensor, Tensor)",
    _look_up_in_graph,
    _fake_lookup_in_graph,
)
_sample_gradient_op = _define(
    "embedding_sample_gradient(Tensor grad, Tensor lookup_step, ...) -> Tensor",
    _sample_gradient,
    lambda grad, _, inputs: grad.new_empty(inputs.indices.shape, dtype=torch.float32),
)
# Declaring the writes to rows and states would make torch.compile copy whole tables, and Inductor
# reorders what is only declared an ordered effect. So the write to the step stands for them all,
# which keeps updates in order. Taking the results of its lookup's reads puts it after those.
_update_op = _define(
    "embedding_update(Tensor grad, Tensor? lookup_step, Tensor? sample_grad, ...) -> ()",
    functools.partial(_update, is_borrowed=True),  # a compiled graph uses its buffers again
    lambda *_: None,
    SCHEMA.replace("Tensor? step", "Tensor(a!) step"),
    # A replay would skip the Python that keeps the gradient for later.
    (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else (),
)
_weight_gradient_op = _define(
    "embedding_weight_gradient(Tensor grad, ...) -> Tensor",
    _weight_gradient,
    lambda grad, inputs: inputs.weights.new_empty(inputs.weights.shape),
)


class _Lookup(torch.autograd.Function):
    """Records any lookup for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        weights: Tensor,
        per_sample_weights: Tensor | None,
        inputs: Inputs,
        store: Store | None,
    ) -> Any:
        """Looks up a batch, and saves what the backward needs.

        With no `store`, it goes through the operator.
        """
        reads_rows_again = ctx.needs_input_grad[2]
        ctx.pin = None
        if store and store.keyed:
            output, note, ctx.pin = _look_up_keys(store, inputs, reads_rows_again)
        elif store:
            output, note = _look_up_to_train(store, inputs, reads_rows_again)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                output, note = _lookup_op(anchor, *inputs)
        ctx.has_winners = note is not None and _plan_of(store, inputs).pooling == "max"
        ctx.lookup_step = None if ctx.has_winners else note
        # Saving the batch has autograd check that it is unchanged. The tables are only referred
        # to: they may change before the backward, and a saved-tensor hook would copy them.
        ctx.save_for_backward(*inputs[:2], note if ctx.has_winners else per_sample_weights)
        ctx.tables, ctx.store = inputs[3:], store
        if reads_rows_again:
            ctx.writes = _count_writes(inputs)
        return output if store else (output, note)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        # The guard against second derivatives is slow, and matters only under create_graph=True.
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


class _UsualLookup(torch.autograd.Function):
    """`_Lookup` in less Python, for a lookup that the shortcut has made of fused tables."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, made: tuple[Tensor, Inputs, Store]) -> Tensor:
        output, inputs, ctx.store = made
        ctx.save_for_backward(*inputs[:3])
        ctx.tables = inputs[3:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            return _guarded_usual_backward(ctx, grad)
        store, inputs = ctx.store, make_inputs(ctx.saved_tensors + ctx.tables)
        is_due = inputs.training and not (store.updater and store.updater.mode != "backward")
        if not may_skip_dispatcher(grad):
            _update_op(grad, None, None, *inputs)
        elif (
            not is_due
            or profiler._is_profiler_enabled
            or not shortcut.try_update(launcher_for(store, inputs), store, inputs, grad)
        ):
            _update(store, grad, None, None, inputs)
        return None if torch.autograd._is_checkpoint_valid() else grad.new_zeros(0), None


_guarded_usual_backward = torch.autograd.function.once_differentiable(_UsualLookup.backward)
# Each is `apply` without its Python, which is slow and serves only functorch.
_record = super(torch.autograd.Function, _Lookup).apply
_record_usual = super(torch.autograd.Function, _UsualLookup).apply


def _try_usual_lookup(store: Store, inputs: Inputs) -> tuple[Tensor, Inputs, Store] | None:
    """Makes a lookup for `_UsualLookup`, unless it needs more than the shortcut does."""
    launcher, samples = launcher_for(store, inputs), inputs.per_sample_weights
    if not launcher.has_usual_update or launcher.plan.has_max_norm or launcher.plan.part_of:
        return None
    is_watched = profiler._is_profiler_enabled or torch._C._current_graph_task_id() >= 0
    if is_watched or (samples is not None and samples.requires_grad):
        return None
    output = shortcut.try_lookup(launcher, store, inputs)
    return None if output is None else (output, inputs, store)


def _backward(ctx: Any, grad: Tensor) -> Any:
    """Runs the backward pass of `_Lookup`: the gradients that are wanted, and the update."""
    saved, store, pin = ctx.saved_tensors, ctx.store, ctx.pin
    if pin and not retains_graph():
        ctx.pin = None
    inputs = make_inputs(saved + ctx.tables)
    is_direct = store and may_skip_dispatcher(grad)
    if ctx.has_winners:  # in the place of the per-sample weights, which such a lookup cannot have
        winners, inputs = saved[2], inputs._replace(per_sample_weights=None)
        width = _plan_of(store, inputs).max_dim
        grad = launch.gradient_of_winners(grad.to_dense(), winners, inputs.indices.numel(), width)

    call = functools.partial(_call, store if is_direct else None, inputs, pin)
    is_fused, wants_weights, wants_samples = ctx.needs_input_grad[:3]
    weights_grad = sample_grad = None
    if wants_samples:
        if ctx.writes != _count_writes(inputs) and not _plan_of(store, inputs).takes_changed_rows:
            raise faults.stale_rows()
        sample_grad = call(_sample_gradient, _sample_gradient_op, grad, ctx.lookup_step)
    if is_fused:
        call(_update, _update_op, grad, ctx.lookup_step, sample_grad)
    elif wants_weights:
        weights_grad = call(_weight_gradient, _weight_gradient_op, grad)
    # Older releases of torch.compile detach an input that gets no gradient, and so lose the update.
    # And `autograd.grad` would take an input that gets none for unused.
    is_wanted = not store or not torch.autograd._is_checkpoint_valid()
    anchor_grad = grad.new_zeros(0) if is_fused and is_wanted else None
    return anchor_grad, weights_grad, sample_grad, None, None


def _call(
    store: Store | None,
    inputs: Inputs,
    pin: Pin | None,
    function: Callable[..., Any],
    op: Any,
    *args: Tensor | None,
) -> Any:
    """Calls a function of the backward pass, or with no `store` its operator."""
    return function(store, *args, inputs, *[pin] * bool(pin)) if store else op(*args, *inputs)


_guarded_backward = torch.autograd.function.once_differentiable(_backward)


def _plan_of(store: Store | None, inputs: Inputs) -> Plan:
    return launcher_for(store, inputs).plan if store else Plan.from_text(inputs.plan)


def _count_writes(inputs: Inputs) -> int:
    return sum(map(write_count, (inputs.weights, *inputs.host[:1])))


def _needs_backward(anchor: Tensor | None, inputs: Inputs) -> bool:
    samples = inputs.per_sample_weights
    trained = inputs.weights if anchor is None else anchor
    return trained.requires_grad or (samples is not None and samples.requires_grad)


def _lookup_with_autograd(anchor: Tensor | None, *args: Any) -> Any:
    inputs = Inputs._make(args)
    refuse_tangents("a lookup", anchor, inputs.weights, inputs.per_sample_weights, inputs.host)
    if torch.is_grad_enabled() and _needs_backward(anchor, inputs):
        return _Lookup.apply(anchor, inputs.weights, inputs.per_sample_weights, inputs, None)
    with torch._C._AutoDispatchBelowAutograd():
        return _lookup_op(anchor, *args)


own_library.impl("embedding_forward", _lookup_with_autograd, "Autograd")
