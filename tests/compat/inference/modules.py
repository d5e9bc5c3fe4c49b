"""Builds n-bit modules of ours and of the wheel from one description, and batches for them."""

import enum

import pytest
import torch

from fbgemm_jit.compat.configs.enums import EmbeddingLocation
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference import module as inference
from fbgemm_jit.compat.quantize.rows import quantize_embs

NBit = inference.IntNBitTableBatchedEmbeddingBagsCodegen
TWO = [(20, 16, "int8"), (9, 16, "int8")]
MIXED = [(20, 16, "int8"), (9, 16, "int4"), (7, 16, "fp16")]


def wheel_module():
    return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")


def quantized_rows(tables):
    generator = torch.Generator().manual_seed(1)
    config = SparseType.FP8.default_config()
    return [
        quantize_embs(torch.randn(rows, dim, generator=generator), SparseType(kind), config)
        for rows, dim, kind in tables
    ]


def specs_for(tables, device="cpu"):
    place = (
        EmbeddingLocation.DEVICE if torch.device(device).type == "cuda" else EmbeddingLocation.HOST
    )
    return [("", rows, dim, SparseType(kind), place) for rows, dim, kind in tables]


def _arguments(tables, device, options):
    return {
        "embedding_specs": specs_for(tables, device),
        "device": device,
        "weight_lists": None if "weight_lists" in options else quantized_rows(tables),
        "output_dtype": SparseType.FP32,
    } | options


def ours(tables, device="cpu", cls=NBit, **options):
    return cls(**_arguments(tables, device, options))


def theirs(tables, device="cpu", **options):
    arguments = for_wheel(_arguments(tables, device, options))
    return wheel_module().IntNBitTableBatchedEmbeddingBagsCodegen(**arguments)


def for_wheel(value):
    if isinstance(value, enum.Enum):
        return getattr(wheel_module(), type(value).__name__)(value.value)
    if isinstance(value, dict):
        return {key: for_wheel(each) for key, each in value.items()}
    return type(value)(map(for_wheel, value)) if type(value) in (list, tuple) else value


def batch(id_counts, size=5, dtype=torch.int32):
    """Indices and offsets, given how many ids each feature has."""
    lengths = torch.randint(4, (len(id_counts), size))
    ids = [torch.randint(n, (int(row.sum()),)) for n, row in zip(id_counts, lengths, strict=True)]
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    return torch.cat(ids).to(dtype), offsets.to(dtype)


def call(module, *tensors):
    """On copies, since a module may repair them."""
    return module(*(tensor.to(module.current_device, copy=True) for tensor in tensors)).cpu()


def pruning(ids, rows):
    return torch.cat([torch.arange(rows), torch.full((ids - rows,), -1)])[torch.randperm(ids)].int()
