"""Takes a module's gradients from its backward passes, and has them applied at the right time."""

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils.hooks import unserializable_hook

from fbgemm_jit.embedding import launch, loss_scale
from fbgemm_jit.embedding.store import Inputs, Store, make_inputs
from fbgemm_jit.embedding.updates import kernels, keyed_uses
from fbgemm_jit.embedding.updates.engine import accumulates, is_asked_for
from fbgemm_jit.embedding.updates.gradient import RowGradient
from fbgemm_jit.embedding.updates.pending import Pending
from fbgemm_jit.embedding.updates.ranks import Ranks
from fbgemm_jit.embedding.updates.uses import Use, clipped, copy_of, owned
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import Mark, backend_of

# The backward passes after which tables that have never been updated raise an error.
MOST_PASSES_BEFORE_A_STEP = 256
_WAIVER = 'or choose update="backward" to have each lookup update its rows regardless'

_updaters: "weakref.WeakValueDictionary[int, Updater]" = weakref.WeakValueDictionary()


class Settings(TypedDict):
    """What a module keeps of its updater in its copies and pickles."""

    update: str
    # Whether a torch optimizer has ever held the module's anchor.
    is_held: bool
    follows_schedule: bool


def updaters_by_anchor() -> dict[int, "Updater"]:
    """Gives all live updaters, by the ids of their anchor and of what they show in its place."""
    live = (reference() for reference in _updaters.valuerefs())  # another thread may add one
    return {id(each): u for u in live if u for each in (u.anchor, u.shown)}


def checked_mode(update: object) -> str:
    if update not in ("auto", "step", "backward"):
        raise InputError(f"update must be 'auto', 'step' or 'backward', not {update!r}")
    return str(update)


