"""What it costs to keep tables in a file, in host memory, or behind a cache."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.contenders import Ours
from benchmarks.shapes import SKEWED, Batch, Shape, make_batches
from benchmarks.timing import Calls, race, speedup

HUGE = Shape("64 GiB", 2**28, (64,), 2048, 20)
ZIPF = dataclasses.replace(SKEWED, dims=(32,) * 4)
GPU_SHAPE = dataclasses.replace(SKEWED, rows=250_000, batch=4096)
SHARES = 0.01, 0.05, 0.2
BUFFER_BYTES = 8 << 30


def run_files(shapes: Sequence[Shape], huge: Shape = HUGE) -> None:
    print("| Shape | Pass | Buffer | In a file, ms | Times the time in ordinary pages |")
    print("|---|---|---|--:|--:|")
    # Filling the files takes longer than measuring them, so shapes share them where they can.
    for _, alike in itertools.groupby(shapes, lambda shape: (shape.rows, shape.dims, shape.dtype)):
        with _folder() as folder:
            _resident([*alike], Path(folder))
    with _folder() as folder:
        _cold(huge, Path(folder))


def run_cache(shape: Shape = ZIPF, warm_up: int = 100) -> None:
    """On the CPU a cache saves nothing, so its time is what the policy costs."""
    print("| Cached rows | Policy | Hit rate | Step, ms | Times the time with no cache |")
    print("|--:|---|--:|--:|--:|")
    batches, plain = make_batches(shape, 2 * warm_up), Ours(shape, "adagrad")
    for share, policy in itertools.product(SHARES, ("lru", "lfu")):
        cached = _cached(shape, "cpu", share, policy)
        hit_rate = _hit_rate(cached, batches)
        seconds = race(
            {"cached": _steps(cached, shape, batches), "plain": _steps(plain, shape, batches)}
        )
        print(f"| {share:.0%} | {policy} | {hit_rate:.1%} | {_cells(seconds, 'cached', 'plain')} |")


def run_on_gpu(
    shapes: Sequence[Shape] = (GPU_SHAPE,), device: str = "cuda", warm_up: int = 16
) -> None:
    print("| Shape | Placement | Hit rate | Step, ms | Times the device's |\n|---|---|--:|--:|--:|")
    for shape in shapes:
        batches = make_batches(shape, 2 * warm_up, device)
        sides = {
            "device": Ours(shape, "adagrad", device, seed=1),
            "host": Ours(shape, "adagrad", device, lambda _: {"placement": "host"}, seed=1),
            **{f"cached, 5%, {p}": _cached(shape, device, 0.05, p) for p in ("lru", "lfu")},
        }
        _check_same_step(shape, list(sides.values()), batches[0])
        rates = {n: f"{_hit_rate(side, batches):.1%}" for n, side in sides.items() if "cached" in n}
        calls = {name: _steps(side, shape, batches) for name, side in sides.items()}
        seconds = race(calls, wait=getattr(torch, device).synchronize)
        for name in sides:
            cells = _cells(seconds, name, "device")
            print(f"| {shape.name} | {name} | {rates.get(name, '')} | {cells} |", flush=True)


def _resident(shapes: Sequence[Shape], folder: Path) -> None:
    """Measures shapes that have the same tables, and differ in their batches."""

    def report(shape: Shape, name: str, buffer_bytes: int, cells: str) -> None:
        print(f"| {shape.name} | {name} | {buffer_bytes >> 30} GiB | {cells} |", flush=True)

    memory = _in_ordinary_pages(Ours(shapes[0], "adagrad", seed=1))
    batches = {shape: make_batches(shape, 8) for shape in shapes}
    sides = {"file": _in_files(shapes[0], folder), "memory": memory}
    for shape in shapes:
        for batch in batches[shape]:
            _check_same_step(shape, [*sides.values()], batch)
    sides["file"].module.flush()
    for shape in shapes:
        with torch.no_grad():
            seconds = race({n: [*map(side.forward, batches[shape])] for n, side in sides.items()})
        report(shape, "forward", 0, _cells(seconds, "file", "memory"))
    sides["file"].module.close()

    for i, (shape, buffer_bytes) in enumerate(itertools.product(shapes, (BUFFER_BYTES, 0))):
        sides["file"] = _in_files(shape, folder, buffer_bytes)
        calls = {name: _steps(side, shape, batches[shape]) for name, side in sides.items()}
        if not i:  # from then on, the two sides have taken different steps
            _check_same_step(shape, [*sides.values()], batches[shape][0])
        for step in calls["file"]:
            step()
        if buffer_bytes:
            cells = _cells(seconds := race(calls), "file", "memory")
        else:
            mean = _mean_seconds(calls["file"])
            cells = f"{1e3 * mean:.3f} | {mean / statistics.median(seconds['memory']):.2f}"
        report(shape, "step", buffer_bytes, cells)
        report(shape, "flush", buffer_bytes, f"{1e3 * _seconds(sides['file'].module.flush):.0f} |")
        sides["file"].module.close()


def _mean_seconds(calls: Calls) -> float:
    """Times calls with no pause. In a race the disk would catch up in the other side's turns."""
    times: list[float] = []
    while not times or sum(times) < 2 * timing.ROUNDS * timing.BURST_SECONDS:
        times += map(_seconds, calls)
    return statistics.mean(times)


