"""Finds a batch's ids for each table in a file, and copies the rows that they name."""

import collections
import itertools
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.inputs import Inputs
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.trained_file import TrainedFile

# For some features: the table, and where the ids start and end.
Spans = Sequence[tuple[int, int, int]]


def find_spans(inputs: Inputs, tables: Container[int]) -> Spans:
    """Gives the table, start and end of the ids of each feature that reads these tables.

    The batch's shapes must be checked.
    """
    # A call's plan has other features than its store's if it joins several lookups.
    features = Plan.from_text(inputs.plan).features
    offsets, sizes = inputs.offsets, inputs.batch_sizes
    if not sizes and (size := (offsets.numel() - 1) // len(features)):
        starts = offsets[::size].tolist()
    else:
        starts = offsets[[0, *itertools.accumulate(sizes or [0] * len(features))]].tolist()
    return [span for span in zip(features, starts, starts[1:], strict=False) if span[0] in tables]


def by_table(indices: Tensor, spans: Spans) -> dict[int, list[Tensor]]:
    """Gives views of each table's ids."""
    parts = collections.defaultdict(list)
    for table, start, end in spans:
        parts[table].append(indices[start:end])
    return parts


def copy_rows(
    inputs: Inputs, files: Mapping[int, TrainedFile], keys: Sequence[str]
) -> tuple[Tensor, dict[int, list[Tensor]]]:
    """Gives a batch's ids anew, and for each file the copies of its rows which they name."""
    plan, indices, copies = Plan.from_text(inputs.plan), inputs.indices.clone(), {}
    parts = by_table(indices, find_spans(inputs, files))
    for t, file in files.items():
        ids = torch.cat([indices[:0], *parts[t]]).long()
        are_read = (ids >= 0) & (ids < file.rows)  # the others stay, for the kernel to find
        padding = None if plan.pooling == "none" else plan.tables[t].padding_idx
        if padding is not None:
            are_read &= ids != padding
        distinct, places = ids[are_read].unique(return_inverse=True)
        if padding is not None and padding < len(distinct):  # no other row may get its number
            distinct = torch.cat([distinct[: padding + 1], distinct[padding:]])
            places += places >= padding
        copies[t] = [file.gather(key, distinct) for key in keys]
        renumbered = ids.masked_scatter(are_read, places).split([*map(len, parts[t])] or [0])
        for part, new in zip(parts[t], renumbered, strict=False):
            part.copy_(new)
    return indices, copies
