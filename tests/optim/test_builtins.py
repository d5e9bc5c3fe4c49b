"""The built-in optimizers' kernels against their float64 references."""

import pytest
import torch

from fbgemm_jit import optim
from tests.batches import Batch, reference_lookup, rows_of
from tests.optim import cases
from tests.optim.training import (
    FEATURES,
    ReferenceTables,
    assert_close,
    make_table,
    make_tables,
    next_batch,
    train,
    update_every_row,
)

DECAYS = [None, "l2", "decoupled"]
CASES = [
    cases.sgd(),
    cases.sgd(per_occurrence=True),
    cases.lars(),
    cases.adagrad(),
    *(cases.rowwise(decay) for decay in DECAYS),
    *(cases.rowwise(decay, per_occurrence=True) for decay in DECAYS),
    cases.rowwise("l2", max_norm=2.5),
    cases.rowwise("l2", max_norm=0.0),
    cases.rowwise_weighted(),
    cases.global_decay(),
    cases.global_decay(start_step=4),
    cases.global_decay(lower_bound=0.7),
    cases.global_decay(weight_decay=0.0),
    cases.adam(),
    cases.adam(rowwise_bias_correction=True),
    cases.partial_rowwise_adam(),
    cases.lamb(),
    cases.partial_rowwise_lamb(),
    cases.adadelta(),
    cases.rmsprop(),
    cases.rmsprop(rowwise=True, momentum=0.7, centered=True),
    cases.rmsprop_ar(),
    cases.ftrl(),
    *(
        cases.counter(*modes, halflife, adjustment_iter)
        for modes in cases.COUNTER_MODES
        for halflife in cases.HALFLIVES
        for adjustment_iter in (-1, 4)
    ),
    cases.counter("l2", "increase", True, -1, every=0),
    cases.counter("l2", "increase", True, -1, every=1),
    *(cases.cowclip(decay, halflife) for decay in DECAYS for halflife in (-1, 0, 3)),
]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_training_follows_the_reference(case, device):
    tables = make_tables(case.optimizer, device)
    train(tables, ReferenceTables(case, tables), steps=8)


@pytest.mark.parametrize(
    "case",
    [
        *(make(weight_decay=0.0) for make in (cases.lars, cases.lamb, cases.partial_rowwise_lamb)),
        *(make() for make in (cases.lars, cases.lamb, cases.partial_rowwise_lamb)),
        cases.rowwise("l2", max_norm=2.5),
        cases.cowclip(None, -1, lower_bound=0.0),
    ],
    ids=repr,
)
def test_zero_rows_and_zero_gradients_give_no_nan(case, device):
    tables = make_tables(case.optimizer, device)
    for table in range(3):
        tables.table_weights(table)[::2] = 0
    expected = ReferenceTables(case, tables)
    for grad_scale in (0.0, 1.0, 0.0):
        train(tables, expected, steps=2, grad_scale=grad_scale)
    assert tables.weights.isfinite().all()


def test_absent_rows_and_their_states_keep_their_bits(device):
    case = cases.adam(rowwise_bias_correction=True)
    tables = make_tables(case.optimizer, device)
    train(tables, ReferenceTables(case, tables), steps=3)
    views = [tables.table_weights(2), *tables.table_state(2).values()]
    before = [view.clone() for view in views]
    Batch([torch.tensor([4])] * 4, [torch.tensor([1])] * 4).feed(tables).sum().backward()
    for old, new in zip(before, views, strict=True):
        assert (old != new).reshape(len(old), -1).any(1).nonzero().flatten().tolist() == [4]


def test_global_decay_scales_lookups_and_stores_nothing(device):
    case = cases.global_decay()
    tables = make_tables(case.optimizer, device)
    expected = ReferenceTables(case, tables)
    train(tables, expected, steps=5)
    batch, before = next_batch(tables), rows_of(tables)
    scaled, stored = expected.lookup(batch), reference_lookup([before[t] for t in FEATURES], batch)
    assert not torch.allclose(scaled, stored, atol=0.1)
    assert_close(batch.feed(tables), scaled)
    assert_close(batch.feed(tables.eval()), scaled)
    assert all(map(torch.equal, rows_of(tables), before))


def test_global_decay_gives_the_true_gradient_of_per_sample_weights(device):
    case = cases.global_decay(max_norm=4.0)
    tables = make_tables(case.optimizer, device)
    expected = ReferenceTables(case, tables)
    for _ in range(6):
        batch = next_batch(tables, weighted=True)
        factors = batch.per_sample_weights.requires_grad_()
        output = batch.feed(tables)
        grad = torch.randn(output.shape)
        assert_close(output, expected.lookup(batch))
        (derivative,) = torch.autograd.grad(expected.lookup(batch), factors, grad.double())
        output.backward(grad.to(device))
        assert_close(factors.grad, derivative)
        expected.update(batch, grad)
        expected.assert_matches(tables)


@pytest.mark.parametrize("mode", ["l2", "decoupled"])
@pytest.mark.parametrize(("halflife", "kept"), [(-1, 0.99), (0, 0.99), (3, 0.97), (10**4, 0.0)])
def test_the_counters_decay_never_makes_a_row_grow(device, mode, halflife, kept):
    options = {"weight_decay": 0.1, "weight_decay_mode": mode, "halflife": halflife}
    tables = make_table(optim.CounterRowwiseAdagrad(0.1, eps=0.9, **options), device)
    tables.weights.fill_(1)
    update_every_row(tables, torch.zeros(9, 7))
    assert_close(tables.weights, torch.full((9, 7), kept))


def test_adam_is_torchs_adamw_when_every_row_occurs(device):
    tables = make_tables(cases.adam().optimizer, device, dims=(7,), features=(0,))
    rows = rows_of(tables)[0].requires_grad_()
    adamw = torch.optim.AdamW([rows], lr=0.1, betas=(0.8, 0.95), eps=0.03, weight_decay=0.2)
    batch = Batch([torch.arange(len(rows))], [torch.ones(len(rows), dtype=torch.int64)])
    for _ in range(5):
        rows.grad = torch.randn_like(rows)
        adamw.step()
        batch.feed(tables).backward(rows.grad.float().to(device))
    assert_close(tables.table_weights(0), rows)
