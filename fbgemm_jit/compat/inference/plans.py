"""Turns the n-bit module's attributes into plans for the native quantized lookup."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from fbgemm_jit.compat.configs.enums import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference.row_sizes import (
    has_scale_and_bias,
    nbit_construct_split_state,
    rounded_row_size_in_bytes,
)
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.embedding.quantized.table import QuantizedTable
from fbgemm_jit.errors import InputError

_OUTPUTS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "uint8"}
_PLACEMENTS: dict[EmbeddingLocation, Any] = {
    EmbeddingLocation.MANAGED: "host",
    EmbeddingLocation.MANAGED_CACHING: "cached",
}


class Plans(NamedTuple):
    plan: ServingPlan
    # As text, one that refuses ids out of range, -1 among them, and one that skips them.
    strict: str
    lenient: str
    is_quint4x2: bool
    empty_tables: int
    shares_tables: bool


def describe_tables(specs: Sequence[tuple[Any, ...]], features: Sequence[int]) -> str:
    """An operator takes this text, since TorchScript can save no other kind of description."""
    tables = [(int(rows), int(dim), kind.value) for _, rows, dim, kind, _ in specs]
    return json.dumps([tables, [*map(int, features)]], separators=(",", ":"))


@functools.cache
def find_plans(
    description: str,
    location: int,
    pooling_mode: int,
    output_dtype: int,
    row_alignment: int,
    cacheline_alignment: int,
    scaling_bytes: int,
    fp8_bits: int,
    fp8_bias: int,
    *locations: int,
) -> Plans:
    """`locations` are each table's, if some are managed."""
    tables, features = json.loads(description)
    places = [*map(EmbeddingLocation, locations)] or [EmbeddingLocation.DEVICE] * len(tables)
    specs = [
        ("", rows, dim, SparseType(kind), place)
        for (rows, dim, kind), place in zip(tables, places, strict=True)
    ]
    kinds = {spec[3] for spec in specs}
    if scaling_bytes != DEFAULT_SCALE_BIAS_SIZE_IN_BYTES and any(map(has_scale_and_bias, kinds)):
        raise NotImplementedError(
            f"a lookup needs scale_bias_size_in_bytes=4, not {scaling_bytes}, which is for MTIA"
        )
    split = nbit_construct_split_state(
        specs, False, row_alignment, cacheline_alignment=bool(cacheline_alignment)
    )
    # A shard may have no rows. It becomes a table with one id, which is pruned, at byte 0.
    starts = [start if spec[1] else 0 for start, spec in zip(split.offsets, specs, strict=True)]
    strides = [rounded_row_size_in_bytes(spec[2], spec[3], row_alignment) for spec in specs]
    pooling: Any = PoolingMode(pooling_mode).name.lower()
    output = SparseType.from_int(output_dtype)
    plan = ServingPlan(
        tuple(
            QuantizedTable(
                rows or 1,
                dim,
                placement=_PLACEMENTS.get(place, "device"),
                format=kind,
                kept_rows=None if rows else 0,
            )
            for (rows, dim, kind), place in zip(tables, places, strict=True)
        ),
        tuple(features),
        pooling,
        False,
        _output_name(output, kinds, pooling, location == EmbeddingLocation.HOST),
        row_alignment,
        "array",
        *((fp8_bits, fp8_bias) if SparseType.FP8 in kinds else (4, 7)),
        given_first_bytes=(*starts, split.dev_size if locations else max(split.dev_size, *strides)),
        given_host_bytes=split.uvm_size,
    )
    return Plans(
        plan,
        plan.to_text(),
        dataclasses.replace(plan, skip_bad_ids=True).to_text(),
        output is SparseType.INT4,
        plan.first_slots[-1],
        features != [*range(len(tables))],
    )


def _output_name(output: SparseType, kinds: set[SparseType], pooling: str, is_cpu: bool) -> str:
    # FBGEMM copies int8 rows on the CPU, and quantizes them anew on a GPU.
    copies = output is SparseType.INT4 or (output is SparseType.INT8 and is_cpu)
    if copies and pooling == "none" and kinds == {output}:
        return "stored"
    if output.value not in _OUTPUTS:
        raise InputError(
            f"output_dtype cannot be {output.name}; there are FP32, FP16, BF16 and INT8, "
            "and INT4 for INT4 tables with no pooling"
        )
    return _OUTPUTS[output.value]
