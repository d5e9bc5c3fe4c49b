"""Lookups and operators from C++ through `export_library`, beside the wheel's library and torch.

One C++ process has all sides. FBGEMM's library is opened first and so keeps its names, and ours are
called by their names in `fbgemm_jit`.
"""

import collections
import dataclasses
import importlib.util
import itertools
import math
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fbgemm_jit as fj
from benchmarks import serving, timing
from benchmarks.shapes import MAIN, Shape, make_batches
from examples.deploy import build_program
from fbgemm_jit.export.calls import calls_of

SOURCE = Path(__file__).with_suffix(".cpp")
# The wheel's libraries need libtorch.so, and do not say where it is.
LINKING = "-Wl,--no-as-needed", "-ltorch"
SHAPES = (dataclasses.replace(MAIN[0], name="multi-hot", rows=200_000), MAIN[2], MAIN[3])
FORMATS = ("int8", "int4")
BATCHES = (1, 32, 2048)
_FEATURES, _BAG = 26, 5
# A name, an operator or the path of a module, and the arguments of each call.
Side = tuple[str, str, list[list[Any]]]
Figures = dict[tuple[str, str], list[float]]


def run(names: Sequence[str] | None = None, formats: Sequence[str] = FORMATS) -> None:
    """`names` chooses among the shapes and "operators"."""
    program = SOURCE.parent.parent / "build" / f"library-benchmark-{torch.__version__}"
    if not program.exists() or program.stat().st_mtime < SOURCE.stat().st_mtime:
        program.parent.mkdir(exist_ok=True)
        build_program(SOURCE, program, "-O2", *LINKING)
    shapes = [shape for shape in SHAPES if not names or shape.name in names]
    if shapes:
        run_lookups(program, shapes, [each for each in formats if each in FORMATS])
    if not names or "operators" in names:
        run_operators(program)


