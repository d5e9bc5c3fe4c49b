"""`fbgemm_gpu.quantize`: the MX4 operators, with defaults."""

from torch import Tensor

from fbgemm_jit.compat.quantize.floats import fp32_to_mx4, mx4_to_fp32
from fbgemm_jit.compat.quantize.mx4 import RoundingMode


def quantize_mx(
    input: Tensor,
    scale_bits: int = 8,
    elem_ebits: int = 2,
    elem_mbits: int = 3,
    elem_max_norm: float = 6.0,
    mx_group_size: int = 32,
    rounding_mode: RoundingMode | int = RoundingMode.even,
) -> Tensor:
    """Encodes a tensor as MX4.

    As in FBGEMM, the format is E2M1 whatever the four arguments that describe it say.
    """
    return fp32_to_mx4(input, mx_group_size, rounding_mode=rounding_mode)


def dequantize_mx(input: Tensor, mx_group_size: int = 32) -> Tensor:
    """Decodes MX4 groups to float32."""
    return mx4_to_fp32(input, mx_group_size)
