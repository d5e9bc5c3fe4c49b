"""A call by name: a lookup for each group of features that one kernel can serve."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding import named_ids
from fbgemm_jit.embedding.named_ids import Batch, Ids
from fbgemm_jit.embedding.splitting import split_columns
from fbgemm_jit.embedding.store.batch_sizes import feature_blocks
from fbgemm_jit.embedding.store.plan import Group
from fbgemm_jit.errors import InputError


class Request(NamedTuple):
    """One lookup of a call by name: a group of features, and their flat batch."""

    group: Group
    batch: Batch
    # Only those that are not pooled need these, for the form of their output.
    features: Sequence[Ids] = ()


def is_by_name(ids: object) -> bool:
    """Whether the ids come as a dict or as a KeyedJaggedTensor."""
    return isinstance(ids, Mapping) or named_ids.is_keyed(ids)


def read(
    names: tuple[str, ...], groups: Sequence[Group], device: torch.device, *call: Any
) -> list[Request]:
    """Checks the names and forms of a whole call, before any of it is looked up."""
    ids, offsets, weights, lengths = call
    if not names:
        raise InputError(
            f"a {type(ids).__name__} of ids needs features that have names; make the module with "
            "features={name: table, ...}, or pass a tensor of indices"
        )
    if isinstance(ids, Mapping):
        named_ids.check_names(ids, names, "the batch")
    else:
        named_ids.check_keyed(ids, names, offsets, weights, lengths)
        is_flat = len(groups) == 1 and groups[0].is_pooled and tuple(ids.keys()) == names
        if is_flat and not ids.variable_stride_per_key():
            return [Request(groups[0], _as_it_is(ids, len(names)))]
        ids = ids.to_dict()
    weights = named_ids.by_name(weights, names, "per_sample_weights")
    lengths = named_ids.by_name(lengths, names, "lengths")
    offsets = named_ids.by_name(offsets, names, "offsets")
    requests = []
    for group in groups:
        is_plain = group.is_pooled and not (weights or lengths or offsets)
        if is_plain and (batch := named_ids.try_join([ids[n] for n in group.names], device)):
            requests.append(Request(group, batch))
            continue
        features = [
            named_ids.read(n, ids[n], weights.get(n), lengths.get(n), offsets.get(n), device)
            for n in group.names
        ]
        batch = named_ids.join(group.names, features, group.is_pooled)
        requests.append(Request(group, batch, features))
    return requests


def look_up(
    names: Sequence[str],
    requests: Sequence[Request],
    lookup: Callable[[Request], Tensor],
    concatenate_as: str | None,
) -> dict[str, Any]:
    """Gives the features' outputs in the order of `names`."""
    pooled = [request for request in requests if request.group.is_pooled]
    if concatenate_as is not None:
        _check_concatenation(concatenate_as, pooled, requests)
    outputs: dict[str, Any] = {}
    result: dict[str, Any] = {}
    for request in requests:
        output = lookup(request)
        if concatenate_as is not None and len(pooled) == 1 and request.group.is_pooled:
            result[concatenate_as] = output
        else:
            outputs.update(zip(request.group.names, _split(request, output), strict=True))
    if concatenate_as is not None and len(pooled) > 1:
        chosen = {name for request in pooled for name in request.group.names}
        columns = [outputs.pop(name) for name in names if name in chosen]
        result[concatenate_as] = torch.cat(columns, 1)
    result.update({name: outputs[name] for name in names if name in outputs})
    return result


def _as_it_is(keyed: Any, features: int) -> Batch:
    """Gives a KeyedJaggedTensor's own tensors as a flat batch, with no copy."""
    offsets = keyed.offsets()
    heights = [(offsets.numel() - 1) // features] * features
    return Batch(keyed.values(), offsets, keyed.weights_or_none(), None, heights)


def _split(request: Request, output: Tensor) -> Sequence[Any]:
    """Gives each feature of a lookup its part of the output, in the form of its ids."""
    widths, heights = request.group.widths, request.batch.heights
    if not request.group.is_pooled:
        parts = [output] if len(heights) == 1 else output.split_with_sizes(heights)
        return [
            ids.reform(rows) if ids.reform else rows.view(*ids.values.shape, widths[0])
            for ids, rows in zip(request.features, parts, strict=True)
        ]
    if request.batch.batch_sizes is None:
        return split_columns(output, widths)
    return feature_blocks(output, heights, widths)


def _check_concatenation(name: Any, pooled: Sequence[Request], every: Sequence[Request]) -> None:
    if not isinstance(name, str):
        raise InputError(f"concatenate_as must be a name for the output, not {name!r}")
    if any(name in request.group.names and not request.group.is_pooled for request in every):
        raise InputError(f"concatenate_as={name!r} would hide the output of that feature")
    if not pooled:
        raise InputError("concatenate_as needs a feature that is pooled")
    heights = [height for request in pooled for height in request.batch.heights]
    if any(height != heights[0] for height in heights):
        names = [each for request in pooled for each in request.group.names]
        sizes = dict(zip(names, heights, strict=True))
        raise InputError(f"concatenate_as needs one batch size, but the features have {sizes}")
