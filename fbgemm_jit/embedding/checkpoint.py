"""The checkpoints of the native modules: what they say of their tables, and how they are read."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import meaning
from fbgemm_jit.embedding.meaning import Meaning
from fbgemm_jit.embedding.store import Layout, Plan, Store, loading, tensor_of
from fbgemm_jit.embedding.store.formats import FORMATS
from fbgemm_jit.embedding.store.layout import Form
from fbgemm_jit.embedding.store.magnitudes import check_cast
from fbgemm_jit.embedding.store.table_plan import Region
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.embedding.variants import STORE_GRADIENT
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.codecs import Minifloat
from fbgemm_jit.runtime.memory import checked_address

HOST, REGIONS_KEY, STEPS_KEY, FILES_KEY = "host_", "table_stores", "file_steps", "file_identities"
# A keyed table counts as on the device.
_Saved = Literal["device", "host", "file"]
_REGIONS: tuple[_Saved, ...] = "device", "host", "file"
# What tells which table each row belongs to.
IDENTITY_KEYS = frozenset({"table_shapes", "table_names"})
FP8_KEY = "fp8_exponent"
# Begins the keys that only a module which gives or takes deltas has.
DELTA = "delta_"


def is_about_placement(key: str) -> bool:
    """Whether a checkpoint's key is there only under some placements.

    Such keys come and go, since a checkpoint loads into a module with any placements.
    """
    return key.startswith(HOST) or key in (REGIONS_KEY, STEPS_KEY, FILES_KEY)


def is_optional(key: str) -> bool:
    """Whether a checkpoint loads with or without this key."""
    return key == meaning.KEY or key.startswith(DELTA) or is_about_placement(key)


def describe(store: Store) -> dict[str, Any]:
    """Gives the entries that are saved only to be checked, as numbers and lists."""
    plan, tables = store.plan, list(zip(store.plan.tables, store.sizes, strict=True))
    entries: dict[str, Any] = {
        "table_shapes": [
            [0 if table.region == "keyed" else rows, table.dim] for table, (rows, _) in tables
        ],
        "table_names": [meaning.code(table.name) for table in plan.tables],
        meaning.KEY: Meaning.of(plan).as_entry(),
    }
    if plan.is_quantized:
        entries["table_formats"] = [
            [FORMATS[table.format].number, kept if table.is_pruned else -1]
            for table, (_, kept) in tables
        ]
        entries[FP8_KEY] = [plan.fp8_exponent_bits, _fp8_bias(store)]
        entries["row_alignment"] = plan.row_alignment
    if plan.rule_groups[1:]:
        entries[meaning.RULES_KEY] = meaning.own_rules(plan)
    if plan.is_placed:
        entries[REGIONS_KEY] = [
            _REGIONS.index("file" if t.path else "device" if t.region == "keyed" else t.region)
            for t in plan.tables
        ]
    # Only a state_dict has the true ones, since they change at each step or take long to find.
    return entries | _unknown_files(store, sum(bool(table.path) for table in plan.tables))


def describe_files(store: Store) -> dict[str, Any]:
    """Gives the entries by which a checkpoint can tell later whether its files are the same."""
    if store.files:
        return {STEPS_KEY: store.files.steps, FILES_KEY: store.files.identities}
    checksums = [[file.checksum] for file in store.served_files.values()]
    return {FILES_KEY: checksums} if checksums else {}


def _unknown_files(store: Store, count: int) -> dict[str, Any]:
    """Gives entries of -1 that stand for those of `describe_files`."""
    if store.files:
        return {STEPS_KEY: [-1] * count, FILES_KEY: [[-1] * 3] * count}
    return {FILES_KEY: [[-1]] * count} if store.served_files else {}


def saved_plan(store: Store, entries: Mapping[str, Any], prefix: str) -> Plan:
    """Gives the plan that a checkpoint's tensors follow, if it is of the store's tables.

    Flat tensors of the right size can still hold other tables, or these in another order.
    """
    plan, ours = store.plan, describe(store)

    def saved(key: str, default: Any = None) -> Any:
        found, default = entries.get(key), ours[key] if default is None else default
        if not isinstance(found, Tensor) or not is_plain(found):
            return default
        if key != "table_shapes":
            own = {key: torch.tensor(default, dtype=torch.int64, device="meta")}
            loading.check_entries(store, {key: found}, prefix, own, assign=True)
        return found.tolist()

    by_name = "" if plan.is_quantized else "; warm_start() takes a checkpoint's tables by name"
    if (shapes := saved("table_shapes")) == [[-n for n in each] for each in ours["table_shapes"]]:
        raise InputError(
            "the checkpoint was saved from a module whose rows had come without their tables' "
            "names, so they may be mixed up"
        )
    if shapes != ours["table_shapes"]:
        raise InputError(
            f"the checkpoint's tables have [rows, dim] = {shapes}, not {ours['table_shapes']}"
            + by_name
        )
    positions = {name: t for t, name in enumerate(saved("table_names")) if name}
    for t, name in enumerate(ours["table_names"]):
        if positions.get(name, t) != t and ours["table_names"][positions[name]] != name:
            raise InputError(
                f"{plan.describe_table(t)} is at position {t} here, but at {positions[name]} in "
                f"the checkpoint; keep the tables in order{by_name}"
            )
    if (recorded := Meaning.read(entries.get(meaning.KEY))) and (fault := recorded.conflict(plan)):
        remedy = by_name or f"; to load it all the same, delete its {prefix + meaning.KEY!r}"
        raise InputError(f"the checkpoint {fault}{remedy}")
    if plan.rule and recorded and recorded.rule:
        pairs = zip(
            saved(meaning.RULES_KEY, [[0, 0]] * len(shapes)), meaning.own_rules(plan), strict=True
        )
        for t in (t for t, (theirs, own) in enumerate(pairs) if theirs != own):
            raise InputError(
                f"{plan.describe_table(t)} has another optimizer, or other options, in the "
                f"checkpoint than here{by_name}"
            )
    tables = []
    for t, region in enumerate(regions(saved(REGIONS_KEY, [0] * len(plan.tables)), prefix)):
        table, owner = plan.tables[t], plan.describe_table(t)
        if region == "file" and not table.path:
            raise rows_are_in_a_file(plan, t)
        if region != "file" and table.path and plan.is_quantized:
            raise InputError(
                f"the checkpoint has rows for {owner}, but that is served read-only from "
                f"{table.path!r}"
            )
        tables.append(table if region == "file" else table._replace(placement=region, path=None))
    in_files = [t for t, table in enumerate(tables) if table.path]
    unknown = _unknown_files(store, len(in_files)) if in_files else {}
    known = {key: found for key in unknown if (found := saved(key, unknown[key])) != unknown[key]}
    if store.files:
        store.files.read_again()
        store.files.check_saved(in_files, known.get(STEPS_KEY), known.get(FILES_KEY))
    for file, (checksum,) in zip(
        store.served_files.values(), known.get(FILES_KEY, ()), strict=False
    ):
        file.check_saved(checksum)
    if not plan.is_quantized:
        # A module with no optimizer can load placed rows too.
        return store.replan(tables=tuple(tables), rule=plan.rule or STORE_GRADIENT, sparse=False)
    _check_formats(plan, saved("table_formats"), ours["table_formats"])
    fp8 = saved(FP8_KEY)
    if plan.has_fp8 and not takes_fp8_exponent(store, fp8):
        raise InputError(
            f"the checkpoint's fp8 exponent has [bits, bias] = {fp8}, not {ours[FP8_KEY]}"
        )
    alignment = checked_alignment(saved("row_alignment"))
    return store.replan(tables=tuple(tables), row_alignment=alignment)


def takes_fp8_exponent(store: Store, exponent: list[int]) -> bool:
    """Whether the store's rows may have these bits and this bias."""
    bits, bias = exponent
    is_free = store.options.takes_fp8_bias and not _fp8_files(store)
    return bits == store.plan.fp8_exponent_bits and (
        bias in Minifloat.biases(bits) if is_free else bias == _fp8_bias(store)
    )


