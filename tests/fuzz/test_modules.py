"""Both embedding modules give the right result, or say what is wrong and change nothing."""

import copy

import pytest
import torch

import fbgemm_jit as fj
from tests.batches import Batch, random_batch
from tests.embedding import support, torch_twin
from tests.embedding.quantized import support as quantized
from tests.embedding.quantized import test_keyed as served_keys
from tests.fuzz.damage import damaged, other_fresh_memory
from tests.ops.cases import Draw


def draw_batch(draw, tables, pooling):
    torch.manual_seed(draw.getrandbits(32))
    bags = [draw.size(9) for _ in tables] if draw.flag() else draw.size(9)
    weighted = pooling == "sum" and draw.flag()
    return random_batch([table.rows for table in tables], bags, draw.size(40), weighted)


def arguments_of(batch, draw):
    bags = {"offsets": batch.offsets} if draw.flag() else {"lengths": torch.cat(batch.lengths)}
    return {
        "indices": batch.indices,
        **{name: tensor.to(draw.int) for name, tensor in bags.items()},
        "per_sample_weights": batch.per_sample_weights,
        "batch_sizes": batch.batch_sizes,
    }


def result_of(module, arguments):
    """The output and what a step leaves, or None after an error."""
    module = copy.deepcopy(module)
    before = support.snapshot(module)
    try:
        output = module(**arguments)
        module.synchronize()
    except fj.InputError:
        support.assert_same_bits(support.snapshot(module), before)
        return None
    if output.requires_grad:
        output.sum().backward()
        module.synchronize()
    return output, module.state_dict(), [p.grad for p in module.parameters()]


def check_damaged(module, batch, draw):
    spoilt = damaged(arguments_of(batch, draw), draw)
    first = result_of(module, spoilt)
    with other_fresh_memory():
        torch.testing.assert_close(result_of(module, spoilt), first, rtol=0, atol=0, equal_nan=True)
    return first is None


@pytest.mark.parametrize(
    ("optimizer", "pooling", "dtype"),
    [
        (support.ADAGRAD, "sum", torch.float32),
        (support.ADAGRAD, "none", torch.float32),
        (None, "mean", torch.float16),
    ],
    ids=str,
)
def test_the_training_module(optimizer, pooling, dtype, backend, seeds):
    refusals = 0
    for seed in seeds:
        draw = Draw("training", seed)
        # Odd widths all share one kernel.
        dims = [33 + 2 * draw.size(15) for _ in range(draw.size(3, least=1))]
        dims = dims[:1] * len(dims) if pooling == "none" else dims
        tables = [fj.Table(draw.size(300, least=1), dim) for dim in dims]
        options = {"pooling": pooling, "dtype": dtype, "bad_ids": draw.choice(["raise", "skip"])}
        module = support.make("cpu", optimizer, tables, **options)
        batch = draw_batch(draw, tables, pooling)
        refusals += check_damaged(module, batch, draw)
        if len(batch.indices):
            support.check_step(module, batch, pooling=pooling, atol=1e-4)
    assert refusals


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_the_options_of_torchs_modules(pooling, backend, seeds):
    refusals = 0
    for seed in seeds:
        draw = Draw("options", seed)
        tables, features = torch_twin.draw_tables(draw, pooling)
        module = support.make("cpu", support.SGD, tables, features=features, pooling=pooling)
        batch = torch_twin.draw_batch(draw, module)
        # A GPU applies max_norm before it knows of a fault, so that must leave nothing to do.
        with torch.no_grad():
            for f, rows in enumerate(tables[t].rows for t in features):
                lengths = torch.eye(len(features), dtype=torch.int64)[f] * rows
                module(torch.arange(rows), lengths=lengths)
        twin = torch_twin.Twin(module)
        refusals += check_damaged(module, batch, draw)
        twin.check_lookup(module, batch)
        torch.optim.SGD(twin.parameters(), support.SGD.lr).step()
        twin.check_rows(module)
    assert refusals


