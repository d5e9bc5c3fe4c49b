"""The sparse, jagged and layout operators that models use most, beside the FBGEMM wheel."""

import dataclasses
import functools
import importlib
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import fbgemm_jit as fj
from benchmarks.timing import race, speedup

Arguments = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Size:
    """Sparse features have `features` x `batch` bags, and a sequence has `sequences` of them."""

    features: int
    batch: int
    bag: int
    sequences: int
    longest: int
    dim: int


REALISTIC = Size(features=40, batch=2048, bag=10, sequences=1024, longest=100, dim=64)
TINY = Size(features=4, batch=8, bag=2, sequences=4, longest=4, dim=8)
_RANKS = 8
_REQUESTS = 8


def _offsets(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths.flatten().cumsum(0), (1, 0))


def _features(size: Size) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(2 * size.bag + 1, (size.features, size.batch), dtype=torch.int32)
    return lengths, torch.randint(1_000_000, (int(lengths.sum()),))


def _sequences(size: Size) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.randint(1, size.longest + 1, (size.sequences,))
    return torch.randn(int(lengths.sum()), size.dim), lengths, _offsets(lengths)


def _widths(size: Size) -> Tensor:
    return size.dim * 2 ** torch.randint(3, (size.features,)) // 2


def _cumsum(size: Size) -> Arguments:
    return (_features(size)[0].flatten(),)


def _segment_sums(size: Size) -> Arguments:
    return size.batch, torch.arange(size.features + 1).int(), _features(size)[0].flatten()


def _invert(size: Size) -> Arguments:
    return (torch.randperm(size.features * size.batch).int(),)


def _permute_1d(size: Size) -> Arguments:
    lengths, ids = _features(size)
    return torch.randperm(lengths.numel()).int(), lengths.flatten(), ids


def _permute_2d(size: Size) -> Arguments:
    return torch.randperm(size.features).int(), *_features(size)


