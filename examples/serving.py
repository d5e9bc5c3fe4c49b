"""Trains the MovieLens model, quantizes it to each format, and compares size, error and latency.

Run it from the repository's root, as `python -m examples.serving`.
"""

import argparse
import functools
import statistics
import timeit
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import fbgemm_jit as fj
from examples.movielens import EPOCHS, Batch, Fused, evaluate, load_data, time_learning

FORMATS = ("fp32", "fp16", "fp8", "int8", "int4", "int2")
HEADINGS = ("size, KiB", "test RMSE", "lookup, ms")
DIGITS = (0, 4, 3)


class Result(NamedTuple):
    kibibytes: float
    error: float
    milliseconds: float


@torch.no_grad()
def measure(models: dict[str, Fused], test: Batch) -> dict[str, Result]:
    """The latency is that of looking up the whole test split in one call."""
    errors = {name: evaluate(model, test) for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(30):  # in turns, so that noise falls on all alike
        for name, model in models.items():
            lookup = functools.partial(model.tables, test.indices, test.offsets)
            seconds[name].append(timeit.timeit(lookup, number=5) / 5)
    return {
        name: Result(
            model.tables.weights.nbytes / 1024, errors[name], 1e3 * statistics.median(seconds[name])
        )
        for name, model in models.items()
    }


def plot(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    figure.suptitle("MovieLens model by row format (lower is better)")
    for column, axes in enumerate(figure.subplots(1, len(HEADINGS), sharey=True)):
        bars = axes.barh(list(results), [result[column] for result in results.values()])
        axes.bar_label(bars, fmt=f"%.{DIGITS[column]}f", padding=3)
        axes.set_xlabel(HEADINGS[column])
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--plot", type=Path, default=Path("build/serving.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    sizes, train, _, test = load_data()
    model = Fused(sizes)
    for _ in range(options.epochs):
        time_learning(model, train)
    models = {"trained": model} | {name: fj.quantize(model, name) for name in FORMATS}
    results = measure(models, test)

    print(f"MovieLens ratings, from GroupLens Research\n{models['int4'].tables}\n")
    print(f"{'':8}" + "".join(f"{heading:>12}" for heading in HEADINGS))
    for name, result in results.items():
        cells = (f"{value:12.{digits}f}" for value, digits in zip(result, DIGITS, strict=True))
        print(f"{name:8}{''.join(cells)}")
    plot(results, options.plot)
    print(f"\nThe plot is in {options.plot}")


if __name__ == "__main__":
    main()