def _fp8_files(store: Store) -> list[int]:
    """Lists the fp8 tables that are served from files."""
    return [t for t in store.served_files if store.plan.tables[t].format == "fp8"]


def _fp8_bias(store: Store) -> int:
    """Gives the bias that was given, or else that of the files, or else the default."""
    plan, tables = store.plan, _fp8_files(store)
    bias: Any = plan.fp8_exponent_bias
    if tables and store.options.takes_fp8_bias:
        bias = store.served_files[tables[0]].fp8_bias
    for t in tables:
        found = store.served_files[t].fp8_bias
        if found != bias or found not in Minifloat.biases(plan.fp8_exponent_bits):
            raise InputError(
                f"the table in {plan.tables[t].path!r} has fp8_exponent_bias={found!r}, not "
                f"{bias!r}; a module's fp8 tables share one, so quantize them together or give it"
            )
    return int(bias)


def saved_meaning(entries: Mapping[str, Any], prefix: str) -> Meaning | None:
    """Reads a checkpoint's `Meaning`, or gives None for one of release 0.1, which has none."""
    entry = entries.get(meaning.KEY)
    if (recorded := Meaning.read(entry)) is None and is_plain(entry):
        raise InputError(f"the checkpoint's {prefix + meaning.KEY} is damaged")
    return recorded


