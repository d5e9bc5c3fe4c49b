"""The share of each pass that only one thread can do, which bounds what more cores would gain."""

import ctypes
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

from benchmarks import native
from benchmarks.contenders import Ours
from benchmarks.limits import LOPSIDED
from benchmarks.shapes import MAIN, Shape, make_batches

SHAPES = *MAIN[:4], *LOPSIDED, dataclasses.replace(LOPSIDED[0], name="even, bags of 200", bag=200)


def run(shapes: Sequence[Shape] = SHAPES, team_size: int = 64) -> None:
    """One thread stands in for the team, and times all that the kernels hand to it."""
    stand_in = native.load("serial")
    stand_in.seconds_so_far.restype = ctypes.c_double

    def cell(calls: Sequence[Callable[[], object]]) -> str:
        serial, shares = [], []
        for call in calls:
            before, start = stand_in.seconds_so_far(), time.perf_counter()
            call()
            whole = time.perf_counter() - start
            serial.append(whole - (stand_in.seconds_so_far() - before))
            shares.append(serial[-1] / whole)
        return f"{1e6 * statistics.median(serial):.0f} | {statistics.median(shares):.1%}"

    team = team_size, ctypes.cast(stand_in.run_alone, ctypes.c_void_p).value, 0
    print("| Shape | Forward: serial µs | share | Backward: serial µs | share |")
    print("|---|--:|--:|--:|--:|")
    with (
        mock.patch("fbgemm_jit.embedding.passes.thread_team", lambda: team),
        mock.patch("fbgemm_jit.embedding.shortcut.thread_team", lambda: team),
    ):
        for shape in shapes:
            ours, grad = Ours(shape, "adagrad"), shape.gradient()
            forwards = [ours.forward(batch) for batch in make_batches(shape, 4)]
            backwards = [functools.partial(f().backward, grad, retain_graph=True) for f in forwards]
            print(f"| {shape.name} | {cell(4 * forwards)} | {cell(4 * backwards)} |", flush=True)