class Updater:
    """Decides when one module's gradients become an update, and makes it.

    The module supplies `_inputs_for_update()`.

    The *anchor* is the module's empty parameter, and a *holder* is a torch optimizer that has it.
    """

    def __init__(self, module: Any, anchor_name: str, settings: Settings) -> None:
        self.module, self.settings = weakref.ref(module), settings
        self._parameters, self._anchor_name = module._parameters, anchor_name
        self._store: weakref.ref[Store] = weakref.ref(module._store)
        self.ranks: Ranks | None = None
        self.was_stepped, self._passes = False, 0
        self._pass: weakref.ref[functools.partial[None]] | None = None
        # Whether `autograd.grad` has been asked for the anchor's gradient since the last step.
        self._was_asked = False
        self._watched: Tensor | None = None
        # What waits for other ranks, if there is no holder.
        self._unexchanged: Pending | None = None
        _updaters[id(self)] = self

    @property
    def anchor(self) -> nn.Parameter:
        # The first FSDP takes it away, which must not stop every optimizer in the process.
        return self._parameters.get(self._anchor_name)  # type: ignore[no-any-return]

    @property
    def shown(self) -> nn.Parameter:
        """The parameter that users see, which is the anchor unless it is the rows themselves."""
        return self._parameters.get(self._anchor_name)  # type: ignore[no-any-return]

    @property
    def store(self) -> Store:
        return self._store()  # type: ignore[return-value]

    @property
    def mode(self) -> str:
        """The value of `update` that is in force."""
        update = self.settings["update"]
        return "step" if update == "auto" and self.settings["is_held"] else update

    @property
    def pending(self) -> Pending | None:
        """The gradient that waits for a step, or None.

        It lives in the anchor's gradient, so that whatever drops that drops it too.
        """
        gradient = self.anchor.grad
        return gradient.pending if isinstance(gradient, RowGradient) else None

    @property
    def waiting(self) -> Pending | None:
        """What is pending, or else what waits for other ranks."""
        return self.pending or self._unexchanged

    def show(self, pending: Pending | None) -> None:
        """Makes a pending gradient the `.grad` that users see, or with None drops it."""
        anchor = self.shown
        anchor.grad = None if pending is None else RowGradient.of(pending, anchor)
        if pending and anchor.requires_grad and anchor is self.anchor is not self._watched:
            self._watched = anchor
            anchor.register_hook(unserializable_hook(functools.partial(_keep_pending, id(self))))

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Keeps what is pending out of the way of `.to` and its like, and has it follow."""
        if pending := self.pending:
            self.show(None)
        try:
            yield
        finally:
            if pending and not self.anchor.is_meta:
                pending.move(self.anchor.device)
                self.show(pending)

    def join_pass(self) -> "_Pass":
        """Gives the backward pass that is running. Of nested ones, that is the first to ask."""
        # The callback gets no name here, which a traceback would keep alive.
        running = getattr(self._pass and self._pass(), "args", [None])[0]
        return running or _Pass(self.ranks.updaters if self.ranks else [self], self.ranks)

    def loss_scale(self) -> Tensor | None:
        """Gives a GradScaler's scale for the running pass, unless each lookup updates at once."""
        is_late = self.mode != "backward" and torch._C._current_graph_task_id() >= 0
        return self.join_pass().scale if is_late else None

    def takes(
        self, grad: Tensor, inputs: Inputs, lookup_step: Tensor | None, is_borrowed: bool
    ) -> bool:
        """Notes a lookup's gradient, unless it is to be applied at once.

        The memory of a borrowed one, and of its batch, is about to be used again.
        """
        module, mode = self.module(), self.mode
        if mode == "backward" or module is None or torch._C._current_graph_task_id() < 0:
            return False
        backend = backend_of(grad)
        is_captured = backend.is_capturing()
        if not self.shown.requires_grad:  # it was frozen after the lookup
            return True
        if not accumulates(self.shown):
            if is_asked_for(self.anchor):  # perhaps by a loop that would apply the gradients itself
                self._was_asked = True
                self._count_pass(inputs.training and mode == "auto", "a call of backward()")
            if is_captured:  # as by make_graphed_callables
                raise _not_in_graph()
        elif inputs.training or mode == "step":
            if inputs.weights.data_ptr() != self.store.weights(module).data_ptr():
                raise InputError(
                    "this lookup read other rows than its module now has, as under functional_call "
                    f"or after a move, so it cannot update them; leave the rows in place, {_WAIVER}"
                )
            running = self.join_pass()
            self._check(module, running)
            # `.data` is another tensor on the same memory, which lets `owned` count its users.
            plan = "" if inputs.plan == self.store.text else inputs.plan
            use = Use(inputs[0], inputs[1], inputs[2], inputs[3], grad.data, plan=plan)
            use = use.map(copy_of) if is_borrowed else use
            running.is_captured |= is_captured
            mark = backend.mark(grad.device)
            running.lookups[self].append(_Lookup(use, is_borrowed, inputs[4:], lookup_step, mark))
        return True

    def trains_in_eval(self) -> bool:
        """Whether the backward that is running makes an update of what `eval()` has looked up."""
        return self.mode == "step" and self.shown.requires_grad and accumulates(self.shown)

    def take_own(self, use: Use) -> None:
        """Notes a gradient that no lookup has made, and whose tensors are the updater's to keep."""
        mark = backend_of(use.grad).mark(use.grad.device)
        self.join_pass().lookups[self].append(_Lookup(use, True, (), None, mark))

    def finish_pass(self, running: "_Pass") -> None:
        """Ends a backward pass: applies its gradient, or keeps it for a step or for other ranks."""
        self._pass, lookups, is_at_step = None, running.lookups.pop(self), self.mode == "step"
        pending, waits = running.earlier.pop(self), is_at_step or bool(running.ranks)
        for use, *_, mark in lookups:
            if mark:  # a lookup's backward runs on its own stream, and this on the caller's
                backend_of(use.grad).follow(mark, [t for t in use if isinstance(t, Tensor)])
        if not waits and len(lookups) == 1 and not lookups[0].is_own:
            use, _, tables, lookup_step, _ = lookups[0]
            self._passes = 0
            launch.update(self.store, use.grad, make_inputs(use[:4] + tables), lookup_step)
            return
        pending, self._unexchanged = pending or self._unexchanged or Pending(self.store), None
        pending.is_captured, pending.is_hidden = pending.is_captured or running.is_captured, False
        for use, is_own, *_ in lookups:
            bound = self.module()._max_gradient()  # type: ignore[union-attr]
            use = clipped(use, bound, running.scale)
            pending.add([owned(use, self.store) if waits and not is_own else use])
        is_shared = self.shown.requires_grad and self.mode != "backward"
        if running.ranks and running.exchanges and is_shared:
            running.ranks.exchange(pending, self.anchor)
            for use in pending.uses if self.store.plan.has_max_norm else ():
                inputs = self.module()._inputs_for_update(use.indices, use.offsets)  # type: ignore[union-attr]
                kernels.renorm(self.store, inputs, use)
        if is_at_step:
            self.show(pending if pending.uses else None)
        elif not running.ranks or running.exchanges:
            self.apply(pending)
        else:
            self._unexchanged = pending

    def apply(
        self,
        pending: Pending,
        skip: Tensor | None = None,
        rate_factor: Tensor | float | None = None,
    ) -> None:
        """Makes one update, unless `skip` is not zero."""
        if self.store.keyed and self.module() is not None:
            keyed_uses.settle_loans(pending)
        module, use, self._passes = self.module(), pending.as_one(), 0
        if module is None or use is None:
            return
        if pending.is_captured and not backend_of(use.grad).is_capturing():
            raise _not_in_graph()
        tables = module._inputs_for_update(use.indices, use.offsets)
        if rate_factor is not None or module._max_gradient() < math.inf:
            numbers = torch.cat([each.view(-1) for each in tables.hyperparameters])
            numbers[0].fill_(math.inf)  # the uses are clipped already
            if rate_factor is not None:
                for rate in self.store.plan.rates:
                    numbers[rate].mul_(rate_factor)
            tables = tables._replace(hyperparameters=[numbers])
        factor = pending.factor
        if factor is not None and module._max_gradient() < math.inf:
            factor = factor.nan_to_num(0, 0, 0)  # as from a norm that another parameter made NaN
        kernels.apply(self.store, tables, use, factor, skip)
        pending.clear()

    def check_step(self) -> None:
        """Refuses a step whose gradients came from `autograd.grad`, and were assigned by hand."""
        was_asked, self._was_asked = self._was_asked, False
        if was_asked and self.pending is None and self.mode == "step":
            raise InputError(
                "torch.autograd.grad cannot give the gradient of fused tables, so this step would "
                "leave them out; call backward(), or make them with optimizer=None"
            )

    def refuse_sharding(self) -> None:
        """Raises if FSDP would leave the gradient of these tables out of its average."""
        anchor, ranks = self.anchor, self.ranks
        is_trained = self.mode != "backward" and anchor is not None and anchor.requires_grad
        if is_trained and not (ranks and ranks.averages(anchor)):
            raise InputError(
                "FSDP would not average the gradients of fused tables; make them with "
                "optimizer=None, or freeze them, or wrap them in DistributedDataParallel and put "
                f"their parameter in FSDP's ignored_params, {_WAIVER}"
            )

    def _check(self, module: nn.Module, running: "_Pass") -> None:
        """Refuses what would otherwise train another model than the user meant."""
        if "_is_fsdp_managed_module" in module.__dict__:
            self.refuse_sharding()
        is_auto, is_held = self.settings["update"] == "auto", self.settings["is_held"]
        if running.scale is not None and is_auto and not is_held:
            raise InputError(
                "a GradScaler has scaled this loss, but no optimizer holds the fused tables, so "
                f"nothing would unscale it; give the optimizer model.parameters(), {_WAIVER}"
            )
        self._count_pass(
            not running.lookups[self], "an optimizer" if is_held else "the other ranks"
        )

    def _count_pass(self, counts: bool, cause: str) -> None:
        """Counts a backward pass, and raises if tables have waited too many for `cause`."""
        self._passes += counts
        is_auto = self.settings["update"] == "auto"
        if is_auto and self._passes > MOST_PASSES_BEFORE_A_STEP and not self.was_stepped:
            raise InputError(
                f"fused tables have waited {MOST_PASSES_BEFORE_A_STEP} backward passes for "
                f"{cause}, and have not trained; step an optimizer that holds them, or choose "
                f'update="step" to go on waiting, {_WAIVER}'
            )


