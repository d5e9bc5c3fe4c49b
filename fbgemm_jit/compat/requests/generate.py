"""`generate_requests`: batches for tests and benchmarks, random or from a file."""

import dataclasses

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.requests import random_ids
from fbgemm_jit.compat.requests.batches import get_device
from fbgemm_jit.errors import InputError


@dataclasses.dataclass
class TBERequest:
    """One batch for a table-batched module."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None = None
    Bs_per_feature_per_rank: list[list[int]] | None = None

    def unpack_2(self) -> tuple[Tensor, Tensor]:
        """Gives the indices and the offsets."""
        return self.indices, self.offsets

    def unpack_3(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Gives the indices, the offsets and the weights."""
        return *self.unpack_2(), self.per_sample_weights

    def unpack_4(self) -> tuple[Tensor, Tensor, Tensor | None, list[list[int]] | None]:
        """Gives the indices, the offsets, the weights and the batch sizes."""
        return *self.unpack_3(), self.Bs_per_feature_per_rank


def maybe_to_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Casts a tensor, unless `dtype` is None."""
    return tensor.to(dtype or tensor.dtype)


def generate_requests_from_data_file(
    iters: int,
    B: int,
    T: int,
    L: int,
    E: int,
    weighted: bool,
    device: torch.device,
    requests_data_file: str | None = None,
    indices_file: str | None = None,
    offsets_file: str | None = None,
    tables: str | None = None,
    index_dtype: torch.dtype | None = None,
    offset_dtype: torch.dtype | None = None,
) -> list[TBERequest]:
    """Repeats one saved batch. Here `L` is a sample's ids in all the tables together."""
    if requests_data_file and not (indices_file or offsets_file):
        indices, offsets, *_ = torch.load(requests_data_file, "cpu", weights_only=True)
    elif indices_file and offsets_file and not requests_data_file:
        indices = torch.load(indices_file, "cpu", weights_only=True)
        offsets = torch.load(offsets_file, "cpu", weights_only=True)
    else:
        raise AssertionError("give either requests_data_file, or indices_file and offsets_file")
    if tables is not None:
        numbers, count = [int(each) for each in tables.split(",")], (len(offsets) - 1) // B
        expect(all(0 <= n < count for n in numbers), f"tables is {tables}; the file has {count}")
        bounds = [offsets[number * B :][: B + 1] for number in numbers]
        indices = torch.cat([indices[each[0] : each[-1]] for each in bounds])
        lengths = torch.cat([each.diff() for each in bounds])
        offsets = random_ids.offsets_of(lengths).to(offsets.dtype)
    bags, per_sample = offsets.numel() - 1, int(offsets[-1] - offsets[0]) // B
    expect(bags == T * B, f"the data has {bags} bags, but T * B is {T * B}")
    expect(per_sample == L, f"the data has {per_sample} ids for each sample, but L is {L}")
    expect(bool((indices < E).all()), f"the data has ids beyond a table of E = {E} rows")
    indices, offsets = indices.to(device, index_dtype), offsets.to(device, offset_dtype)
    weights = torch.randn(indices.shape, device=device) if weighted else None
    return [TBERequest(indices, offsets, weights) for _ in range(iters)]


