"""Valid and damaged calls of all that a library serves, by the name of their group."""

import copy
import dataclasses
import functools
import tempfile

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.enums import BoundsCheckMode, PoolingMode
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.export.operators import ALIASES, KERNELS
from tests.compat.inference import modules as drop_in
from tests.embedding.quantized.support import (
    EVERY_FORMAT,
    PRUNED_TABLES,
    TABLES,
    batch_for,
    make,
    random_remapping,
)
from tests.export.support import calls_in
from tests.fuzz.damage import damaged
from tests.ops.calls import tensors_in
from tests.ops.cases import CASES, Draw

OPERATORS = [name for name in (*KERNELS, *ALIASES) if name in fj.ops.declared]
# These say which tables a call is for, so a library refuses others, where the package would go on.
IDENTITY = "plan", "handle", "tables", "options"


def native(tables=TABLES[:1], bags=6, weighted=False, **options):
    module = make("cpu", tables, **options)
    batch = batch_for(module, bags, options.get("features"), weighted=weighted)
    return calls_in(lambda: batch.feed(module))


def by_name():
    features = {"a": "user", "b": fj.Feature("user", "none"), "c": "user"}
    module = make("cpu", TABLES[:1], features=features)
    return calls_in(lambda: module({name: torch.randint(10, (4, 2)) for name in features}))


def with_fp8_bias():
    """Whose kernel is that of the usual bias."""
    source = fj.TableBatchedEmbedding([fj.Table(9, 7)])
    source.weights.data *= 2**-12
    module = make("cpu", [fj.QuantizedTable(9, 7, format="fp8")])
    module.load_state_dict(fj.quantize(source, "fp8").state_dict())
    assert module.fp8_exponent[1] != 7
    return calls_in(lambda: batch_for(module).feed(module))


def keyed(**options):
    """Beside a table that is pruned, and one that keeps no row."""
    fixed = [dataclasses.replace(TABLES[0], name=None, kept_rows=n) for n in (4, 0)]
    source = make("cpu", fixed)
    tables = [fixed[0], fj.QuantizedTable(None, 3, "user", padding_idx=-5), fixed[1]]
    module = fj.QuantizedTableBatchedEmbedding(tables, features=[1, 0, 1, 2], **options)
    module.set_remapping(0, random_remapping(fixed[0]))
    module.table_weights(0).copy_(source.table_weights(0))
    keys = torch.tensor([-5, -1, 7, 2**63 - 1, -(2**63), *range(100, 140)])
    module.update_rows("user", keys[1:], torch.randn(len(keys) - 1, 3))
    ids = torch.cat([keys[:6], torch.arange(6), keys[-6:] + 3, torch.arange(6)])
    return calls_in(lambda: module(ids, torch.arange(0, 25, 2)))


def in_a_file():
    with tempfile.TemporaryDirectory() as folder:
        make("cpu", TABLES[:1]).save_table(0, f"{folder}/rows")
        table = dataclasses.replace(TABLES[0], path=f"{folder}/rows")
        module = fj.QuantizedTableBatchedEmbedding([table])
        return copy.deepcopy(calls_in(lambda: batch_for(module).feed(module)))


def of_fbgemm(ids=(20, 9), weighted=False, **options):
    module = drop_in.ours([(20, 3, "int8"), (9, 3, "int8")], **options)
    indices, offsets = drop_in.batch([ids[t] for t in module.feature_table_map])
    samples = torch.rand(len(indices), 1).half() if weighted else None
    return calls_in(lambda: module(indices, offsets, samples))


def pruned(**options):
    maps = [drop_in.pruning(30, 20), drop_in.pruning(14, 9)]
    return of_fbgemm((30, 14), index_remapping=maps, **options)


call = functools.partial
LOOKUPS = {
    "every format": call(native, EVERY_FORMAT),
    "fp8 bias": with_fp8_bias,
    "weights": call(native, weighted=True),
    "shared tables": call(native, TABLES, features=[1, 0, 1], row_alignment=16),
    "batch sizes": call(native, TABLES, [2, 5]),
    "skipped ids": call(native, TABLES, bad_ids="skip"),
    "mean with padding": call(
        native, [dataclasses.replace(TABLES[0], padding_idx=1)], pooling="mean"
    ),
    "max": call(native, pooling="max"),
    "stored": call(native, pooling="none", output_dtype="stored"),
    "array": call(native, PRUNED_TABLES),
    "hash": call(native, PRUNED_TABLES, remapping="hash"),
    "no kept rows": call(native, [dataclasses.replace(TABLES[0], kept_rows=0)]),
    "uint8": call(native, TABLES, output_dtype=torch.uint8),
    "uint8 with batch sizes": call(native, TABLES, [0, 5], output_dtype=torch.uint8),
    "uint8 unpooled": call(native, pooling="none", output_dtype=torch.uint8),
    "by name": by_name,
    "keyed": keyed,
    "file": in_a_file,
    **{f"FBGEMM {m.name}": call(of_fbgemm, bounds_check_mode=m) for m in BoundsCheckMode},
    "FBGEMM weights": call(of_fbgemm, weighted=True),
    "FBGEMM unpooled": call(of_fbgemm, pooling_mode=PoolingMode.NONE),
    "FBGEMM int8": call(of_fbgemm, output_dtype=SparseType.INT8),
    "FBGEMM array": pruned,
    "FBGEMM hash": call(pruned, use_array_for_index_remapping=False),
    "FBGEMM shared": call(pruned, feature_table_map=[1, 0, 1, 1]),
}


def valid_calls(group, seeds=6):
    """Of both widths of ids."""
    if group in OPERATORS:
        made = (CASES[group].make(Draw(group, seed)) for seed in range(seeds))
        return [(f"fbgemm_jit::{group}", arguments) for arguments in made if tensors_in(arguments)]
    torch.manual_seed(0)
    return [
        (name, arguments | {key: arguments[key].to(dtype) for key in ("indices", "offsets")})
        for name, arguments in LOOKUPS[group]()
        for dtype in (torch.int64, torch.int32)
    ]


def other_calls(group, valid, count, of_the_model=False):
    """The same calls with strided tensors, and then damaged ones.

    In a sound batch the package does not look at all the buffers of FBGEMM's module, as a library
    does. So those are damaged only with `of_the_model`.
    """
    draw = Draw(group, 0)
    for name, arguments in valid:
        own = {key: value for key, value in arguments.items() if key in ("indices", "offsets")}
        own = arguments if group in OPERATORS else own
        yield name, arguments | tree_map_only(torch.Tensor, strided, own)
    for i in range(count):
        name, arguments = valid[i % len(valid)]
        keys = [key for key in arguments if key not in IDENTITY]
        if group in LOOKUPS and (i % 3 or group.startswith("FBGEMM")) and not of_the_model:
            keys = {"indices", "offsets", "per_sample_weights", "batch_sizes"} & {*keys}
        changes = damaged({key: arguments[key] for key in sorted(keys)}, draw)
        # A result of such a size might be granted, and fill the machine's memory.
        is_large = any(type(n) is int and 2**20 < n < 2**40 for n in tree_leaves(changes))
        if not is_large and tensors_in(changes):  # with none, torch finds no device to serve
            yield name, arguments | changes


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]
