"""What it costs to update at an optimizer's step, and a whole loop beside `nn.EmbeddingBag`."""

import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn

from benchmarks import timing
from benchmarks.contenders import LEARNING_RATE, EmbeddingBag, Ours
from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.timing import race, speedup

MICRO_BATCHES = 4
# Small enough for a dense gradient, and for each of two ranks to have three copies.
MODELS = (
    Shape("20 ids a bag", 200_000, (64,) * 8, 2048, 20),
    Shape("one id a bag", 100_000, (64,) * 26, 2048, 1),
)


def run_costs(shapes: Sequence[Shape]) -> None:
    for is_fresh in (True, False):
        print(
            "\nThe output's gradient is", "new at each step.\n" if is_fresh else "the caller's.\n"
        )
        _print_costs(shapes, is_fresh)


def _print_costs(shapes: Sequence[Shape], is_fresh: bool) -> None:
    """Each column is a multiple of the time of the same loop with `update="backward"`."""
    print("| Shape | `backward`, ms | No holder | Step | Clipped | Accumulated | Pending, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rows = []
    for shape in shapes:
        milliseconds, ratios, megabytes = _costs(shape, is_fresh)
        rows.append(ratios)
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {shape.name} | {milliseconds:.2f} | {cells} | {megabytes:.1f} |", flush=True)
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*rows, strict=True))
    print(f"| **geometric mean** | | {' | '.join(means)} | |")


def _costs(shape: Shape, is_fresh: bool) -> tuple[float, list[float], float]:
    tables, batches = Ours(shape, "adagrad").module, make_batches(shape, 8)
    grad = shape.gradient()

    def step_on(batch: Batch) -> None:
        output = tables(batch.indices, batch.offsets, batch.weights)
        if is_fresh:  # as a dense layer's backward writes it; the tables then need no copy
            output.register_hook(torch.clone)
        output.backward(grad)

    steps = [functools.partial(step_on, batch) for batch in batches]
    # Every side has a dense optimizer, as a real loop does, though of only one number.
    dense = nn.Parameter(torch.zeros(1))

    def loop(mode: Any, optimizer: Any, first: int, count: int = 1, clips: bool = False) -> None:
        tables.update = mode
        for i in range(count):
            steps[(first + i) % len(steps)]()
        dense.grad = torch.zeros(1)
        if clips:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def calls(mode: str, optimizer: Any, **options: Any) -> list[Callable[[], None]]:
        return [functools.partial(loop, mode, optimizer, i, **options) for i in range(len(steps))]

    apart = torch.optim.SGD([dense], LEARNING_RATE)
    unheld = race({"backward": calls("backward", apart), "auto": calls("auto", apart)})
    holder = torch.optim.SGD([dense, *tables.parameters()], LEARNING_RATE)
    seconds = race(
        {
            "backward": calls("backward", apart),
            "step": calls("step", holder),
            "clipped": calls("step", holder, clips=True),
            "dense clipped": calls("backward", apart, clips=True),
            "accumulated": calls("step", holder, count=MICRO_BATCHES),
        }
    )
    baseline = seconds["backward"]
    ratios = [
        speedup(*unheld.values()),
        speedup(baseline, seconds["step"]),
        speedup(seconds["dense clipped"], seconds["clipped"]),
        speedup(baseline, seconds["accumulated"]) / MICRO_BATCHES,
    ]
    for step in steps[:MICRO_BATCHES]:
        step()
    pending = sum(use.nbytes for use in tables._store.updater.pending.uses)
    return 1e3 * statistics.median(baseline), ratios, pending / 1e6


def run_models(shapes: Sequence[Shape] = MODELS) -> None:
    print("| Model | Ranks | Ours, ms | x dense | x sparse |")
    print("|---|--:|--:|--:|--:|", flush=True)
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            arguments = ranks, f"file://{folder}/store", shapes, timing.ROUNDS
            spawn(_run_rank, arguments, ranks)


class _Model(nn.Module):
    """The tables and a linear layer. torch's side gets its output in its own order."""

    def __init__(self, side: Ours | EmbeddingBag, shape: Shape, batches: Sequence[Batch]) -> None:
        super().__init__()
        self.tables = side.module if isinstance(side, Ours) else side.modules[0]
        self.lookups, self.is_ours = [*map(side.forward, batches)], isinstance(side, Ours)
        self.weight = nn.Parameter(torch.ones(len(shape.dims), shape.dims[0]))

    def forward(self, batch: int) -> Tensor:
        pooled: Tensor = self.lookups[batch]()
        weight = self.weight
        if self.is_ours:
            return (pooled @ weight.flatten() - 1).square().mean()
        scores = pooled.view(len(weight), -1, weight.shape[1]).bmm(weight[:, :, None]).sum(0)
        return (scores - 1).square().mean()


def _run_rank(rank: int, ranks: int, address: str, shapes: Sequence[Shape], rounds: int) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=ranks)
    # One call in each burst, since all ranks have to make as many.
    timing.ROUNDS, timing.BURST_SECONDS = rounds, 0
    for shape in shapes:
        torch.manual_seed(0)
        batches, ours = (
            make_batches(shape, 4 * ranks)[rank::ranks],
            Ours(shape, "sgd", update="auto"),
        )
        sides: dict[str, Any] = {"ours": ours}
        for name in ("dense", "sparse"):
            sides[name] = side = EmbeddingBag(shape, "sgd")
            side.modules[0].sparse = name == "sparse"
            side.copy_rows(ours)
        loops = {name: _loop(_Model(side, shape, batches), ranks) for name, side in sides.items()}
        for calls in loops.values():
            calls[0]()
        for side in sides.values():
            torch.testing.assert_close(side.tables(), ours.tables(), rtol=1e-4, atol=1e-6)
        seconds = race(loops)
        ratios = " | ".join(
            f"{speedup(seconds['ours'], seconds[n]):.1f}" for n in ("dense", "sparse")
        )
        if not rank:
            time = 1e3 * statistics.median(seconds["ours"])
            print(f"| {shape.name} | {ranks} | {time:.1f} | {ratios} |", flush=True)
    dist.destroy_process_group()


def _loop(model: _Model, ranks: int) -> list[Callable[[], None]]:
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def step(batch: int) -> None:
        wrapped(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return [functools.partial(step, batch) for batch in range(len(model.lookups))]
