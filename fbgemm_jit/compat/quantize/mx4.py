"""MX4 groups. The operators do E2M1; E3M0 and stochastic casting are done here, in plain torch."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# The operators' arguments for E2M1: the scale's bits, an element's two kinds, and its maximum.
E2M1 = 8, 2, 3, 6.0
_FRACTION_BITS = 23


class RoundingMode(enum.IntEnum):
    """How the exponent that an MX4 group shares is rounded."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


class _Format(NamedTuple):
    magnitudes: tuple[float, ...]
    # The least magnitude that gets each code from 1 on.
    thresholds: tuple[float, ...]


_FORMATS = {
    (2, 1): _Format((0, 0.5, 1, 1.5, 2, 3, 4, 6), (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)),
    (3, 0): _Format((0, 0.25, 0.5, 1, 2, 4, 8, 16), (0.25, 0.375, 0.75, 1.5, 3, 6, 12)),
}


def _format(ebits: int, mbits: int) -> _Format:
    if (ebits, mbits) not in _FORMATS:
        raise NotImplementedError(f"MX4 is E2M1 or E3M0, not E{ebits}M{mbits}")
    return _FORMATS[ebits, mbits]


def _noise(like: Tensor, mbits: int) -> Tensor:
    """Draws the noise for stochastic rounding: random bits below the last place that is kept."""
    return torch.randint_like(like, 1 << _FRACTION_BITS - mbits, dtype=torch.int32)


def _scale_bytes(groups: Tensor, ebits: int, mbits: int, mode: int) -> Tensor:
    """Gives the exponent that each group shares, as it is stored."""
    largest = groups.abs().amax(-1, keepdim=True)
    # Added to the largest magnitude's bits, so that its exponent may round up.
    nudges: dict[int, int] = {
        RoundingMode.nearest: int((2 - 2**0.5) * 2**_FRACTION_BITS),
        RoundingMode.floor: 0,
        RoundingMode.even: (1 << _FRACTION_BITS - mbits - 1) - 1,
        RoundingMode.ceil: (1 << _FRACTION_BITS) - 1,
    }
    nudge = _noise(largest, mbits) if mode == RoundingMode.stochastic else nudges[mode]
    exponents = largest.view(torch.int32) + nudge >> _FRACTION_BITS
    return torch.where(largest.isfinite(), (exponents - ebits).clamp(0, 252), 255)


def _power_of_two(exponent_field: Tensor) -> Tensor:
    return (exponent_field << _FRACTION_BITS).clamp(min=1 << 22).view(torch.float32)


def quantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int = RoundingMode.ceil,
    stochastic_casting: bool = False,
) -> Tensor:
    """Encodes a tensor as MX4 groups."""
    thresholds = _format(ebits, mbits).thresholds
    # In every case the operator checks the arguments and gives the shape.
    packed: Tensor = torch.ops.fbgemm_jit.quantize_mx(a, *E2M1, group_size, int(rounding_mode))
    if (ebits == 2 and not stochastic_casting) or not a.numel():
        return packed
    groups = pad(a.detach().float(), (0, -a.shape[-1] % group_size)).reshape(-1, group_size)
    scales = _scale_bytes(groups, ebits, mbits, rounding_mode)
    scaled = groups.abs() * _power_of_two(254 - scales)
    if stochastic_casting:
        scaled = (scaled.view(torch.int32) + _noise(scaled, mbits)).view(torch.float32)
    codes = torch.bucketize(scaled, scaled.new_tensor(thresholds), right=True, out_int32=True)
    codes += 8 * groups.signbit()
    pairs = codes[:, 0::2] + 16 * codes[:, 1::2]
    return torch.cat([pairs, scales], 1).to(torch.uint8).view(packed.shape)


def py_dequantize_mx4(a: Tensor, group_size: int = 32, ebits: int = 2, mbits: int = 1) -> Tensor:
    """Decodes MX4 groups to float32."""
    magnitudes = _format(ebits, mbits).magnitudes
    if a.dtype == torch.int8:
        a = a.view(torch.uint8)
    values: Tensor = torch.ops.fbgemm_jit.dequantize_mx(a, group_size)
    if ebits == 2 or not a.numel():
        return values
    pairs, scales = a.reshape(-1, group_size // 2 + 1).int().split([group_size // 2, 1], 1)
    codes = torch.stack([pairs % 16, pairs // 16], 2).flatten(1)
    table = values.new_tensor([*magnitudes, *(-magnitude for magnitude in magnitudes)])
    return (table[codes] * _power_of_two(scales)).view(values.shape)


def dequantize_mx4(
    a: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Decodes MX4 groups to `output_dtype`."""
    return py_dequantize_mx4(a, group_size, ebits, mbits).to(output_dtype)


py_quantize_mx4 = quantize_mx4
