"""Calls an operator on a case's arguments, and compares results."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import fbgemm_jit as fj


def on(device, arguments, layout=torch.clone):
    """A copy, on which an operator may work in place."""
    moved = tree_map_only(torch.Tensor, lambda tensor: layout(tensor.to(device)), arguments)
    return tree_map_only(torch.device, lambda _: torch.empty(0, device=device).device, moved)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def outcome(function, arguments, device="cpu", layout=torch.clone):
    """The results, and the arguments as the call leaves them."""
    arguments = on(device, arguments, layout)
    result = function(**arguments)
    fj.ops.synchronize(device)
    return tree_leaves(result), tensors_in(arguments)


def assert_alike(actual, expected, exact=True):
    def compare(ours, theirs):
        if not torch.is_tensor(theirs):
            assert not torch.is_tensor(ours)
            assert ours == theirs
            return
        # A sum of a few dozen terms, in another order or precision.
        slack = 0
        if theirs.is_floating_point() and not exact:
            slack = 4 * torch.finfo(theirs.dtype).eps if theirs.itemsize == 2 else 2e-5
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=slack, atol=slack, equal_nan=True)

    tree_map(compare, actual, expected)