def run_lookups(
    program: Path, shapes: Sequence[Shape], formats: Sequence[str], batches: Sequence[int] = BATCHES
) -> None:
    """Each ratio is given for one of torch's threads, and then for all."""
    print(
        "| Shape | Format | Batch | × wheel | Drop-in × wheel | Operator × torch's "  # noqa: RUF001
        "| Median, 99th, µs | The wheel's |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    pairs = ("module", "wheel's module"), ("drop-in", "wheel's module"), ("operator", "torch")
    threads, ratios = ("1", str(torch.get_num_threads())), []
    for shape, format in itertools.product(shapes, formats):
        with tempfile.TemporaryDirectory() as name:
            races = _lookups(shape, format, batches, Path(name))
            figures = _time(program, Path(name), races, threads[1])
        for size in batches:
            times = ([figures[f"{size} {s}", n] for s in pair] for pair in pairs for n in threads)
            ratios.append([timing.speedup(*each) for each in times])
            cells = _in_pairs(ratios[-1])
            for side in pairs[0]:
                cuts = statistics.quantiles(figures[f"{size} {side}", "latency"], n=100)
                cells += f" | {1e6 * cuts[49]:.0f}, {1e6 * cuts[98]:.0f}"
            print(f"| {shape.name} | {format} | {size} | {cells} |", flush=True)
    means = [*map(statistics.geometric_mean, zip(*ratios, strict=True))]
    print(f"| geometric mean | | | {_in_pairs(means)} | | |\n")


def _in_pairs(ratios: Sequence[float]) -> str:
    return " | ".join(f"{ratios[i]:.2f}, {ratios[i + 1]:.2f}" for i in range(0, len(ratios), 2))


def run_operators(program: Path, batches: Sequence[int] = BATCHES) -> None:
    calls = {size: _operator_calls(size) for size in batches}
    races = [
        [
            (f"{size} {name} {space}", f"{space}::{name}", [call])
            for space in ("fbgemm_jit", "fbgemm")
        ]
        for size in batches
        for name, call in calls[size].items()
    ]
    model = nn.Module()
    model.forward = lambda: [getattr(fj.ops, k)(*call) for k, call in calls[batches[0]].items()]
    with tempfile.TemporaryDirectory() as folder:
        fj.export_library(model, Path(folder) / "operators.so", example_inputs=())
        figures = _time(program, Path(folder), races, "1")
    headings = " | ".join(f"Batch {size}: µs, over the wheel" for size in batches)
    print(f"| Operator | {headings} |\n|---|{'--:|' * len(batches)}")
    for name in calls[batches[0]]:
        cells = []
        for size in batches:
            ours, wheel = (figures[f"{size} {name} {s}", "1"] for s in ("fbgemm_jit", "fbgemm"))
            excess = statistics.median(a - b for a, b in zip(ours, wheel, strict=True))
            cells.append(f"{1e6 * statistics.median(ours):.1f}, {1e6 * excess:+.1f}")
        print(f"| `{name}` | {' | '.join(cells)} |")


def _lookups(shape: Shape, format: str, batches: Sequence[int], folder: Path) -> list[list[Side]]:
    """Saves each side's module, and gives a race for each size of batch."""
    tables = serving.Ours(shape, format).module
    modules = {"module": tables, "drop-in": serving.DropIn(tables).module}
    modules["wheel's module"] = serving.Wheel(tables).module
    for name, module in modules.items():
        (scripted := torch.jit.script(module)).save(folder / f"{name}.pt")
        if name != "wheel's module":
            fj.export_library(scripted, folder / f"{name}.so")
    bare, races = serving.Torch(shape, tables), list[list[Side]]()
    for size in batches:
        bare.shape = sized = dataclasses.replace(shape, batch=size)
        drawn = make_batches(sized, max(8, 2048 // size))
        pairs: list[list[Any]] = [[batch.indices, batch.offsets] for batch in drawn]
        ((operator, arguments),) = calls_of(tables, tuple(pairs[0]))
        # Scripts and AOTInductor pass None for a list that is empty.
        constants = [None if type(each) is list else each for each in [*arguments.values()][2:]]
        (bag,) = bare.modules
        merged = (bare.forward(batch).args[:2] for batch in drawn)  # type: ignore[attr-defined]
        options = False, 0, False, None, None, True
        races.append(
            [
                *((f"{size} {name}", str(folder / f"{name}.pt"), pairs) for name in modules),
                (f"{size} operator", operator, [pair + constants for pair in pairs]),
                (
                    f"{size} torch",
                    bag.lookup._qualified_op_name,
                    [[bag.rows, *pair, *options] for pair in merged],
                ),
            ]
        )
    return races


def _operator_calls(batch: int) -> dict[str, list[Any]]:
    """Those of a TorchRec model's request. The wheel has no other of ours for the CPU."""
    lengths = torch.randint(2 * _BAG + 1, (_FEATURES, batch), dtype=torch.int32)
    flat, total = lengths.flatten(), int(lengths.sum())
    offsets, ids = fj.ops.asynchronous_complete_cumsum(flat), torch.randint(1000, (total,))
    order, bags = torch.randperm(_FEATURES).int(), torch.randperm(len(flat)).int()
    pooled = [torch.randn(batch, 64 * _FEATURES // 2) for _ in range(2)]
    return {
        "asynchronous_complete_cumsum": [flat],
        "segment_sum_csr": [batch, torch.arange(_FEATURES + 1).int(), flat],
        "offsets_range": [offsets[:-1].clone(), total],
        "permute_1D_sparse_data": [bags, flat, ids, None, total],
        "permute_2D_sparse_data": [order, lengths, ids, None, total],
        "permute_2D_sparse_data_input1D": [order, flat, ids, batch, None, total],
        "jagged_to_padded_dense": [torch.randn(total, 16), [offsets], [2 * _BAG], 0.0],
        "merge_pooled_embeddings": [pooled, batch, torch.device("cpu"), 1],
    }


def _time(program: Path, folder: Path, races: list[list[Side]], threads: str) -> Figures:
    """Runs the races with the folder's libraries, once their sides are seen to agree."""
    torch.save(races, folder / "races")
    wheel: Any = importlib.util.find_spec("fbgemm_gpu")
    libraries = *sorted(Path(wheel.origin).parent.glob("fbgemm_gpu_*.so")), *folder.glob("*.so")
    options = threads, str(timing.ROUNDS), str(timing.BURST_SECONDS / 8)
    output = subprocess.check_output([program, folder / "races", *options, *libraries], text=True)
    figures: Figures = collections.defaultdict(list)
    for name, kind, *numbers in (line.split("\t") for line in output.splitlines()):
        figures[name, kind] += map(float, numbers)
    for race in races:
        sums = {name: figures[name, "checksum"][0] for name, *_ in race}
        assert math.isclose(min(sums.values()), max(sums.values()), rel_tol=1e-4), sums
    return figures
