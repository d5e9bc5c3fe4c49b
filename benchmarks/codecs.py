"""The quantize operators' speed: on the CPU beside the FBGEMM wheel, on a GPU beside a copy."""

import functools
import importlib
import importlib.util
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import fbgemm_jit as fj
from benchmarks.timing import race, speedup

# Part of a large table, a batch of pooled rows on its way to another rank, and a narrow table.
SHAPES = ((250_000, 128), (2048, 1024), (20_000, 32))
GPU_SHAPE = (1_000_000, 128)
_E2M1 = (8, 2, 3, 6.0)

# A label, the operator's name, and its arguments.
Case = tuple[str, str, tuple[Any, ...]]


def _both_ways(
    label: str, x: Tensor, encoder: str, options: tuple[Any, ...], decoder: str, *rest: Any
) -> Iterator[Case]:
    yield f"to {label}", encoder, (x, *options)
    yield f"from {label}", decoder, (getattr(fj.ops, encoder)(x, *options), *rest)


def _fused8(x: Tensor) -> Iterator[Case]:
    label, number = _named("fused 8-bit", x)
    names = "FloatOrHalfToFused8BitRowwiseQuantized", "Fused8BitRowwiseQuantizedToFloatOrHalf"
    return _both_ways(label, x, names[0], (), names[1], number)


def _nbit(x: Tensor, bits: int) -> Iterator[Case]:
    label, number = _named(f"n-bit ({bits})", x)
    encoder = "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf"
    decoder = "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf"
    return _both_ways(label, x, encoder, (bits,), decoder, bits, number)


def _named(label: str, x: Tensor) -> tuple[str, int]:
    return (label, 0) if x.dtype is torch.float32 else (f"{label}, fp16", 1)


def _common_cases(x: Tensor) -> Iterator[Case]:
    yield from _fused8(x)
    yield from _fused8(x.half())
    yield from _nbit(x, 4)
    yield from _both_ways(
        "HFP8", x, "FloatToHFP8Quantized", (4, 7, 240.0), "HFP8QuantizedToFloat", 4, 7
    )
    yield from _both_ways("MX4", x, "quantize_mx", (*_E2M1, 32), "dequantize_mx", 32)


def _cpu_cases(x: Tensor) -> Iterator[Case]:
    yield from _common_cases(x)
    for values, bits in ((x.half(), 4), (x, 2), (x, 8)):
        yield from _nbit(values, bits)
    yield from _both_ways("bfloat16", x, "FloatToBfloat16Quantized", (), "Bfloat16QuantizedToFloat")
    encoded = fj.ops.FloatToFused8BitRowwiseQuantized(x)
    yield "from fused 8-bit, bf16", "Fused8BitRowwiseQuantizedToBfloat16", (encoded,)


def _gpu_cases(x: Tensor) -> Iterator[Case]:
    yield from _common_cases(x)
    names = "FloatToFP8RowwiseQuantized", "FP8RowwiseQuantizedToFloat"
    yield from _both_ways("FP8 rowwise", x, names[0], (True,), names[1], True)
    names = "FloatToPaddedFP8RowwiseQuantized", "PaddedFP8RowwiseQuantizedToFloat"
    yield from _both_ways("padded FP8", x, names[0], (True, 64), names[1], True, 64, x.shape[1])


def run(thread_counts: Sequence[int], shapes: Sequence[tuple[int, int]] = SHAPES) -> None:
    sides: dict[str, Any] = {"ours": fj.ops}
    if importlib.util.find_spec("fbgemm_gpu") is None:
        print("fbgemm-gpu-cpu is not installed, so its column stays empty.")
    else:
        importlib.import_module("fbgemm_gpu.quantize")
        sides["wheel"] = torch.ops.fbgemm
    print("| Shape | Conversion | Threads | Ours, ms | x wheel |\n|---|---|--:|--:|--:|")
    for rows, dim in shapes:
        for label, name, arguments in _cpu_cases(_values(rows, dim, "cpu")):
            calls = {
                side: [functools.partial(getattr(space, name), *arguments)]
                for side, space in sides.items()
            }
            if "wheel" in calls:
                # Which way the wheel rounds a tie in this operator depends on the CPU.
                rtol = 2**-7 if name == "Fused8BitRowwiseQuantizedToBfloat16" else 0
                ours, theirs = (call() for [call] in calls.values())
                if not (ours.allclose(theirs, rtol, 0) if rtol else ours.equal(theirs)):
                    raise AssertionError(f"{name} does not give what the wheel does")
            for threads in thread_counts:
                torch.set_num_threads(threads)
                seconds = race(calls)
                time = f"{1e3 * statistics.median(seconds['ours']):.3f}"
                ratio = (
                    f"{speedup(seconds['ours'], seconds['wheel']):.2f}" if len(calls) > 1 else ""
                )
                print(f"| {rows} x {dim} | {label} | {threads} | {time} | {ratio} |", flush=True)


def run_on_gpu(shape: tuple[int, int] = GPU_SHAPE) -> None:
    x = _values(*shape, "cuda")
    bandwidth = 2 * x.nbytes / _gpu_seconds(functools.partial(torch.empty_like(x).copy_, x))
    print(f"{torch.cuda.get_device_name()} copies {bandwidth / 1e9:.0f} GB/s.\n")
    print(f"| Conversion of {shape[0]} x {shape[1]} | ms | Of the copy |\n|---|--:|--:|")
    for label, name, arguments in _gpu_cases(x):
        call = functools.partial(getattr(fj.ops, name), *arguments)
        moved, seconds = arguments[0].nbytes + call().nbytes, _gpu_seconds(call)
        print(f"| {label} | {1e3 * seconds:.3f} | {moved / seconds / bandwidth:.0%} |", flush=True)
    fj.ops.synchronize()


def _gpu_seconds(call: Callable[[], object]) -> float:
    """A GPU is steady, so it needs less time than `race` takes."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(50)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))) / 1e3


def _values(rows: int, dim: int, device: str) -> Tensor:
    """The wheel's MX4 errs just under a power of two and at 1.75 times one, so none is there."""
    x = torch.randn(rows, dim, device=device, generator=torch.Generator(device).manual_seed(0))
    x.view(torch.int32).bitwise_and_(~0x180).bitwise_or_(0x80)
    return x
