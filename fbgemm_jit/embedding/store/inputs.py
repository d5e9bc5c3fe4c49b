"""What one call of any module passes to its kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """The arguments of the operators, in their order. What a module lacks is None or empty."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    # As batch_sizes.py describes them.
    batch_sizes: Sequence[int] | None
    # The text of the `Plan`.
    plan: str
    # Holds the tables' sizes, and leads to their store.
    handle: Tensor
    # The rows that are on the device.
    weights: Tensor
    # Whether the rule updates the rows. FBGEMM's rules scale those that are looked up only then.
    training: bool = False
    states: Sequence[Tensor] = ()
    # `max_gradient` and then the rule's own: one vector, or a scalar for each.
    hyperparameters: Sequence[Tensor] = ()
    step: Tensor | None = None
    # For fp8 tables it is their exponent's bits and bias, which then override the plan's bias.
    seed: Tensor | None = None
    remapping: Tensor | None = None
    # The rows in the host's memory, and then the per-element states there.
    host: Sequence[Tensor] = ()
    # The fields of `CacheTensors`.
    cache: Sequence[Tensor] = ()
    # The tensors of quantized tables that are keyed or in files, as served_keys.py lists them.
    files: Sequence[Tensor] = ()


NOT_PLACED = (), (), ()
# From a tuple of all fields, in half the time of the constructor. torch.compile cannot trace it.
make_inputs: Callable[[tuple[Any, ...]], Inputs] = functools.partial(tuple.__new__, Inputs)
# The fields, as an operator's schema spells them.
SCHEMA = (
    "Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, str plan, "
    "Tensor handle, Tensor weights, bool training, Tensor[] states, Tensor[] hyperparameters, "
    "Tensor? step, Tensor? seed, Tensor? remapping, Tensor[] host, Tensor[] cache, Tensor[] files"
)
