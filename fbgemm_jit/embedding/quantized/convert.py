"""`quantize`, which turns trained tables into quantized ones."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.module import TableBatchedEmbedding
from fbgemm_jit.embedding.plan import DTYPE_NAMES
from fbgemm_jit.embedding.quantized.bag import QuantizedEmbeddingBag
from fbgemm_jit.embedding.quantized.module import QuantizedTableBatchedEmbedding
from fbgemm_jit.embedding.quantized.remapping import PRUNED
from fbgemm_jit.embedding.quantized.table import QuantizedTable
from fbgemm_jit.embedding.table import Table, row_chunks
from fbgemm_jit.embedding.values import decode_rows
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.memory import checked_address


def quantize(
    model: nn.Module,
    format: str = "int8",
    *,
    formats: Mapping[Any, str] | None = None,
    keep: Mapping[Any, Tensor] | None = None,
    **options: Any,
) -> Any:
    """Gives a copy of `model` in which each `TableBatchedEmbedding` and `nn.EmbeddingBag` is
    quantized. `model` may itself be one, and stays as it is.

    Args:
        format: of every table: "fp32", "fp16", "fp8", "int8", "int4" or "int2".
        formats: other formats for some tables. A key is a table's name or position, a module's
            path as in `named_modules`, or a pair of a path and a name or position.
        keep: for each table that is to be pruned, by the same keys, which rows stay: bool `[rows]`.
        options: for `QuantizedTableBatchedEmbedding`. By default, features, pooling, output dtype,
            bad ids and device follow the trained module.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, not {type(model).__name__}")
    sources = [
        _read(path, module)
        for path, module in model.named_modules()
        if isinstance(module, TableBatchedEmbedding | nn.EmbeddingBag)
    ]
    if not sources:
        raise InputError("the model has no TableBatchedEmbedding and no nn.EmbeddingBag")
    chosen_formats = _by_table(sources, formats, "formats")
    chosen_masks = _by_table(sources, keep, "keep")
    # What the memo holds, deepcopy takes for already copied.
    memo = {}
    for source, names, masks in zip(sources, chosen_formats, chosen_masks, strict=True):
        names = [format if name is None else name for name in names]
        try:
            memo[id(source.module)] = _convert(source, names, masks, options)
        except InputError as error:
            raise InputError(f"in {source.path!r}, {error}" if source.path else error) from None
    return copy.deepcopy(model, memo)


@dataclasses.dataclass
class _Source:
    path: str
    module: nn.Module
    tables: tuple[Table, ...]
    options: dict[str, Any]
    # Gives some rows of a table as floats.
    read: Callable[[int, slice], Tensor]


def _read(path: str, module: TableBatchedEmbedding | nn.EmbeddingBag) -> _Source:
    owner = f"module {path!r}" if path else "the module"
    if type(module).forward not in (TableBatchedEmbedding.forward, nn.EmbeddingBag.forward):
        raise InputError(f"{owner} is a {type(module).__name__}, whose own forward would be lost")
    source = (
        _read_bag(path, module)
        if isinstance(module, nn.EmbeddingBag)
        else _read_tables(path, module)
    )
    if source.options["pooling"] == "max":
        raise InputError(f"{owner} uses mode='max', which quantized tables do not have")
    if source.options["device"].type == "meta":
        raise InputError(f"{owner} is on the meta device, so it has no rows to quantize")
    return source


def _read_tables(path: str, module: TableBatchedEmbedding) -> _Source:
    plan = module._plan
    options = {
        "features": plan.features,
        "pooling": plan.pooling,
        "output_dtype": plan.output_for(module.weights.dtype),
        "bad_ids": "skip" if plan.skip_bad_ids else "raise",
        "device": module.weights.device,
    }
    return _Source(
        path,
        module,
        plan.tables,
        options,
        lambda t, rows: decode_rows(module.table_weights(t)[rows]),
    )


def _read_bag(path: str, bag: nn.EmbeddingBag) -> _Source:
    weight = bag.weight.detach()

    def read(_: int, rows: slice) -> Tensor:
        values = weight[rows]
        if bag.max_norm is not None:
            values = values.renorm(bag.norm_type, 0, bag.max_norm)
        if bag.padding_idx is not None and rows.start <= bag.padding_idx < rows.stop:
            values = values.clone()
            values[bag.padding_idx - rows.start] = 0
        return values

    options = {
        "pooling": "sum" if bag.mode == "mean" and bag.padding_idx is not None else bag.mode,
        "output_dtype": weight.dtype if weight.dtype in DTYPE_NAMES else torch.float32,
        "device": weight.device,
    }
    return _Source(path, bag, (Table(len(weight), weight.shape[1]),), options, read)


def _by_table(
    sources: list[_Source], choices: Mapping[Any, Any] | None, role: str
) -> list[list[Any]]:
    """Each table's entry, or None. The more exact key wins."""
    choices = {} if choices is None else choices
    if not isinstance(choices, Mapping):
        raise InputError(f"{role} must be a dict, not {type(choices).__name__}")
    known: set[Hashable] = set()

    def entry(path: str, position: int, table: Table) -> Any:
        names = [position] if table.name is None else [table.name, position]
        keys = [*((path, name) for name in names), *names, path]
        known.update(keys)
        return next((choices[key] for key in keys if key in choices), None)

    entries = [[entry(s.path, *table) for table in enumerate(s.tables)] for s in sources]
    for key in choices.keys() - known:
        names = sorted(name for name in known if isinstance(name, str) and name)
        raise InputError(
            f"{role} has the key {key!r}, which is no table or module of {names!r:.300}"
        )
    return entries


def _convert(
    source: _Source, formats: list[str], masks: list[Tensor | None], options: dict[str, Any]
) -> nn.Module:
    specs = [
        _spec(*each) for each in zip(range(len(masks)), source.tables, formats, masks, strict=True)
    ]
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(source.module, nn.EmbeddingBag) and (
        given.keys() & {"features", "pooling"}
        or given.get("output_dtype") in (torch.uint8, "stored")
    ):
        raise InputError("an nn.EmbeddingBag keeps its pooling, and has a floating-point output")
    served = QuantizedTableBatchedEmbedding(specs, **(source.options | given))
    for position, (table, mask) in enumerate(zip(source.tables, masks, strict=True)):
        if mask is not None:
            rows = mask.cumsum(0, dtype=served.remapping.dtype).sub_(1)
            served.set_remapping(position, rows.masked_fill_(~mask, PRUNED))
        # A narrow row takes less room than its id and its range do.
        for chunk in row_chunks(table.rows, 4 * table.dim + 32):
            ids = torch.arange(chunk.start, chunk.stop, device=served.weights.device)
            served.update_rows(position, ids, source.read(position, chunk))
    result: nn.Module = served
    if isinstance(source.module, nn.EmbeddingBag):
        result = QuantizedEmbeddingBag(served, source.module)
    return result.train(source.module.training)


def _spec(position: int, table: Table, format: str, mask: Tensor | None) -> QuantizedTable:
    owner = f"table {position if table.name is None else repr(table.name)}"
    kept = None
    if mask is not None:
        if not isinstance(mask, Tensor) or (mask.dtype, mask.shape) != (torch.bool, (table.rows,)):
            raise InputError(f"keep must give {owner} a torch.bool tensor of shape [{table.rows}]")
        checked_address(mask, f"the mask of {owner}")
        kept = int(mask.count_nonzero())
    try:
        return QuantizedTable(table.rows, table.dim, table.name, format=format, kept_rows=kept)
    except InputError as error:
        raise InputError(str(error).replace("a table", owner)) from None
