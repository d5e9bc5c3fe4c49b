"""Describes the tables of a lookup for csrc/host/tables.h, and lists their kernels."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.compat.inference.plans import Plans, read_tables
from fbgemm_jit.embedding.passes import Pass
from fbgemm_jit.embedding.store import Layout, Plan, Store
from fbgemm_jit.embedding.store.plan import Sizes, read_text
from fbgemm_jit.embedding.store.served_keys import list_files
from fbgemm_jit.embedding.variants import TableNeed, columns_read
from fbgemm_jit.errors import InputError
from fbgemm_jit.export.calls import COMPUTED, COMPUTED_OR_NONE
from fbgemm_jit.export.contents import words
from fbgemm_jit.jit.needs import Need
from fbgemm_jit.ops import codecs
from fbgemm_jit.ops.launch import Operation
from fbgemm_jit.ops.pruning import maps
from fbgemm_jit.ops.tbe.bounds import CHECK_BOUNDS
from fbgemm_jit.runtime.backends import CPU

_CODEC = codecs.Fused8()
_ENCODE = codecs.operation("encode_rows", _CODEC.struct, torch.float32, "Even")


class Lookup(NamedTuple):
    """What a library records of one module's lookup, and the kernels that it needs."""

    record: dict[str, Any]
    needs: list[Need]


def kernel_name(need: Need) -> str:
    """Names a need's kernel. Two needs share a name only if they share builds on both devices."""
    if isinstance(need, Operation):
        return need.operation
    return " or ".join(dict.fromkeys(need.variant_for(each).label() for each in ("cpu", "cuda")))


def native_lookup(arguments: Mapping[str, Any]) -> Lookup:
    """Describes a call of the native serving module's operator."""
    text, handle = _known(arguments, "plan", "handle")
    plan, sizes = read_text(text)
    files = arguments["files"] if plan.serves_keys else None
    if isinstance(files, list) and all(isinstance(each, Tensor) for each in files):
        latest = Store.of(handle, text).successors.latest(files)
        if any(new is not old for new, old in zip(latest, files, strict=True)):
            raise InputError(
                "a keyed table has grown since this model was traced, frozen or exported, so its "
                "file would have the old rows; do that again, and save the new one"
            )
    return _describe(plan, sizes, text, handle, arguments["per_sample_weights"])


def drop_in_lookup(arguments: Mapping[str, Any]) -> Lookup:
    """Describes a call of the n-bit module's operator."""
    holder = "rows" if arguments["handle"] is None else "handle"
    text, options, handle = _known(arguments, "tables", "options", holder)
    plans = Plans(text, options)
    if plans.is_quint4x2:
        raise InputError("torch's stable ABI cannot make the quint4x2 of output_dtype=INT4")
    plan, sizes = plans.lenient, read_tables(text, options)[1]
    # Empty weights count as none, so a batch with no ids takes the kernel without them.
    samples = None if arguments["per_sample_weights"] is None else COMPUTED_OR_NONE
    record, needs = _describe(plan, sizes, text, handle, samples)
    record |= {
        "options": words(options),
        "table_count": len(plan.tables),
        "tables_of_features": words(plan.features if plans.shares_tables else ()),
    }
    needs.append(CHECK_BOUNDS)
    for name, operation in (("array", maps.ARRAY_LOOKUP), ("hash_table", maps.HASHMAP_LOOKUP)):
        entries = arguments.get(name)
        needs += [operation] if not isinstance(entries, Tensor) or entries.numel() else []
    return Lookup(record, needs)


def _known(arguments: Mapping[str, Any], *names: str) -> list[Any]:
    """Gives some arguments of a call, which must not depend on the model's inputs."""
    values = [arguments[name] for name in names]
    for value in itertools.chain(values, *(each for each in values if isinstance(each, list))):
        if value is COMPUTED or value is COMPUTED_OR_NONE:
            raise InputError(
                "the graph works out which tables it looks up only as it runs; pass the eager "
                "model, with example_inputs"
            )
    return values


