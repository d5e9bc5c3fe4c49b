"""The updater of a table that is an ordinary parameter, which any operator may use."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fbgemm_jit.embedding.store import Inputs
from fbgemm_jit.embedding.updates import Settings, Updater
from fbgemm_jit.embedding.updates.engine import accumulates, is_asked_for
from fbgemm_jit.embedding.updates.gradient import RowGradient
from fbgemm_jit.embedding.updates.pending import Pending
from fbgemm_jit.embedding.updates.uses import summed_use
from fbgemm_jit.errors import InputError


class WeightUpdater(Updater):
    """The updater of a fused weight.

    Optimizers hold the weight, and its `.grad` shows what is pending. The anchor is hidden.
    """

    def __init__(self, module: Any, settings: Settings) -> None:
        super().__init__(module, "anchor", settings)
        # The weight's modules keep it alive. Once it is gone, another may take its place.
        self._weight: weakref.ref[nn.Parameter] | None = None
        self._hooks: list[RemovableHandle] = []

    @property
    def shown(self) -> nn.Parameter:
        weight = self._weight() if self._weight else None
        return self.anchor if weight is None else weight

    @property
    def pending(self) -> Pending | None:
        """Gives the gradient that waits for a step.

        That includes one that was assigned, or that has been used as a matrix.
        """
        gradient, ids = self.shown.grad, None
        if isinstance(gradient, RowGradient):
            if gradient.matrix is None:
                return gradient.pending
            ids, gradient = gradient.ids, gradient.matrix
        if gradient is None or gradient.dim() != 2:
            return None
        gradient = gradient.detach().to_dense()
        are_used = gradient.ne(0).any(1)
        if ids is not None:
            are_used[ids.to(gradient.device)] = True
        pending, ids = Pending(self.store), are_used.nonzero()[:, 0]
        pending.add([summed_use(gradient[ids], ids)] if len(ids) else [])
        self.show(pending)
        return pending

    def watch(self, weight: nn.Parameter | None) -> None:
        """Moves the hooks to this weight, and leaves the last one to torch again."""
        for hook in self._hooks:
            hook.remove()
        if isinstance(self.shown.grad, RowGradient):
            self.shown.grad = self.shown.grad.clone()  # a plain matrix
        self._weight, self._hooks = None if weight is None else weakref.ref(weight), []
        if weight is not None:
            is_trained, owner = weight.requires_grad, weakref.ref(self)
            weight.requires_grad_(True)  # which hooks need, and it may be unfrozen later
            self._hooks = [
                register(unserializable_hook(functools.partial(hook, owner)))
                for register, hook in (
                    (weight.register_hook, _clear_the_way),
                    (weight.register_post_accumulate_grad_hook, _take_direct_gradient),
                )
            ]
            weight.requires_grad_(is_trained)

    def takes(
        self, grad: Tensor, inputs: Inputs, lookup_step: Tensor | None, is_borrowed: bool
    ) -> bool:
        weight: Any = self.shown
        if (module := self.module()) and weight is not self.anchor:
            if weight.data_ptr() != module._buffers["weights"].data_ptr():
                module._follow_weight()
            if len(weight._backward_hooks) + len(weight._post_accumulate_grad_hooks) > 2:
                raise InputError(
                    "a hook on a fused embedding's weight would not see the gradient of its "
                    "lookups; edit weight.grad before the step, or leave that module out of fuse()"
                )
            if weight.requires_grad and not accumulates(weight) and is_asked_for(weight):
                raise InputError(
                    "torch.autograd.grad cannot give the gradient of a fused embedding's weight; "
                    "call backward() and read weight.grad, or leave that module out of fuse()"
                )
        return super().takes(grad, inputs, lookup_step, is_borrowed)

    def apply(self, *arguments: Any) -> None:
        super().apply(*arguments)
        # So that a graph which has saved the old rows refuses to run, as after torch's own step.
        torch.autograd.graph.increment_version(self.shown)


def _clear_the_way(owner: "weakref.ref[WeightUpdater]", grad: Tensor | None) -> None:
    """Has autograd put the gradient of direct uses into an empty `.grad`. Lookups give None."""
    if torch.is_grad_enabled() and (updater := owner()) and accumulates(updater.shown):
        raise InputError(
            "the gradient of a fused embedding's weight cannot be differentiated, as "
            "create_graph=True asks; leave that module out of fuse()"
        )
    if grad is not None and (updater := owner()) and accumulates(updater.shown):
        updater.join_pass()
        updater.shown.grad = None


def _take_direct_gradient(owner: "weakref.ref[WeightUpdater]", weight: Tensor) -> None:
    """Turns the dense gradient that other operators have given a weight into one more use."""
    gradient = weight.grad
    if (updater := owner()) and gradient is not None and not isinstance(gradient, RowGradient):
        ids = torch.arange(len(gradient), device=gradient.device)
        updater.take_own(summed_use(gradient.detach().to_dense(), ids))
        updater.show(updater.join_pass().earlier[updater])
