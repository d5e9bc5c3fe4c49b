"""Exports a library for some calls, and holds what it makes of them to what the package does."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fbgemm_jit as fj
from fbgemm_jit.export.calls import calls_of
from tests.export import replay

# How a library refuses sizes that no memory, or no 64 bits, could hold.
TOO_LARGE = "can't allocate memory", "] overflows", "sum of batch_sizes overflows"


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def calls_in(function):
    """The operators that it calls, with their arguments by name."""
    return [(name, dict(arguments)) for name, arguments in calls_of(Calling(function), ())]


def export_for(calls, path, **options):
    def make_calls():
        for call in calls:
            assert not isinstance(found := replay.outcome(*call), str), found

    return fj.export_library(Calling(make_calls), path, example_inputs=(), **options)


def replayed(calls, *libraries, threads=1, **environment):
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name) / "calls.pt", Path(name) / "results.pt"
        torch.save(calls, source)
        command = sys.executable, "-I", replay.__file__, source, target, str(threads), *libraries
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, (done.returncode, done.stderr[-3000:])
        return torch.load(target, weights_only=False)


def assert_same_outcome(call, found):
    """The same bits, or the same words."""
    expected = replay.outcome(*call)
    if isinstance(expected, str) or isinstance(found, str):
        assert type(found) is type(expected), (found, expected, call)
        assert found == expected or any(words in found for words in TOO_LARGE), call
        return
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{text}\n{call}"
            )
        else:
            assert repr(ours) == repr(theirs)
