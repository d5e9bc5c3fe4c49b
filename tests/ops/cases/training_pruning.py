import collections
import itertools

import numpy
import torch

from tests.ops.cases import case, offsets_of


def spans(buffer_offsets):
    return [range(*ends) for ends in itertools.pairwise(buffer_offsets.tolist())]


def first_addresses(address_lookups, buffer_offsets, emb_sizes):
    for span, rows in zip(spans(buffer_offsets), emb_sizes.tolist(), strict=True):
        for id, entry in enumerate(span):
            address_lookups[entry] = id if id < rows else 0


def tables(draw, least=0):
    sizes = draw.ints(120, draw.size(3, least), least=max(least, 2 * draw.plain))
    return {
        "address_lookups": draw.ints(9, int(sizes.sum()) + draw.size(2)),
        "buffer_offsets": offsets_of(sizes),
        "emb_sizes": sizes.new_tensor([draw.randint(0, size + 2) for size in sizes.tolist()]),
    }


def trained_tables(draw, least=0):
    """Any ids hold the rows, and utilities tie."""
    call = tables(draw, least)
    first_addresses(**call)
    addresses = call["address_lookups"]
    for span in spans(call["buffer_offsets"]):
        own = addresses[span.start : span.stop]
        own.copy_(own[draw.permutation(len(own))])
    return call | {"row_utils": draw.ints(20, len(addresses)) * torch.tensor(0.7)}


case("init_address_lookup", reference=first_addresses, wheel=False, waits=lambda **_: True)(tables)


def pruned(iter, pruning_interval, address_lookups, row_utils, buffer_offsets, emb_sizes):
    if iter > pruning_interval:
        row_utils *= 0.98
    moved, ends, utilities = [], [0], row_utils.tolist()
    for span, rows in zip(spans(buffer_offsets), emb_sizes.tolist(), strict=True):
        if span:
            sampled = [span[iter % 23 + 23 * i] for i in range(len(span) // 23)] or span
            share = numpy.float32(1) - numpy.float32(rows) / numpy.float32(len(span))
            place = min(max(int(share * numpy.float32(len(sampled))), 0), len(sampled) - 1)
            threshold = sorted(utilities[i] for i in sampled)[place]
            givers = [i for i in span if utilities[i] <= threshold and address_lookups[i]]
            takers = [i for i in span if utilities[i] > threshold and not address_lookups[i]]
            for giver, taker in zip(givers, takers, strict=False):
                moved.append(int(address_lookups[giver]))
                address_lookups[taker], address_lookups[giver] = moved[-1], 0
        ends.append(len(moved))
    return torch.tensor(moved or [0]), torch.tensor(ends), len(moved)


@case("prune_embedding_tables", reference=pruned, wheel=False, waits=lambda **_: True)
def _(draw):
    return {"iter": draw.randint(2, 99), "pruning_interval": 50, **trained_tables(draw)}


def remapped(iter, values, address_lookup, row_util, full_values_list, update_util, **given):
    if update_util is None:
        update_util = iter < 10 or (iter < 100 and (iter + 1) % 19 == 0) or (iter + 1) % 39 == 0
    columns = (
        given[name].tolist() for name in ("buffer_idx", "feature_offsets", "feature_lengths")
    )
    uses = collections.Counter()
    for f, (table, first, count) in enumerate(zip(*columns, strict=True)):
        ids, base = values[first : first + count], int(given["buffer_offsets"][table])
        if update_util and count:
            uses.update((base + (full_values_list[f] if full_values_list else ids)).tolist())
        ids.copy_(address_lookup[base + ids])
    for entry, count in uses.items():
        row_util[entry] += count
    return values


# The host waits only because the tests put every tensor on the GPU.
@case("remap_indices_update_utils", reference=remapped, wheel=False, waits=lambda **_: True)
def _(draw):
    call = trained_tables(draw, least=1)
    sizes, lengths = call["buffer_offsets"].diff(), draw.lengths(draw.size() + 2, most=30)
    owners = draw.ints(len(sizes), len(lengths), dtype=torch.int32)
    dtype = draw.choice([torch.int32, torch.int64])
    ids = [
        draw.ints(int(sizes[t]), int(n), dtype=dtype) for t, n in zip(owners, lengths, strict=True)
    ]
    # The other features' tables are not pruned.
    chosen = draw.permutation(len(lengths))[: draw.size(len(lengths))].long()
    repeats = [ids[f].repeat(draw.size(3)) for f in chosen]
    return {
        "iter": draw.choice([9, 10, 18, 38, 94, 113, 116]),
        "buffer_idx": owners[chosen],
        "feature_lengths": lengths[chosen],
        "feature_offsets": offsets_of(lengths)[chosen],
        "values": torch.cat(ids),
        "address_lookup": call["address_lookups"],
        "row_util": call["row_utils"],
        "buffer_offsets": call["buffer_offsets"],
        "full_values_list": repeats if draw.flag() else None,
        "update_util": draw.choice([None, None, True, False]),
    }
