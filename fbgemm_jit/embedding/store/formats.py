"""The dtypes of trained rows, and the formats of quantized ones."""

from typing import NamedTuple

import torch

from fbgemm_jit.errors import InputError

DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# Only a fused optimizer can train the last two, and their output is float32 by default.
ROW_DTYPE_NAMES = DTYPE_NAMES | {torch.uint8: "uint8", torch.float8_e4m3fn: "float8_e4m3fn"}
# A trained uint8 row's codes are followed by a scale and a bias in fp32.
SCALING_BYTES = 8


class Format(NamedTuple):
    """How a quantized table stores a row."""

    # FBGEMM's number for it, which checkpoints hold.
    number: int
    bits: int
    # The fp16 scale and bias that come before the codes.
    head_bytes: int
    # For plain floats, which torch can cast to.
    dtype: torch.dtype | None = None


FORMATS = {
    "fp32": Format(0, 32, 0, torch.float32),
    "fp16": Format(1, 16, 0, torch.float16),
    "fp8": Format(6, 8, 0),
    "int8": Format(2, 8, 4),
    "int4": Format(3, 4, 4),
    "int2": Format(4, 2, 4),
}


def dtype_name(dtype: torch.dtype, role: str) -> str:
    """Gives the name of float32, float16 or bfloat16, and refuses any other dtype."""
    if type(dtype) is not torch.dtype or dtype not in DTYPE_NAMES:
        raise InputError(f"{role} must be torch.float32, float16 or bfloat16, not {dtype!r}")
    return DTYPE_NAMES[dtype]
