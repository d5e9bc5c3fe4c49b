"""Each format in plain torch, from its definition. All take and give matrices on the CPU."""

import math

import torch
import torch.nn.functional as F

FP8 = {True: (4, 15, 0.9375), False: (5, 31, 0.875)}
MX4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def as_bytes(*columns):
    return torch.cat([column.contiguous().view(torch.uint8) for column in columns], 1)


def read(columns, dtype):
    return torch.empty(columns.shape, dtype=torch.uint8).copy_(columns).view(dtype)


def pad(matrix, multiple):
    return F.pad(matrix, (0, -matrix.shape[1] % multiple))


def over(numerator, denominators):
    """torch would multiply by a reciprocal."""
    return torch.full_like(denominators, numerator) / denominators


def pack(codes, bits):
    shifts = torch.arange(0, 8, bits)
    return (codes.long().unflatten(1, (-1, len(shifts))) << shifts).sum(2).to(torch.uint8)


def unpack(packed, bits):
    return (packed.long()[..., None] >> torch.arange(0, 8, bits)).flatten(1) % 2**bits


def to_fused8(x, on_gpu):
    x = x.float()
    low, high = x.aminmax(dim=1, keepdim=True)
    inverse = over(255, high - low + (1e-20 if on_gpu else 1e-8))
    codes = ((x - low) * inverse).round().to(torch.uint8)
    return as_bytes(pad(codes, 4 if on_gpu else 1), (high - low) / 255, low)


def to_nbit(x, bits, ranges=None):
    x, top = x.float(), 2**bits - 1
    low, high = x.aminmax(dim=1, keepdim=True) if ranges is None else ranges.float().split(1, 1)
    bias = low.half()
    scale = ((high - bias.float()) / top).half()
    scale[scale == 0] = 1
    codes = ((x - bias.float()) * over(1, scale.float())).round().clamp(0, top)
    return as_bytes(pack(codes, bits), scale, bias)


def from_fused(rows, bits, scaling_dtype):
    size = 2 * scaling_dtype.itemsize
    scale, bias = read(rows[:, -size:], scaling_dtype).double().split(1, 1)
    return (unpack(rows[:, :-size], bits) * scale + bias).float()


def minifloats(ebits, bias):
    steps = 2 ** (7 - ebits)
    parts = (divmod(code, steps) for code in range(128))
    values = [2.0 ** (max(e, 1) - bias) * ((e > 0) + f / steps) for e, f in parts]
    return torch.tensor(values, dtype=torch.float64)


def to_hfp8(x, ebits, bias, largest):
    table = minifloats(ebits, bias)
    middles = (table[1:] + table[:-1]) / 2
    magnitudes = x.double().abs().nan_to_num(math.inf).clamp(max=largest).contiguous()
    down, up = (torch.bucketize(magnitudes, middles, right=right) for right in (False, True))
    return (torch.where(down % 2 == 0, down, up) + 128 * x.signbit()).to(torch.uint8)


def from_hfp8(codes, ebits, bias):
    table = minifloats(ebits, bias).float()
    return torch.cat([table, -table])[codes.long()]


def _to_fp8(x, forward, least, markers):
    factor = over(FP8[forward][2], 1e-20 + x.abs().amax(1, keepdim=True).clamp(min=least))
    return as_bytes(to_hfp8(x * factor, *FP8[forward]), factor, markers.int()[:, None])


def to_fp8_rows(x, forward):
    return _to_fp8(pad(x.float(), 4), forward, 1e-20 if len(x) > 20 else 0, torch.zeros(len(x)))


def from_fp8_rows(rows, forward):
    return from_hfp8(rows[:, :-8], *FP8[forward][:2]) / read(rows[:, -8:-4], torch.float32)


def to_fp8_blocks(x, forward, size):
    count, padding = math.ceil(x.shape[1] / size), -x.shape[1] % size
    further = padding == 0 and len(x) > 1
    markers = [-(count - 1 - j + further) for j in range(count - 1)] + [padding]
    blocks = pad(x.float(), size).reshape(-1, size)
    return _to_fp8(blocks, forward, 0, torch.tensor(markers * len(x))).view(len(x), -1)


def from_fp8_blocks(rows, forward, size):
    blocks = rows.reshape(-1, size + 8)
    used = torch.arange(size) < size - read(blocks[:, -4:], torch.int32)
    return from_fp8_rows(blocks, forward)[used].view(len(rows), -1)


def to_mx4(x, size, mode, high_first=False):
    groups = pad(x.double(), size).reshape(-1, size)
    half_fraction, exponent = groups.abs().amax(1, keepdim=True).clamp(min=2.0**-126).frexp()
    goes_up = 2 * half_fraction > {0: math.sqrt(2), 1: 2, 2: 1.75, 4: 1}[mode]
    power = (exponent - 1 + goes_up - 2).clamp(-127, 125)
    scaled = groups.abs() / 2 ** power.double()
    index = torch.bucketize(scaled, (MX4[1:] + MX4[:-1]) / 2, right=True)
    codes = index + 8 * groups.signbit()
    if high_first:
        codes = (codes * (index > 0)).unflatten(1, (-1, 2)).flip(2).flatten(1)
    return as_bytes(pack(codes, 4), (power + 127).to(torch.uint8)).view(len(x), -1)


def from_mx4(rows, size, high_first=False):
    groups = rows.reshape(-1, size // 2 + 1)
    codes = unpack(groups[:, :-1], 4)
    if high_first:
        codes = codes.unflatten(1, (-1, 2)).flip(2).flatten(1)
    table = torch.cat([MX4, -MX4 if high_first else 0 - MX4])
    return (table[codes] * 2 ** (groups[:, -1:].double() - 127)).float().view(len(rows), -1)


def to_msfp(x, size, mbits, bias, largest):
    def rounded(box):
        exponents = box.frexp().exponent.double() - 1
        shared = box.abs().amax(1, keepdim=True).clamp(min=2.0**-127).frexp().exponent - 1
        step = 2 ** (shared - mbits + (1 - bias - exponents).clamp(min=0))
        return (step * (box.abs() / step).round()).clamp(max=largest).copysign(box)

    return torch.cat([rounded(box) for box in x.double().split(size, 1)], 1).float()