def _describe(plan: Plan, sizes: Sizes | None, text: str, handle: Tensor, samples: Any) -> Lookup:
    """Works out the constants of a lookup, and the kernels that it needs."""
    for t, table in enumerate(plan.tables):
        if table.region == "host":
            raise InputError(
                f"{plan.describe_table(t)} has placement={table.placement!r}, but a library serves "
                "only tables in their device's memory; load its rows into such a table"
            )
    layout = Layout(plan, sizes or tuple(map(tuple, handle.tolist())), torch.uint8)
    weightings = [False, True] if samples is COMPUTED_OR_NONE else [samples is not None]
    # Without sums, weights are either refused or left out.
    weightings = weightings if plan.sums_bags else [False]
    formats = [None] * plan.is_remapped + [*plan.formats]
    passes = [_describe_pass(layout, format, weightings) for format in formats]
    forms = layout.forms["device"]
    widest = max(part.stride for part in layout.parts["weights"])
    record = {
        "text": text,
        "handle": bytes(handle.cpu().contiguous().view(-1).view(torch.uint8).tolist()),
        "dims": words(plan.feature_dims),
        "rows": words(layout.rows[t] for t in plan.features),
        "owners": [plan.describe_feature(f) for f in range(len(plan.features))],
        "width": plan.output_width,
        "output": str(plan.kernel_output(torch.uint8)),
        "encodes": plan.output == "uint8",
        "epsilon": _CODEC.fields[0],
        "has_rows": bool(layout.total_rows or plan.skip_bad_ids),
        "is_pooled": plan.pooling != "none",
        "is_named": bool(plan.feature_names),
        "padding": 0 if plan.is_placed else max(widest - forms["weights"].size, 0),
        **(_describe_places(layout) if plan.is_placed else {}),
        **{name: getattr(plan, name) for name in ("sums_bags", "has_fp8", "is_remapped")},
        **{key: {"dtype": str(form.dtype), "size": form.size} for key, form in forms.items()},
        "passes": [each.record for each in passes],
    }
    needs = [need for each in passes for need in each.needs]
    return Lookup(record, needs + [_ENCODE] * (plan.output == "uint8"))


def _describe_places(layout: Layout) -> dict[str, object]:
    """Tells where each table's rows are found, in the flat tensor or among a call's `files`."""
    tables, parts = layout.plan.tables, layout.parts["weights"]
    positions = {file: position for position, file in enumerate(list_files(layout.plan))}
    places = [
        {
            "first": part.first,
            "bytes": part.rows * part.stride,
            "stride": part.stride,
            "padding_key": (table.keys and table.keys.padding_idx) or 0,
            "rows_at": positions.get(("rows", t), -1),
            "index_at": positions.get(("buckets", t), -1),
        }
        for t, (table, part) in enumerate(zip(tables, parts, strict=True))
    ]
    return {"places": places, "file_count": len(positions)}


def _describe_pass(layout: Layout, format: str | None, weightings: Sequence[bool]) -> Lookup:
    """Works out the constants and kernels of one format's pass, or with None of the remapping."""
    plan, run = layout.plan, Pass(layout, format, CPU, torch.device("cpu"))
    remapped = layout.forms["device"]["remapping"].dtype if plan.is_remapped else None
    names, needs = [], list[Need]()
    for ids, weighted in itertools.product((torch.int32, torch.int64), (False, True)):
        usage = run._usage("lookup" if format else "remap", ids, weighted, False)
        need = TableNeed(plan, usage)
        names.append(kernel_name(need))
        needs += [need] if weighted in weightings and remapped in (None, ids) else []
    record = {
        "head": words((0, *run.head[1:])),
        "features": words(run._features.view(-1).tolist()),
        "total_dim": sum(columns_read(plan, format) if format else plan.feature_dims),
        "kernels": names,
    }
    return Lookup(record, needs)


DESCRIBERS = {"quantized_embedding_forward": native_lookup, "nbit_module_lookup": drop_in_lookup}
