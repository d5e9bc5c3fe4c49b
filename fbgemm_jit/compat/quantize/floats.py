"""Conversions between float32 and the small floats that collectives send."""

import logging

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.quantize.mx4 import E2M1, RoundingMode, dequantize_mx4, quantize_mx4
from fbgemm_jit.errors import InputError

TORCH_HALF_MAX = torch.finfo(torch.float16).max
TORCH_HALF_MIN = -TORCH_HALF_MAX
TORCH_BFLOAT16_MAX = torch.finfo(torch.bfloat16).max
TORCH_BFLOAT16_MIN = -TORCH_BFLOAT16_MAX

_log = logging.getLogger(__name__)


def fp32_to_fp16_with_clamp(tensor: Tensor) -> Tensor:
    """Rounds to float16, and saturates instead of overflowing."""
    # Clamping last gives the same values, with no temporary.
    return tensor.to(torch.float16, copy=True).clamp_(TORCH_HALF_MIN, TORCH_HALF_MAX)


def fp32_to_bf16_with_clamp(tensor: Tensor) -> Tensor:
    """Rounds to bfloat16, and saturates instead of overflowing."""
    return tensor.to(torch.bfloat16, copy=True).clamp_(TORCH_BFLOAT16_MIN, TORCH_BFLOAT16_MAX)


def fp16_to_fp32(tensor: Tensor) -> Tensor:
    """Widens float16 to float32."""
    return tensor.float()


def bf16_to_fp32(tensor: Tensor) -> Tensor:
    """Widens bfloat16 to float32. The bits may come in any type of two bytes."""
    return tensor.view(torch.bfloat16).float()


def largest_hfp8(ebits: int, mbits: int, bias: int) -> float:
    """Gives the largest value of an 8-bit float, whose top exponent is not used."""
    return (2 - 0.5**mbits) * 2.0 ** ((1 << ebits) - 2 - bias)


def fp32_to_hfp8_with_clamp(
    tensor: Tensor, ebits: int = 4, mbits: int = 3, bias: int = 15
) -> Tensor:
    """Encodes each value as a float of 8 bits, and saturates."""
    largest = largest_hfp8(ebits, mbits, bias)
    codes: Tensor = torch.ops.fbgemm_jit.FloatToHFP8Quantized(tensor, ebits, bias, largest)
    return codes


def hfp8_to_fp32(tensor: Tensor, ebits: int = 4, bias: int = 15) -> Tensor:
    """Decodes floats of 8 bits to float32."""
    codes = tensor.contiguous().view(torch.uint8)
    values: Tensor = torch.ops.fbgemm_jit.HFP8QuantizedToFloat(codes, ebits, bias)
    return values


def _is_other_dialect(tensor: Tensor, use_triton: bool, ebits: int, mbits: int) -> bool:
    """Whether the MX4 bytes are those of `quantize_mx_cuda`.

    Without Triton, FBGEMM's GPUs swap the halves of each byte, and know only E2M1.
    """
    if use_triton or not tensor.is_cuda:
        return False
    if (ebits, mbits) != (2, 1):
        raise InputError(f"with use_triton=False a GPU has only E2M1, not E{ebits}M{mbits}")
    return True


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Encodes a tensor as MX4 groups."""
    if _is_other_dialect(tensor, use_triton, ebits, mbits):
        packed: Tensor = torch.ops.fbgemm_jit.quantize_mx_cuda(tensor, *E2M1, group_size)
        return packed.view(*tensor.shape[:-1], -1)
    mode = RoundingMode.even if rounding_mode is None else rounding_mode
    return quantize_mx4(tensor, group_size, ebits, mbits, mode, stochastic_casting)


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | None = None,
) -> Tensor:
    """Decodes MX4 groups to `output_dtype`, by default float32."""
    kind = SparseType.FP32 if output_dtype is None else output_dtype
    if kind not in (SparseType.FP32, SparseType.BF16):
        raise InputError(f"output_dtype must be FP32 or BF16, which have MX4's range, not {kind}")
    if _is_other_dialect(tensor, use_triton, ebits, mbits):
        values: Tensor = torch.ops.fbgemm_jit.dequantize_mx_cuda(tensor, group_size, kind.as_int())
        return values
    return dequantize_mx4(tensor, group_size, ebits, mbits, kind.as_dtype())


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    """Decodes MX4 groups to float32."""
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


def measure_fp16_quant_error(input_tensor: Tensor) -> None:
    """Logs, at the level INFO, what a conversion to float16 would lose."""
    values = input_tensor.detach()
    errors = (values - fp32_to_fp16_with_clamp(values).float()).abs()
    figures = {
        "values": values,
        "magnitudes": values.abs(),
        "absolute errors": errors,
        "relative errors": errors / values.abs(),
        "magnitudes that become zero": values[(errors == values.abs()) & (values != 0)].abs(),
    }
    _log.info("%d of %d values are NaN", values.isnan().sum(), values.numel())
    for name, each in figures.items():
        if (known := each[~each.isnan()]).numel():
            summary = known.numel(), name, known.min(), known.max(), known.mean()
            _log.info("%d %s: from %g to %g, mean %g", *summary)