def _cold(shape: Shape, folder: Path) -> None:
    def time_of(side: Ours, trains: bool, prefetches: bool = False) -> float:
        def run(batch: Batch, call: Callable[[], object]) -> None:
            if prefetches:
                side.module.prefetch(batch.indices, batch.offsets)
            call()

        calls = _steps(side, shape, batches) if trains else [*map(side.forward, batches)]
        with torch.set_grad_enabled(trains):
            pairs = zip(batches, calls, strict=True)
            return statistics.median(_seconds(functools.partial(run, *pair)) for pair in pairs)

    def from_disk(trains: bool, prefetches: bool) -> float:
        gc.collect()  # pages stay for as long as a module maps them
        for path in folder.iterdir():
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        side = _in_files(shape, folder)
        with contextlib.closing(side.module):
            return time_of(side, trains, prefetches)

    def report(rows: str, measure: Callable[[bool], float]) -> None:
        print(f"| {rows} | {1e3 * measure(False):.1f} | {1e3 * measure(True):.1f} |", flush=True)

    batches, start = make_batches(shape, 3), time.perf_counter()
    side = _in_files(shape, folder)
    opening = time.perf_counter() - start
    print(f"\n| Rows of {shape.name} | Lookup, ms | Step, ms |\n|---|--:|--:|")
    for rows in ("never used", "resident"):
        report(rows, functools.partial(time_of, side))
    side.module.close()
    del side
    for prefetches in (False, True) if hasattr(os, "posix_fadvise") else ():  # not on macOS
        rows = "on disk" + ", with prefetch" * prefetches
        report(rows, functools.partial(from_disk, prefetches=prefetches))
    size = sum(path.stat().st_blocks * 512 for path in folder.iterdir())
    ids = sum(len(batch.indices) for batch in batches)
    print(f"\nMade in {opening:.2f} s. After {ids} ids it has {size / 2**20:.0f} MiB of the disk.")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _folder() -> tempfile.TemporaryDirectory[str]:
    """Not the system's, which may be in memory."""
    return tempfile.TemporaryDirectory(dir=".")


def _in_files(shape: Shape, folder: Path, buffer_bytes: int = 0) -> Ours:
    options = {"seed": 1, "file_buffer_bytes": buffer_bytes}
    return Ours(shape, "adagrad", "cpu", lambda table: {"path": folder / str(table)}, **options)


def _cached(shape: Shape, device: str, share: float, policy: str) -> Ours:
    rows = max(int(share * shape.rows * len(shape.dims)), 1)
    options = {"cache_rows": rows, "cache_policy": policy, "seed": 1}
    return Ours(shape, "adagrad", device, lambda _: {"placement": "cached"}, **options)


def _in_ordinary_pages(side: Ours) -> Ours:
    for name, tensor in side.module.named_buffers():
        if tensor.nbytes > mmap.PAGESIZE:
            pages = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
            pages.madvise(getattr(mmap, "MADV_NOHUGEPAGE", mmap.MADV_NORMAL))
            copy = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
            setattr(side.module, name, copy)
    return side


def _hit_rate(side: Ours, batches: Sequence[Batch]) -> float:
    """Over the second half of the batches."""
    for i, batch in enumerate(batches):
        if i == len(batches) // 2:
            side.module.cache_statistics(reset=True)
        with torch.no_grad():
            side.forward(batch)()
    return side.module.cache_statistics()["hit_rate"]


def _steps(side: Ours, shape: Shape, batches: Sequence[Batch]) -> Calls:
    grad = torch.linspace(-1, 1, sum(shape.dims), device=batches[0].indices.device)
    grad = grad.repeat(shape.batch, 1)
    return [side.step(batch, grad) for batch in batches]


def _check_same_step(shape: Shape, sides: Sequence[Ours], batch: Batch) -> None:
    for side in sides:
        _steps(side, shape, [batch])[0]()
    for side in sides[1:]:
        torch.testing.assert_close(side.output(batch), sides[0].output(batch), rtol=0, atol=0)


def _cells(seconds: dict[str, list[float]], name: str, base: str) -> str:
    ratio = speedup(seconds[base], seconds[name])
    return f"{1e3 * statistics.median(seconds[name]):.3f} | {ratio:.2f}"
