"""Turns the n-bit module's attributes into plans for the native lookup."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from fbgemm_jit.compat.configs.enums import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.embedding.store import Plan, TablePlan
from fbgemm_jit.errors import InputError

_OUTPUTS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "uint8"}
_PLACEMENTS: dict[int, Any] = {
    EmbeddingLocation.MANAGED: "host",
    EmbeddingLocation.MANAGED_CACHING: "cached",
}


def describe_tables(specs: Sequence[tuple[Any, ...]], features: Sequence[int]) -> str:
    """Gives the text that an operator takes, since TorchScript can save no other description."""
    tables = [(int(dim), kind.value) for _, _, dim, kind, _ in specs]
    return json.dumps([tables, [*map(int, features)]], separators=(",", ":"))


def read_tables(description: str, options: Sequence[int]) -> tuple[Plan, Any]:
    """Gives the plan of the tables' store, and their sizes if the text has them, as it once had.

    `options` are those of the module's `_options`.
    """
    _, _, _, row_alignment, aligns_tables, _, fp8_bits, fp8_bias, *locations = options
    tables, features = json.loads(description)
    places = [_PLACEMENTS.get(each, "device") for each in locations or [0] * len(tables)]
    has_fp8 = any(table[-1] == "fp8" for table in tables)
    plan = Plan(
        tuple(
            TablePlan(t[-2], placement=p, format=t[-1]) for t, p in zip(tables, places, strict=True)
        ),
        tuple(features),
        row_alignment=row_alignment,
        table_alignment=128 if aligns_tables else 1,
        **{"fp8_exponent_bits": fp8_bits, "fp8_exponent_bias": fp8_bias} if has_fp8 else {},  # type: ignore[arg-type]
    )
    return plan, tuple((table[0], table[0]) for table in tables if len(table) > 2)


class Plans:
    """The plans of one module's lookups, which hold for as long as its settings stay the same."""

    def __init__(self, description: str, options: Sequence[int]) -> None:
        tables, _ = read_tables(description, options)
        location, pooling_mode, output_dtype, _, _, scaling_bytes, *_ = options
        is_scaled = any(name.startswith("int") for name in tables.formats)
        if scaling_bytes != DEFAULT_SCALE_BIAS_SIZE_IN_BYTES and is_scaled:
            raise NotImplementedError(
                f"a lookup needs scale_bias_size_in_bytes=4, not {scaling_bytes}, which is for MTIA"
            )
        pooling: Any = PoolingMode(pooling_mode).name.lower()
        output = SparseType.from_int(output_dtype)
        # FBGEMM copies int8 rows on the CPU, and quantizes them anew on a GPU.
        is_cpu = location == EmbeddingLocation.HOST
        copies = output is SparseType.INT4 or (output is SparseType.INT8 and is_cpu)
        copies = copies and pooling == "none" and tables.formats == (output.value,)
        if not copies and output.value not in _OUTPUTS:
            raise InputError(
                f"output_dtype cannot be {output.name}; there are FP32, FP16, BF16 and INT8, "
                "and INT4 for INT4 tables with no pooling"
            )
        name = "stored" if copies else _OUTPUTS[output.value]
        # One refuses ids out of range, -1 among them, and the other skips them.
        self.strict = dataclasses.replace(tables, pooling=pooling, output=name)
        self.lenient = dataclasses.replace(self.strict, skip_bad_ids=True)
        self.is_quint4x2 = output is SparseType.INT4
        self.shares_tables = tables.features != tuple(range(len(tables.tables)))
        # The calls that are to have their bounds checked first, since a recent one needed it.
        self.calls_to_check = 0
