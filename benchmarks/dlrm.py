"""A whole TorchRec DLRM step on our drop-in and on the wheel, each in a process of its own."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.timing import race, speedup

SHAPES = (
    Shape("one id a bag", 200_000, (64,) * 26, 2048, 1),
    Shape("20 ids a bag", 200_000, (64,) * 26, 2048, 20),
)
_DENSE_FEATURES = 13
# One start varies by about as much as a build takes.
_STARTS = 5


def run(shapes: tuple[Shape, ...] = SHAPES) -> None:
    print("| DLRM | Step, ms | x wheel | Start, s: cold | warm | on the wheel |")
    print("|---|--:|--:|--:|--:|--:|")
    for shape in shapes:
        starts = zip(*(_time_starts(shape) for _ in range(_STARTS)), strict=True)
        medians = " | ".join(f"{statistics.median(each):.1f}" for each in starts)
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            sides = {n: stack.enter_context(_Side(n, shape, folder)) for n in ("ours", "wheel")}
            for _ in range(4):
                torch.testing.assert_close(*(s.step() for s in sides.values()), rtol=1e-3, atol=0)
            seconds = race({name: [side.step] for name, side in sides.items()})
            step = (
                f"{1e3 * statistics.median(seconds['ours']):.0f} | {speedup(*seconds.values()):.2f}"
            )
            print(f"| {shape.name} | {step} | {medians} |", flush=True)


def _time_starts(shape: Shape) -> list[float]:
    """Times a start with an empty cache, one with the cache that it left, and the wheel's."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("ours", "ours", "wheel"):
            with _Side(name, shape, folder) as side:
                seconds.append(side.start_seconds)
    return seconds


class _Side:
    def __init__(self, name: str, shape: Shape, cache: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, shape, cache, other_end))
        self._process.start()
        other_end.close()
        # From after `import torch` to the end of the first step.
        self.start_seconds: float = self._pipe.recv()

    def __enter__(self) -> "_Side":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def step(self) -> Any:
        self._pipe.send(None)
        return self._pipe.recv()


def _serve(name: str, shape: Shape, cache: str, pipe: Connection) -> None:
    os.environ["FBGEMM_JIT_CACHE_DIR"] = cache
    batches, start = make_batches(shape, 4), time.perf_counter()
    if name == "ours":
        import fbgemm_jit

        fbgemm_jit.install()
    step = _trainer(shape)
    step(batches[0])
    pipe.send(time.perf_counter() - start)
    while True:
        for batch in batches:
            pipe.recv()
            pipe.send(step(batch))


def _trainer(shape: Shape) -> Callable[[Batch], float]:
    import torchrec
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel
    from torchrec.models.dlrm import DLRM
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    torch.manual_seed(0)
    names = [f"f{i}" for i in range(len(shape.dims))]
    configs = [
        torchrec.EmbeddingBagConfig(shape.rows, dim, name, feature_names=[name])
        for name, dim in zip(names, shape.dims, strict=True)
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
    dlrm = DLRM(tables, _DENSE_FEATURES, [256, shape.dims[0]], [256, 128, 1])
    model = DistributedModelParallel(dlrm, device=torch.device("cpu"))
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.SGD(parameters.values(), lr=0.01)
    dense, labels = torch.randn(shape.batch, _DENSE_FEATURES), torch.rand(shape.batch, 1).round()

    def step(batch: Batch) -> float:
        sparse = torchrec.KeyedJaggedTensor(names, batch.indices, lengths=batch.offsets.diff())
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
