"""Valid calls of every operator, with what each should give. A module here covers a family.

tests/ops/test_cases.py and tests/fuzz put each case through all that is asked of an operator.
"""

import dataclasses
import importlib
import pkgutil
import random
import zlib
from collections.abc import Callable

import torch


class Draw(random.Random):
    """The seeded source of one call's arguments, all on the CPU.

    `int` and `float` are this call's dtypes. With `for_wheel`, keep to what the wheel gets right.
    With `plain`, no size is under 2, since tracers and gradcheck treat those apart.
    """

    def __new__(cls, *_, **__):
        return super().__new__(cls)  # which, in Python 3.10, would take the arguments for a seed

    def __init__(self, name, seed, *, for_wheel=False, plain=False, float=None):
        super().__init__(zlib.crc32(name.encode()) + seed)
        self.name, self.for_wheel, self.plain = name, for_wheel, plain
        self.int = (torch.int64, torch.int32)[seed % 2]
        self.float = float or (torch.float32, torch.float16, torch.bfloat16)[seed % 3]
        self._generator = torch.Generator().manual_seed(self.getrandbits(32))

    def size(self, most=6, least=0):
        """The size of an axis. The wheel is spared empty ones."""
        return self.randint(min(most, max(least, 2 * self.plain, self.for_wheel)), most)

    def flag(self):
        return self.random() < 0.5

    def ints(self, below, *shape, least=0, dtype=None):
        values = torch.randint(least, max(below, least + 1), shape, generator=self._generator)
        return values.to(dtype or self.int)

    def lengths(self, *shape, most=5, dtype=None):
        lengths = self.ints(most + 1, *shape, dtype=dtype)
        if (self.plain or self.for_wheel) and lengths.numel():
            lengths.view(-1)[self.randrange(lengths.numel())] = most
        return lengths

    def permutation(self, count, dtype=None):
        return torch.randperm(count, generator=self._generator).to(dtype or self.int)

    def floats(self, *shape, dtype=None):
        return torch.randn(shape, generator=self._generator).to(dtype or self.float)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # From a `Draw` to the arguments, by name.
    make: Callable
    # Takes those, in plain Python and torch. It changes the arguments that the operator does.
    reference: Callable
    # Whether the wheel runs it on the CPU.
    wheel: bool = True
    # The arguments that have a gradient.
    differentiable: tuple[str, ...] = ()
    # Tells from the arguments whether a GPU's host has to wait.
    waits: Callable = lambda **_: False
    # Whether it only moves numbers, so that they have to come out bit for bit.
    exact: bool = True


CASES = {}


def case(*names, **fields):
    """Decorates `make`. Where operators share one, `draw.name` tells them apart."""

    def register(make):
        for name in names:
            assert name not in CASES, name
            CASES[name] = Case(name, make, **fields)
        return make

    return register


def offsets_of(lengths, dtype=None):
    return torch.constant_pad_nd(lengths.flatten().cumsum(0), (1, 0)).to(dtype or lengths.dtype)


def bags_of(values, lengths):
    return list(values[: int(lengths.sum())].split(lengths.flatten().tolist()))


def join(bags, like):
    """`torch.cat`, of any number."""
    return torch.cat([like[:0], *bags])


for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
