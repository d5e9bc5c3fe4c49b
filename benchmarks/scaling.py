"""How a fused step's time and extra memory grow with the batch, and with the tables."""

import dataclasses
import multiprocessing
import os
import re
import statistics
from pathlib import Path

from benchmarks.contenders import Ours
from benchmarks.shapes import LARGE, Shape, make_batches
from benchmarks.timing import race, speedup

_SHAPES = (
    LARGE,
    dataclasses.replace(LARGE, name="ten times the batch", batch=10 * LARGE.batch),
    dataclasses.replace(LARGE, name="a tenth of the rows", rows=LARGE.rows // 10),
)


def run() -> None:
    memory = [_in_new_process(shape) for shape in _SHAPES]
    steps = {}
    for shape in _SHAPES:
        ours, grad = Ours(shape, "adagrad"), shape.gradient()
        steps[shape.name] = [ours.step(batch, grad) for batch in make_batches(shape, 4)]
    seconds = race(steps)
    print("| Rowwise Adagrad step | ms | Times the first | Extra memory, MiB |\n|---|--:|--:|--:|")
    for (name, times), extra in zip(seconds.items(), memory, strict=True):
        growth = speedup(seconds[LARGE.name], times)
        print(f"| {name} | {1e3 * statistics.median(times):.1f} | {growth:.1f} | {extra} |")


def _in_new_process(shape: Shape) -> str:
    if not Path("/proc/self/clear_refs").exists():
        return "not measured: needs Linux"
    # Or glibc would serve the step from memory that it kept, and the peak would not show it.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        return f"{pool.apply(_extra_mebibytes, [shape]):.0f}"


def _extra_mebibytes(shape: Shape) -> float:
    """The peak of resident memory during a step, output included, above what it was before."""

    def kibibytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    grad = shape.gradient()
    step = Ours(shape, "adagrad").step(make_batches(shape, 1)[0], grad)
    step()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = kibibytes("VmRSS")
    step()
    return (kibibytes("VmHWM") - before) / 1024
