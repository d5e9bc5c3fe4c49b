"""What holds a lookup's rows for their keys until its backward."""

import dataclasses
import itertools

from torch import Tensor

from fbgemm_jit.embedding.store import Inputs


@dataclasses.dataclass(eq=False)
class Pin:
    """A lookup that may still be updated, and whose rows must therefore not be evicted."""

    inputs: Inputs
    # None if the backward has to find them again.
    rows: Tensor | None
    # When they were last stamped, if ever.
    tick: int | None
    upheavals: int
    # Puts pins in the same order in every run.
    number: int = dataclasses.field(default_factory=itertools.count().__next__)