def generate_requests(
    iters: int,
    B: int,
    T: int,
    L: int,
    E: int,
    reuse: float = 0.0,
    alpha: float = 1.0,
    zipf_oversample_ratio: int = 3,
    weighted: bool = False,
    requests_data_file: str | None = None,
    indices_file: str | None = None,
    offsets_file: str | None = None,
    tables: str | None = None,
    sigma_L: int | None = None,
    Ls: list[int] | None = None,
    sigma_B: int | None = None,
    emulate_pruning: bool = False,
    use_cpu: bool = False,
    deterministic_output: bool = False,
    length_dist: str = "normal",
    batch_size_dist: str = "normal",
    vbe_num_ranks: int | None = None,
    index_dtype: torch.dtype | None = None,
    offset_dtype: torch.dtype | None = None,
    Es: list[int] | None = None,
) -> list[TBERequest]:
    """Makes `iters` batches of `B` bags of `L` ids for each of `T` tables of `E` rows."""
    device = torch.device("cpu") if use_cpu else get_device()
    files = requests_data_file, indices_file, offsets_file
    if files != (None, None, None):
        expect(sigma_L is None and sigma_B is None, "a file cannot have sigma_L or sigma_B")
        return generate_requests_from_data_file(
            iters, B, T, L, E, weighted, device, *files, tables, index_dtype, offset_dtype
        )

    is_ragged = Ls is not None or sigma_L is not None
    expect(Ls is None or sigma_L is None, "give either Ls or sigma_L")
    expect(Ls is None or len(Ls) == T, f"Ls needs an entry for each of the {T} tables")
    expect(not is_ragged or reuse <= 0, "reuse needs bags of one length")
    expect(
        not emulate_pruning or (not is_ragged and sigma_B is None),
        "emulate_pruning needs bags of one length and batches of one size",
    )
    sizes, by_rank = [B] * T, None
    if sigma_B is not None:
        if vbe_num_ranks is None:
            raise AssertionError("sigma_B needs vbe_num_ranks")
        sizes, by_rank = random_ids.generate_batch_sizes_from_stats(
            B, T, sigma_B, vbe_num_ranks, batch_size_dist
        )
    if sigma_L is None:
        lengths = torch.tensor(Ls or [L] * T).repeat_interleave(torch.tensor(sizes))
        L, bounds = max(Ls or [L]), random_ids.offsets_of(lengths.repeat(iters if Ls else 1))
    else:
        L, bounds = random_ids.generate_pooling_factors_from_stats(
            iters, sizes, L, sigma_L, length_dist
        )

    batch = iters, sizes, L, E
    if alpha > 1:
        ids = random_ids.generate_indices_zipf(
            *batch,
            alpha,
            zipf_oversample_ratio,
            is_ragged,
            bounds,
            deterministic_output,
            device,
            Es,
        )
    else:
        ids = random_ids.generate_indices_uniform(*batch, is_ragged, bounds, device, Es)
    if reuse > 0:
        random_ids.update_indices_with_random_reuse(iters, sizes, L, reuse, ids, device)
    if emulate_pruning:
        random_ids.update_indices_with_random_pruning(iters, B, T, L, ids.view(iters, T, B * L))

    offsets = bounds[: sum(sizes) + 1].to(device, offset_dtype)
    return _requests(maybe_to_dtype(ids, index_dtype), iters, offsets, weighted, by_rank)


def generate_requests_for_grouped_tables(
    iters: int,
    B: int | list[int],
    T: int,
    L: int,
    E: int,
    *,
    Ls: list[int],
    feature_table_map: list[int],
    Es: list[int],
    alpha: float = 1.0,
    weighted: bool = False,
) -> list[TBERequest]:
    """Makes batches for features that share tables. Of the lists, only `Es` goes by table."""
    features = len(feature_table_map)
    sizes = [B] * features if isinstance(B, int) else B
    if not (features and set(feature_table_map) == set(range(T)) and len(Es) == T):
        raise InputError(f"feature_table_map and Es must name each of the {T} tables, and no other")
    if len(sizes) != features or len(Ls) != features:
        raise InputError(f"Ls, and a list B, need an entry for each of the {features} features")
    if min(iters, *sizes, *Es) < 1 or min(Ls) < 0:
        raise InputError("iters, B and Es must be positive, and Ls cannot be negative")
    if (max(Ls), max(Es)) != (L, E):
        raise InputError(f"L and E must be the largest of Ls and of Es, {max(Ls)} and {max(Es)}")

    device, rows = get_device(), [Es[table] for table in feature_table_map]
    lengths = torch.tensor(Ls).repeat_interleave(torch.tensor(sizes))
    bounds, batch = random_ids.offsets_of(lengths.repeat(iters)), (iters, sizes, L, E)
    if alpha > 1:
        ids = random_ids.generate_indices_zipf(*batch, alpha, 3, True, bounds, False, device, rows)
    else:
        ids = random_ids.generate_indices_uniform(*batch, True, bounds, device, rows)
    by_rank = None if isinstance(B, int) else [[size] for size in sizes]
    offsets = bounds[: sum(sizes) + 1].to(device)
    return _requests(ids, iters, offsets, weighted, by_rank)


def _requests(
    ids: Tensor, iters: int, offsets: Tensor, weighted: bool, by_rank: list[list[int]] | None
) -> list[TBERequest]:
    """Cuts the ids into a request for each iteration.

    Every iteration has the same lengths, but its own tensors.
    """
    return [
        TBERequest(
            each,
            offsets.clone(),
            torch.randn(len(each), device=offsets.device) if weighted else None,
            by_rank,
        )
        for each in ids.view(iters, int(offsets[-1]))
    ]
