"""Reads ids that come by name, in any of their forms, and joins them into one flat batch."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.checks import as_signed, check_integers
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import checked_address, plain_address

_INTEGERS = torch.int64, torch.int32


class Ids(NamedTuple):
    """One feature's part of a batch."""

    # One id or one row of them for each bag, unless `lengths` or `offsets` say otherwise.
    values: Tensor
    weights: Tensor | None = None
    lengths: Tensor | None = None
    offsets: Tensor | None = None
    # Gives a matrix with a row for each id the form that the ids had, if `values` does not have it.
    reform: Callable[[Tensor], Any] | None = None


class Batch(NamedTuple):
    """The arguments of a flat call, and the rows of output that each feature gets."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    batch_sizes: list[int] | None
    heights: list[int]


def is_keyed(batch: object) -> bool:
    """Whether it acts as TorchRec's KeyedJaggedTensor. A tracer's proxy has any attribute."""
    return hasattr(type(batch), "length_per_key") and hasattr(type(batch), "to_dict")


def check_keyed(batch: Any, names: Sequence[str], *others: object) -> None:
    """Refuses a KeyedJaggedTensor that has other features, or that comes with other arguments."""
    check_names(batch.keys(), names, "the KeyedJaggedTensor")
    if any(other is not None for other in others):
        raise InputError("a KeyedJaggedTensor has its own lengths and weights; pass it alone")
    if hasattr(batch, "inverse_indices_or_none") and batch.inverse_indices_or_none() is not None:
        raise InputError(
            "the KeyedJaggedTensor has inverse_indices, which a lookup does not apply; pass its "
            "to_dict(), and index each output with them"
        )


def check_names(given: Any, names: Sequence[str], role: str, needs_all: bool = True) -> None:
    """Refuses unknown and repeated feature names, and if it `needs_all`, missing ones."""
    known, found = set(names), set(given)
    if found == known and len(given) == len(names):
        return
    faults = []
    if unknown := [name for name in given if name not in known]:
        faults.append(f"has the unknown features {unknown!r:.300}")
    if missing := [name for name in names if needs_all and name not in found]:
        faults.append(f"lacks the features {missing!r:.300}")
    if len(found) < len(given):
        faults.append("names a feature twice")
    if faults:
        raise InputError(f"{role} {' and '.join(faults)}; the module has {list(names)!r:.300}")


def by_name(given: Any, names: Sequence[str], role: str) -> Mapping[str, Any]:
    """Checks an argument that has an entry for some of the features."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"ids by name need {role} as a dict, not a {type(given).__name__}")
    check_names(given, names, role, needs_all=False)
    return given


def read(name: str, ids: Any, weights: Any, lengths: Any, offsets: Any, device: Any) -> Ids:
    """Checks one feature's arguments, as far as that needs no look at their contents."""
    reform = None
    if not isinstance(ids, Tensor) or ids.is_nested:
        unpack = _unpack_nested if isinstance(ids, Tensor) else _unpack_jagged
        has_bags = lengths is not None or offsets is not None
        ids, weights, lengths, offsets, reform = unpack(name, ids, weights)
        if has_bags:
            raise InputError(
                f"feature {name!r} has its own bags, so it needs no lengths or offsets"
            )
    ids = as_signed(ids)
    if lengths is not None and offsets is not None:
        raise InputError(f"feature {name!r} has both lengths and offsets; pass one of them")
    if lengths is not None or offsets is not None:
        role, bags = ("offsets", offsets) if lengths is None else ("lengths", lengths)
        check_integers(ids, f"the ids of feature {name!r}, which has {role},", device)
        check_integers(bags, f"the {role} of feature {name!r}", device)
        _check_memory(bags, name)
    elif ids.dtype not in _INTEGERS or ids.device != device:
        check_integers(ids.new_empty(0), f"the tensor of feature {name!r}", device)
    _check_memory(ids, name)
    if weights is not None:
        _check_weights(name, weights, ids)
    return Ids(ids, weights, lengths, offsets, reform)


