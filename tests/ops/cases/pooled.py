import itertools

import torch

from tests.ops.cases import case, offsets_of

SUFFIXES = "", "_split", "_auto_grad", "_auto_grad_split"


def side_by_side(blocks, like):
    return torch.cat([like[:, :0], *blocks], 1)


def permuted(pooled_embs, offset_dim_list, permute_list, **_):
    blocks = [pooled_embs[:, offset_dim_list[i] : offset_dim_list[i + 1]] for i in permute_list]
    return side_by_side(blocks, pooled_embs)


def pooled_arguments(draw):
    dtype = draw.for_wheel and torch.int64
    widths = draw.lengths(draw.size(), most=draw.choice([3, 40]), dtype=dtype)
    count = len(widths)
    permute = draw.permutation(count, dtype)
    if "duplicate" in draw.name and widths.any():
        permute = draw.ints(count, draw.size(9), dtype=dtype)
        if draw.plain:
            permute[0] = widths.argmax()
    shape = draw.size(), int(widths.sum())
    return {
        "pooled_embs": draw.floats(*shape) if draw.plain or draw.flag() else draw.ints(99, *shape),
        "offset_dim_list": offsets_of(widths),
        "permute_list": permute,
        "inv_offset_dim_list": offsets_of(widths[permute.long()]),
        "inv_permute_list": permute.argsort(),
    }


_POOLED = {"reference": permuted, "differentiable": ("pooled_embs",)}
case(*(f"permute_pooled_embs{suffix}" for suffix in SUFFIXES), **_POOLED)(pooled_arguments)
case(
    *(f"permute_duplicate_pooled_embs{suffix}" for suffix in SUFFIXES),
    waits=lambda **_: True,
    **_POOLED,
)(pooled_arguments)


def regrouped(pooled_embs, keys, lengths, groups):
    named = {}
    for matrix, names, widths in zip(pooled_embs, keys, lengths, strict=True):
        for name, block in zip(names, matrix.split(widths, 1), strict=True):
            named.setdefault(name, block)
    return [side_by_side([named[name] for name in group], pooled_embs[0]) for group in groups]


@case("regroup_keyed_tensor", reference=regrouped, differentiable=("pooled_embs",))
def regroup_arguments(draw):
    rows, most = draw.size(), draw.choice([3, 40])
    keys = [
        [f"k{draw.randrange(20)}" for _ in range(draw.size(4, 1))] for _ in range(draw.size(3, 1))
    ]
    lengths = [[draw.size(most) for _ in names] for names in keys]
    names = [*itertools.chain(*keys)]
    return {
        "pooled_embs": [draw.floats(rows, sum(widths)) for widths in lengths],
        "keys": keys,
        "lengths": lengths,
        "groups": [draw.choices(names, k=draw.size(4)) for _ in range(draw.size(3))],
    }


def regroup_tables(keys, lengths, groups, embs=None):
    uses, rows, out_widths = [*itertools.chain(*groups)], [], []
    for g, group in enumerate(groups):
        out_widths.append(0)
        for name in group:
            i = next(i for i, names in enumerate(keys) if name in names)
            at, row = keys[i].index(name), len(rows)
            later = [z for z in range(row + 1, len(uses)) if uses[z] == name]
            link = -[*later, len(uses)][0] if name in uses[:row] else [*later, 0][0]
            rows.append([i, g, sum(lengths[i][:at]), out_widths[g], lengths[i][at], link])
            out_widths[g] += lengths[i][at]
    tables = rows, [*map(sum, lengths)], out_widths
    permutes, in_shapes, out_shapes = (torch.tensor(table, dtype=torch.int32) for table in tables)
    return permutes.view(-1, 6), in_shapes, out_shapes, out_widths


@case("kt_regroup_arguments", reference=regroup_tables)
def _(draw):
    arguments = regroup_arguments(draw)
    return {"embs": arguments.pop("pooled_embs")[0], **arguments}


def moved(pooled_embs, permutes, out_lengths, reverse=False, **_):
    results = [pooled_embs[0].new_zeros(len(pooled_embs[0]), width) for width in out_lengths]
    for source, target, start, to, width, _ in permutes.tolist():
        if reverse:
            source, target, start, to = target, source, to, start
        results[target][:, to : to + width] += pooled_embs[source][:, start : start + width]
    return results


