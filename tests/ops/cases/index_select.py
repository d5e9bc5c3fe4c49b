import torch

from tests.ops.cases import case, join


def table_and_indices(draw, dims=None):
    rows = draw.size()
    shape = [draw.size(3) for _ in range(draw.randint(0, 2) if dims is None else dims)]
    return draw.floats(rows, *shape), draw.ints(rows, draw.size() if rows else 0)


@case(
    "index_select_dim0",
    reference=lambda input, indices, **_: input[indices.long()],
    differentiable=("input",),
)
def _(draw):
    table, indices = table_and_indices(draw)
    return {
        "input": table,
        "indices": indices,
        "consecutive_range_start": draw.choice([0, None]),
        "consecutive_range_length": draw.choice([0, len(table), None]),
        "skip_indices_sorting_fwd": draw.choice([True, False, None]),
    }


def group(draw):
    dims = draw.randint(1, 2) if draw.for_wheel else None
    pairs = [table_and_indices(draw, dims) for _ in range(draw.size(3, least=1))]
    return [table for table, _ in pairs], [indices for _, indices in pairs]


def group_selected(input_group, indices_group):
    return [table[i.long()] for table, i in zip(input_group, indices_group, strict=True)]


@case("group_index_select_dim0", reference=group_selected, differentiable=("input_group",))
def _(draw):
    tables, indices = group(draw)
    if not draw.for_wheel and draw.flag():
        tables[-1] = tables[-1].to(torch.int16)
    return {"input_group": tables, "indices_group": indices}


def group_gradients(inputs, output_shape_group):
    count, sizes, results = (len(inputs) - 3) // 2, iter(output_shape_group), []
    for grad, indices in zip(inputs[:count], inputs[count:-3], strict=True):
        results.append(grad.new_zeros([next(sizes) for _ in grad.shape]))
        for index, row in zip(indices, grad, strict=True):
            results[-1][index] += row
    return [torch.empty(0, dtype=torch.int64)] * count + results


@case("group_index_select_dim0_gpu_backward", reference=group_gradients)
def _(draw):
    tables, indices = group(draw)
    # Whole numbers, whose sums are exact in any order.
    grads = [(4 * grad).round() for grad in group_selected(tables, indices)]
    return {
        "inputs": [*grads, *indices, torch.empty(0), torch.empty(0), tables[0]],
        "output_shape_group": [size for table in tables for size in table.shape],
    }


def batch_selected(inputs, indices, permute_output_dim_0_1, **lists):
    counts, rows, columns = (
        [int(n) for n in lists[f"input_{name}"]] for name in ("num_indices", "rows", "columns")
    )
    tables = inputs.split([r * c for r, c in zip(rows, columns, strict=True)])
    parts = [
        table.view(r, c)[chosen.long()]
        for table, r, c, chosen in zip(tables, rows, columns, indices.split(counts), strict=True)
    ]
    if permute_output_dim_0_1 and parts:
        return torch.cat(parts, 1).flatten()
    return join([part.flatten() for part in parts], inputs)


# The tensor form waits only because the tests move its sizes to the GPU.
@case(
    "batch_index_select_dim0",
    "batch_index_select_dim0_tensor",
    reference=batch_selected,
    differentiable=("inputs",),
    waits=lambda input_rows, **_: torch.is_tensor(input_rows),
)
def _(draw):
    tables, permutes, unit = draw.size(4), draw.flag(), draw.choice([1, 2, 4])
    counts = [draw.size()] * tables if permutes else [draw.size() for _ in range(tables)]
    rows = [draw.size(least=int(count > 0)) for count in counts]
    columns = [unit * draw.size(3) for _ in counts]
    indices = [draw.ints(size, count) for size, count in zip(rows, counts, strict=True)]
    form = (lambda sizes: torch.tensor(sizes, dtype=torch.int64)) if "tensor" in draw.name else list
    return {
        "inputs": draw.floats(sum(r * c for r, c in zip(rows, columns, strict=True))),
        "indices": join(indices, draw.ints(1, 0)),
        "input_num_indices": form(counts),
        "input_rows": form(rows),
        "input_columns": form(columns),
        "permute_output_dim_0_1": permutes,
    }