def try_join(tensors: Sequence[Any], device: torch.device) -> Batch | None:
    """Joins plain `[batch]` and `[batch, length]` ids for pooling, in a third of the Python.

    It declines anything unusual or wrong, which `read` and `join` then serve or put into words.
    """
    if not may_skip_dispatcher():
        return None
    for ids in tensors:
        is_plain = type(ids) is Tensor and not ids.is_nested and ids.dtype in _INTEGERS
        if not (is_plain and ids.device == device and ids.numel() and plain_address(ids)):
            return None
    shapes = tuple([ids.shape for ids in tensors])
    # On a GPU, another stream or a graph's replay could use a kept tensor before it is filled.
    offsets = (_kept_offsets if device.type == "cpu" else _dense_offsets)(shapes, device)
    if offsets is None:
        return None
    is_alike = shapes.count(shapes[0]) == len(shapes)
    indices = _cat(tensors if is_alike else [ids.view(-1) for ids in tensors]).view(-1)
    return Batch(indices, offsets, None, None, [shapes[0][0]] * len(shapes))


@torch.inference_mode(False)
def _dense_offsets(shapes: Sequence[torch.Size], device: torch.device) -> Tensor | None:
    """Gives the offsets of dense ids of these shapes, or None if their batch sizes differ."""
    if not all(len(shape) in (1, 2) and shape[0] == shapes[0][0] for shape in shapes):
        return None
    start, pieces = 0, []
    for shape, run in itertools.groupby(shapes):
        length, end = shape[1:].numel(), start + len([*run]) * shape.numel()
        pieces.append(torch.arange(start + length * bool(start), end + 1, length, device=device))
        start = end
    return _cat(pieces)


_kept_offsets = functools.lru_cache(8)(_dense_offsets)


def join(names: Sequence[str], features: Sequence[Ids], is_pooled: bool) -> Batch:
    """Joins some features' ids into one flat batch."""
    indices = _cat([each.values.reshape(-1) for each in features])
    if is_pooled:
        heights = [_count_bags(name, each) for name, each in zip(names, features, strict=True)]
        offsets, weights = _offsets(features, heights), _weights(features)
        is_even = all(height == heights[0] for height in heights)
        return Batch(indices, offsets, weights, None if is_even else heights, heights)
    for name, each in zip(names, features, strict=True):
        if each.weights is not None and not _carries_weights(each):
            raise InputError(f"feature {name!r} has weights, which need sum or mean pooling")
    heights, ids = [each.values.numel() for each in features], indices.numel()
    if len(features) == 1:
        return Batch(indices, torch.arange(2, device=indices.device) * ids, None, None, heights)
    # A bag for each id, so that the host knows where each feature's ids start.
    return Batch(indices, torch.arange(ids + 1, device=indices.device), None, heights, heights)


def _unpack_nested(name: str, ids: Tensor, weights: Any) -> Ids:
    values, lengths, offsets = _nested_parts(ids)
    if isinstance(weights, Tensor) and weights.is_nested:
        weights = _nested_parts(weights)[0]
    if offsets is not None:
        return Ids(values, weights, None, offsets, functools.partial(nested_like, ids))
    return Ids(values, weights, lengths, None, functools.partial(_as_nested, lengths, ids.layout))


