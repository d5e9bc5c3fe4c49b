"""Forward and training-step speed on the CPU, beside FBGEMM's wheels and `nn.EmbeddingBag`."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from benchmarks import newest
from benchmarks.contenders import Contender, DropIn, EmbeddingBag, Ours, Trainer, Wheel, has_wheel
from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.timing import Burst, Calls, race, speedup

PEERS = ("wheel", "newest wheel", "torch")
Passes = Iterator[tuple[str, dict[str, Calls | Burst]]]


def run(shapes: Sequence[Shape], thread_counts: Sequence[int], drop_in: bool = False) -> None:
    """With `drop_in`, "ours" is the module that has FBGEMM's interface."""
    compare(shapes, thread_counts, lambda shape: _passes(shape, drop_in))


def compare(
    shapes: Sequence[Shape],
    thread_counts: Sequence[int],
    passes: Callable[[Shape], Passes],
    peers: Sequence[str] = PEERS,
) -> None:
    if not has_wheel():
        print("fbgemm-gpu-cpu is not installed, so its column stays empty.")
    peers = [*peers, "fastest"]
    print("| Shape | Pass | Threads | Ours, ms |", *(f"x {peer} |" for peer in peers))
    print("|---|---|--:|--:|" + "--:|" * len(peers))

    def print_row(shape: str, name: str, threads: int, time: str, found: dict[str, float]) -> None:
        cells = [f"{found[peer]:.2f}" if peer in found else "" for peer in peers]
        print(f"| {shape} | {name} | {threads} | {time} | {' | '.join(cells)} |", flush=True)

    ratios: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for shape in shapes:
        for name, calls in passes(shape):
            for threads in thread_counts:
                torch.set_num_threads(threads)
                with torch.set_grad_enabled(not name.endswith("forward")):
                    seconds = race(calls)
                found = {p: speedup(seconds["ours"], seconds[p]) for p in peers if p in seconds}
                if found:
                    found["fastest"] = min(found.values())
                for peer, ratio in found.items():
                    ratios[name, threads][peer].append(ratio)
                milliseconds = f"{1e3 * statistics.median(seconds['ours']):.3f}"
                print_row(shape.name, name, threads, milliseconds, found)
            calls.clear()  # frees the tables before the next are made
    for (name, threads), all_found in ratios.items():
        means = {peer: statistics.geometric_mean(values) for peer, values in all_found.items()}
        print_row("**geometric mean**", name, threads, "", means)


def _passes(shape: Shape, drop_in: bool) -> Passes:
    batches, grad = make_batches(shape, 8), shape.gradient()
    suits_wheels = all(dim % 4 == 0 for dim in shape.dims)
    for optimizer, label in (("sgd", "SGD step"), ("adagrad", "rowwise Adagrad step")):
        sides: dict[str, Any] = {"ours": (DropIn if drop_in else Ours)(shape, optimizer)}
        if suits_wheels and has_wheel():
            sides["wheel"] = Wheel(shape, optimizer)
        if suits_wheels and newest.is_installed():
            sides["newest wheel"] = newest.Remote(Wheel, shape, optimizer)
        if optimizer == "sgd":  # torch has no rowwise Adagrad
            sides["torch"] = EmbeddingBag(shape, optimizer)
        check_agreement(shape, sides, batches[0], grad)
        if optimizer == "sgd":
            yield "forward", {name: side.forwards(batches) for name, side in sides.items()}
        yield label, {name: side.steps(batches, grad) for name, side in sides.items()}
        sides.clear()


@torch.no_grad()
def check_outputs(sides: Mapping[str, Contender], batch: Batch, tolerance: float) -> None:
    expected, *others = (side.output(batch) for side in sides.values())
    for output in others:
        atol = tolerance * float(expected.abs().max())
        torch.testing.assert_close(output, expected, rtol=0, atol=atol)


def check_agreement(
    shape: Shape, sides: dict[str, Trainer], batch: Batch, grad: torch.Tensor
) -> None:
    """From the same rows, every side gives our output, and after one step has our rows."""
    ours, *peers = sides.values()
    tolerance = 1e-4 if shape.dtype == torch.float32 else 2e-3
    rows = ours.rows(batch)
    for peer in peers:
        peer.set_rows(batch, rows)
    check_outputs(sides, batch, tolerance)
    rows = ours.rows_after_step(batch, grad)
    for peer in peers:
        for found, expected in zip(peer.rows_after_step(batch, grad), rows, strict=True):
            atol = tolerance * float(expected.abs().max())
            torch.testing.assert_close(found, expected, rtol=0, atol=atol)