def _bucketize(size: Size) -> Arguments:
    lengths, ids = _features(size)
    blocks = torch.full((size.features,), 1_000_000 // _RANKS)
    return lengths.flatten(), ids, False, False, blocks, _RANKS


def _to_dense(size: Size) -> Arguments:
    values, _, offsets = _sequences(size)
    return values, [offsets], [size.longest]


def _to_jagged(size: Size) -> Arguments:
    values, _, offsets = _sequences(size)
    return torch.randn(size.sequences, size.longest, size.dim), [offsets], len(values)


def _elementwise(size: Size) -> Arguments:
    values, _, offsets = _sequences(size)
    return values, [offsets], torch.randn(size.sequences, size.longest, size.dim)


def _index_select(size: Size) -> Arguments:
    values, lengths, _ = _sequences(size)
    return values, lengths, torch.randint(size.sequences, (size.sequences,))


def _group_select(size: Size) -> Arguments:
    inputs = [torch.randn(size.batch, size.dim) for _ in range(size.features)]
    return inputs, [torch.randint(size.batch, (size.batch,)) for _ in inputs]


def _softmax(size: Size) -> Arguments:
    values, _, offsets = _sequences(size)
    return values, offsets, size.longest


def _dense_bmm(size: Size) -> Arguments:
    values, _, offsets = _sequences(size)
    return values, offsets, torch.randn(size.sequences, size.dim, size.dim), size.longest


def _jagged_bmm(size: Size) -> Arguments:
    values, _, offsets = _sequences(size)
    return values, torch.randn_like(values), offsets, size.longest


def _permute_pooled(size: Size) -> Arguments:
    widths, order = _widths(size), torch.randperm(size.features)
    pooled = torch.randn(size.batch, int(widths.sum()))
    return pooled, _offsets(widths), order, _offsets(widths[order]), order.argsort()


def _regroup(size: Size) -> Arguments:
    widths = [part.tolist() for part in _widths(size).chunk(2)]
    keys, groups = (
        [[f"f{i}" for i in part.tolist()] for part in order.chunk(2)]
        for order in (torch.arange(size.features), torch.randperm(size.features))
    )
    return [torch.randn(size.batch, sum(part)) for part in widths], keys, widths, groups


def _pack(size: Size) -> Arguments:
    return *_sequences(size)[:2], size.longest


def _deal(size: Size) -> Arguments:
    lengths, ids = _features(size)
    return lengths.flatten().long(), ids, False, _RANKS  # the wheel wants one dtype


def _combine_lengths(size: Size) -> Arguments:
    lengths, ids = _features(size)
    parts = list(ids.split(lengths.sum(1).tolist()))
    return parts, list(lengths), [torch.empty(0) for _ in parts]


def _combine_offsets(size: Size) -> Arguments:
    ids, lengths, weights = _combine_lengths(size)
    return ids, list(map(_offsets, lengths)), weights, torch.ones(size.features, dtype=torch.bool)


def _ad_lengths(size: Size) -> Arguments:
    first_ads = _offsets(torch.randint(_REQUESTS, (size.batch,)).bincount()).int()
    return _features(size)[0].flatten(), first_ads, size.batch


def _ad_ids(size: Size) -> Arguments:
    lengths, *batch = _ad_lengths(size)
    new_offsets = _offsets(fj.ops.reorder_batched_ad_lengths(lengths, *batch)).int()
    ids = torch.randint(1_000_000, (int(lengths.sum()),))
    return _offsets(lengths).int(), ids, new_offsets, *batch


def _masked_select(size: Size) -> Arguments:
    lengths, ids = _features(size)
    return ids, lengths.flatten(), torch.rand(len(ids)) < 0.5


def _pruned_lookup(size: Size) -> Arguments:
    lengths, ids = _features(size)
    rows = 50 * size.batch
    entries = torch.randint(-1, rows // 2, (size.features * rows,), dtype=torch.int32)
    first_entries = rows * torch.arange(size.features + 1)
    return (ids % rows).int(), _offsets(lengths).int(), entries, first_entries


def _select_rows(size: Size) -> Arguments:
    values = _sequences(size)[0]
    return values, torch.randint(len(values), (len(values),))


CALLS: dict[str, Callable[[Size], Arguments]] = {
    "asynchronous_complete_cumsum": _cumsum,
    "segment_sum_csr": _segment_sums,
    "invert_permute": _invert,
    "permute_1D_sparse_data": _permute_1d,
    "permute_2D_sparse_data": _permute_2d,
    "block_bucketize_sparse_features": _bucketize,
    "jagged_to_padded_dense": _to_dense,
    "dense_to_jagged": _to_jagged,
    "jagged_dense_elementwise_add": _elementwise,
    "jagged_dense_elementwise_add_jagged_output": _elementwise,
    "jagged_dense_elementwise_mul": _elementwise,
    "jagged_index_select": _index_select,
    "group_index_select_dim0": _group_select,
    "jagged_softmax": _softmax,
    "jagged_dense_bmm": _dense_bmm,
    "jagged_jagged_bmm": _jagged_bmm,
    "permute_pooled_embs_auto_grad": _permute_pooled,
    "regroup_keyed_tensor": _regroup,
    "pack_segments": _pack,
    "bucketize_sparse_features": _deal,
    "tbe_input_combine": _combine_offsets,
    "tbe_input_combine_with_length": _combine_lengths,
    "reorder_batched_ad_lengths": _ad_lengths,
    "reorder_batched_ad_indices": _ad_ids,
    "masked_select_jagged_1d": _masked_select,
    "pruned_array_lookup": _pruned_lookup,
    "index_select_dim0": _select_rows,
}


def _race(name: str, size: Size) -> dict[str, list[float]]:
    torch.manual_seed(0)
    batches = [CALLS[name](size) for _ in range(4)]
    calls = {
        side: [functools.partial(getattr(space, name), *arguments) for arguments in batches]
        for side, space in (("ours", fj.ops), ("wheel", torch.ops.fbgemm))
    }
    torch.testing.assert_close(calls["ours"][0](), calls["wheel"][0](), rtol=1e-4, atol=1e-4)
    return race(calls)


def run(thread_counts: Sequence[int], names: Sequence[str] | None, size: Size = REALISTIC) -> None:
    if importlib.util.find_spec("fbgemm_gpu") is None:
        print("fbgemm-gpu-cpu is not installed, so there is nothing to compare with.")
        return
    importlib.import_module("fbgemm_gpu")
    print("| Operator | Threads | Ours, ms | x wheel | Tiny, µs | Over the wheel, µs |")
    print("|---|--:|--:|--:|--:|--:|")
    for threads in thread_counts:
        torch.set_num_threads(threads)
        ratios = []
        for name in (name for name in CALLS if not names or name in names):
            large, tiny = _race(name, size), _race(name, TINY)
            ratios.append(speedup(large["ours"], large["wheel"]))
            extra = statistics.median(a - b for a, b in zip(*tiny.values(), strict=True))
            print(
                f"| {name} | {threads} | {1e3 * statistics.median(large['ours']):.3f} "
                f"| {ratios[-1]:.2f} | {1e6 * statistics.median(tiny['ours']):.1f} "
                f"| {1e6 * extra:+.1f} |",
                flush=True,
            )
        if ratios:
            print(f"| geometric mean | {threads} | | {statistics.geometric_mean(ratios):.2f} | | |")
