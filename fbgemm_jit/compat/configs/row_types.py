"""`SparseType`, the formats of rows, and their settings."""

import enum
from typing import Any, NamedTuple

import torch

from fbgemm_jit.errors import InputError


class _Facts(NamedTuple):
    number: int
    bits: int
    alignment: int
    dtype: torch.dtype


_FACTS = {
    "fp32": _Facts(0, 32, 1, torch.float32),
    "fp16": _Facts(1, 16, 2, torch.float16),
    "int8": _Facts(2, 8, 4, torch.uint8),
    "int4": _Facts(3, 4, 8, torch.quint4x2),
    "int2": _Facts(4, 2, 16, torch.quint2x4),
    "bf16": _Facts(5, 16, 2, torch.bfloat16),
    "fp8": _Facts(6, 8, 4, torch.uint8),
    "mx4": _Facts(7, 4, 8, torch.uint8),
    "nfp8": _Facts(8, 8, 4, torch.float8_e4m3fn),
}
# FBGEMM reads the last two from other numbers than it writes.
_NAMES = {facts.number + (facts.number > 6): name for name, facts in _FACTS.items()}
_DTYPES = {facts.number + (facts.number > 7): facts.dtype for facts in _FACTS.values()}
_NAMES_BY_DTYPE = {facts.dtype: name for name, facts in reversed(_FACTS.items())} | {
    torch.int8: "int8",
    torch.float8_e4m3fnuz: "nfp8",
}


def _find(table: dict[Any, Any], key: object) -> Any:
    if key not in table:
        raise InputError(f"no SparseType stands for {key}")
    return table[key]


class QuantizationConfig:
    """The settings of a format that has none."""

    def __init__(self) -> None:
        self.config: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        """Gives -1 for any name."""
        return -1


class FP8QuantizationConfig(QuantizationConfig):
    """The exponent's bits and bias in the FP8 format."""

    def __init__(self, exponent_bits: int, exponent_bias: int) -> None:
        # The largest value below the top exponent.
        largest = 2.0 ** (2**exponent_bits - 2 - exponent_bias) * (2 - 2.0 ** (exponent_bits - 7))
        self.config = {
            "exponent_bits": exponent_bits,
            "exponent_bias": exponent_bias,
            "max_position": largest,
        }

    def get(self, name: str) -> Any:
        """Gives a setting by its name."""
        if name not in self.config:
            raise InputError(f"there is no setting {name!r}; there are {', '.join(self.config)}")
        return self.config[name]


class SparseType(enum.Enum):
    """The format of a table's rows, or of an output."""

    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        """Gives the format that has this number."""
        return SparseType(_find(_NAMES, ty))

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        """Gives the format for a dtype. With `is_mx`, bytes are MX4."""
        is_packed = is_mx and dtype in (torch.uint8, torch.int8)
        return SparseType(_find({torch.uint8: "mx4"} if is_packed else _NAMES_BY_DTYPE, dtype))

    def as_int(self) -> int:
        """Gives the number by which operators take the format."""
        return _FACTS[self.value].number

    def as_dtype(self) -> torch.dtype:
        """Gives the dtype of a tensor in this format."""
        return _FACTS[self.value].dtype

    def bit_rate(self) -> int:
        """Gives the number of bits in a value."""
        return _FACTS[self.value].bits

    def align_size(self) -> int:
        """Gives the number of values of which FBGEMM's widths are a multiple."""
        return _FACTS[self.value].alignment

    def is_float(self) -> bool:
        """Whether it is a floating-point format."""
        return "f" in self.value

    def default_config(self) -> QuantizationConfig:
        """Gives the format's default settings."""
        return FP8QuantizationConfig(4, 7) if self is SparseType.FP8 else QuantizationConfig()


ELEMENT_SIZE = {kind: kind.bit_rate() // 8 for kind in SparseType if kind.bit_rate() >= 8}


def sparse_type_to_int(sparse_type: SparseType) -> int:
    """Gives the number by which operators take a format."""
    return sparse_type.as_int()


def sparse_type_int_to_dtype(ty: int) -> torch.dtype:
    """Gives the dtype of the format that has this number."""
    dtype: torch.dtype = _find(_DTYPES, ty)
    return dtype


def pad4(value: int) -> int:
    """Rounds up to a multiple of 4."""
    return -(-int(value) // 4) * 4


def pad16(value: int) -> int:
    """Rounds up to a multiple of 16."""
    return -(-int(value) // 16) * 16
