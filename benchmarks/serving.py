"""Quantized lookups on the CPU, beside FBGEMM's wheels and torch's quantized embedding bag."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import EmbeddingBag

import fbgemm_jit as fj
from benchmarks import newest
from benchmarks.contenders import Contender, MergedBags, has_wheel
from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.throughput import Passes, check_outputs, compare
from fbgemm_jit.compat.configs.enums import EmbeddingLocation
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen

FORMATS = ("int8", "int4", "int2", "fp16")
PEERS = ("wheel", "newest wheel", "torch operator", "torch module")
_DISTINCT_ROWS = 10_007


def run(
    shapes: Sequence[Shape],
    threads: Sequence[int],
    formats: Sequence[str] = FORMATS,
    drop_in: bool = False,
) -> None:
    """With `drop_in`, "ours" is the adapter that stands in for FBGEMM's module."""
    # A shape's dtype is that of trained rows, and plays no part here.
    distinct = [shape for shape in shapes if shape.dtype == torch.float32]
    compare(distinct, threads, lambda shape: _passes(shape, formats, drop_in), PEERS)


def _passes(shape: Shape, formats: Sequence[str], drop_in: bool) -> Passes:
    batches = make_batches(shape, 8)
    for name in formats:
        ours = Ours(shape, name)
        sides: dict[str, Any] = {"ours": ours, "torch operator": Torch(shape, ours.module)}
        # The module runs the same kernel, so only a short call can tell them apart.
        if name in TorchModule.FORMATS and len(batches[0].indices) < 10_000:
            sides["torch module"] = TorchModule(shape, ours.module)
        if has_wheel():
            sides["wheel"] = Wheel(ours.module)
        if newest.is_installed():
            sides["newest wheel"] = newest.Remote(_wheel_like_ours, shape, name)
        if drop_in:
            sides["ours"] = DropIn(ours.module)
        check_outputs(sides, batches[0], 2e-3 if name == "fp16" else 1e-4)
        yield f"{name} forward", {k: side.forwards(batches) for k, side in sides.items()}
        del ours, sides


def _wheel_like_ours(shape: Shape, format: str) -> "Wheel":
    return Wheel(Ours(shape, format).module)


class Ours(Contender):
    def __init__(self, shape: Shape, format: str, device: str = "cpu") -> None:
        tables = [fj.QuantizedTable(shape.rows, dim, format=format) for dim in shape.dims]
        self.module = fj.QuantizedTableBatchedEmbedding(tables, device=device)
        # Drawing every row would take longer than the benchmark, so the first ones are repeated.
        count = min(_DISTINCT_ROWS, shape.rows)
        random = np.random.default_rng(0)  # the same rows under any torch
        for table, dim in enumerate(shape.dims):
            values = torch.from_numpy(random.standard_normal((count, dim), np.float32))
            self.module.update_rows(table, torch.arange(count), values)
            first, *others = self.module.table_weights(table).split(count)
            for rows in others:
                rows.copy_(first[: len(rows)])

    def forward(self, batch: Batch) -> Callable[[], Any]:
        return functools.partial(self.module, batch.indices, batch.offsets, batch.weights)


class Wheel(Contender):
    def __init__(self, like: fj.QuantizedTableBatchedEmbedding) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

        host = fbgemm.EmbeddingLocation.HOST
        self.module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", t.rows, t.dim, fbgemm.SparseType(t.format), host) for t in like.tables],
            device="cpu",
            output_dtype=fbgemm.SparseType.FP32,
        )
        self.module.initialize_weights()
        self.module.weights_host.copy_(like.weights)

    def forward(self, batch: Batch) -> Callable[[], Any]:
        return functools.partial(self.module, batch.indices, batch.offsets, batch.weights)


class DropIn(Contender):
    def __init__(self, like: fj.QuantizedTableBatchedEmbedding) -> None:
        self.module = IntNBitTableBatchedEmbeddingBagsCodegen(
            [
                ("", t.rows, t.dim, SparseType(t.format), EmbeddingLocation.HOST)
                for t in like.tables
            ],
            device="cpu",
            output_dtype=SparseType.FP32,
        )
        self.module.initialize_weights()
        self.module.weights_host.copy_(like.weights)

    def forward(self, batch: Batch) -> Callable[[], Any]:
        return functools.partial(self.module, batch.indices, batch.offsets, batch.weights)


class Torch(MergedBags):
    """For fp16, which torch does not count as quantized, this is `nn.EmbeddingBag`."""

    def __init__(self, shape: Shape, like: fj.QuantizedTableBatchedEmbedding) -> None:
        super().__init__(shape)
        format = like.tables[0].format
        self.weights_dtype = torch.float16 if format == "fp16" else torch.float32
        for first, count in zip(self.firsts, self.counts, strict=True):
            tables = [like.table_weights(table) for table in range(first, first + count)]
            self.modules.append(_torch_module(tables, format))


class TorchModule(MergedBags):
    """`torch.ao.nn.quantized.EmbeddingBag`, which takes only floats and quantizes them again."""

    FORMATS: ClassVar = {"int8": torch.quint8, "int4": torch.quint4x2}

    def __init__(self, shape: Shape, like: fj.QuantizedTableBatchedEmbedding) -> None:
        super().__init__(shape)
        dtype = self.FORMATS[like.tables[0].format]
        for first, count in zip(self.firsts, self.counts, strict=True):
            values = torch.cat([like.table_values(table) for table in range(first, first + count)])
            least, most = values.aminmax(dim=1)
            scales = (most - least) / (255 if dtype is torch.quint8 else 15)
            rows = torch.quantize_per_channel(values, scales, -least / scales, 0, dtype)
            bag = EmbeddingBag(
                len(rows), shape.dims[first], include_last_offset=True, _weight=rows, dtype=dtype
            )
            self.modules.append(bag)


def _torch_module(tables: list[Tensor], format: str) -> nn.Module:
    if format == "fp16":
        rows = torch.cat(tables).view(torch.float16)
        bag: nn.Module = nn.EmbeddingBag.from_pretrained(rows, mode="sum", include_last_offset=True)
        return bag
    # torch keeps a row's scale and bias after its codes, and for 8 bits in float32.
    scaling = torch.cat([table[:, :4] for table in tables])
    if format == "int8":
        scaling = scaling.view(torch.float16).float().view(torch.uint8)
    return _QuantizedBag(torch.cat([torch.cat([t[:, 4:] for t in tables]), scaling], 1), format)


class _QuantizedBag(nn.Module):
    """Calls the operator under `torch.ao.nn.quantized.EmbeddingBag`, which lacks 2 bits."""

    def __init__(self, rows: Tensor, format: str) -> None:
        super().__init__()
        self.rows = rows
        kind = {"int8": "byte", "int4": "4bit", "int2": "2bit"}[format]
        self.lookup = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")

    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
        return self.lookup(self.rows, indices, offsets, False, 0, False, weights, None, True)
