import itertools

import torch

from tests.ops.cases import case, offsets_of


def repaired(rows_per_table, indices, offsets, bounds_check_mode, warning, B_offsets=None, **_):
    if bounds_check_mode in (0, 3, 6):
        return
    ids, ends, features = indices.tolist(), offsets.tolist(), len(rows_per_table)
    faults, ends[-1] = int(ends[-1] != len(ids)), len(ids)
    for bag in range(len(ends) - 1):
        start = min(max(ends[bag], 0), len(ids))
        bounds = [start, max(start, min(ends[bag + 1], len(ids)))]
        faults += bounds != ends[bag : bag + 2]
        ends[bag : bag + 2] = bounds
    for t, rows in enumerate(rows_per_table.tolist()):
        batch = (len(ends) - 1) // features
        first, end = (t * batch, (t + 1) * batch) if B_offsets is None else B_offsets[t : t + 2]
        for position in range(ends[first], ends[end]):
            if not -1 <= ids[position] < rows:
                faults, ids[position] = faults + 1, 0
    indices.copy_(torch.tensor(ids, dtype=torch.int64))
    offsets.copy_(torch.tensor(ends))
    if bounds_check_mode in (1, 5):
        warning[0] = faults


@case("bounds_check_indices", reference=repaired)
def _(draw):
    features, mode = (
        draw.size(4),
        draw.choice([0, 1, 1, 1, 2] + [3, 4, 5, 6] * (not draw.for_wheel)),
    )
    variable = draw.flag()
    batches = draw.lengths(features, most=4) if variable else torch.full([features], draw.size(4))
    lengths = draw.lengths(int(batches.sum()), most=draw.choice([5, 5, 90]))
    rows = draw.ints(50, features, least=1, dtype=draw.for_wheel and torch.int64)
    sizes = rows.repeat_interleave(batches).repeat_interleave(lengths)
    indices = (draw.ints(1000, len(sizes)) % (sizes + 1) - 1).to(draw.int)
    offsets = offsets_of(lengths, not draw.for_wheel and draw.flag() and torch.int32)
    for tensor in (indices, offsets) if mode not in (0, 6) else ():
        for _ in range(draw.randrange(4) if len(tensor) else 0):
            tensor[draw.randrange(len(tensor))] = draw.choice([-2, -1, 3, 50, 2**31 - 1, -(2**31)])
    return {
        "rows_per_table": rows,
        "indices": indices,
        "offsets": offsets,
        "bounds_check_mode": mode,
        "warning": torch.tensor([7], dtype=torch.int64 if draw.for_wheel else draw.int),
        "weights": draw.floats(len(indices)) if draw.flag() else None,
        "B_offsets": offsets_of(batches, torch.int32) if variable else None,
        "max_B": max(batches.tolist(), default=0) if variable else -1,
        "bounds_check_version": draw.choice([1, 2]),
    }


def info_bits(unused, B, T):
    bits = max(bits for bits in range(32) if 2 ** (32 - bits) > T)
    return bits, 2**bits - 1


@case("get_infos_metadata", reference=info_bits)
def _(draw):
    return {"unused": draw.ints(2, 2), "B": draw.randint(1, 999), "T": draw.randint(1, 70)}


def info_words(pairs, bits):
    return torch.tensor([t * 2**bits + b for t, b in pairs], dtype=torch.int64).int()


def described(B_offsets_rank_per_feature, D_offsets, D, nobag, info_B_num_bits, **given):
    features, places, pairs = len(B_offsets_rank_per_feature), [], []
    starts = given["vbe_output_offsets"]
    starts = given["output_offsets_feature_rank"] if starts is None else starts.flatten()
    for t, ranks in enumerate(B_offsets_rank_per_feature.tolist()):
        width = D if nobag else int(D_offsets[t + 1] - D_offsets[t])
        for rank, (first, end) in enumerate(itertools.pairwise(ranks)):
            places += [int(starts[rank * features + t]) + j * width for j in range(end - first)]
            pairs += [(t, b) for b in range(first, end)]
    return torch.tensor(places, dtype=torch.int64), info_words(pairs, info_B_num_bits)


@case("generate_vbe_metadata", reference=described)
def _(draw):
    features, ranks, ours = draw.size(4, 1), draw.size(3, 1), not draw.for_wheel
    narrow = draw.int if ours else torch.int32
    batches, widths = draw.lengths(features, ranks), draw.ints(9, features, least=1)
    return {
        "B_offsets": offsets_of(batches.sum(1), narrow),
        "B_offsets_rank_per_feature": torch.stack([offsets_of(row, narrow) for row in batches]),
        "output_offsets_feature_rank": offsets_of(batches.T * widths, torch.int64),
        "D_offsets": offsets_of(widths, narrow),
        "D": 8,
        "nobag": ours and draw.flag(),
        "max_B_feature_rank": int(batches.max()),
        "info_B_num_bits": draw.choice([5, 29, 30]),
        "total_B": int(batches.sum()),
        "vbe_output_offsets": draw.ints(999, ranks, features) if ours and draw.flag() else None,
    }


