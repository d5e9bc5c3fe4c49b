"""Random sizes and ids for `generate_requests`. All come from torch's generator."""

import itertools
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_jit.compat.requests.batches import get_device
from fbgemm_jit.errors import InputError

# From the bags' lengths, as [iterations, bags], and a table's rows to all the bags' ids.
_Draw = Callable[[Tensor, int], Tensor]
_LARGEST_RANK = 2.0**62
_LEAST_CANDIDATES = 20


def offsets_of(lengths: Tensor) -> Tensor:
    """Gives 0, and then the running sums of `lengths`."""
    return pad(lengths.flatten().cumsum(0), (1, 0))


def generate_int_data_from_stats(mu: int, sigma: int, size: int, distribution: str) -> Tensor:
    """Draws integers from a normal or a uniform distribution.

    For "uniform", `mu` and `sigma` are the least and the greatest value.
    """
    if distribution == "uniform":
        if sigma < mu:
            raise InputError(f"a uniform distribution cannot run from {mu} to {sigma}")
        return torch.randint(mu, sigma + 1, (size,))
    return torch.normal(mu, sigma, (size,), dtype=torch.float64).long()


def generate_pooling_factors_from_stats(
    iters: int, Bs: list[int], L: int, sigma_L: int, length_dist: str
) -> tuple[int, Tensor]:
    """Draws the lengths of bags, and gives the longest and the offsets of all iterations.

    Every iteration has the same lengths.
    """
    lengths = generate_int_data_from_stats(L, sigma_L, sum(Bs), length_dist).clamp(min=0)
    return int(lengths.max()), offsets_of(lengths.repeat(iters))


def generate_batch_sizes_from_stats(
    B: int, T: int, sigma_B: int, vbe_num_ranks: int, batch_size_dist: str
) -> tuple[list[int], list[list[int]]]:
    """Draws each feature's batch size, and gives it in all and by rank."""
    sizes = generate_int_data_from_stats(B, sigma_B, T * vbe_num_ranks, batch_size_dist)
    by_rank = sizes.abs().clamp(min=1).view(T, vbe_num_ranks)
    return by_rank.sum(1).tolist(), by_rank.tolist()


def _draw_tables(
    draw: _Draw,
    iters: int,
    Bs: list[int],
    L: int,
    E: int,
    Es: list[int] | None,
    offsets: Tensor | None,
) -> Tensor:
    """Gives a vector if there are offsets, and else a row for each iteration."""
    shape = iters, sum(Bs)
    lengths = torch.tensor(L).expand(shape) if offsets is None else offsets.diff().view(shape)
    if not Es or len(set(Es)) == 1:
        ids = draw(lengths, Es[0] if Es else E)
    elif len(Es) == len(Bs):
        tables = [
            draw(each, rows).split(each.sum(1).tolist())
            for each, rows in zip(lengths.split(Bs, 1), Es, strict=True)
        ]
        ids = torch.cat([*itertools.chain(*zip(*tables, strict=True))])
    else:
        raise AssertionError(f"Es has {len(Es)} entries, but there are {len(Bs)} tables")
    return ids.view(iters, sum(Bs) * L) if offsets is None else ids


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if lengths.numel() else 0


def _uniform(lengths: Tensor, rows: int, device: torch.device | str = "cpu") -> Tensor:
    """Draws uniform ids, sorted within each bag.

    As in FBGEMM, a short bag gets the lowest ids of a full one.
    """
    width = _longest(lengths)
    ids = torch.randint(rows, (*lengths.shape, width), dtype=torch.int32, device=device).sort()[0]
    if (lengths == width).all():
        return ids.flatten()
    return ids[torch.arange(width) < lengths[..., None]]


def _zipf_ranks(alpha: float, count: int) -> Tensor:
    """Draws k = 1, 2, ... in proportion to k^-alpha, by rejection from a floored Pareto law."""
    power, found = alpha - 1, [torch.empty(0, dtype=torch.int64)]
    while count:
        tails = torch.empty(min(count, 1 << 20), dtype=torch.float64)
        ranks = tails.uniform_(_LARGEST_RANK**-power, 1).pow(-1 / power).floor()
        # The floor's odds of each rank, over the wanted ones. They are least at rank 1.
        excess = ranks * -torch.expm1(-power * torch.log1p(1 / ranks))
        kept = torch.rand_like(ranks) * excess <= -math.expm1(-power * math.log(2))
        found.append(ranks[kept].long())
        count -= len(found[-1])
    return torch.cat(found)


def generate_indices_uniform(
    iters: int,
    Bs: list[int],
    L: int,
    E: int,
    use_variable_L: bool,
    L_offsets: Tensor,
    device: torch.device | None = None,
    Es: list[int] | None = None,
) -> Tensor:
    """Draws ids from a uniform distribution."""
    target = get_device() if device is None else device

    def draw(lengths: Tensor, rows: int) -> Tensor:
        return _uniform(lengths, rows, "cpu" if use_variable_L else target)

    offsets = L_offsets.cpu() if use_variable_L else None
    return _draw_tables(draw, iters, Bs, L, E, Es, offsets).to(target)


def generate_indices_zipf(
    iters: int,
    Bs: list[int],
    L: int,
    E: int,
    alpha: float,
    zipf_oversample_ratio: int,
    use_variable_L: bool,
    L_offsets: Tensor,
    deterministic_output: bool,
    device: torch.device | None = None,
    Es: list[int] | None = None,
) -> Tensor:
    """Draws ids from a Zipf distribution.

    A bag's ids are distinct. `deterministic_output` fixes which rows are the popular ones.
    """
    if E < L:
        raise AssertionError(f"a table of {E} rows cannot fill a bag with {L} distinct ids")
    if not alpha > 1:
        raise InputError(f"alpha must be above 1, not {alpha}")

    def draw(lengths: Tensor, rows: int) -> Tensor:
        shape = lengths.numel(), max(zipf_oversample_ratio * _longest(lengths), _LEAST_CANDIDATES)
        candidates = (_zipf_ranks(alpha, math.prod(shape)).view(shape) - 1) % rows
        try:
            ranks = torch.ops.fbgemm_jit.bottom_k_per_row(candidates, offsets_of(lengths), True)
        except InputError:
            message = "alpha=%s gives too few distinct ids of %s; drawing uniform ones instead"
            logging.getLogger(__name__).warning(message, alpha, rows)
            return _uniform(lengths, rows)
        generator = torch.Generator().manual_seed(0) if deterministic_output else None
        return torch.randperm(rows, generator=generator, dtype=torch.int32)[ranks.flatten()]

    ids = _draw_tables(draw, iters, Bs, L, E, Es, L_offsets.cpu() if use_variable_L else None)
    return ids.to(get_device() if device is None else device)


def update_indices_with_random_reuse(
    iters: int,
    Bs: list[int],
    L: int,
    reuse: float,
    indices: Tensor,
    device: torch.device | None = None,
) -> Tensor:
    """In each table, copies that share of the ids from the iteration before."""
    device = indices.device if device is None else device
    tables = indices.split([batch * L for batch in Bs], 1)
    for step, table in itertools.product(range(1, iters), tables):
        count = table.shape[1]
        places = torch.randperm(count, device=device)[: int(count * reuse)]
        table[step, places] = table[step - 1, places]
    return indices


def update_indices_with_random_pruning(
    iters: int, B: int, T: int, L: int, indices: Tensor
) -> Tensor:
    """Sets up to B / 2 ids of each table and iteration to -1."""
    if not indices.numel():
        return indices
    return indices.scatter_(2, torch.randint(B * L, (iters, T, B // 2), device=indices.device), -1)
