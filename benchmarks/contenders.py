"""The same tables in each library, behind one interface."""

import abc
import functools
import importlib.util
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fbgemm_jit as fj
from benchmarks.shapes import Batch, Shape
from benchmarks.timing import Calls
from fbgemm_jit.compat.configs import enums
from fbgemm_jit.compat.training import split as training

LEARNING_RATE = 0.01


def has_wheel() -> bool:
    return importlib.util.find_spec("fbgemm_gpu") is not None


class Contender(abc.ABC):
    """Everything but the lookup and the update is prepared before the clock starts."""

    @abc.abstractmethod
    def forward(self, batch: Batch) -> Callable[[], Any]: ...

    def forwards(self, batches: Sequence[Batch]) -> Calls:
        return [*map(self.forward, batches)]

    def output(self, batch: Batch) -> Tensor:
        """The result as `[batch, sum of dims]`."""
        output: Tensor = self.forward(batch)()
        return output


class Trainer(Contender):
    @abc.abstractmethod
    def tables(self) -> list[Tensor]:
        """A view of each table's rows."""

    def step(self, batch: Batch, grad: Tensor) -> Callable[[], Any]:
        forward = self.forward(batch)
        return lambda: forward().backward(grad)

    def steps(self, batches: Sequence[Batch], grad: Tensor) -> Calls:
        return [self.step(batch, grad) for batch in batches]

    def rows(self, batch: Batch) -> list[Tensor]:
        """A copy of the rows that a batch uses."""
        return [table[ids] for table, ids in zip(self.tables(), batch.used_rows(), strict=True)]

    def set_rows(self, batch: Batch, rows: Sequence[Tensor]) -> None:
        for table, ids, values in zip(self.tables(), batch.used_rows(), rows, strict=True):
            table[ids] = values

    def rows_after_step(self, batch: Batch, grad: Tensor) -> list[Tensor]:
        self.step(batch, grad)()
        return self.rows(batch)

    def copy_rows(self, source: "Trainer") -> None:
        for ours, theirs in zip(self.tables(), source.tables(), strict=True):
            ours.copy_(theirs)


class Ours(Trainer):
    def __init__(
        self,
        shape: Shape,
        optimizer: str,
        device: str = "cpu",
        place: Callable[[int], dict[str, Any]] = lambda table: {},
        **options: Any,
    ) -> None:
        rules = {"sgd": fj.optim.SGD, "adagrad": fj.optim.RowwiseAdagrad}
        options.setdefault("update", "backward")  # as the wheel does; loops.py times the others
        self.module = fj.TableBatchedEmbedding(
            [fj.Table(shape.rows, dim, **place(t)) for t, dim in enumerate(shape.dims)],
            rules[optimizer](lr=LEARNING_RATE),
            dtype=shape.dtype,
            output_dtype=torch.float32,
            device=device,
            **options,
        )

    def tables(self) -> list[Tensor]:
        return [self.module.table_weights(i) for i in range(len(self.module.tables))]

    def forward(self, batch: Batch) -> Callable[[], Any]:
        return functools.partial(self.module, batch.indices, batch.offsets, batch.weights)


class Wheel(Trainer):
    def __init__(self, shape: Shape, optimizer: str) -> None:
        fbgemm = self.library()
        rules = {"sgd": "EXACT_SGD", "adagrad": "EXACT_ROWWISE_ADAGRAD"}
        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, dim, *place) for dim in shape.dims],
            optimizer=fbgemm.OptimType[rules[optimizer]],
            learning_rate=LEARNING_RATE,
            weights_precision=fbgemm.SparseType.from_dtype(shape.dtype),
        )

    def library(self) -> Any:
        return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")

    def tables(self) -> list[Tensor]:
        return list(self.module.split_embedding_weights())

    def forward(self, batch: Batch) -> Callable[[], Any]:
        return functools.partial(self.module, batch.indices, batch.offsets, batch.weights)


class DropIn(Wheel):
    """Our kernels behind FBGEMM's interface, with the same arguments as the wheel gets."""

    def __init__(self, shape: Shape, optimizer: str) -> None:
        super().__init__(shape, optimizer)
        self.module.init_embedding_weights_uniform(-(shape.rows**-0.5), shape.rows**-0.5)

    def library(self) -> Any:
        return types.SimpleNamespace(**vars(enums) | vars(training))


class MergedBags(Contender):
    """torch at its best: tables of one width are merged, and its output is not rearranged."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.counts = [len(list(group)) for _, group in itertools.groupby(shape.dims)]
        self.firsts = [0, *itertools.accumulate(self.counts)][:-1]
        self.modules: list[Any] = []
        self.weights_dtype = torch.float32

    def forward(self, batch: Batch) -> Callable[[], Any]:
        shifted = batch.indices.clone()
        calls = []
        for module, first, count in zip(self.modules, self.firsts, self.counts, strict=True):
            bounds = batch.bounds[first : first + count + 1]
            for table, (start, end) in enumerate(itertools.pairwise(bounds)):
                shifted[start:end] += table * self.shape.rows
            ids = slice(bounds[0], bounds[-1])
            bags = slice(first * self.shape.batch, (first + count) * self.shape.batch + 1)
            weights = None if batch.weights is None else batch.weights[ids].to(self.weights_dtype)
            calls.append((module, (shifted[ids], batch.offsets[bags] - bounds[0], weights)))
        if len(calls) == 1:
            return functools.partial(calls[0][0], *calls[0][1])
        return lambda: [module(*arguments) for module, arguments in calls]

    def output(self, batch: Batch) -> Tensor:
        outputs = self.forward(batch)()
        outputs = outputs if isinstance(outputs, list) else [outputs]
        blocks = [block for output in outputs for block in output.split(self.shape.batch)]
        return torch.cat(blocks, dim=1).float()


class EmbeddingBag(MergedBags, Trainer):
    def __init__(self, shape: Shape, optimizer: str, device: str = "cpu") -> None:
        super().__init__(shape)
        self.modules = [
            nn.EmbeddingBag.from_pretrained(
                torch.zeros(
                    count * shape.rows, shape.dims[first], dtype=shape.dtype, device=device
                ),
                freeze=False,
                mode="sum",
                sparse=True,
                include_last_offset=True,
            )
            for first, count in zip(self.firsts, self.counts, strict=True)
        ]
        rule = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[optimizer]
        self.optimizer = rule([module.weight for module in self.modules], lr=LEARNING_RATE)

    def tables(self) -> list[Tensor]:
        return [rows for m in self.modules for rows in m.weight.detach().split(self.shape.rows)]

    def step(self, batch: Batch, grad: Tensor) -> Callable[[], Any]:
        forward, blocks = self.forward(batch), grad.to(self.shape.dtype).split(self.shape.dims, 1)
        grads = [
            torch.cat(blocks[f : f + n]) for f, n in zip(self.firsts, self.counts, strict=True)
        ]

        def step() -> None:
            torch.autograd.backward(forward(), grads)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return step