@case(
    "permute_multi_embedding",
    "permute_multi_embedding_function",
    reference=moved,
    differentiable=("pooled_embs",),
)
def _(draw):
    arguments = regroup_arguments(draw)
    pooled, modes = arguments.pop("pooled_embs"), {}
    permutes, in_shapes, out_shapes, widths = regroup_tables(**arguments)
    # In reverse the wheel leaves the columns of an unused key uninitialised.
    if draw.name.endswith("function") and widths and not draw.for_wheel and draw.flag():
        pooled, modes = [draw.floats(len(pooled[0]), width) for width in widths], {"reverse": True}
        in_shapes, out_shapes, widths = out_shapes, in_shapes, in_shapes.tolist()
    dtype = torch.int32 if draw.for_wheel else draw.int
    return {
        "pooled_embs": pooled,
        "permutes": permutes.to(dtype),
        "in_shapes": in_shapes.to(dtype),
        "out_shapes": out_shapes,
        "out_lengths": widths,
        **modes,
    }


def recatted(grad_output, dim_sum_per_rank=None, num_features_per_rank=None, **_):
    widths = dim_sum_per_rank if num_features_per_rank is None else num_features_per_rank
    return torch.cat([block.flatten() for block in grad_output.split([*map(int, widths)], 1)])


@case("recat_embedding_grad_output", reference=recatted, wheel=False)
def _(draw):
    counts = draw.lengths(draw.size(4, 1)).tolist()
    grad = draw.floats(draw.size(), sum(counts), draw.size())
    return {"grad_output": grad, "num_features_per_rank": counts}


@case("recat_embedding_grad_output_mixed_D", reference=recatted)
def _(draw):
    widths = (draw.lengths(draw.size(4, 1)) * draw.choice([1, 4])).tolist()
    grad = draw.floats(draw.size(), sum(widths), dtype=draw.for_wheel and torch.float32)
    return {"grad_output": grad, "dim_sum_per_rank": widths}


@case("recat_embedding_grad_output_mixed_D_batch", reference=recatted, wheel=False)
def _(draw):
    widths = draw.lengths(draw.size(4, 1))
    return {
        "grad_output": draw.floats(draw.size(), int(widths.sum())),
        "dim_sum_per_rank": widths,
        "cumsum_dim_sum_per_rank": offsets_of(widths)[:-1],
    }


@case(
    "merge_pooled_embeddings",
    reference=lambda pooled_embeddings, cat_dim=1, **_: torch.cat(pooled_embeddings, cat_dim),
    differentiable=("pooled_embeddings",),
)
def _(draw):
    size, axis = draw.size(), draw.randrange(2)
    shapes = [(size, draw.size()) if axis else (draw.size(), size) for _ in range(draw.size(4, 1))]
    return {
        "pooled_embeddings": [draw.floats(*shape) for shape in shapes],
        "uncat_dim_size": size,
        "target_device": torch.device("cpu"),
        "cat_dim": axis,
    }


@case("all_to_one_device", reference=lambda input_tensors, **_: input_tensors)
def _(draw):
    tensors = [draw.floats(draw.size(), draw.size()) for _ in range(draw.size(4))]
    return {"input_tensors": tensors, "target_device": torch.device("cpu")}


@case(
    "sum_reduce_to_one",
    reference=lambda input_tensors, **_: sum(input_tensors),
    differentiable=("input_tensors",),
)
def _(draw):
    shape = draw.size(), draw.size()
    tensors = [draw.floats(*shape) for _ in range(draw.size(4, 1))]
    return {"input_tensors": tensors, "target_device": torch.device("cpu")}


@case(
    "permute102_baddbmm_permute102",
    reference=lambda bias, A, B: (bias + (A.double()[..., None] * B).sum(2)).to(A.dtype),
    differentiable=("bias", "A", "B"),
    exact=False,
)
def _(draw):
    rows, features, depth, width = (draw.size() for _ in range(4))
    return {
        "bias": draw.floats(features, width),
        "A": draw.floats(rows, features, depth),
        "B": draw.floats(features, depth, width),
    }
