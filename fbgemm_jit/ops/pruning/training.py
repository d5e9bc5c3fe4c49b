"""In-training pruning, in which a table has rows for only the most used of its ids.

Each id has an *address*, which is its row, and a *utility*, which counts its uses. Ids with no row
of their own share row 0. `buffer_offsets` says where each table's ids lie among those of all.
"""

import itertools

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import INTEGERS, require
from fbgemm_jit.ops.declare import no_result, operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, read_size, run
from fbgemm_jit.ops.pooled.blocks import upload
from fbgemm_jit.ops.schema import FirstWritten, SymInt, Written
from fbgemm_jit.ops.segments import SHARED_MESSAGES
from fbgemm_jit.runtime.backends import backend_of

_MESSAGES = (
    *SHARED_MESSAGES,
    "{ids} has the id {1} in feature {0}, but table {2} has {3} ids. If it is sharded by rows, "
    "make its unpruned size a multiple of the number of ranks",
    "address_lookup[{0}] is {1}, which int32 values cannot hold",
)
_REMAP = Operation("steps", "remap", "RemapIds", _MESSAGES)
# How many ids a CPU thread takes at a time. A GPU thread takes one.
_CPU_RUN = 1024

_UTILITIES = torch.float32, torch.float64
# FBGEMM's constants: what each pruning leaves of a utility, and how many ids one sample stands for.
_DECAY, _IDS_PER_SAMPLE = 0.98, 23

# A feature's first position in the values, its number of ids, and its table.
_Feature = tuple[int, int, int]


def _tables(
    addresses: Tensor, buffer_offsets: Tensor, emb_sizes: Tensor
) -> list[tuple[slice, int]]:
    """Gives each table's span of ids, and its number of rows. The host waits for them."""
    device = addresses.device
    checks.check_tensor("address_lookups", addresses, 1, INTEGERS, device)
    ends = checks.offsets("buffer_offsets", buffer_offsets, device).tolist()
    sizes = checks.vector("emb_sizes", emb_sizes, device)
    sizes = checks.leading("emb_sizes", sizes, len(ends) - 1, "one for each table")
    for t, (least, end) in enumerate(zip([0, *ends], ends, strict=False)):
        message = "buffer_offsets[{}] is {}, but must be from {} to {}"
        require(least <= end <= len(addresses), message, t, end, least, len(addresses))
    tables = []
    for t, rows in enumerate(sizes.tolist()):
        most = torch.iinfo(addresses.dtype).max
        require(0 <= rows <= most, "emb_sizes[{}] is {}, but must be from 0 to {}", t, rows, most)
        tables.append((slice(ends[t], ends[t + 1]), rows))
    return tables


@operator("init_address_lookup", no_result)
def init_address_lookup(
    address_lookups: Written, buffer_offsets: Tensor, emb_sizes: Tensor
) -> None:
    """Gives each table's `emb_sizes` rows to its first ids, and has the other ids share row 0."""
    tables = _tables(address_lookups, buffer_offsets, emb_sizes)
    with checks.writable("address_lookups", address_lookups, address_lookups.device) as addresses:
        for span, rows in tables:
            placed = addresses[span].zero_()[:rows]
            torch.arange(len(placed), out=placed)


def _threshold(utilities: Tensor, rows: int, iteration: int) -> Tensor:
    """Estimates, from a sample, the utility that only as many ids exceed as there are rows."""
    count = len(utilities) // _IDS_PER_SAMPLE
    sample = utilities[iteration % _IDS_PER_SAMPLE :: _IDS_PER_SAMPLE][:count]
    sample = sample if count else utilities
    # In float32, so that the same sample is chosen as in FBGEMM.
    sizes = torch.tensor([rows, len(utilities), len(sample)], dtype=torch.float32, device="cpu")
    place = int((1 - sizes[0] / sizes[1]).clamp(min=0) * sizes[2])
    return sample.sort().values[min(place, len(sample) - 1)]