def transposed(hash_size_cumsum, indices, offsets, nobag, vbe_b_t_map, info_B_num_bits, **given):
    features, selects, lookups = len(hash_size_cumsum) - 1, given["is_index_select"], []
    ends = (given["total_L_offsets"] if selects else offsets).tolist()
    for bag, (first, end) in enumerate(itertools.pairwise(ends)):
        if vbe_b_t_map is None:
            t, b = divmod(bag, (len(ends) - 1) // features)
        else:
            t, b = divmod(int(vbe_b_t_map[bag]) % 2**32, 2**info_B_num_bits)
        for p in range(first, end):
            tag = t * 2**info_B_num_bits + b
            if selects or nobag:
                tag = (p - first * selects) * features + t
            lookups.append((int(hash_size_cumsum[t] + indices[p]), tag))
    ordered = sorted(lookups, key=lambda lookup: lookup[0] % 2 ** given["total_hash_size_bits"])
    runs = [(key, len(list(run))) for key, run in itertools.groupby(key for key, _ in ordered)]
    room = len(indices) if given["total_unique_indices"] == -1 else given["total_unique_indices"]
    padded = runs + [(0, 0)] * (room - len(runs))

    def column(pairs, i, dtype):
        return torch.tensor([pair[i] for pair in pairs], dtype=torch.int64).to(dtype)

    return (
        column(lookups, 0, indices.dtype),
        column(ordered, 0, indices.dtype),
        column(ordered, 1, torch.int64 if selects or nobag else torch.int32),
        column(padded, 0, indices.dtype),
        column(padded, 1, torch.int32),
        torch.tensor([len(runs)], dtype=torch.int32),
        offsets_of(column(padded, 1, torch.int32)),
    )


@case("transpose_embedding_input", reference=transposed, wheel=False)
def _(draw):
    features, form = draw.size(4, 1), draw.choice(["fixed", "variable", "select"])
    batches = torch.full([features], 1 if form == "select" else draw.size(4))
    batches = draw.lengths(features) if form == "variable" else batches
    lengths, bits = draw.lengths(int(batches.sum())), draw.choice([26, 30])
    pairs = [(t, b) for t in range(features) for b in range(batches[t])]
    return {
        "hash_size_cumsum": draw.ints(3, features + 1, dtype=torch.int64) * 6,
        "total_hash_size_bits": 5,
        "indices": draw.ints(6, int(lengths.sum()), least=-1),
        "offsets": offsets_of(lengths[:0] if form == "select" else lengths),
        "nobag": draw.flag(),
        "vbe_b_t_map": info_words(pairs, bits) if form == "variable" else None,
        "info_B_num_bits": bits,
        "info_B_mask": 2**bits - 1,
        "total_unique_indices": draw.choice([-1, 19]),
        "is_index_select": form == "select",
        "total_L_offsets": offsets_of(lengths) if form == "select" else None,
    }


def unary_sums(weight, table_offsets, offsets, indices):
    tables = len(table_offsets) - 1
    batch = (len(offsets) - 1) // tables
    result = weight.new_zeros(len(weight), batch, tables)
    for t, b in itertools.product(range(tables), range(batch)):
        ids = indices[offsets[t * batch + b] : offsets[t * batch + b + 1]]
        result[:, b, t] = weight[:, table_offsets[t] + ids.long(), 0].double().sum(1)
    return result


@case("batched_unary_embeddings", reference=unary_sums, differentiable=("weight",), exact=False)
def _(draw):
    sizes, batch = draw.ints(7, draw.size(3, 1), least=2), draw.size(4)
    lengths = draw.lengths(len(sizes), batch)
    limits = sizes.repeat_interleave(lengths.sum(1))
    before, after = (0, 0) if draw.for_wheel else (draw.randrange(3), draw.randrange(3))
    indices = draw.ints(1000, len(limits)) % limits
    return {
        "weight": draw.floats(draw.size(3), int(sizes.sum()), 1),
        "table_offsets": offsets_of(sizes),
        "offsets": offsets_of(lengths) + before,
        "indices": torch.constant_pad_nd(indices, (before, after), 99),
    }


def first_k(input, k_offsets, requires_unique):
    rows, ks, kept = input.flatten(0, -2).tolist(), k_offsets.diff().tolist(), []
    for row, k in zip(rows, ks * len(rows) if len(ks) == 1 else ks, strict=True):
        kept += sorted(list(dict.fromkeys(row))[:k]) if requires_unique else row[:k]
    flat = torch.tensor(kept, dtype=input.dtype)
    return flat.view(*input.shape[:2], ks[0]) if len(ks) == 1 else flat


@case("bottom_k_per_row", reference=first_k, waits=lambda **_: True)
def _(draw):
    dtype = torch.int64 if draw.for_wheel else draw.int
    input = draw.ints(9, draw.size(3), draw.size(3), draw.size(12), least=-3, dtype=dtype)
    distinct = [len(set(row)) for row in input.flatten(0, 1).tolist()]
    ks = [min(distinct, default=0)] if draw.flag() else distinct
    ks = torch.tensor([draw.randint(draw.for_wheel, k) for k in ks], dtype=dtype)
    return {"input": input, "k_offsets": offsets_of(ks), "requires_unique": draw.flag()}
