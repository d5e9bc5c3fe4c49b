"""Keeps what a module's forward hooks do when a quantized module takes its place."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These compute `weight` before each call, so their work is done once it is quantized.
_OF_WEIGHT = BasePruningMethod, SpectralNorm, WeightNorm
_REGISTRIES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


@torch.no_grad()
def current_weight(bag: Any) -> Tensor:
    """Computes a module's weight anew if hooks derive it.

    The attribute itself may date from before the optimizer's last step.
    """
    hooks = [hook for hook in bag._forward_pre_hooks.values() if isinstance(hook, _OF_WEIGHT)]
    if hooks:
        bag = copy.copy(bag)
        bag.training = False  # or a spectral norm would change its estimate
    for hook in hooks:
        hook(bag, ())
    weight: Tensor = bag.weight
    return weight.detach()


def carry_over(source: nn.Module, target: nn.Module, memo: dict[int, Any]) -> None:
    """Copies a module's forward hooks to its replacement.

    With the `memo` of the model's copy, a hook that is a method belongs to that copy.
    """
    for name in _REGISTRIES:
        kept = {k: v for k, v in getattr(source, name).items() if not isinstance(v, _OF_WEIGHT)}
        getattr(target, name).update(copy.deepcopy(kept, memo))
