"""What a call by name costs, with padded ids, beside the flat call of the same module."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import fbgemm_jit as fj
from benchmarks.contenders import LEARNING_RATE
from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.timing import race, speedup


def run(shapes: Sequence[Shape], threads: Sequence[int]) -> None:
    """After the first time, each column is a multiple of the flat call's."""
    print(
        "| Shape | Threads | Flat forward, ms | By name | Flat step, ms | By name "
        "| With `concatenate_as` | Flat, and `split` | One feature unpooled |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for shape in shapes:
        passes = _passes(shape)
        for count in threads:
            torch.set_num_threads(count)
            cells = []
            for contenders in passes:
                flat, *others = race(contenders).values()
                cells.append(f"{1e3 * statistics.median(flat):.3g}")
                cells += [f"{speedup(flat, other):.2f}" for other in others]
            print(f"| {shape.name} | {count} | {' | '.join(cells)} |", flush=True)


def _passes(shape: Shape) -> list[dict[str, list[Callable[[], Any]]]]:
    names = [f"feature {t}" for t in range(len(shape.dims))]
    tables, mixed = (_module(shape, names, pooling) for pooling in ("sum", "none"))
    batches, grad = make_batches(shape, 8), shape.gradient()
    # Each has memory of its own, as when each feature goes through another layer.
    grads = [each.clone() for each in grad.split_with_sizes(shape.dims, 1)]
    rows_grad = torch.randn(shape.batch, shape.bag, shape.dims[-1])

    def padded(batch: Batch) -> dict[str, Tensor]:
        ids = batch.indices.view(len(names), shape.batch, shape.bag)
        return {name: each.clone() for name, each in zip(names, ids, strict=True)}

    def step(forward: Callable[[], Any], grads: Sequence[Tensor]) -> None:
        output = forward()
        torch.autograd.backward([*output.values()] if isinstance(output, dict) else output, grads)

    def split(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
        return forward().split_with_sizes(shape.dims, 1)

    def calls(module: Any, **options: Any) -> list[Callable[[], Any]]:
        return [functools.partial(module, padded(batch), **options) for batch in batches]

    def steps(forwards: Sequence[Any], grads: Sequence[Tensor]) -> list[Callable[[], Any]]:
        return [functools.partial(step, forward, grads) for forward in forwards]

    flat: list[Any] = [functools.partial(tables, b.indices, b.offsets) for b in batches]
    by_name = calls(tables)
    torch.testing.assert_close(torch.cat([*by_name[0]().values()], 1), flat[0](), rtol=0, atol=0)
    return [
        {"flat": [*map(torch.no_grad(), flat)], "by name": [*map(torch.no_grad(), by_name)]},
        {
            "flat": steps(flat, [grad]),
            "by name": steps(by_name, grads),
            "concatenated": steps(calls(tables, concatenate_as="all"), [grad]),
            "split": steps([functools.partial(split, forward) for forward in flat], grads),
            "mixed": steps(calls(mixed), [*grads[:-1], rows_grad]),
        },
    ]


def _module(shape: Shape, names: Sequence[str], pooling: Any) -> fj.TableBatchedEmbedding:
    """The last feature has `pooling`, and the rest are sums."""
    features = {name: fj.Feature(t) for t, name in enumerate(names)}
    features[names[-1]] = fj.Feature(len(names) - 1, pooling)
    tables = [fj.Table(shape.rows, dim) for dim in shape.dims]
    return fj.TableBatchedEmbedding(
        tables, fj.optim.RowwiseAdagrad(LEARNING_RATE), features=features
    )