def regions(numbers: list[int], prefix: str) -> list[_Saved]:
    """Decodes a checkpoint's record of where each table lives."""
    if not all(number in range(len(_REGIONS)) for number in numbers):
        raise InputError(f"the checkpoint's {prefix + REGIONS_KEY} is damaged: {numbers}")
    return [_REGIONS[number] for number in numbers]


def rows_are_in_a_file(plan: Plan, table: int) -> InputError:
    """Makes the error for a table whose saved rows stayed in a file."""
    return InputError(
        f"the checkpoint has no rows of {plan.describe_table(table)}, which were in a file; "
        "give the table that file's path"
    )


def checked_alignment(alignment: int) -> int:
    if alignment not in [2**i for i in range(8)]:
        raise InputError(f"row_alignment must be a power of two up to 128, not {alignment}")
    return alignment


def read(
    store: Store, module: nn.Module, entries: loading.Entries, prefix: str, assign: bool
) -> Callable[[], None]:
    """Checks a checkpoint's tables, and gives the function that finishes loading them."""
    plan, ours, weights = store.plan, describe(store), store.weights(module)
    needed = [key for key in (*store.names.device, *ours) if not is_optional(key)]
    if plan.is_quantized and (missing := [prefix + key for key in needed if key not in entries]):
        if len(missing) == len(needed):
            return lambda: None
        raise InputError(f"the checkpoint lacks {missing}, so it is not of quantized tables")
    saved = Layout(saved_plan(store, entries, prefix), store.sizes, weights.dtype)
    if saved_meaning(entries, prefix) is None and entries.keys() >= IDENTITY_KEYS:
        entries[meaning.KEY] = module._buffers[meaning.KEY]
    is_placed = plan.is_placed or REGIONS_KEY in entries
    # Placed tables are copied in any case, since a checkpoint may have them elsewhere.
    is_taken = assign and not is_placed
    tensors = {}
    if is_placed or plan.is_quantized:
        tensors = _take_tables(store, module, saved, entries, prefix, is_taken)
    if not (is_taken or plan.is_quantized):
        _check_cast(
            saved, tensors if is_placed else {("device", "weights"): entries.get("weights")}
        )
    for key in [key for key in entries if is_about_placement(key) and key not in module._buffers]:
        del entries[key]
    exponent = entries[FP8_KEY] if plan.has_fp8 and is_plain(entries[FP8_KEY]) else None
    entries.update({k: module._buffers[k] for k in ours if k in entries or is_about_placement(k)})

    def finish() -> None:
        if is_taken and tensors:
            store.use(store.replan(row_alignment=saved.plan.row_alignment))
            entries.update({key: tensor for (_, key), tensor in tensors.items()})
            module._buffers.update({key: tensor for (_, key), tensor in tensors.items()})
            entries.update({} if exponent is None else {FP8_KEY: exponent})
            return
        source = next(iter(tensors.values()), weights)
        if assign and weights.is_meta and not source.is_meta:
            own = [key for key, value in entries.items() if value is getattr(module, key, None)]
            module.to_empty(device=source.device)
            entries.update({key: getattr(module, key) for key in own})
        if exponent is not None:
            tensor_of(module, FP8_KEY).copy_(exponent)
        # All room on the disk is claimed before the first row changes.
        for target, part in saved.copies(tensors, lambda key, t: store.view(module, key, t)):
            target.copy_(part)
        if store.files and tensors:
            written = (t for t, table in enumerate(saved.plan.tables) if not table.path)
            store.files.note_loaded(written, int(entries.get("step", module.step)))

    return finish


