"""What the softmax and the products share: the kernels of csrc/ops/jagged_math.h."""

import torch

from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.jagged.levels import OFFSET_MESSAGES, Level
from fbgemm_jit.ops.launch import Field, Integers, Operation
from fbgemm_jit.runtime.backends import backend_of

_FORMATS = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float64: "ops::float64",
}


def by_dtype(primitive: str, struct: str) -> dict[torch.dtype, Operation]:
    """Gives the operation of a C++ struct for each floating-point dtype."""
    return {
        dtype: Operation(primitive, "jagged_math", f"{struct}<{name}>", OFFSET_MESSAGES)
        for dtype, name in _FORMATS.items()
    }


def jagged_fields(level: Level, rows: int, max_L: int) -> tuple[Field, ...]:
    """Gives the fields of the C++ struct `Jagged`."""
    _, offsets, segments = level
    require(max_L >= 0, "max_L is {}, but cannot be negative", max_L)
    is_bad = offsets.new_zeros(1, dtype=torch.int32) if backend_of(offsets).is_gpu else 0
    return segments, Integers(offsets), rows, max_L, is_bad