def _nested_parts(nested: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gives the values, and the lengths or the offsets. Any gaps between the bags are left out."""
    if nested.layout is torch.jagged and nested.lengths() is None:
        return nested.values(), None, nested.offsets()
    bags = nested.unbind()
    return torch.cat(bags), torch.tensor([len(bag) for bag in bags], device=nested.device), None


def nested_like(ids: Any, rows: Tensor) -> Tensor:
    """Gives a jagged tensor with a row for each of these ids, and what they know of their bags."""
    bounds = {key: getattr(ids, f"_maybe_{key}", None) for key in ("min_seqlen", "max_seqlen")}
    known = {key: bound for key, bound in bounds.items() if bound is not None}
    nest = torch.nested.nested_tensor_from_jagged
    return nest(rows, ids.offsets(), ids.lengths(), ids._ragged_idx, **known)


def _as_nested(lengths: Any, layout: torch.layout, rows: Tensor) -> Tensor:
    """Cuts a matrix into bags of these lengths, and gives them as a nested tensor."""
    return torch.nested.as_nested_tensor(list(rows.split(lengths.tolist())), layout=layout)


def _unpack_jagged(name: str, ids: Any, weights: Any) -> Ids:
    """Reads what acts as TorchRec's JaggedTensor."""
    if not (hasattr(ids, "weights_or_none") and hasattr(ids, "offsets")):
        raise InputError(
            f"the ids of feature {name!r} must be a tensor, not {type(ids).__name__}; lengths, "
            "offsets and per_sample_weights go in dicts of their own"
        )
    own, lengths = ids.weights_or_none(), ids.lengths()
    if own is not None and weights is not None:
        raise InputError(f"feature {name!r} has its own weights, and per_sample_weights as well")
    reform = functools.partial(ids.__class__, weights=own, lengths=lengths)
    return Ids(ids.values(), weights if own is None else own, lengths, None, reform)


def _carries_weights(ids: Ids) -> bool:
    """Whether an unpooled output keeps its input's weights.

    A KeyedJaggedTensor has weights for all features or none, so its output keeps them.
    """
    return ids.reform is not None and ids.reform.keywords.get("weights") is not None  # type: ignore[attr-defined]


def _check_memory(tensor: Tensor, name: str) -> None:
    """Refuses a tensor whose memory has been freed, which torch would read all the same."""
    if may_skip_dispatcher(tensor):
        checked_address(tensor, f"a tensor of feature {name!r}")


def _check_weights(name: str, weights: Any, ids: Tensor) -> None:
    role = f"the weights of feature {name!r}"
    if not isinstance(weights, Tensor) or weights.is_nested or not weights.is_floating_point():
        raise InputError(f"{role} must be a floating-point tensor, in the form of its ids")
    if weights.shape != ids.shape or weights.device != ids.device:
        raise InputError(
            f"{role} have shape {list(weights.shape)} on {weights.device}, but its ids have shape "
            f"{list(ids.shape)} on {ids.device}"
        )
    _check_memory(weights, name)


def _count_bags(name: str, ids: Ids) -> int:
    values, _, lengths, offsets, _ = ids
    if lengths is None and offsets is None:
        if values.dim() not in (1, 2):
            raise InputError(
                f"feature {name!r} is pooled, so its ids must be [batch] or [batch, length], not "
                f"{list(values.shape)}"
            )
        return values.shape[0]
    bags = offsets.numel() - 1 if lengths is None else lengths.numel()  # type: ignore[union-attr]
    if bags < 0:
        raise InputError(f"feature {name!r} has no offsets, but even an empty batch has one, 0")
    if bags == 0 and values.numel():
        raise InputError(f"feature {name!r} has {values.numel()} ids, but no bags")
    return bags


def _offsets(features: Sequence[Ids], heights: Sequence[int]) -> Tensor:
    """Gives the offsets of all features' bags in their joined ids."""
    device = features[0].values.device
    pieces, start = [torch.zeros(1, dtype=torch.int64, device=device)], 0
    for each, bags in zip(features, heights, strict=True):
        pieces.append(_ends(each, bags, start))
        start = start + each.values.numel()
    return torch.cat(pieces)


def _ends(ids: Ids, bags: int, start: int) -> Tensor:
    """Gives where each bag ends, if the feature's ids begin at `start`."""
    values, _, lengths, offsets, _ = ids
    if lengths is not None:
        ends = lengths.cumsum(0)
        fits = ends[-1:] == values.numel()
    elif offsets is not None:
        ends = offsets[1:]
        fits = (offsets[:1] == 0) & (ends[-1:] == values.numel())
    else:
        length = values.shape[1] if values.dim() == 2 else 1
        return torch.arange(1, bags + 1, device=values.device) * length + start
    # Or the next feature would get the ids that are left over. The kernel refuses the -1.
    return torch.where(fits, ends + start, -1)


def _weights(features: Sequence[Ids]) -> Tensor | None:
    """Joins the features' weights, with ones for those that have none. It is None if none has."""
    if all(each.weights is None for each in features):
        return None
    return _cat(
        [
            values.new_ones(values.numel(), dtype=torch.float32)
            if weights is None
            else weights.reshape(-1).float()
            for values, weights, *_ in features
        ]
    )


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
