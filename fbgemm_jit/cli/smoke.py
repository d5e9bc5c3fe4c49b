"""A short trial of a device: each check compares its results with torch's own on the CPU."""

import functools
import time
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import fbgemm_jit as fj
from fbgemm_jit.runtime.backends import backend_of

# One width and one rule, so that the checks share their kernels.
_DIM, _RATE, _EPS = 128, 0.1, 1e-3
_ROWS, _TABLES, _BAGS = 500, 2, 64


class WrongResult(Exception):
    """A trial's result differs from torch's."""


def checks(device: torch.device) -> dict[str, Callable[[], str]]:
    """Gives the trial's checks by name."""
    return {
        "train": functools.partial(train, device, "device"),
        "serve": functools.partial(serve, device),
        "ops": functools.partial(operators, device),
        "speed": functools.partial(speed, device),
        "host": functools.partial(train, device, "host"),
    }


def train(device: torch.device, placement: Literal["device", "host"]) -> str:
    """Checks three training steps against torch's."""
    tables, random = _tables(device, _TABLES, _ROWS, placement), torch.Generator().manual_seed(0)
    rows = _values(tables).requires_grad_()
    squares = torch.zeros(len(rows), 1, dtype=torch.float64)
    for _ in range(3):
        ids, offsets = _batch(random)
        output, expected = tables(ids.to(device), offsets.to(device)), _pool(rows, ids, offsets)
        _compare("the pooled rows", output, expected)
        gradient = torch.randn(output.shape, generator=random)
        output.backward(gradient.to(device))
        (summed,) = torch.autograd.grad(expected, rows, gradient.double())
        squares += summed.square().mean(1, keepdim=True)
        rows.data -= _RATE * summed / (squares.sqrt() + _EPS)
    tables.synchronize()
    _compare("the trained rows", _values(tables), rows)
    where = "the device" if placement == "device" else "the host's memory"
    return f"three steps of rowwise Adagrad are right, with the rows in {where}"


def serve(device: torch.device) -> str:
    """Checks int8 rows and their lookup."""
    tables = _tables(device, _TABLES, _ROWS)
    served, (ids, offsets) = fj.quantize(tables, "int8"), _batch(torch.Generator().manual_seed(0))
    exact, rows = _values(tables), _values(served)
    _compare("the quantized rows", rows, exact, float(exact.max() - exact.min()) / 255)
    output = served(ids.to(device), offsets.to(device))
    served.synchronize()
    _compare("the served rows", output, _pool(rows, ids, offsets))
    return "int8 rows and their lookup are right"


def operators(device: torch.device) -> str:
    """Checks three operators against torch's."""
    random = torch.Generator().manual_seed(0)
    lengths = torch.randint(6, (3, 400), generator=random)
    values = torch.randn(int(lengths.sum()), generator=random)
    offsets = fj.ops.asynchronous_complete_cumsum(lengths.flatten().to(device))
    _compare("the offsets", offsets, _offsets(lengths.flatten()), 0)

    order = torch.tensor([2, 0, 1], dtype=torch.int32)
    permuted = fj.ops.permute_2D_sparse_data(*(t.to(device) for t in (order, lengths, values)))
    features = values.split(lengths.sum(1).tolist())
    _compare("the permuted values", permuted[1], torch.cat([features[i] for i in order]), 0)

    padded = fj.ops.jagged_to_padded_dense(values[:, None].to(device), [offsets], [5])
    expected = torch.zeros(lengths.numel(), 5)
    expected[torch.arange(5) < lengths.view(-1, 1)] = values
    _compare("the padded values", padded, expected[..., None], 0)
    fj.ops.synchronize(device)
    return "a running sum, a permutation and a padding are right"


def speed(device: torch.device, rows: int = 500_000, batch: int = 16384) -> str:
    """Measures a lookup's and an update's bytes per second, beside those of a plain copy.

    It counts the ids, the output, and each id's row: once forward, and twice backward.
    """
    count, bag, backend = 4, 20, backend_of(torch.empty(0, device=device))
    rows = int(min(rows, backend.free_bytes(device) / 4 / (count * _DIM * 4)))
    tables = _tables(device, count, rows)
    ids = torch.randint(rows, (count * batch * bag,), device=device)
    offsets = torch.arange(0, len(ids) + 1, bag, device=device)
    output, copy = tables(ids, offsets), torch.empty_like(tables.weights)
    gradient = torch.randn_like(output)

    def rate(work: Callable[[], object], size: int, repeats: int = 10) -> float:
        work()
        tables.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        tables.synchronize()
        return size * repeats / (time.perf_counter() - start) / 1e9

    fixed, moved = ids.nbytes + output.nbytes, len(ids) * _DIM * 4
    limit = rate(lambda: copy.copy_(tables.weights), 2 * copy.nbytes)
    forward = rate(torch.no_grad()(lambda: tables(ids, offsets)), fixed + moved)
    backward = rate(lambda: output.backward(gradient, retain_graph=True), fixed + 2 * moved)
    return (
        f"copy {limit:.0f} GB/s, forward {forward:.0f} ({forward / limit:.0%}), "
        f"backward {backward:.0f} ({backward / limit:.0%})"
    )


def _tables(
    device: torch.device, count: int, rows: int, placement: Literal["device", "host"] = "device"
) -> fj.TableBatchedEmbedding:
    specs = [fj.Table(rows, _DIM, placement=placement)] * count
    rule = fj.optim.RowwiseAdagrad(lr=_RATE, eps=_EPS)
    return fj.TableBatchedEmbedding(specs, rule, seed=0, device=device)


def _values(tables: fj.TableBatchedEmbedding | fj.QuantizedTableBatchedEmbedding) -> Tensor:
    return torch.cat([tables.table_values(i).cpu() for i in range(_TABLES)]).double()


def _batch(random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Makes a random batch with empty bags, and one row that takes a third of the ids."""
    offsets = _offsets(torch.randint(12, (_TABLES * _BAGS,), generator=random))
    ids = torch.randint(_ROWS, (int(offsets[-1]),), generator=random)
    ids[::3] = 7
    return ids, offsets


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _pool(rows: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    first_rows = (torch.arange(_TABLES) * _ROWS).repeat_interleave(offsets[::_BAGS].diff())
    return torch.cat(
        embedding_bag(ids + first_rows, rows, offsets[:-1], mode="sum").split(_BAGS), 1
    )


def _compare(what: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> None:
    if actual.shape != expected.shape:
        raise WrongResult(f"{what} have the shape {[*actual.shape]}, not {[*expected.shape]}")
    error = float((actual.detach().cpu() - expected.detach()).abs().max())
    if not error <= tolerance:
        raise WrongResult(f"{what} are off by {error:.3g} from the CPU's")
