import torch

from tests.ops.cases import bags_of, case, join


def permuted(permute, lengths, values, weights=None, permuted_lengths_sum=None):
    sizes = lengths.sum(1) if lengths.dim() == 2 else lengths

    def move(rows):
        items = bags_of(rows, sizes)
        return join([items[i] for i in permute], rows)

    return lengths[permute.long()], move(values), None if weights is None else move(weights)


def has_no_hint(permuted_lengths_sum=None, **_):
    return permuted_lengths_sum is None


@case(
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_sparse_data",
    reference=permuted,
    differentiable=("values", "weights"),
    waits=has_no_hint,
)
def features(draw):
    items = draw.size()
    lengths = draw.lengths(items) if "_1D" in draw.name else draw.lengths(items, draw.size())
    permute = draw.ints(items, draw.size() if items else 0, dtype=draw.for_wheel and torch.int32)
    total = int(lengths.sum())
    rows = (total,) if draw.for_wheel or draw.flag() else (total, draw.size(3))
    weights = draw.floats(*rows, dtype=draw.for_wheel and torch.float32)
    return {
        "permute": permute,
        "lengths": lengths,
        "values": draw.floats(total) if draw.flag() else draw.ints(100, total),
        "weights": weights if draw.flag() else None,
        "permuted_lengths_sum": int(lengths[permute.long()].sum()) if draw.flag() else None,
    }


def permuted_flat(lengths, stride, permute, **others):
    features = len(lengths) // stride if stride else 6
    lengths, values, weights = permuted(permute, lengths.view(features, stride), **others)
    return lengths.flatten(), values, weights


@case(
    "permute_2D_sparse_data_input1D",
    reference=permuted_flat,
    differentiable=("values", "weights"),
    waits=has_no_hint,
)
def _(draw):
    arguments = features(draw)
    lengths = arguments["lengths"]
    return arguments | {"lengths": lengths.flatten(), "stride": lengths.shape[1]}


@case(
    "permute_sparse_features",
    reference=lambda indices, **others: permuted(values=indices, **others),
    waits=has_no_hint,
)
def _(draw):
    arguments = features(draw)
    del arguments["permuted_lengths_sum"]
    indices = draw.ints(100, len(arguments.pop("values")))
    return arguments | {"indices": indices}


@case(
    "permute_sequence_embeddings",
    reference=lambda embeddings, **others: permuted(values=embeddings.flatten(), **others)[:2],
    waits=has_no_hint,
)
def _(draw):
    arguments = features(draw)
    width = draw.size(3, least=1)
    embeddings = draw.floats(len(arguments["values"]), width)
    return {
        "permute": arguments["permute"],
        "lengths": arguments["lengths"] * width,
        "embeddings": embeddings if draw.flag() else embeddings.flatten(),
    }


OUTS = "permuted_lengths_out", "permuted_indices_out", "permuted_weights_out"


def permuted_into(**arguments):
    outs = [arguments.pop(name) for name in OUTS]
    results = list(permuted(**arguments))
    for i, out in enumerate(outs):
        if out is not None and results[i] is not None:
            out.view(-1)[: results[i].numel()] = results[i].flatten()
            results[i] = out
    return results


@case("permute_2D_sparse_preallocated_out", reference=permuted_into, waits=has_no_hint)
def _(draw):
    arguments = features(draw)
    for name, result in zip(OUTS, permuted(**arguments), strict=True):
        like = draw.floats(2) if result is None else result
        shape = like.shape if draw.flag() else (like.numel() + 2,)
        arguments[name] = like.new_full(shape, 7) if draw.random() < 0.7 else None
    # Tracers cannot follow a size that depends on the data and belongs to no result.
    if draw.plain and arguments["permuted_indices_out"] is not None:
        arguments["permuted_lengths_sum"] = int(arguments["lengths"][arguments["permute"]].sum())
    return arguments
