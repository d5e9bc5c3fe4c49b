"""The row formats in plain torch, and modules whose defaults lead to the same few kernels."""

import dataclasses

import torch

import fbgemm_jit as fj
from tests.batches import Batch, random_batch, reference_lookup
from tests.embedding.support import assert_rounded

BITS = {"fp32": 32, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "int2": 2}
FLOATS = {"fp32": torch.float32, "fp16": torch.float16}
# The widths take CUDA's narrowest pack, and are none of the CPU's fixed ones.
ODD_DIMS = {"int8": 3, "int4": 22, "fp32": 5, "int2": 12, "fp8": 7, "fp16": 9}
EVERY_FORMAT = tuple(
    fj.QuantizedTable(11 + dim, dim, format, format=format) for format, dim in ODD_DIMS.items()
)
TABLES = (fj.QuantizedTable(10, 3, "user"), fj.QuantizedTable(20, 22, "item", format="int4"))
PRUNED_TABLES = (TABLES[0], dataclasses.replace(TABLES[1], kept_rows=8))


def fp8_values(exponent_bits=4, bias=7):
    """Of all 256 codes."""
    steps = 2 ** (7 - exponent_bits)
    magnitudes = [
        2.0 ** (max(exponent, 1) - bias) * ((exponent > 0) + fraction / steps)
        for exponent in range(2**exponent_bits)
        for fraction in range(steps)
    ]
    return torch.tensor(magnitudes + [-each for each in magnitudes], dtype=torch.float64)


def row_size(table):
    return table.dim * BITS[table.format] // 8 + 4 * table.format.startswith("int")


def as_bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def from_bytes(rows, dtype):
    return rows.clone(memory_format=torch.contiguous_format).view(dtype).double()


def encode(values, format, fp8=(4, 7)):
    values, bits = values.float().cpu(), BITS[format]
    if format in FLOATS:
        return as_bytes(values.to(FLOATS[format]))
    if format == "fp8":
        # The first of equal distances wins, so the even codes come first.
        codes = torch.arange(128).view(64, 2).T.flatten()
        nearest = (values.abs()[..., None] - fp8_values(*fp8)[codes]).abs().argmin(-1)
        return (codes[nearest] + 128 * values.signbit()).byte()
    bias = values.amin(1, keepdim=True).half()
    scale = ((values.amax(1, keepdim=True) - bias) / (2**bits - 1)).half()
    scale[scale == 0] = 1
    codes = ((values - bias) * (1 / scale.float())).round().clamp(0, 2**bits - 1).long()
    packed = (codes.unflatten(1, (-1, 8 // bits)) << torch.arange(0, 8, bits)).sum(2)
    return torch.cat([as_bytes(scale), as_bytes(bias), packed.byte()], 1)


def decode(rows, format, fp8=(4, 7)):
    """In float64, from rows with no padding."""
    rows, bits = rows.cpu(), BITS[format]
    if format in FLOATS:
        return from_bytes(rows, FLOATS[format])
    if format == "fp8":
        return fp8_values(*fp8)[rows.long()]
    scale, bias = from_bytes(rows[:, :4], torch.float16).split(1, 1)
    codes = (rows[:, 4:, None].long() >> torch.arange(0, 8, bits)) % 2**bits
    return codes.flatten(1) * scale + bias


def decode_fused(rows):
    """8-bit codes, and then a scale and a bias in float32. Gives the values and the scale."""
    scale, bias = from_bytes(rows[:, -8:].cpu(), torch.float32).split(1, 1)
    return rows[:, :-8].cpu() * scale + bias, scale


def stored_bytes(tables, table):
    return tables.table_weights(table)[:, : row_size(tables.tables[table])].to("cpu", copy=True)


def make(device, tables=TABLES, **options):
    """With random rows, and padding that would spoil any sum. A pruned table keeps random ids."""
    module = fj.QuantizedTableBatchedEmbedding(tables, device=device, **options)
    for position, table in enumerate(tables):
        rows = module.table_weights(position).fill_(255)
        rows[:, : row_size(table)] = encode(torch.randn(len(rows), table.dim), table.format)
        if table.kept_rows is not None:
            module.set_remapping(position, random_remapping(table))
    return module


def random_remapping(table):
    """The same for the same table."""
    rows = torch.randperm(table.rows, generator=torch.Generator().manual_seed(table.rows))
    return rows.masked_fill(rows >= table.kept_rows, -1)


def values_by_id(tables, remappings=None):
    """For each table, in float64. A pruned id has zeros."""
    result = []
    for position, table in enumerate(tables.tables):
        values = decode(stored_bytes(tables, position), table.format)
        if table.kept_rows is not None:
            rows = remappings[position] if remappings else random_remapping(table)
            values = torch.cat([values, values.new_zeros(1, table.dim)])[rows]
        result.append(values)
    return result


def batch_for(tables, bags=6, features=None, **options):
    features = features or range(len(tables.tables))
    return random_batch([tables.tables[table].rows for table in features], bags, **options)


def one_id_a_bag(*ids):
    ids = [torch.as_tensor(each) for each in ids]
    return Batch(ids, [torch.ones_like(each) for each in ids])


def exact_lookup(tables, batch, features=None, pooling="sum", remappings=None):
    values = values_by_id(tables, remappings)
    return reference_lookup([values[t] for t in features or range(len(values))], batch, pooling)


def check_lookup(tables, batch=None, features=None, pooling="sum", ids=torch.int64, **options):
    batch, device = batch or batch_for(tables, features=features), tables.weights.device
    factors = batch.per_sample_weights
    output = tables(
        batch.indices.to(device, ids),
        batch.offsets.to(device, ids),
        None if factors is None else factors.to(device),
        batch_sizes=batch.batch_sizes,
    )
    tables.synchronize()
    assert_rounded(output, exact_lookup(tables, batch, features, pooling, **options))
    return output
