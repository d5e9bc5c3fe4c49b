"""`quantize`, which turns trained tables into quantized ones."""

import contextlib
import copy
import dataclasses
import os
import uuid
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.keyed_table import KeyedTable
from fbgemm_jit.embedding.module import TableBatchedEmbedding
from fbgemm_jit.embedding.quantized import fp8_bias, hooks, keyed
from fbgemm_jit.embedding.quantized.bag import QuantizedEmbedding, QuantizedEmbeddingBag
from fbgemm_jit.embedding.quantized.module import QuantizedTableBatchedEmbedding
from fbgemm_jit.embedding.quantized.rows import check_magnitudes, encode
from fbgemm_jit.embedding.quantized.sources import KINDS, Source, kept_rows, read_source
from fbgemm_jit.embedding.quantized.table import QuantizedTable
from fbgemm_jit.embedding.store import PRUNED, Layout, Plan, row_chunks, served_file
from fbgemm_jit.embedding.store.magnitudes import Magnitudes, peaks_of
from fbgemm_jit.embedding.table import Table, absolute_path
from fbgemm_jit.embedding.torch_modules import choose_modules
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address


def quantize(
    model: nn.Module,
    format: str = "int8",
    *,
    modules: Iterable[str] | None = None,
    formats: Mapping[Any, str] | None = None,
    keep: Mapping[Any, Tensor] | None = None,
    paths: Mapping[Any, str | os.PathLike[str]] | None = None,
    deltas: bool = False,
    **options: Any,
) -> Any:
    """Gives a copy of `model` whose tables are in a smaller format, for serving.

    It converts each `TableBatchedEmbedding`, `nn.Embedding` and `nn.EmbeddingBag`, fused or not.
    `model` may itself be one, and stays as it is.

    Args:
        format: of every table: "fp32", "fp16", "fp8", "int8", "int4" or "int2".
        modules: the paths of those to quantize, or of modules that contain them. By default, all.
        formats: other formats for some tables. A key is a table's name or position, a module's
            path as in `named_modules`, or a pair of a path and a name or position.
        keep: for each table that is to be pruned, by the same keys, which rows stay: bool `[rows]`.
            A keyed table cannot be pruned.
        paths: for each table that is to be served from a file, by the same keys, where to write
            it. The rows never lie in memory all at once. Only a quantized table is replaced.
        deltas: whether the trained modules start to keep track of their rows, for `take_delta`.
            Once they do, every copy that is quantized from them takes their later deltas.
        options: for `QuantizedTableBatchedEmbedding`. By default, features, pooling, output dtype,
            bad ids, device and cache follow the trained module, as each table's placement does.
            Unless it is given, the bias of the fp8 exponent is chosen from each module's rows.
    """
    sources = [read_source(*found) for found in choose_modules(model, modules, KINDS).items()]
    if not sources:
        raise InputError("the model has no TableBatchedEmbedding, nn.Embedding or nn.EmbeddingBag")
    if deltas and not any(source.trainer for source in sources):
        raise InputError("deltas come from a TableBatchedEmbedding, or from what fuse() has made")
    chosen_formats = _by_table(sources, formats, "formats")
    chosen_masks = _by_table(sources, keep, "keep")
    chosen_paths = _by_table(sources, paths, "paths")
    targets = [
        served_file.checked_target(absolute_path(path, "each of paths"))
        for each in chosen_paths
        for path in each
        if path is not None
    ]
    if len(set(targets)) < len(targets):
        raise InputError(f"paths gives {max(targets, key=targets.count)!r} to several tables")
    # What the memo holds, deepcopy takes for already copied.
    memo: dict[int, Any] = {}
    with contextlib.ExitStack() as stack:
        for path in targets:
            stack.enter_context(_restored_on_failure(path))
        for source, names, masks, places in zip(
            sources, chosen_formats, chosen_masks, chosen_paths, strict=True
        ):
            names = [format if name is None else name for name in names]
            try:
                trainer, position = source.trainer, None
                if trainer and trainer._store.keyed:  # so that no other thread evicts a key
                    stack.enter_context(trainer._store.keyed.turn())
                if trainer and (deltas or trainer._ledger.position):
                    position = stack.enter_context(trainer._ledger.joining(trainer))
                memo[id(source.module)] = _convert(source, names, masks, places, options, position)
            except InputError as error:
                raise InputError(f"in {source.path!r}, {error}" if source.path else error) from None
        for source in sources:
            hooks.carry_over(source.module, memo[id(source.module)], memo)
        return copy.deepcopy(model, memo)


@contextlib.contextmanager
def _restored_on_failure(path: str) -> Iterator[None]:
    """Puts the file that was at `path` back, or else leaves none there."""
    is_new, old = not os.path.lexists(path), f"{path}.{uuid.uuid4().hex}.old"
    with contextlib.suppress(OSError):  # some file systems have no links
        os.link(path, old)
    try:
        yield
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path) if is_new else os.replace(old, path)
        raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(old)