class _Lookup(NamedTuple):
    """A use that a backward pass has noted, until that pass ends."""

    use: Use
    # Whether the use's tensors are copies.
    is_own: bool
    # The other fields of its `Inputs`.
    tables: tuple[Any, ...]
    lookup_step: Tensor | None
    mark: Mark | None


class _Pass:
    """One backward pass. Autograd calls it at the end, and drops it if the pass fails."""

    def __init__(self, updaters: Sequence[Updater], ranks: Ranks | None) -> None:
        self.ranks, self.scale, self.is_captured = ranks, loss_scale.current(), False
        self.exchanges = bool(ranks and ranks.takes_exchange())
        self.lookups: dict[Updater, list[_Lookup]] = {updater: [] for updater in updaters}
        # Read now, since DDP may replace an anchor's gradient.
        self.earlier = {updater: updater.pending for updater in updaters}
        self._queue(follows_ddp=ranks is None)

    def _queue(self, follows_ddp: bool) -> None:
        """Has autograd call `_finish` at the end of the pass."""
        # A compiled function may have called `backward`. Importing the compiler takes a second.
        finish = _finish_untraced if "torch._dynamo" in sys.modules else _Pass._finish
        # Only autograd has this, so it ends with the pass. A traceback may keep `self` for longer.
        callback = functools.partial(finish, self, follows_ddp)
        reference = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)
        del callback
        for updater in self.lookups:
            updater._pass = reference

    def _finish(self, follows_ddp: bool) -> None:
        """Has each updater end the pass, once DDP's reducer has done so."""
        if not follows_ddp:  # whose own callback was queued after this one
            return self._queue(follows_ddp=True)
        with torch.no_grad():
            for updater in list(self.lookups):
                updater.finish_pass(self)
        return None


_finish_untraced = _disable_dynamo(_Pass._finish)


def _keep_pending(key: int, grad: Tensor | None) -> None:
    """Keeps a pending gradient through a backward pass with create_graph=True.

    Autograd then replaces `.grad`, even if no lookup is in its graph.
    """
    updater = _updaters.get(key)
    if updater and grad is not None and updater.pending and torch.is_grad_enabled():
        updater.join_pass()


def _not_in_graph() -> InputError:
    """Makes the error for a CUDA graph that has a backward pass without its update."""
    return InputError(
        "a CUDA graph has the backward pass of fused tables but not their update, so its replays "
        f"would not train them; capture the whole step, {_WAIVER}"
    )
