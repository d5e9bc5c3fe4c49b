"""The share of each pass that only one thread can do, which bounds what more cores would gain."""

import ctypes
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

from benchmarks.contenders import Ours
from benchmarks.limits import LOPSIDED
from benchmarks.shapes import MAIN, Shape, make_batches

SHAPES = *MAIN[:4], *LOPSIDED, dataclasses.replace(LOPSIDED[0], name="even, bags of 200", bag=200)
_Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, _Body, ctypes.c_void_p)


def run(shapes: Sequence[Shape] = SHAPES, team_size: int = 64) -> None:
    """One thread stands in for the team, and times all that the kernels hand to it."""
    shared = 0.0

    def run_alone(begin: int, end: int, _: int, body: Callable[..., None], job: int) -> int:
        nonlocal shared
        start = time.perf_counter()
        body(begin, end, job)
        shared += time.perf_counter() - start
        return 0

    def cell(calls: Sequence[Callable[[], object]]) -> str:
        nonlocal shared
        serial, shares = [], []
        for call in calls:
            shared, start = 0.0, time.perf_counter()
            call()
            whole = time.perf_counter() - start
            serial.append(whole - shared)
            shares.append(1 - shared / whole)
        return f"{1e6 * statistics.median(serial):.0f} | {statistics.median(shares):.1%}"

    parallel_for = _ParallelFor(run_alone)
    team = team_size, ctypes.cast(parallel_for, ctypes.c_void_p).value, 0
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
