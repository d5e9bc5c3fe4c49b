import itertools

import torch

from tests.ops.cases import bags_of, case, join, offsets_of


def some_values(draw, rows):
    """Wide ones only where the wheel is not asked."""
    if draw.for_wheel or draw.flag():
        return draw.floats(rows) if draw.plain or draw.flag() else draw.ints(100, rows)
    return draw.floats(rows + draw.size(2), draw.size(3))


def any_width(draw, tensor):
    return tensor.to(torch.int64 if draw.for_wheel or draw.flag() else torch.int32)


def lengths_of(ends):
    return ends.diff(prepend=ends.new_zeros(1))


def selection(draw):
    lengths = draw.lengths(draw.size())
    indices = draw.ints(len(lengths), draw.size() if len(lengths) else 0)
    if draw.plain or draw.for_wheel:
        indices[0] = lengths.argmax()
    return lengths, any_width(draw, indices), lengths[indices.long()]


def selected(values, lengths, indices, num_dense_output_rows=None):
    bags = bags_of(values, lengths)
    return [join([bags[i] for i in indices], values), lengths[indices.long()]]


def lacks_hint(num_dense_output_rows, **_):
    return num_dense_output_rows is None


@case("jagged_index_select", reference=selected, differentiable=("values",), waits=lacks_hint)
def _(draw):
    lengths, indices, chosen = selection(draw)
    rows = int(lengths.sum())
    return {
        "values": draw.floats(rows, draw.size()) if draw.for_wheel else some_values(draw, rows),
        "lengths": lengths,
        "indices": indices,
        "num_dense_output_rows": int(chosen.sum()) if draw.flag() else None,
    }


def selected_by_ends(values, indices, input_offsets, **_):
    return selected(values, lengths_of(input_offsets), indices)[0]


@case(
    "jagged_index_select_2d_forward",
    "jagged_index_select_2d_forward_v2",
    reference=selected_by_ends,
    waits=lacks_hint,
)
def _(draw):
    lengths, indices, chosen = selection(draw)
    return {
        "values": draw.floats(int(lengths.sum()), draw.size()),
        "indices": indices,
        "input_offsets": any_width(draw, lengths.cumsum(0)),
        "output_offsets": any_width(draw, chosen.cumsum(0)),
        "num_dense_output_rows": None if "v2" in draw.name and draw.flag() else int(chosen.sum()),
    }


def added(values, indices, input_offsets, output_offsets, num_output_rows, **_):
    result = values.new_zeros(num_output_rows, *values.shape[1:])
    targets = bags_of(result, lengths_of(output_offsets))
    for index, bag in zip(indices, bags_of(values, lengths_of(input_offsets)), strict=True):
        targets[index] += bag
    return result


def whole_numbers(draw, *shape):
    """Whose sums are exact in any order and precision."""
    return draw.ints(9, *shape, least=-8).to(draw.float)


@case("jagged_index_add_2d_forward", "jagged_index_add_2d_forward_v2", reference=added)
def _(draw):
    lengths, indices, chosen = selection(draw)
    return {
        "values": whole_numbers(draw, int(chosen.sum()), draw.size()),
        "indices": indices,
        "input_offsets": any_width(draw, chosen.cumsum(0)),
        "output_offsets": any_width(draw, lengths.cumsum(0)),
        "num_dense_input_rows": int(chosen.sum()),
        "num_output_rows": int(lengths.sum()) + draw.size(2),
    }


def keyed_selection(draw):
    keys, batch_size = draw.size(4), draw.size()
    lengths = draw.lengths(keys, batch_size)
    indices = draw.ints(batch_size, draw.size() if batch_size else 0)
    if draw.plain:
        lengths[0, indices[0]] = 3
    return lengths, any_width(draw, indices), lengths[:, indices.long()].flatten()


def segments_of(indices, batch_size, segments):
    starts = range(0, segments, batch_size or 1)
    return torch.tensor(
        [start + i for start in starts for i in indices.tolist()], dtype=torch.int64
    )


def keyed_selected(values, lengths, offsets, indices, batch_size, weights, **_):
    segments = segments_of(indices, batch_size, len(lengths))
    results = selected(values, lengths, segments)
    return results if weights is None else [*results, selected(weights, lengths, segments)[0]]


def keyed_forward(values, lengths, offsets, batch_size, **others):
    results = keyed_selected(values, lengths, offsets, batch_size=batch_size, **others)
    sizes = len(results[0]), len(values), batch_size, len(lengths) // (batch_size or 1)
    return [*results, results[1].cumsum(0).to(offsets.dtype), torch.tensor(sizes)]


def lacks_sum(selected_lengths_sum, **_):
    return selected_lengths_sum is None


