"""Takes the calls of a table-batched module, and serves them with torch's own operators."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fbgemm_jit.embedding import named
from fbgemm_jit.embedding.store.plan import Group, Pooling
from fbgemm_jit.embedding.table import find_table
from fbgemm_jit.errors import InputError


class TorchTables(nn.Module):
    """A table-batched module made of torch's own operators, as `to_torch` gives it.

    Its children are an `nn.Embedding` for each table, under the table's name or position.
    """

    def __init__(
        self,
        tables: Sequence[tuple[str | None, nn.Embedding]],
        features: Sequence[tuple[int, Pooling]],
        names: Sequence[str],
        output_dtype: torch.dtype | None,
        skips_bad_ids: bool,
    ) -> None:
        super().__init__()
        self._names, self._output_dtype, self._skips = tuple(names), output_dtype, skips_bad_ids
        keys = []
        for position, (name, table) in enumerate(tables):
            is_usable = name and "." not in name and not name.isdigit() and not hasattr(self, name)
            keys.append(name if name and is_usable else str(position))
            self.add_module(keys[-1], table)
        self._keys = keys
        self._positions = {name: t for t, (name, _) in enumerate(tables) if name is not None}
        self._features = [(keys[table], pooling) for table, pooling in features]

    def forward(
        self,
        indices: Any,
        offsets: Any = None,
        per_sample_weights: Any = None,
        *,
        lengths: Any = None,
        batch_sizes: Sequence[int] | None = None,
        concatenate_as: str | None = None,
    ) -> Any:
        """Looks up a flat batch or a dict, as the table-batched module's `forward` does."""
        if named.is_by_name(indices):
            device = next(self.parameters()).device
            call = indices, offsets, per_sample_weights, lengths
            # A lookup for each feature, so that no size depends on the ids' contents.
            groups = [
                Group("", (name,), (getattr(self, key).embedding_dim,), pooling != "none", False)
                for name, (key, pooling) in zip(self._names, self._features, strict=False)
            ]
            requests = named.read(self._names, groups, device, *call)
            return named.look_up(self._names, requests, self._serve, concatenate_as)
        if concatenate_as is not None or len({pooling for _, pooling in self._features}) > 1:
            raise InputError("this call needs ids by name")
        if (
            offsets is None
            and lengths is None
            and self._features == [(self._features[0][0], "none")]
        ):
            return self._look_up(0, indices, indices, per_sample_weights)
        if (offsets is None) == (lengths is None):
            raise InputError("pass either offsets or lengths")
        if lengths is not None:
            offsets = functional.pad(lengths.cumsum(0), (1, 0))
        return self._look_up_flat(indices, offsets, per_sample_weights, batch_sizes)

    def table_values(
        self, table: int | str, ids: Tensor | None = None, *, differentiable: bool = False
    ) -> Tensor:
        """Gives a table's rows, or only those of `ids`, in float32."""
        key = self._keys[find_table(self._positions, len(self._keys), table)]
        weight: Tensor = getattr(self, key).weight
        values = weight if ids is None else weight[ids]
        return values.float() if differentiable else values.detach().to(torch.float32, copy=True)

    def _serve(self, request: named.Request) -> Tensor:
        """Looks up one feature of a call by name."""
        return self._look_up(self._names.index(request.group.names[0]), *request.batch[:3])

    def _look_up_flat(
        self, ids: Tensor, offsets: Tensor, weights: Tensor | None, sizes: Sequence[int] | None
    ) -> Tensor:
        count, bags, blocks = len(self._features), offsets.shape[0] - 1, []
        is_traced = bool(torch._C._get_tracing_state())
        counts = [bags // count] * count if sizes is None else [*map(int, sizes)]
        if not is_traced and (len(counts) != count or sum(counts) != bags):
            raise InputError(f"{count} features cannot have {counts} of the {bags} bags")
        ends = [0, *itertools.accumulate(counts)]
        for feature, (first, end) in enumerate(itertools.pairwise(ends)):
            own = offsets[first : end + 1]
            # A tracer would take a Python number for a constant.
            start, stop = (own[i] if is_traced else own[i].item() for i in (0, -1))
            # An export cannot tell that two slices are equally long.
            chosen = torch.arange(start, stop, device=ids.device)  # type: ignore[arg-type]
            part = None if weights is None else weights[chosen]
            blocks.append(self._look_up(feature, ids[chosen], own - own[0], part))
        if self._features[0][1] == "none":
            return torch.cat(blocks)
        return torch.cat(blocks, 1) if sizes is None else torch.cat([b.flatten() for b in blocks])

    def _look_up(
        self, feature: int, ids: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> Tensor:
        key, pooling = self._features[feature]
        table: Any = self._modules[key]
        if weights is not None and pooling not in ("sum", "mean"):
            raise InputError("per_sample_weights needs sum or mean pooling")
        ids, offsets, given = ids.long(), offsets.long(), ids
        if self._skips:
            is_valid = (ids >= 0) & (ids < table.num_embeddings)
            ids, weights = ids * is_valid, is_valid if weights is None else weights * is_valid
        weights = None if weights is None else weights.to(table.weight.dtype)
        if pooling == "none":
            rows: Tensor = table(ids) if weights is None else table(ids) * weights[:, None]
        else:
            rows = functional.embedding_bag(
                ids,
                table.weight,
                offsets[:-1],
                table.max_norm,
                table.norm_type,
                table.scale_grad_by_freq,
                pooling if weights is None else "sum",
                per_sample_weights=weights,
                padding_idx=table.padding_idx,
            )
        if pooling == "mean" and weights is not None:  # which torch's mean does not take
            rows = rows / _count_ids(given, offsets, table.padding_idx).clamp(min=1)[:, None]
        return rows.to(self._output_dtype or rows.dtype)


def _count_ids(ids: Tensor, offsets: Tensor, padding: int | None) -> Tensor:
    """Counts the ids of each bag, without the padding."""
    if padding is not None:
        offsets = functional.pad((ids != padding).cumsum(0), (1, 0))[offsets]
    return offsets[1:] - offsets[:-1]
