import torch

from tests.ops.cases import bags_of, case, join


def permuted(permute, lengths, values, weights=None, permuted_lengths_sum=None):
    sizes = lengths.sum(1) if lengths.dim() == 2 else lengths

    def move(rows):
        items = bags_of(rows, sizes)
        return join([items[i] for i in permute], rows)

    return lengths[permute.long()], move(values), None if weights is None else move(weights)


@case(
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    reference=permuted,
    differentiable=("values", "weights"),
    waits=lambda permuted_lengths_sum, **_: permuted_lengths_sum is None,
)
def _(draw):
    items = draw.size()
    lengths = draw.lengths(items) if "1D" in draw.name else draw.lengths(items, draw.size())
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
