"""What keys cost, beside a fixed table that is given the same rows as dense ids."""

import dataclasses
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fbgemm_jit as fj
from benchmarks.contenders import LEARNING_RATE
from benchmarks.shapes import Shape, make_batches
from benchmarks.timing import race, speedup

SHAPES = (
    Shape("uniform", 10_000_000, (64,), 8192, 20),
    Shape("Zipf", 10_000_000, (64,), 8192, 20, zipf=1.15),
    Shape("uniform, one id a bag", 10_000_000, (64,), 65536, 1),
)
_SPREAD = 0x9E3779B97F4A7C15 - 2**64


def as_keys(ids: Tensor) -> Tensor:
    """Spreads distinct ids over all of int64."""
    keys = ids * _SPREAD
    return (keys ^ (keys >> 29 & 2**35 - 1)) * _SPREAD


def run(shapes: Sequence[Shape], threads: Sequence[int]) -> None:
    """After each time, the columns are multiples of it."""
    print(
        "| Ids | Threads | Fixed lookup, ms | Keyed | With `max_rows` | Fixed step, ms | Keyed "
        "| With `max_rows` | Every key new | Every key evicts |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for shape in shapes:
        fixed = _module(fj.Table(shape.rows, shape.dims[0]))
        keyed, bounded = (filled(shape, most) for most in (None, shape.rows))
        sides: list[Any] = [(fixed, torch.clone), (keyed, as_keys), (bounded, as_keys)]
        lookups, steps = zip(*(_calls(shape, *side) for side in sides), strict=True)
        known = {}
        for count in threads:
            torch.set_num_threads(count)
            known[count] = f"{_compare(lookups)} | {_compare(steps)}"
        fixed_steps = steps[0]
        del keyed, sides, lookups, steps
        for count in threads:
            torch.set_num_threads(count)
            growing = filled(shape, None, shape.rows // 2)
            new = [_with_new_keys(shape, each, fixed_steps) for each in (growing, bounded)]
            print(f"| {shape.name} | {count} | {known[count]} | {new[0]} | {new[1]} |", flush=True)
            del growing


def run_sizes(shape: Shape = SHAPES[0]) -> None:
    """How memory and a step's time grow with the table, and what a pattern in the keys costs."""
    print("| Keys | Bytes a key | With `max_rows` | Fixed step, ms | Keyed | Multiples of 2⁴⁰ |")
    print("|--:|--:|--:|--:|--:|--:|")
    for rows in (shape.rows // 10, shape.rows // 3, shape.rows):
        sized = dataclasses.replace(shape, rows=rows)
        extra = " | ".join(f"{_bytes_per_key(sized, most):.1f}" for most in (None, rows))
        sides: list[Any] = [(_module(fj.Table(rows, shape.dims[0])), torch.clone)]
        sides += [(filled(sized, None, form=f), f) for f in (as_keys, lambda ids: ids << 40)]
        print(f"| {rows:,} | {extra} | {_compare([_calls(sized, *s)[1] for s in sides])} |")


def _module(table: fj.Table | fj.KeyedTable) -> fj.TableBatchedEmbedding:
    return fj.TableBatchedEmbedding([table], fj.optim.RowwiseAdagrad(LEARNING_RATE))


@torch.no_grad()
def filled(
    shape: Shape, max_rows: int | None, rows: int = 0, form: Callable[[Tensor], Tensor] = as_keys
) -> fj.TableBatchedEmbedding:
    """Each key gets the row that its id has in a fixed table."""
    tables = _module(fj.KeyedTable(shape.dims[0], max_rows=max_rows))
    for first in range(0, rows or shape.rows, size := max(shape.rows // 200, 1)):
        ids = torch.arange(first, min(first + size, rows or shape.rows))
        tables(form(ids), torch.tensor([0, len(ids)]))
    return tables


def _calls(shape: Shape, tables: Any, form: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    """Gives training lookups, and steps."""
    grad = torch.randn(shape.batch, shape.dims[0])
    lookups = [functools.partial(tables, form(b.indices), b.offsets) for b in _batches(shape)]
    steps = [functools.partial(_step, lookup, grad) for lookup in lookups]
    return [*map(torch.no_grad(), lookups)], steps


@functools.lru_cache(1)
def _batches(shape: Shape) -> list[Any]:
    return make_batches(shape, 24)


def _step(lookup: Callable[[], Tensor], grad: Tensor) -> None:
    lookup().backward(grad)


def _compare(sides: Sequence[Any]) -> str:
    fixed, *others = race({str(i): calls for i, calls in enumerate(sides)}).values()
    ratios = (f"{speedup(fixed, other):.2f}" for other in others)
    return " | ".join([f"{1e3 * statistics.median(fixed):.3g}", *ratios])


_eras = itertools.count(1)


def _with_new_keys(shape: Shape, tables: Any, fixed_steps: Sequence[Callable[[], None]]) -> str:
    """Compares total times, in which growth counts, until half the table's keys have come."""
    grad, seconds = torch.randn(shape.batch, shape.dims[0]), [0.0, 0.0]
    enough = tables.table_statistics(0)["admissions"] + shape.rows // 2
    pairs: Iterator[Any] = itertools.cycle(zip(_batches(shape), fixed_steps, strict=True))
    while tables.table_statistics(0)["admissions"] < enough:
        batch, fixed_step = next(pairs)
        keys = as_keys(batch.indices + next(_eras) * shape.rows)
        step = functools.partial(_step, functools.partial(tables, keys, batch.offsets), grad)
        for side, call in enumerate((fixed_step, step)):
            start = time.perf_counter()
            call()
            seconds[side] += time.perf_counter() - start
    return f"{seconds[1] / seconds[0]:.2f}"


def _bytes_per_key(shape: Shape, max_rows: int | None) -> float:
    """The memory that the process gains, less that of the rows and their states."""

    def resident() -> int:
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    filled(shape, max_rows)  # after which the allocator has its scratch
    before, tables = resident(), filled(shape, max_rows)
    return (resident() - before) / tables.table_statistics(0)["size"] - 4 * (shape.dims[0] + 1)
