"""Spoils the arguments of a valid call, in the ways that real pipelines do."""

import contextlib

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.ops.calls import on


def damaged(arguments, draw):
    """A copy with one or two of its values changed."""
    arguments = on("cpu", arguments)
    lists = [value for value in arguments.values() if isinstance(value, list) and value]
    if lists and draw.random() < 0.1:
        draw.choice(lists).pop()
    leaves, form = tree_flatten(arguments)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | int | float)]
    for place in draw.sample(places, min(len(places), draw.randint(1, 2))):
        leaves[place] = _damaged(leaves[place], draw)
    return tree_unflatten(leaves, form)


def _damaged(value, draw):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return _integer(value, torch.iinfo(torch.int64), draw)
    if isinstance(value, float):
        return draw.choice([0.0, -1.0, 1e300, float("nan"), float("inf"), -float("inf")])
    if value.is_quantized:
        return value[1:]
    if value.numel() and value.dtype is not torch.bool and draw.random() < 0.7:
        flat, position = value.contiguous().view(-1), draw.randrange(value.numel())
        if value.is_floating_point():
            flat[position] = torch.tensor(_damaged(0.0, draw), dtype=torch.float64)
        else:
            flat[position] = _integer(int(flat[position]), torch.iinfo(value.dtype), draw)
        return flat.view(value.shape)
    dtype = draw.choice([torch.int32, torch.int64, torch.uint8, torch.float16, torch.float64])
    forms = [value[None], value.flatten(), value.new_ones(()), value.to(dtype)]
    if value.dim():
        forms += [value[1:], value[:-1], value[:0], value[..., 1:], torch.cat([value, value])]
    return draw.choice(forms).clone()


def _integer(old, limits, draw):
    edges = [limits.min, limits.max, 2**31 - 1, 2**31, 2**32, 2**62]
    value = draw.choice([*edges, -2, -1, -1, 0, 0, old - 1, old - 1, old + 1, old + 1, old + 99])
    return min(max(value, limits.min), limits.max)


@contextlib.contextmanager
def other_fresh_memory():
    """torch fills each new tensor, with other bits than the sanitizer's allocator does."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
