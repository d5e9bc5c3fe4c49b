"""A cache in plain Python, which tests/ops/test_cache.py also follows through many calls."""

import bisect
import collections
import functools

import torch

from tests.ops.cases import case, offsets_of

# By FBGEMM's number for a quantized type: a value's bits, and the bytes of scale and bias.
QUANTIZED = {0: (32, 0), 1: (16, 0), 2: (8, 4), 3: (4, 4), 4: (2, 4), 6: (8, 0)}
POPULATES = (
    *("lru_cache_populate", "lfu_cache_populate", "lru_cache_populate_byte"),
    *("lfu_cache_populate_byte", "direct_mapped_lru_cache_populate_byte"),
)


def set_of(row, sets):
    x = row & (2**64 - 1)
    x = ((x ^ (x >> 33)) * 0xFF51AFD7ED558CCD) & (2**64 - 1)
    x = ((x ^ (x >> 33)) * 0xC4CEB9FE1A85EC53) & (2**64 - 1)
    return (x ^ (x >> 33)) % sets


def slot_of(tags, row):
    held = tags[set_of(row, len(tags))].tolist()
    return set_of(row, len(tags)) * len(held) + held.index(row) if row in held and row >= 0 else -1


def width_of(dim, dtype, kind=None, alignment=1):
    if kind is None:
        return dim + 8 * (dtype is torch.uint8)
    bits, extra = QUANTIZED[kind]
    return -(-(dim * bits // 8 + extra) // alignment) * alignment


def home_of(given, row):
    """A view of the row in its table."""
    weights = given.get("weights", given.get("uvm_weights"))
    first_rows = given.get("hash_size_cumsum", given.get("cache_hash_size_cumsum"))
    t = int(given["cache_index_table_map"][row])
    kind = int(given["weights_tys"][t]) if "weights_tys" in given else None
    dim = int(given["D_offsets"].diff()[t])
    width = width_of(dim, weights.dtype, kind, given.get("row_alignment"))
    return weights[int(given["weights_offsets"][t]) + (row - int(first_rows[t])) * width :][:width]


def carry(given, row, slot, back):
    home, cached = home_of(given, row), given["lxu_cache_weights"][slot]
    if home.dtype is not torch.uint8 or cached.dtype is torch.uint8:
        (home if back else cached[: len(home)]).copy_(cached[: len(home)] if back else home)
    elif back:
        values = cached[: len(home) - 8].float()
        low, span = values.min(), values.max() - values.min()
        home[:-8] = ((values - low) * (torch.tensor(255.0) / (span + 1e-20))).round()
        home[-8:] = torch.stack([span / torch.tensor(255.0), low]).view(torch.uint8)
    else:
        scale, bias = home[-8:].clone().view(torch.float32)
        cached[: len(home) - 8] = home[:-8] * scale + bias


def populated(**given):
    tags, rows = given["lxu_cache_state"], given["linear_cache_indices"].tolist()
    (sets, ways), before, flat = tags.shape, tags.flatten().tolist(), tags.view(-1)
    time, uses = given.get("time_stamp"), given.get("lfu_state")
    times = given.get("lru_state", torch.zeros_like(tags)).view(-1)
    locks = given["lxu_cache_locking_counter"] if given.get("lock_cache_line") else tags * 0
    locks, is_locking = locks.view(-1), bool(given.get("lock_cache_line"))
    asked = collections.Counter(row for row in rows if row != given["total_cache_hash_size"])
    missed = sorted(row for row in asked if row not in before)
    for row, count in asked.items():
        if uses is not None:
            uses[row] += count
        elif row in before and times[slot := before.index(row)] != time:
            times[slot], locks[slot] = time, locks[slot] + is_locking
    for row in missed:
        slots = range(set_of(row, sets) * ways, (set_of(row, sets) + 1) * ways)
        free = [slot for slot in slots if flat[slot] == -1]
        if uses is not None:
            # Among equal counts, a row that was here before goes first, and a new one stays.
            ranks = {s: (int(uses[flat[s]]), flat[s] != before[s]) for s in slots}
            ranks = {s: rank for s, rank in ranks.items() if rank < (int(uses[row]), True)}
        else:
            ranks = {s: int(times[s]) for s in slots if times[s] != time and locks[s] <= 0}
        for slot in (free or sorted(ranks, key=ranks.get))[:1]:
            flat[slot], times[slot], locks[slot] = row, time or 0, locks[slot] + is_locking
    for slot, (old, new) in enumerate(zip(before, flat.tolist(), strict=True)):
        if old != new:
            if old != -1 and "weights_tys" not in given:
                carry(given, old, slot, back=True)
            carry(given, new, slot, back=False)
    if given.get("gather_cache_stats") and rows:
        left_out = sum(row not in flat for row in missed)
        gains = [1, len(rows), len(set(rows)), len(missed), left_out, 0]
        given["uvm_cache_stats"] += torch.tensor(gains, dtype=torch.int32)


def flushed(**given):
    for slot, row in enumerate(given["lxu_cache_state"].flatten().tolist()):
        if row != -1:
            carry(given, row, slot, back=True)


def tags_of(draw, total, ways):
    """Some rows, each in its own set."""
    tags = torch.full((draw.size(3, 1), ways), -1)
    for row in draw.sample(range(total), draw.randrange(total + 1)):
        tags[set_of(row, len(tags)), draw.randrange(ways)] = row
    return tags


@case(*POPULATES, reference=populated, wheel=False)
def populate_call(draw, dtypes=None, ways=None, most_rows=9):
    is_byte, is_lru, is_direct = (word in draw.name for word in ("byte", "lru", "direct"))
    if not dtypes:
        dtypes = draw.float, draw.choice([draw.float, torch.float32, torch.float16])
    dtype, cache_dtype = (torch.uint8, torch.uint8) if is_byte else dtypes
    sizes = [draw.randint(2, most_rows) for _ in range(draw.size(3, 1))]
    dims = [4 * draw.randint(1, 20) if is_byte else draw.randint(1, 40) for _ in sizes]
    kinds = [draw.choice([*QUANTIZED]) if is_byte else None for _ in sizes]
    alignment = draw.choice([1, 4, 16])
    widths = [width_of(d, dtype, k, alignment) for d, k in zip(dims, kinds, strict=True)]
    starts = offsets_of(torch.tensor(sizes) * torch.tensor(widths) + draw.randrange(3))
    first_rows, total = offsets_of(torch.tensor(sizes)), sum(sizes)
    # The first table has a second feature, and the last feature is not cached.
    tables = [*range(len(sizes)), 0, 0]
    owners = [len(sizes), *range(1, len(sizes))]
    first_rows = torch.tensor([*first_rows[tables[:-1]], -1, total])
    tags = tags_of(draw, total, 1 if is_direct else ways or draw.choice([2, 3, 32]))
    shape = tags.numel(), max(widths if is_byte else dims) + draw.randrange(2)

    def values(dtype, *shape):
        if dtype is torch.uint8:
            return draw.ints(256 if is_byte else 64, *shape, dtype=dtype)
        return draw.floats(*shape, dtype=dtype)

    call = {
        "weights": values(dtype, int(starts[-1])),
        "hash_size_cumsum" if is_lru else "cache_hash_size_cumsum": first_rows,
        "total_cache_hash_size": total,
        "cache_index_table_map": torch.tensor(owners).repeat_interleave(torch.tensor(sizes)).int(),
        "weights_offsets": starts[tables],
        "D_offsets": offsets_of(torch.tensor(dims)[tables], torch.int32),
        "linear_cache_indices": draw.ints(total + 1, draw.size(20)),
        "lxu_cache_state": tags,
        "lxu_cache_weights": values(cache_dtype, *shape),
    }
    if is_byte:
        call["weights_tys"] = torch.tensor(kinds, dtype=torch.uint8)[tables]
        call["row_alignment"] = alignment
    else:
        call["stochastic_rounding"] = dtype in (cache_dtype, torch.float32) and draw.flag()
    if not is_lru:
        return call | {"lfu_state": draw.ints(4, total + 1, dtype=torch.int64)}
    if is_direct:
        call["lxu_cache_miss_timestamp"] = torch.zeros_like(tags)
    if not is_byte:
        call["lock_cache_line"] = draw.flag()
        call["lxu_cache_locking_counter"] = draw.ints(2, *tags.shape, dtype=torch.int32)
    return call | {
        "time_stamp": 5,
        "lru_state": draw.ints(6, *tags.shape, dtype=torch.int64),
        "gather_cache_stats": draw.flag(),
        "uvm_cache_stats": draw.ints(9, 6, dtype=torch.int32),
    }


def flush_call(call):
    same = "cache_index_table_map", "weights_offsets", "D_offsets", "stochastic_rounding"
    return {name: call[name] for name in (*same, "lxu_cache_state", "lxu_cache_weights")} | {
        "uvm_weights": call["weights"],
        "cache_hash_size_cumsum": call.get("hash_size_cumsum", call.get("cache_hash_size_cumsum")),
        "total_D": int(call["D_offsets"][-1]),
    }


@case("lxu_cache_flush", reference=flushed, wheel=False)
def _(draw):
    return flush_call(populate_call(draw))


def looked_up(linear_cache_indices, lxu_cache_state, invalid_index, **given):
    rows, count = linear_cache_indices.tolist(), given.get("num_uniq_cache_indices")
    result = given.get("lxu_cache_locations_output")
    result = torch.full([len(rows)], -1, dtype=torch.int32) if result is None else result
    for i, row in enumerate(rows if count is None else rows[: int(count)]):
        result[i] = -1 if row == invalid_index else slot_of(lxu_cache_state, row)
        if given["gather_cache_stats"] and row != invalid_index and result[i] == -1:
            given["uvm_cache_stats"][5] += 1
    return result


@case("lxu_cache_lookup", "direct_mapped_lxu_cache_lookup", reference=looked_up, wheel=False)
def _(draw):
    is_direct, size = "direct" in draw.name, draw.size(20)
    call = {
        "linear_cache_indices": draw.ints(12, size, least=-1),
        "lxu_cache_state": tags_of(draw, 12, 1 if is_direct else draw.choice([3, 32])),
        "invalid_index": draw.choice([-1, 5]),
        "gather_cache_stats": draw.flag(),
        "uvm_cache_stats": draw.ints(9, 6, dtype=torch.int32),
    }
    if not is_direct and not call["gather_cache_stats"] and draw.flag():
        call["num_uniq_cache_indices"] = draw.ints(size + 1, 1, dtype=torch.int32)
    if not is_direct and draw.flag():
        call["lxu_cache_locations_output"] = draw.ints(99, size, dtype=torch.int32)
    return call


def updated(lxu_cache_locations, lxu_cache_locations_new, num_uniq_cache_indices):
    for i, new in enumerate(lxu_cache_locations_new.tolist()):
        if num_uniq_cache_indices is not None:
            lxu_cache_locations[i] = new if i < num_uniq_cache_indices else lxu_cache_locations[i]
        elif lxu_cache_locations[i] == -1:
            lxu_cache_locations[i] = new


@case("lxu_cache_locations_update", reference=updated, wheel=False)
def _(draw):
    size, ints = draw.size(20), functools.partial(draw.ints, dtype=torch.int32)
    return {
        "lxu_cache_locations": ints(2, size, least=-1),
        "lxu_cache_locations_new": ints(4, size, least=-1),
        "num_uniq_cache_indices": ints(size + 1, 1) if draw.flag() else None,
    }


def unlocked(lxu_cache_locking_counter, lxu_cache_locations):
    for slot in set(lxu_cache_locations.tolist()) - {-1}:
        lxu_cache_locking_counter.view(-1)[slot] -= 1


@case("lxu_cache_locking_counter_decrement", reference=unlocked, wheel=False)
def _(draw):
    locks = draw.ints(4, draw.size(3, 1), draw.choice([2, 32]), least=1, dtype=torch.int32)
    slots = draw.ints(locks.numel(), draw.size(20), least=-1)
    return {"lxu_cache_locking_counter": locks, "lxu_cache_locations": slots}


def numbered(first_rows, features, ids, dtype):
    *firsts, total = first_rows.tolist()
    pairs = zip(features, ids.tolist(), strict=True)
    rows = [firsts[t] + id if firsts[t] >= 0 and id >= 0 else total for t, id in pairs]
    return torch.tensor(rows, dtype=dtype)


def first_rows_of(draw, features):
    return torch.tensor([*(draw.choice([-1, 9 * t, 0]) for t in range(features)), 9 * features])


def linearized(cache_hash_size_cumsum, indices, offsets, B_offsets, max_B, indices_base_offset):
    count = len(cache_hash_size_cumsum) - 1
    bags = torch.arange(count + 1) * (len(offsets) - 1) // count if B_offsets is None else B_offsets
    ends = offsets[bags[1:]].tolist()
    features = [bisect.bisect(ends, indices_base_offset + i) for i in range(len(indices))]
    return numbered(cache_hash_size_cumsum, features, indices, torch.int64)


@case("linearize_cache_indices", reference=linearized, wheel=False)
def _(draw):
    features, variable = draw.size(4, 1), draw.flag()
    batches = draw.lengths(features) if variable else torch.full([features], draw.size(4))
    offsets = offsets_of(draw.lengths(int(batches.sum())))
    base = draw.randint(0, min(3, int(offsets[-1])))
    return {
        "cache_hash_size_cumsum": first_rows_of(draw, features),
        "indices": draw.ints(9, int(offsets[-1]) - base, least=-1),
        "offsets": offsets,
        "B_offsets": offsets_of(batches, torch.int32) if variable else None,
        "max_B": int(batches.max()) if variable else -1,
        "indices_base_offset": base,
    }


def linearized_pairs(cache_hash_size_cumsum, update_table_indices, update_row_indices):
    tables, ids = update_table_indices.tolist(), update_row_indices
    return numbered(cache_hash_size_cumsum, tables, ids, ids.dtype)


@case("linearize_cache_indices_from_row_idx", reference=linearized_pairs, wheel=False)
def _(draw):
    features, size = draw.size(4, 1), draw.size(20)
    return {
        "cache_hash_size_cumsum": first_rows_of(draw, features),
        "update_table_indices": draw.ints(features, size),
        "update_row_indices": draw.ints(9, size, least=-1),
    }


def distinct(linear_indices, max_indices, compute_count, **given):
    values = linear_indices.tolist()
    unique, order = sorted(set(values)), sorted(range(len(values)), key=values.__getitem__)
    zeros, ints = (
        [0] * (len(values) - len(unique)),
        functools.partial(torch.tensor, dtype=torch.int),
    )
    results = (
        torch.tensor(unique + zeros, dtype=linear_indices.dtype),
        ints([len(unique)]),
        ints([*map(values.count, unique), *zeros]) if compute_count else None,
    )
    return (*results, *(ints(order) if is_wanted else None for is_wanted in given.values()))


# The wheel leaves the ends of its results unset, so test_cache.py compares with it.
@case("get_unique_indices", "get_unique_indices_with_inverse", reference=distinct, wheel=False)
def _(draw):
    call = {"linear_indices": draw.ints(10, draw.size(30)), "max_indices": 9}
    flags = ["compute_count"] + ["compute_inverse_indices"] * ("inverse" in draw.name)
    return call | {name: draw.flag() for name in flags}


def zeroed(**given):
    dims, offsets = given["D_offsets"].diff().tolist(), given["pruned_indices_offsets"].tolist()
    for t, u in zip(given["logical_table_ids"].tolist(), given["buffer_ids"].tolist(), strict=True):
        placement = given["weights_placements"][t]
        weights = given["uvm_weights" if placement else "dev_weights"]
        momentum = given["momentum1_uvm" if given["momentum1_placements"][t] else "momentum1_dev"]
        width = width_of(dims[t], weights.dtype)
        for id in given["pruned_indices"][offsets[u] : offsets[u + 1]].tolist():
            momentum[given["momentum1_offsets"][t] + id] = 0
            slot = slot_of(given["lxu_cache_state"], int(given["cache_hash_size_cumsum"][t]) + id)
            if placement == 2 and given["total_cache_hash_size"] and slot != -1:
                given["lxu_cache_weights"][slot, : dims[t]] = 0
            else:
                weights[given["weights_offsets"][t] + id * width :][:width] = 0


@case("reset_weight_momentum", reference=zeroed, wheel=False)
def _(draw):
    count, rows, dtype = draw.size(4, 1), 5, draw.choice([draw.float, torch.uint8])
    dims, placements = draw.ints(7, count, least=1), draw.ints(3, count, dtype=torch.int32)
    starts, first_rows = offsets_of(width_of(dims, dtype) * rows), torch.arange(count + 1) * rows
    tags, lengths = tags_of(draw, count * rows, 4), draw.lengths(draw.size(3, 1))
    pairs = draw.size(4)
    return {
        "dev_weights": draw.ints(99, int(starts[-1]), least=1, dtype=dtype),
        "uvm_weights": draw.ints(99, int(starts[-1]), least=1, dtype=dtype),
        "lxu_cache_weights": draw.floats(tags.numel(), 6),
        "weights_placements": placements,
        "weights_offsets": starts[:-1].long(),
        "momentum1_dev": draw.floats(count * rows, dtype=torch.float32),
        "momentum1_uvm": draw.floats(count * rows, dtype=torch.float32),
        "momentum1_placements": draw.ints(3, count, dtype=torch.int32),
        "momentum1_offsets": first_rows[:-1].clone(),
        "D_offsets": offsets_of(dims, torch.int32),
        "pruned_indices": draw.ints(rows, int(lengths.sum())),
        "pruned_indices_offsets": offsets_of(lengths),
        "logical_table_ids": draw.ints(count, pairs, dtype=torch.int32),
        "buffer_ids": draw.ints(len(lengths), pairs, dtype=torch.int32),
        "cache_hash_size_cumsum": first_rows,
        "lxu_cache_state": tags,
        "total_cache_hash_size": draw.choice([0, 1, 1]) * count * rows,
    }