def _hand_over(addresses: Tensor, is_useful: Tensor) -> Tensor:
    """Gives the rows of useless ids to useful ones that have none, in order, and lists them."""
    has_row = addresses != 0
    givers, takers = (has_row & ~is_useful).nonzero()[:, 0], (is_useful & ~has_row).nonzero()[:, 0]
    count = min(len(givers), len(takers))
    rows = addresses[givers[:count]]
    addresses[takers[:count]] = rows
    addresses[givers[:count]] = 0
    return rows.long()


def _fake_prune(
    iteration: int, decays: bool, addresses: Tensor, utilities: Tensor, offsets: Tensor, _: Tensor
) -> tuple[Tensor, Tensor]:
    ends = addresses.new_empty(offsets.shape, dtype=torch.int64)
    return ends.new_empty(read_size(ends)), ends


@operator("_prune_tables", _fake_prune)
def _prune_tables(
    iteration: SymInt,
    decays: bool,
    address_lookups: Written,
    row_utils: Written,
    buffer_offsets: Tensor,
    emb_sizes: Tensor,
) -> tuple[Tensor, Tensor]:
    device, tables = address_lookups.device, _tables(address_lookups, buffer_offsets, emb_sizes)
    _check_utilities("row_utils", row_utils, address_lookups)
    moved = []
    with (
        checks.writable("address_lookups", address_lookups, device) as addresses,
        checks.writable("row_utils", row_utils, device) as utilities,
    ):
        if decays:
            utilities.mul_(_DECAY)
        for span, rows in tables:
            own = utilities[span]
            threshold = _threshold(own, rows, iteration) if len(own) else 0
            moved.append(_hand_over(addresses[span], own > threshold))
    ends = [*itertools.accumulate(map(len, moved), initial=0)]
    # As in FBGEMM, a 0 stands in for an empty list.
    listed = torch.cat(moved) if ends[-1] else address_lookups.new_zeros(1, dtype=torch.int64)
    return listed, torch.tensor(ends, device=device)


@operator("prune_embedding_tables", composite=True)
def prune_embedding_tables(
    iter: int,
    pruning_interval: int,
    address_lookups: Written,
    row_utils: Written,
    buffer_offsets: Tensor,
    emb_sizes: Tensor,
) -> tuple[Tensor, Tensor, SymInt]:
    """Moves rows from little-used ids to much-used ones. Gives those rows, offsets and number."""
    rows, ends = torch.ops.fbgemm_jit._prune_tables(
        iter, bool(iter > pruning_interval), address_lookups, row_utils, buffer_offsets, emb_sizes
    )
    return rows, ends, ends[-1].item()


def _check_utilities(name: str, utilities: Tensor, addresses: Tensor) -> None:
    checks.check_tensor(name, utilities, 1, _UTILITIES, addresses.device)
    checks.leading(name, utilities, len(addresses), "one for each address")


def _features(
    buffer_idx: Tensor, lengths: Tensor, offsets: Tensor, id_count: int, table_count: int
) -> list[_Feature]:
    """Checks each feature's table and span of ids, and lists them.

    Callers keep these three tensors on the CPU, so reading them waits for nothing.
    """
    counts = checks.vector("feature_lengths", lengths, lengths.device).tolist()
    firsts, tables = (
        checks.leading(
            name, checks.vector(name, tensor, tensor.device), len(counts), "one for each feature"
        ).tolist()
        for name, tensor in (("feature_offsets", offsets), ("buffer_idx", buffer_idx))
    )
    features, free = [*zip(firsts, counts, tables, strict=True)], 0
    for (first, count, table), f in sorted((each, f) for f, each in enumerate(features) if each[1]):
        message = "feature {} has {} ids from position {} of values, but only {} to {} are free"
        require(free <= first < first + count <= id_count, message, f, count, first, free, id_count)
        message = "buffer_idx[{}] is {}, but there are {} tables"
        require(0 <= table < table_count, message, f, table, table_count)
        free = first + count
    return features