def _by_table(
    sources: list[Source], choices: Mapping[Any, Any] | None, role: str
) -> list[list[Any]]:
    """Gives each table's entry in `choices`, or None. The more exact key wins."""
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
    source: Source,
    formats: list[str],
    masks: list[Tensor | None],
    paths: list[Any],
    options: dict[str, Any],
    delta_position: Tensor | None,
) -> nn.Module:
    """Makes the quantized module that takes a source's place, and fills it or its files."""
    specs = [
        _spec(*each) for each in zip(range(len(masks)), source.tables, formats, masks, strict=True)
    ]
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(source.module, TableBatchedEmbedding) and (
        given.keys() & {"features", "pooling"}
        or given.get("output_dtype") in (torch.uint8, "stored")
    ):
        raise InputError("a module of torch's keeps its pooling, and has a floating-point output")
    module = source.module
    is_mixed = isinstance(module, TableBatchedEmbedding) and module._store.plan.poolings
    if is_mixed and "pooling" in given and "features" not in given:
        raise InputError("each feature has its own pooling, so pass `features` to change it")
    given = source.options | given
    if any(path is not None for path in paths) and torch.device(given["device"]).type != "cpu":
        raise InputError(f"a table with a path needs the CPU, not {given['device']}")
    without_rows: dict[str, Any] = given | {"device": "meta"}
    store = QuantizedTableBatchedEmbedding(specs, **without_rows)._store
    plan = store.plan
    if store.options.takes_fp8_bias:
        seen = [_magnitudes(source, t, masks[t]) for t, f in enumerate(formats) if f == "fp8"]
        plan = store.replan(fp8_exponent_bias=fp8_bias.choose(plan, seen))
    for position, path in enumerate(paths):
        if path is not None:
            spec = dataclasses.replace(specs[position], placement="device", path=path)
            layout = store.layout(torch.uint8, plan.text)
            _write_file(source, layout, position, masks[position], str(spec.path))
            specs[position] = spec
    served = QuantizedTableBatchedEmbedding(specs, **given)
    checked_address(served.weights, "the quantized tables' weights")
    served.fp8_exponent[1] = plan.fp8_exponent_bias
    for position, mask in enumerate(masks):
        if paths[position] is not None:
            continue
        if mask is not None:
            rows = mask.cumsum(0, dtype=served.remapping.dtype).sub_(1)
            served.set_remapping(position, rows.masked_fill_(~mask, PRUNED))
        if (keys := source.keys(position)) is not None:
            new = keyed.with_keys(served, position, keys.to(served.weights.device))
            keyed.replace(served, position, new)
        rest = served.table_weights(position) if keys is None else new.rows
        for part in _encoded(source, plan, position, mask, served.weights.device):
            rest[: len(part), : part.shape[1]] = part
            rest = rest[len(part) :]
    if delta_position is not None:
        served.delta_position.copy_(delta_position)
    result: nn.Module = served
    if isinstance(source.module, nn.EmbeddingBag):
        result = QuantizedEmbeddingBag(served, source.module)
    elif isinstance(source.module, nn.Embedding):
        result = QuantizedEmbedding(served, source.module)
    return result.train(source.module.training)


def _magnitudes(source: Source, position: int, mask: Tensor | None) -> Magnitudes:
    """Measures the rows of a table that a mask keeps."""
    seen = Magnitudes()
    for _, values in kept_rows(source, position, mask):
        seen.add(peaks_of(values))
    return seen


def _encoded(
    source: Source, plan: Plan, position: int, mask: Tensor | None, device: torch.device
) -> Iterator[Tensor]:
    """Gives a table's kept rows in its format, a chunk at a time, and then checks their range."""
    seen = Magnitudes()
    for ids, values in kept_rows(source, position, mask):
        yield encode(plan, position, values.to(device), ids, seen)
    check_magnitudes(plan, position, seen)


def _write_file(
    source: Source, layout: Layout, position: int, mask: Tensor | None, path: str
) -> None:
    table, mask = source.tables[position], None if mask is None else mask.cpu()
    stored = _encoded(source, layout.plan, position, mask, torch.device("cpu"))

    def remapping(mask: Tensor) -> Iterator[Tensor]:
        before = 0
        for chunk in row_chunks(table.rows, 32):
            counts = mask[chunk].cumsum(0) + before
            before = int(counts[-1])
            yield (counts - 1).masked_fill_(~mask[chunk], PRUNED)

    maps = () if mask is None else remapping(mask)
    served_file.write(path, layout, position, stored, maps, source.keys(position))


def _spec(position: int, table: Any, format: str, mask: Tensor | None) -> QuantizedTable:
    """Describes the quantized form of a trained table, which keeps the rows of `mask`."""
    owner = f"table {position if table.name is None else repr(table.name)}"
    kept, is_keyed = None, isinstance(table, KeyedTable)
    if mask is not None and is_keyed:
        raise InputError(f"keep cannot prune {owner}, which is keyed; evict() the keys instead")
    if mask is not None:
        if not isinstance(mask, Tensor) or (mask.dtype, mask.shape) != (torch.bool, (table.rows,)):
            raise InputError(f"keep must give {owner} a torch.bool tensor of shape [{table.rows}]")
        checked_address(mask, f"the mask of {owner}")
        kept = int(mask.count_nonzero())
    try:
        shape = None if is_keyed else table.rows, table.dim, table.name
        same = {
            "placement": "device" if is_keyed else table.placement,
            "padding_idx": table.padding_idx,
        }
        return QuantizedTable(*shape, **same, format=format, kept_rows=kept)
    except InputError as error:
        raise InputError(str(error).replace("a table", owner)) from None
