import torch

from tests.ops.cases import case, offsets_of


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def weights_for(indices_list, per_sample_weights):
    if not any(weights.numel() for weights in per_sample_weights):
        return [[] for _ in indices_list]
    pairs = zip(indices_list, per_sample_weights, strict=True)
    return [weights.tolist() or [1.0] * len(indices) for indices, weights in pairs]


def with_lengths(indices_list, lengths_list, per_sample_weights, batch_size=0):
    lengths = [x for part in lengths_list for x in part.tolist() + [0] * (batch_size - len(part))]
    weights = [w for part in weights_for(indices_list, per_sample_weights) for w in part]
    return torch.cat(indices_list).int(), int32(lengths), torch.tensor(weights)


def with_offsets(
    indices_list, offsets_list, per_sample_weights, include_last_offsets, batch_size=None
):
    trims = batch_size is None and include_last_offsets.all()
    used, unused, offsets, weights = [], [], [], []
    for f, part in enumerate(weights_for(indices_list, per_sample_weights)):
        indices, starts = indices_list[f].tolist(), offsets_list[f].tolist()
        end = starts[-1] if trims else len(indices)
        starts = [0, *(starts[1:-1] if include_last_offsets[f] else starts[1:])]
        if batch_size is not None:
            starts = (starts + [end] * batch_size)[:batch_size]
        offsets += [len(used) + start for start in starts]
        used, unused, weights = used + indices[:end], unused + indices[end:], weights + part[:end]
    if any(part.numel() for part in per_sample_weights):
        weights += [1.0] * len(unused)
    return int32(used + unused), int32([*offsets, len(used) * bool(offsets)]), torch.tensor(weights)


def features(draw, spare=0):
    def dtype():
        return draw.choice([draw.int, torch.int32])

    lengths = [draw.lengths(draw.size(), dtype=dtype()) for _ in range(draw.size(4, 1))]
    sizes = [int(part.sum()) + draw.randint(0, spare) for part in lengths]
    share = draw.choice([0, 0.5, 1])
    weights = [size * (draw.random() < share) for size in sizes]
    arguments = {
        "indices_list": [draw.ints(2**31, size, least=-1, dtype=dtype()) for size in sizes],
        "per_sample_weights": [
            draw.floats(n, dtype=draw.for_wheel and torch.float32) for n in weights
        ],
    }
    if draw.name.startswith("padding"):
        arguments["batch_size"] = max(map(len, lengths)) + draw.randint(0, 2)
    return arguments, lengths


@case(
    "tbe_input_combine_with_length",
    "padding_fused_tbe_input_combine_with_length",
    reference=with_lengths,
)
def _(draw):
    arguments, lengths = features(draw)
    return {**arguments, "lengths_list": lengths}


@case(
    "tbe_input_combine",
    "padding_fused_tbe_input_combine",
    reference=with_offsets,
    waits=lambda batch_size=None, **_: batch_size is None,
)
def _(draw):
    arguments, lengths = features(draw, spare=2)
    all_closed = draw.flag()
    closed = [all_closed or draw.flag() for _ in lengths]
    offsets = [
        offsets_of(part)[: len(part) + end] for part, end in zip(lengths, closed, strict=True)
    ]
    return {**arguments, "offsets_list": offsets, "include_last_offsets": torch.tensor(closed)}