def _take_tables(
    store: Store,
    module: nn.Module,
    saved: Layout,
    entries: loading.Entries,
    prefix: str,
    assign: bool,
) -> dict[tuple[Region, str], Tensor]:
    """Checks the tensors that have the tables' parts, and leaves torch the module's own instead."""
    tensors: dict[tuple[Region, str], Tensor] = {}
    starts: dict[Region, str] = {"device": "", "host": HOST}
    is_on_meta, nothing = store.weights(module).is_meta, Form((0,), saved.dtype, 0)
    for key, parts in saved.parts.items():
        if key not in entries and HOST + key not in entries:
            continue
        used = {part.region for part in parts}
        for region in (r for r in starts if r in used or starts[r] + key in entries):
            name, (shape, dtype, _) = starts[region] + key, saved.forms[region].get(key, nothing)
            if name not in entries:
                raise InputError(f"the checkpoint lacks {prefix + name}")
            if key == "remapping" and getattr(entries[key], "ndim", len(shape)) != len(shape):
                raise InputError(
                    f"the checkpoint was not saved with remapping={saved.plan.remapping!r}"
                )
            own = {name: torch.empty(shape, dtype=dtype, device="meta")}
            loading.check_entries(store, entries, prefix, own, assign, is_on_meta)
            tensors[region, key] = entries[name].detach().resolve_neg().contiguous()
        for name in (key, store.names.host.get(key, key)):
            entries[name] = tensor_of(module, name)
    return tensors


def _check_cast(saved: Layout, tensors: Mapping[tuple[Region, str], Any]) -> None:
    """Refuses rows that the module's dtype cannot hold. Other faults are for later checks."""
    for t, part in enumerate(saved.parts["weights"]):
        rows: Any = tensors.get((part.region, "weights"))
        is_cast = is_plain(rows) and rows.is_floating_point() and rows.dtype != saved.dtype
        if is_cast and rows.shape == saved.forms[part.region]["weights"].shape:
            checked_address(rows, "the checkpoint's weights")
            check_cast(part.of(rows.contiguous()), saved.dtype, saved.plan.describe_table(t))


def _check_formats(plan: Plan, saved: list[list[int]], ours: list[list[int]]) -> None:
    names = {entry.number: name for name, entry in FORMATS.items()}
    for t, pair in enumerate(zip(ours, saved, strict=True)):
        here, there = ((names.get(number), None if kept == -1 else kept) for number, kept in pair)
        if here != there:
            raise InputError(
                f"{plan.describe_table(t)} has format={here[0]!r} and kept_rows={here[1]} here, "
                f"but {there[0]!r} and {there[1]} in the checkpoint"
            )
