"""What a delta holds, and which served modules it fits.

A *position* is three numbers: the trainer's, how many deltas it has given, and a random *mark* for
its rows as they were at one moment. A served module has the position of its rows. A delta has the
position that it leads to, and `follows` lists the marks that it starts from. Only the marks decide;
the other two numbers word a refusal.
"""

import secrets
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Plan
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

_AFRESH = "quantize the trainer again, and serve that"


def new_mark() -> int:
    """Draws a random mark, which is never 0. It leaves the generators that users seed alone."""
    return secrets.randbits(63) | 1


def vector(numbers: Sequence[int]) -> Tensor:
    """Makes an int64 vector on the CPU."""
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def check_follows(delta: Mapping[str, Tensor], position: Tensor) -> None:
    """Refuses a delta that does not start from a served module's position."""
    if not isinstance(delta, Mapping):
        raise InputError(f"a delta is the dict that take_delta() gives, not {type(delta).__name__}")
    ends, follows = (integers(delta, name).tolist() for name in ("position", "follows"))
    if len(ends) != 3:
        raise InputError(f"the delta's position has {len(ends)} numbers, not 3")
    (trainer, number, _), (own_trainer, own_number, mark) = ends, position.tolist()
    if not mark:
        raise InputError(
            "these tables follow no trainer: they were not made by quantize(..., deltas=True), or "
            f"their rows have been written or loaded since; {_AFRESH}"
        )
    if mark in follows:
        return
    if trainer != own_trainer:
        raise InputError(f"the delta is from another model than these tables are; {_AFRESH}")
    found = f"this is delta {number}, but the tables are up to delta {own_number}"
    if number > own_number + 1:
        raise InputError(f"{found}, so delta {own_number + 1} is missing; apply it first")
    copied = "from a copy or a checkpoint of their trainer that has gone another way"
    if number <= own_number:
        raise InputError(f"{found}, so it is repeated, or {copied}")
    raise InputError(f"the delta is {copied}; {_AFRESH}")


def check_names(delta: Mapping[str, Tensor], plan: Plan) -> None:
    """Refuses a delta that lacks an entry for one of the plan's tables, or has others."""
    names = {"position", "follows"}
    for t, table in enumerate(plan.tables):
        names |= {f"ids_{t}", f"rows_{t}", *[f"evicted_{t}"] * bool(table.keys)}
    if names != delta.keys():
        raise InputError(
            f"the delta lacks {sorted(names - delta.keys())!r:.200}, and has "
            f"{[name for name in delta if name not in names]!r:.200} besides"
        )


def integers(delta: Mapping[str, Tensor], name: str) -> Tensor:
    """Gives an entry of a delta, which must be a vector of int64."""
    found = delta.get(name)
    if not isinstance(found, Tensor) or (found.dtype, found.ndim) != (torch.int64, 1):
        raise InputError(f"the delta's {name} must be a vector of torch.int64")
    checked_address(found, f"the delta's {name}")
    return found