@case(
    "keyed_jagged_index_select_dim1_forward", reference=keyed_forward, wheel=False, waits=lacks_sum
)
@case(
    "keyed_jagged_index_select_dim1",
    reference=keyed_selected,
    wheel=False,
    differentiable=("values", "weights"),
    waits=lacks_sum,
)
def _(draw):
    lengths, indices, chosen = keyed_selection(draw)
    values = some_values(draw, int(lengths.sum()))
    return {
        "values": values,
        "lengths": lengths.flatten(),
        "offsets": any_width(draw, offsets_of(lengths)),
        "indices": indices,
        "batch_size": lengths.shape[1],
        "weights": draw.floats(len(values)) if draw.flag() else None,
        "selected_lengths_sum": int(chosen.sum()) if draw.flag() else None,
    }


def keyed_backward(grad, indices, grad_offsets, output_offsets, saved_tensor):
    _, rows, batch_size, keys = saved_tensor.tolist()
    segments = segments_of(indices, batch_size, keys * batch_size)
    return added(grad, segments, grad_offsets, output_offsets[1:], rows)


# It waits only because the tests move `saved_tensor` to the GPU.
@case(
    "keyed_jagged_index_select_dim1_backward",
    reference=keyed_backward,
    wheel=False,
    waits=lambda **_: True,
)
def _(draw):
    lengths, indices, chosen = keyed_selection(draw)
    total = int(chosen.sum())
    return {
        "grad": whole_numbers(draw, total),
        "indices": indices,
        "grad_offsets": any_width(draw, chosen.cumsum(0)),
        "output_offsets": offsets_of(lengths),
        "saved_tensor": torch.tensor([total, int(lengths.sum()), *lengths.shape[::-1]]),
    }


def starts_within(draw, lengths):
    return any_width(draw, draw.ints(100, len(lengths)) % (lengths + 1))


def sliced(x_values, x_lengths, start, slice_length):
    bags = bags_of(x_values, x_lengths)
    parts = [bag[first:][:slice_length] for bag, first in zip(bags, start.tolist(), strict=True)]
    return join(parts, x_values), torch.tensor([len(part) for part in parts], dtype=x_lengths.dtype)


@case("jagged_slice", reference=sliced, differentiable=("x_values",), waits=lambda **_: True)
def _(draw):
    lengths = any_width(draw, draw.lengths(draw.size()))
    return {
        "x_values": some_values(draw, int(lengths.sum())),
        "x_lengths": lengths,
        "start": starts_within(draw, lengths),
        "slice_length": draw.size(4),
    }


def slices_placed(x_values, x_lengths, src_start, output_lengths, tgt_start, **sizes):
    result = x_values.new_zeros(sizes["num_output_rows"], *x_values.shape[1:])
    sources, targets = bags_of(x_values, x_lengths), bags_of(result, output_lengths)
    for source, first, target, place in zip(sources, src_start, targets, tgt_start, strict=True):
        count = min(len(source[first:]), len(target[place:]), sizes["slice_length"])
        target[place:][:count] = source[first:][:count]
    return result


@case("jagged_slice_forward", reference=slices_placed)
def _(draw):
    count = draw.size()
    lengths, output_lengths = (any_width(draw, draw.lengths(count)) for _ in range(2))
    return {
        "x_values": some_values(draw, int(lengths.sum())),
        "x_lengths": lengths,
        "src_start": starts_within(draw, lengths + 1),
        "output_lengths": output_lengths,
        "tgt_start": starts_within(draw, output_lengths + 1),
        "num_output_rows": int(output_lengths.sum()) + draw.size(2),
        "slice_length": draw.size(4),
        "fill_zeros": draw.for_wheel or draw.flag(),
    }


def truncated(values, lengths, max_truncated_length):
    return join([bag[:max_truncated_length] for bag in bags_of(values, lengths)], values)


@case("jagged_1d_to_truncated_values", reference=truncated, waits=lambda **_: True)
def _(draw):
    lengths = draw.lengths(draw.size())
    values = some_values(draw, int(lengths.sum()))
    return {"values": values, "lengths": lengths, "max_truncated_length": draw.size(4)}


def masked(values, lengths, mask, check_length):
    pairs = zip(bags_of(values, lengths), bags_of(mask, lengths), strict=True)
    kept = [bag[keeps] for bag, keeps in pairs]
    return join(kept, values), torch.tensor([len(bag) for bag in kept], dtype=lengths.dtype)


@case("masked_select_jagged_1d", reference=masked, waits=lambda **_: True)
def _(draw):
    lengths, check_length = draw.lengths(draw.size()), draw.choice([True, False, None])
    values = some_values(draw, int(lengths.sum()))
    size = len(values) if check_length or draw.for_wheel else int(lengths.sum()) + draw.size(3)
    mask = draw.ints(2, size).bool()
    return {"values": values, "lengths": lengths, "mask": mask, "check_length": check_length}


