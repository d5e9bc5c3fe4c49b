"""A model of `nn.EmbeddingBag` modules, with and without `fj.fuse`."""

import copy
import functools
import gc
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import fbgemm_jit as fj
from benchmarks.contenders import LEARNING_RATE
from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.timing import Calls, race, speedup

Bags = list[tuple[Tensor, Tensor]]


def run(shapes: Sequence[Shape]) -> None:
    print("| Shape | Pass | Fused, ms | Times as fast as torch's |\n|---|---|--:|--:|")
    for shape in shapes:
        for name, sides in contenders(shape).items():
            seconds = race(sides)
            time, ratio = 1e3 * statistics.median(seconds["fused"]), speedup(*seconds.values())
            print(f"| {shape.name} | {name} | {time:.3f} | {ratio:.2f} |", flush=True)
            sides.clear()
        gc.collect()  # frees the tables before the next are made


def contenders(shape: Shape) -> dict[str, dict[str, Calls]]:
    """Torch's side has sparse gradients and `torch.optim.Adagrad`."""
    plain = nn.ModuleList(
        nn.EmbeddingBag(shape.rows, dim, mode="sum", sparse=True) for dim in shape.dims
    )
    models = {
        "fused": fj.fuse(copy.deepcopy(plain), fj.optim.Adagrad(LEARNING_RATE, eps=1e-10)),
        "torch": plain,
    }
    holders = {
        "fused": torch.optim.AdamW(models["fused"].parameters()),
        "torch": torch.optim.Adagrad(plain.parameters(), LEARNING_RATE),
    }
    batches = [_by_table(batch, shape) for batch in make_batches(shape, 8)]
    grads = [torch.rand(shape.batch, dim) + 1 for dim in shape.dims]

    def forward(side: str, bags: Bags) -> list[Tensor]:
        return [module(*call) for module, call in zip(models[side], bags, strict=True)]

    def step(side: str, bags: Bags) -> None:
        torch.autograd.backward(forward(side, bags), grads)
        holders[side].step()
        holders[side].zero_grad()

    for side in models:
        step(side, batches[0])
    outputs = (forward(side, batches[0]) for side in models)
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    passes = {"forward": torch.no_grad()(forward), "forward, recorded": forward, "step": step}
    return {
        name: {side: [functools.partial(each, side, bags) for bags in batches] for side in models}
        for name, each in passes.items()
    }


def _by_table(batch: Batch, shape: Shape) -> Bags:
    starts = batch.offsets[:-1].view(-1, shape.batch)
    spans = zip(starts, batch.bounds, batch.bounds[1:], strict=False)
    return [(batch.indices[first:end], each - first) for each, first, end in spans]
