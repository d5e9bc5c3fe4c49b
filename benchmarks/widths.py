"""Whether any width is as fast as the powers of two around it predict for its cache lines."""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.contenders import Ours
from benchmarks.shapes import ODD_WIDTHS, Shape, make_batches, of_widths
from benchmarks.timing import race

_LINE = 64


def run(thread_counts: Sequence[int], shapes: Sequence[Shape] = ()) -> None:
    """Prints each shape's time for an id, as a multiple of the prediction."""
    shapes = shapes or [*(of_widths(w) for w in ODD_WIDTHS), of_widths(*ODD_WIDTHS)]
    dims = {dim for shape in shapes for dim in shape.dims}
    around = sorted({1 << (dim.bit_length() - side) for dim in dims for side in (0, 1)})
    powers = [shapes[0].with_width(dim) for dim in around if 4 * dim >= _LINE]
    sides = {s: (Ours(s, "adagrad"), make_batches(s, 8)) for s in (*powers, *shapes)}
    forwards = {s.name: ours.forwards(batches) for s, (ours, batches) in sides.items()}
    steps = {s.name: ours.steps(batches, s.gradient()) for s, (ours, batches) in sides.items()}
    print("| Shape | Lines | Threads | Forward, ns an id | x predicted | Step | x predicted |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for threads in thread_counts:
        torch.set_num_threads(threads)
        times = torch.no_grad()(race)(forwards), race(steps)
        for shape in (*powers, *shapes):
            lines = statistics.mean(map(_lines, shape.dims))
            cells = " | ".join(_cell(shape, powers, seconds) for seconds in times)
            print(f"| {shape.name} | {lines:.1f} | {threads} | {cells} |", flush=True)


def _lines(dim: int) -> float:
    """How many cache lines a row of float32 reaches into, on average."""
    return (4 * dim + _LINE - math.gcd(4 * dim, _LINE)) / _LINE


def _cell(shape: Shape, powers: Sequence[Shape], seconds: dict[str, list[float]]) -> str:
    def per_id(of: Shape) -> list[float]:
        return [time / (len(of.dims) * of.batch * of.bag) for time in seconds[of.name]]

    predict = functools.partial(
        np.interp, [*map(_lines, shape.dims)], [_lines(power.dims[0]) for power in powers]
    )
    rounds = zip(per_id(shape), *map(per_id, powers), strict=True)
    ratio = statistics.median(own / predict(known).mean() for own, *known in rounds)
    return f"{1e9 * statistics.median(per_id(shape)):.1f} | {ratio:.2f}"