def test_gradients_that_wait_for_a_step(backend, seeds):
    for seed in seeds:
        draw = Draw("waiting", seed)
        count = draw.size(3, least=1)
        tables = [fj.Table(draw.size(300, least=1), 33 + 2 * draw.size(15)) for _ in range(count)]
        batches = [draw_batch(draw, tables, "mean") for _ in range(draw.size(3, least=1))]
        batches += batches[-1:] * draw.size(2)
        by_value, results = draw.flag(), []
        for rule in (support.SGD, None):
            module = support.make("cpu", rule, tables)
            optimizer = torch.optim.SGD(module.parameters(), support.SGD.lr)
            for batch in batches:
                batch.feed(module).sin().sum().backward()
            if by_value:
                torch.nn.utils.clip_grad_value_(module.parameters(), 2)
            norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 3)
            optimizer.step()
            results.append((norm, module.weights.detach()))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("remapping", ["array", "hash"])
def test_the_quantized_module(remapping, backend, seeds):
    refusals = 0
    for seed in seeds:
        draw = Draw("serving", seed)
        formats = draw.choices(list(quantized.ODD_DIMS), k=draw.size(3, least=1))
        tables = [
            fj.QuantizedTable(
                rows := draw.size(300, least=1),
                quantized.ODD_DIMS[format] * draw.choice([1, 3, 5]),
                format=format,
                kept_rows=draw.size(rows) if draw.flag() else None,
            )
            for format in formats
        ]
        options = {"remapping": remapping, "bad_ids": draw.choice(["raise", "skip"])}
        module = quantized.make("cpu", tables, row_alignment=draw.choice([1, 16]), **options)
        batch = draw_batch(draw, tables, "sum")
        batch = Batch(batch.ids, batch.lengths)
        refusals += check_damaged(module, batch, draw)
        quantized.check_lookup(module, batch)
    assert refusals


def test_served_keyed_tables(backend, seeds):
    refusals = 0
    for seed in seeds:
        draw, known = Draw("served keys", seed), {}
        tables = [served_keys.USERS, fj.QuantizedTable(draw.size(300, least=1), 3)]
        module = fj.QuantizedTableBatchedEmbedding(tables, row_alignment=draw.choice([1, 16]))
        for _ in range(draw.size(3)):
            module.evict(0, gone := served_keys.draw_keys(draw, draw.size(99)))
            known = {key: row for key, row in known.items() if key not in gone.tolist()}
            served_keys.write(module, 0, known, served_keys.draw_keys(draw, draw.size(300)))
        served_keys.check_lookup(module, {0: known}, draw)
        # As in a damaged file, the index may name any row.
        slots = module.keyed_buckets_0.view(torch.int32)[:, 10:]
        slots[torch.rand(slots.shape) < draw.random()] = draw.choice([-1, -(2**31), 2**20, 400])
        batch = draw_batch(draw, [fj.Table(150, 3), tables[1]], "sum")
        refusals += check_damaged(module, Batch(batch.ids, batch.lengths), draw)
    assert refusals


def test_deltas(backend, seeds):
    refusals = 0
    for seed in seeds:
        draw = Draw("deltas", seed)
        tables = [fj.Table(draw.size(99, least=1), draw.size(40, least=1)) for _ in range(2)]
        trainer = support.make("cpu", support.SGD, tables, dtype=torch.float16)
        served = fj.quantize(trainer, "fp32", deltas=True)
        trainer.weights.data[torch.rand(trainer.weights.shape) < draw.random() ** 4] += 1
        delta, twin = trainer.take_delta(), copy.deepcopy(served)
        try:
            twin.apply_delta(damaged(delta, draw))
        except fj.InputError:
            support.assert_same_bits(twin.state_dict(), served.state_dict())
            refusals += 1
        served.apply_delta(delta)
        for t in range(2):
            support.assert_same_bits(served.table_values(t), trainer.table_values(t))
    assert refusals