def _entries(
    name: str, ids: Tensor, features: list[_Feature], addresses: Tensor, ends: Tensor, writes: bool
) -> Tensor:
    """Gives each id's place among the addresses, and if it `writes`, replaces it by its address."""
    starts = [*itertools.accumulate((count for _, count, _ in features), initial=0)]
    shifts = [(f[0] - start) * bool(f[1]) for f, start in zip(features, starts, strict=False)]
    described = upload(ids, [*starts, *shifts, *(table for _, _, table in features)])
    count, run_size = starts[-1], 1 if backend_of(ids).is_gpu else _CPU_RUN
    entries = empty(ids, (count,), torch.int64)
    run(
        _REMAP,
        entries,
        *(-(-count // run_size), run_size, count, len(features)),
        *described.split([len(starts), len(features), len(features)]),
        *(Integers(ids), Integers(addresses), entries),
        *(len(ends), Integers(ends), len(addresses), None, writes),
        ids=name,
        offsets="buffer_offsets",
    )
    return entries


def _count_uses(utilities: Tensor, entries: Tensor) -> None:
    """Adds each entry's uses to its utility.

    It adds each count whole, since adding 1 to a large float32 would leave it as it is.
    """
    entries = entries.sort().values
    counts = torch.searchsorted(entries, entries, right=True) - torch.searchsorted(entries, entries)
    # A GPU may not have reported a bad id yet. Its entry of -1 then writes what entry 0 does.
    counts = torch.where(entries < 0, (entries == 0).sum(), counts)
    entries.clamp_(min=0)
    utilities.scatter_(0, entries, utilities.gather(0, entries) + counts)


@operator("_remap_ids", no_result)
def _remap_ids(
    buffer_idx: Tensor,
    feature_lengths: Tensor,
    feature_offsets: Tensor,
    values: Written,
    address_lookup: Tensor,
    row_util: Written,
    buffer_offsets: Tensor,
    full_values_list: list[Tensor] | None,
    counts_uses: bool,
) -> None:
    device = values.device
    checks.check_tensor("values", values, 1, INTEGERS, device)
    ends = checks.offsets("buffer_offsets", buffer_offsets, device)
    if len(ends) == 1 or not len(values):
        return
    features = _features(buffer_idx, feature_lengths, feature_offsets, len(values), len(ends) - 1)
    if not any(count for _, count, _ in features):
        return
    addresses = checks.vector("address_lookup", address_lookup, device)
    require(len(addresses) > 0, "address_lookup is empty, but there are ids to remap")
    _check_utilities("row_util", row_util, addresses)
    uses = None
    if counts_uses and full_values_list is not None:
        ids, spans = _joined(full_values_list, features, device)
        uses = _entries("full_values_list", ids, spans, addresses, ends, writes=False)
    with (
        checks.writable("values", values, device) as ids,
        checks.writable("row_util", row_util, device) as utilities,
    ):
        entries = _entries("values", ids, features, addresses, ends, writes=True)
        if counts_uses:
            _count_uses(utilities, entries if uses is None else uses)


def _joined(
    parts: list[Tensor], features: list[_Feature], device: torch.device
) -> tuple[Tensor, list[_Feature]]:
    """Joins features' own lists of ids. As in FBGEMM, those with no other ids do not count."""
    message = "full_values_list has {} tensors, but there are {} features"
    require(len(parts) >= len(features), message, len(parts), len(features))
    parts = [
        checks.vector(f"full_values_list[{f}]", parts[f], device)[: None if count else 0]
        for f, (_, count, _) in enumerate(features)
    ]
    firsts = itertools.accumulate(map(len, parts), initial=0)
    spans = zip(firsts, map(len, parts), (table for _, _, table in features), strict=False)
    return torch.cat(parts), [*spans]


@operator("remap_indices_update_utils", composite=True)
def remap_indices_update_utils(
    iter: int,
    buffer_idx: Tensor,
    feature_lengths: Tensor,
    feature_offsets: Tensor,
    values: Written,
    address_lookup: Tensor,
    row_util: Written,
    buffer_offsets: Tensor,
    full_values_list: list[Tensor] | None = None,
    update_util: bool | None = None,
) -> FirstWritten:
    """Replaces features' ids in `values` by their rows, and now and then counts their uses."""
    if update_util is None:
        update_util = bool(iter < 10 or (iter < 100 and iter % 19 == 18) or iter % 39 == 38)
    features = buffer_idx, feature_lengths, feature_offsets
    tables = address_lookup, row_util, buffer_offsets
    torch.ops.fbgemm_jit._remap_ids(*features, values, *tables, full_values_list, update_util)
    return values
