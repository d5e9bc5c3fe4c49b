"""Joins a dict of plain tensors into flat batches, as named_ids.py does, for TorchScript."""

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store import plan
from fbgemm_jit.errors import InputError


def check_integers(tensor: Tensor, name: str) -> None:
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must be a vector of torch.int32 or torch.int64")


def as_signed(keys: Tensor) -> Tensor:
    """Gives keys of uint64 as the int64 of the same bits."""
    return keys.long() if keys.element_size() == 8 and not keys.is_signed() else keys


def check_names(
    names: list[str], ids: dict[str, Tensor], others: list[dict[str, Tensor] | None]
) -> None:
    for name in names:
        if name not in ids:
            raise InputError(f"the batch lacks the feature '{name}'; the module has {names}")
    for given in [None if len(ids) == len(names) else ids] + others:  # noqa: RUF005
        if given is not None:
            for name in given:
                if name not in ids or name not in names:
                    raise InputError(f"the feature '{name}' is unknown; the module has {names}")


def concatenate(
    key: str, names: list[str], pooled: dict[str, Tensor], others: dict[str, Tensor]
) -> Tensor:
    """Joins the pooled features' outputs side by side, for `concatenate_as=key`."""
    if key in others:
        raise InputError(f"concatenate_as='{key}' would hide the output of that feature")
    if len(pooled) == 0:
        raise InputError("concatenate_as needs a feature that is pooled")
    columns: list[Tensor] = []
    for name in names:
        if name in pooled:
            columns.append(pooled[name])
            if len(columns[-1]) != len(columns[0]):
                raise InputError(f"concatenate_as needs one batch size, but '{name}' has another")
    return torch.cat(columns, 1)


def _entry(given: dict[str, Tensor] | None, name: str) -> Tensor | None:
    return None if given is None else given.get(name)


def _ends(name: str, ids: Tensor, offsets: Tensor | None, lengths: Tensor | None) -> Tensor:
    """Gives where each of a feature's bags ends, or -1, which the kernel refuses."""
    if lengths is not None and offsets is not None:
        raise InputError(f"feature '{name}' has both lengths and offsets; pass one of them")
    if lengths is not None:
        check_integers(lengths, f"the lengths of feature '{name}'")
        offsets = torch.constant_pad_nd(lengths.cumsum(0), [1, 0])
    if offsets is None:
        if ids.dim() not in (1, 2):
            raise InputError(
                f"feature '{name}' is pooled, so its ids must be [batch] or [batch, length], not "
                f"{ids.shape}"
            )
        length = ids.shape[1] if ids.dim() == 2 else 1
        return torch.arange(1, len(ids) + 1, device=ids.device) * length
    check_integers(ids, f"the ids of feature '{name}'")
    check_integers(offsets, f"the offsets of feature '{name}'")
    if len(offsets) == 0 or (len(offsets) == 1 and len(ids) > 0):
        raise InputError(f"feature '{name}' has {len(ids)} ids, but no bags")
    fits = (offsets[:1] == 0) & (offsets[-1:] == len(ids))
    return torch.where(fits, offsets[1:].long(), -1)


class Group(nn.Module):
    """The features that one lookup serves."""

    def __init__(self, group: plan.Group) -> None:
        super().__init__()
        self.text, self.names, self.widths = group.text, [*group.names], [*group.widths]
        self.is_pooled, self.is_frozen = group.is_pooled, group.is_frozen

    def join(
        self,
        ids: dict[str, Tensor],
        offsets: dict[str, Tensor] | None,
        lengths: dict[str, Tensor] | None,
    ) -> tuple[Tensor, Tensor, list[int] | None, list[int]]:
        """Gives indices, offsets, any batch sizes, and each feature's rows of output."""
        has_bags = False
        for name in self.names:
            if ids[name].dtype not in (torch.int32, torch.int64):
                raise InputError(f"the ids of feature '{name}' must be torch.int32 or torch.int64")
            is_cut = _entry(offsets, name) is not None or _entry(lengths, name) is not None
            has_bags = has_bags or is_cut or ids[name].dim() != 1
        indices = torch.cat([ids[name].reshape(-1) for name in self.names])
        heights = [ids[name].numel() for name in self.names]
        if has_bags and self.is_pooled:
            pieces, start = [torch.zeros(1, dtype=torch.int64, device=indices.device)], 0
            for f, name in enumerate(self.names):
                ends = _ends(name, ids[name], _entry(offsets, name), _entry(lengths, name))
                pieces.append(ends + start)
                start += heights[f]
                heights[f] = len(ends)
            bags = torch.cat(pieces)
        else:
            bags = torch.arange(len(indices) + 1, device=indices.device)
        return indices, bags, None if min(heights) == max(heights) else heights, heights

    def join_weights(self, ids: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor | None:
        """Joins the features' weights, with ones for those that have none."""
        if not any([name in weights for name in self.names]):  # noqa: C419
            return None
        pieces: list[Tensor] = []
        for name in self.names:
            own = weights[name] if name in weights else torch.ones_like(ids[name]).float()
            if own.shape != ids[name].shape or not own.is_floating_point():
                raise InputError(
                    f"the weights of feature '{name}' must be a floating-point tensor, in the "
                    "form of its ids"
                )
            pieces.append(own.reshape(-1).float())
        return torch.cat(pieces)

    def split(
        self, output: Tensor, ids: dict[str, Tensor], heights: list[int], into: dict[str, Tensor]
    ) -> None:
        """Puts each feature's part of a lookup's output `into` a dict."""
        if not self.is_pooled:
            blocks = output.split(heights)
        elif output.dim() == 2:
            blocks = output.split(self.widths, 1)
        else:
            blocks = output.split([heights[f] * width for f, width in enumerate(self.widths)])
        for f, name in enumerate(self.names):
            rows = [heights[f]] if self.is_pooled else list(ids[name].shape)
            into[name] = blocks[f].view(rows + [self.widths[f]])  # noqa: RUF005
