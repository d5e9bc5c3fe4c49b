"""What the tests of the pruning operators and of the row update share."""

from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from tests.stand_in.graph import Graph

WIDTHS = [torch.int32, torch.int64]


def wheel_operator(name):
    wheel = pytest.importorskip("fbgemm_gpu", reason="the wheel, the oracle here, is not installed")
    library = Path(wheel.__file__).with_name("fbgemm_gpu_embedding_inplace_ops.so")
    torch.ops.load_library(str(library))
    return getattr(torch.ops.fbgemm, name)


def strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def on(device, arguments, layout=torch.clone):
    return {
        key: layout(value.to(device)) if torch.is_tensor(value) else value
        for key, value in arguments.items()
    }


def finished(name, arguments):
    result = getattr(fj.ops, name)(**arguments)
    fj.ops.synchronize(next(iter(arguments.values())).device)
    return result


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def damage(arguments, generator):
    """Gives a copy with one or two elements changed."""
    damaged = on("cpu", arguments)
    tensors = [value for value in damaged.values() if torch.is_tensor(value)]
    for tensor in generator.sample(tensors, generator.randint(1, 2)):
        position, limits = generator.randrange(tensor.numel()), torch.iinfo(tensor.dtype)
        old = int(tensor.view(-1)[position])
        value = generator.choice([limits.min, limits.max, -2, -1, 0, old - 1, old + 1, old + 99])
        tensor.view(-1)[position] = min(max(value, limits.min), limits.max)
    return damaged


def assert_never_waits(backend, call, launches=True):
    """A wait is an error while a graph is captured."""
    call()
    if backend == "stand-in":
        assert Graph(call, eager=True).grids or not launches
    else:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            call()
