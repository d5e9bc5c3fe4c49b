"""Speed on a GPU, against its copy bandwidth and against `nn.EmbeddingBag` with torch's Adagrad."""

import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Sequence

import torch

from benchmarks import serving, startup
from benchmarks.contenders import EmbeddingBag, Ours, Trainer
from benchmarks.shapes import LARGE, SKEWED, Batch, Shape, make_batches
from benchmarks.throughput import check_agreement
from benchmarks.timing import race, speedup

SHAPES = tuple(dataclasses.replace(shape, batch=16384) for shape in (LARGE, SKEWED))


def run(shapes: Sequence[Shape] = SHAPES, device: str = "cuda") -> None:
    print(torch.cuda.get_device_name() if device == "cuda" else device, "torch", torch.__version__)
    print("| Shape | Copy, GB/s | Pass | ms | Of the copy | Counting each row once | x torch |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for shape in shapes:
        _measure(shape, device)
    with tempfile.TemporaryDirectory() as folder:
        print(f"\nFirst step, cold: {startup.seconds(startup.FIRST_STEP, folder, device):.1f} s")


def run_serving(shapes: Sequence[Shape] = SHAPES, device: str = "cuda") -> None:
    print("| Shape | Format | ms | Of the copy | x fp32 rows |\n|---|---|--:|--:|--:|")
    for shape in shapes:
        batches = make_batches(shape, 4, device)
        sides = {
            name: serving.Ours(shape, name, device) for name in ("fp32", "fp8", *serving.FORMATS)
        }
        source = sides["fp32"].module.weights
        calls = {name: [*map(side.forward, batches)] for name, side in sides.items()}
        calls["copy"] = [functools.partial(torch.empty_like(source).copy_, source)]
        seconds = race(calls, wait=getattr(torch, device).synchronize)
        bandwidth = 2 * source.nbytes / statistics.median(seconds["copy"])
        for name, side in sides.items():
            time, ids = statistics.median(seconds[name]), batches[0].indices
            row_bytes = side.module.table_weights(0).shape[1]
            moved = ids.nbytes + len(ids) * row_bytes + side.output(batches[0]).nbytes
            ratio = speedup(seconds[name], seconds["fp32"])
            cells = f"{1e3 * time:.3f} | {moved / time / bandwidth:.0%} | {ratio:.1f}"
            print(f"| {shape.name} | {name} | {cells} |", flush=True)


def _measure(shape: Shape, device: str) -> None:
    batches = make_batches(shape, 4, device)
    grad = torch.randn(shape.batch, sum(shape.dims), device=device)
    sides: dict[str, Trainer] = {
        "ours": Ours(shape, "sgd", device),
        "torch": EmbeddingBag(shape, "sgd", device),
    }
    check_agreement(shape, sides, batches[0], grad)
    sides.clear()

    ours, theirs = Ours(shape, "adagrad", device), EmbeddingBag(shape, "adagrad", device)
    theirs.copy_rows(ours)
    source = ours.module.weights
    copy = torch.empty_like(source)
    outputs = [ours.forward(batch)() for batch in batches]
    seconds = race(
        {
            "copy": [lambda: copy.copy_(source)],
            "forward": [torch.no_grad()(ours.forward(batch)) for batch in batches],
            "backward": [lambda out=out: out.backward(grad, retain_graph=True) for out in outputs],
            "step": [ours.step(batch, grad) for batch in batches],
            "torch": [theirs.step(batch, grad) for batch in batches],
        },
        wait=getattr(torch, device).synchronize,
    )
    ours.module.synchronize()

    median = {name: statistics.median(times) for name, times in seconds.items()}
    bandwidth = 2 * source.nbytes / median["copy"]
    start = f"| {shape.name} | {bandwidth / 1e9:.0f} |"
    fixed = batches[0].indices.nbytes + grad.nbytes
    row_bytes = _row_bytes(shape, batches[0])
    # The backward pass reads each row and writes it back.
    for name, trips in (("forward", 1), ("backward", 2)):
        shares = [(fixed + trips * rows) / median[name] / bandwidth for rows in row_bytes]
        print(f"{start} {name} | {1e3 * median[name]:.3f} | {shares[0]:.0%} | {shares[1]:.0%} | |")
    ratio = speedup(seconds["step"], seconds["torch"])
    print(f"{start} step | {1e3 * median['step']:.3f} | | | {ratio:.1f} |", flush=True)


def _row_bytes(shape: Shape, batch: Batch) -> tuple[int, int]:
    """Of the rows of all ids, and of the distinct rows."""
    tables = list(zip(batch.indices.tensor_split(batch.bounds[1:-1]), shape.dims, strict=True))
    every = sum(len(ids) * dim for ids, dim in tables)
    distinct = sum(len(ids.unique()) * dim for ids, dim in tables)
    return every * shape.dtype.itemsize, distinct * shape.dtype.itemsize
