"""Overwrites rows of the n-bit module that are named by their original ids."""

import itertools
from typing import Any

from torch import Tensor

from fbgemm_jit import ops
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.embedding.store import PRUNED


def write_by_id(
    module: Any,
    update_table_indices: list[int],
    update_row_indices: list[int],
    update_weights: Tensor,
) -> None:
    """Writes each id's padded bytes to its stored row, and passes over pruned ids."""
    expect(
        len(update_table_indices) == len(update_row_indices),
        "each row to update needs one table index and one row index",
    )
    expect(
        not module._hash_table()[0].numel(),
        "this update needs use_array_for_index_remapping=True",
    )
    tables, rows = module._integers(update_table_indices), module._integers(update_row_indices)
    specs = module.embedding_specs
    strides = module._integers([*map(module._row_stride, range(len(specs)))])[tables]
    starts = strides.cumsum(0) - strides
    if module.index_remappings_array.numel():
        rows = ops.pruned_array_lookup_from_row_idx(
            rows, tables, module.index_remappings_array, module.index_remappings_array_offsets
        )
        tables, rows, starts = (each[rows != PRUNED] for each in (tables, rows, starts))
    with module._store.version.writing(module._weights()):
        ops.emb_inplace_update(
            module._weights(),
            module.weights_uvm,
            module._integers(module.weights_physical_placements),
            module._integers(module.weights_physical_offsets),
            module._integers([spec[3].as_int() for spec in specs]),
            module._integers([0, *itertools.accumulate(spec[2] for spec in specs)]),
            update_weights,
            tables,
            rows,
            starts,
            module.row_alignment,
        )