def ranges(lengths):
    return torch.tensor([i for n in lengths.tolist() for i in range(n)], dtype=lengths.dtype)


@case("repeat_arange", reference=ranges, waits=lambda **_: True)
def _(draw):
    return {"lengths": draw.lengths(draw.size())}


def source_mask(num_sources, num_targets, output_size):
    pairs = zip(num_sources.tolist(), num_targets.tolist(), strict=True)
    return torch.tensor([i < s for s, t in pairs for i in range(s + t)], dtype=torch.bool)


@case("get_source_mask", reference=source_mask)
def _(draw):
    sources, targets = draw.lengths(2, draw.size())
    return {
        "num_sources": sources.clone(),
        "num_targets": (targets if draw.for_wheel else any_width(draw, targets)).clone(),
        "output_size": int(sources.sum() + targets.sum()),
    }


def weights_and_counts(weights, reverse_indices, num_unique_indices):
    shares = [weights[reverse_indices == u].tolist() for u in range(num_unique_indices)]
    return torch.tensor([[sum(s), len(s)] for s in shares], dtype=torch.float32).view(-1, 2)


@case("jagged_acc_weights_and_counts", reference=weights_and_counts, exact=False)
def _(draw):
    size = draw.size()
    count = draw.size(20) if size else 0
    dtype = draw.for_wheel and draw.choice([torch.float16, torch.float32, torch.float64])
    return {
        "weights": draw.floats(count, dtype=dtype),
        "reverse_indices": draw.ints(size, count),
        "num_unique_indices": size,
    }


def by_feature(offsets, indices, features, batch_size):
    ends = [int(offsets[t * batch_size]) for t in range(features + 1)]
    return [indices[first:end].tolist() for first, end in itertools.pairwise(ends)]


def hash_sizes(offsets, indices, batch_size):
    features = (len(offsets) - 1) // (batch_size or 1)
    sizes = [max(ids, default=-1) + 1 for ids in by_feature(offsets, indices, features, batch_size)]
    return offsets_of(torch.tensor(sizes, dtype=indices.dtype)), torch.arange(features + 1).to(
        indices
    )


@case("jagged_hash_size_cumsum", reference=hash_sizes, wheel=False)
def _(draw):
    lengths = draw.lengths(draw.size(4), draw.size(4), most=2)
    return {
        "offsets": any_width(draw, offsets_of(lengths)),
        "indices": draw.ints(50, int(lengths.sum()) + draw.size(2)),
        "batch_size": lengths.shape[1],
    }


def unique(hash_size_cumsum, hash_size_offsets, offsets, indices):
    bases, features = hash_size_cumsum.tolist(), len(hash_size_cumsum) - 1
    batch_size = (len(offsets) - 1) // (features or 1)
    ids = by_feature(offsets, indices, features, batch_size)
    keys = [[(bases[t], i) for i in ids[t]] for t in range(features)]
    ranks = {key: rank for rank, key in enumerate(sorted(set(itertools.chain(*keys))))}
    lengths = []
    for first, end in itertools.pairwise(hash_size_offsets.tolist()):
        found, bags = len(set(itertools.chain(*keys[first:end]))), (end - first) * batch_size
        lengths += [len(range(bag, found, bags)) for bag in range(bags)]
    lengths = torch.tensor(lengths, dtype=offsets.dtype)
    reverse = torch.tensor([ranks[key] for key in itertools.chain(*keys)], dtype=torch.int64)
    values = torch.tensor([index for _, index in ranks], dtype=indices.dtype)
    return lengths, offsets_of(lengths), values, reverse


@case("jagged_unique_indices", reference=unique, wheel=False, waits=lambda **_: True)
def _(draw):
    tables = [(draw.size(9, least=1), draw.size(3, least=1)) for _ in range(draw.size(3))]
    rows = [size for size, shares in tables for _ in range(shares)]
    sizes = [n for size, shares in tables for n in [0] * (shares - 1) + [size]]
    groups = [n for _, shares in tables for n in [shares] + [0] * (shares - 1)]
    if draw.flag():
        groups.sort(key=lambda shares: not shares)
    lengths = draw.lengths(len(rows), draw.size(4))
    ids = [draw.ints(size, int(bags.sum())) for size, bags in zip(rows, lengths, strict=True)]
    return {
        "hash_size_cumsum": any_width(draw, offsets_of(torch.tensor(sizes))),
        "hash_size_offsets": any_width(draw, offsets_of(torch.tensor(groups))),
        "offsets": any_width(draw, offsets_of(lengths)),
        "indices": join(ids, draw.ints(1, 0)),
    }
