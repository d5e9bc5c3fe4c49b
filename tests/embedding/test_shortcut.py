"""From its second step on, a usual module takes less Python. It must behave as in its first."""

import copy

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding import shortcut
from tests.embedding.support import assert_same_bits

OFFSETS = torch.tensor([0, 2, 3, 3, 6])


def stepped(update="backward"):
    rule = fj.optim.RowwiseAdagrad(lr=0.1)
    tables = fj.TableBatchedEmbedding([fj.Table(10, 8)] * 2, rule, update=update)
    for _ in range(2):
        tables(new_ids(), OFFSETS).sum().backward()
    return tables


def new_ids():
    return torch.tensor([1, 7, 1, 4, 9, 4])


def assert_same_state(ours, theirs):
    for name, tensor in theirs.state_dict().items():
        assert_same_bits(ours.state_dict()[name], tensor)


def set_rate_unseen(tables, output, grad):
    tables.state_dict()["hyperparameter_lr"].numpy()[()] = 0.5
    output.backward(grad)


BACKWARDS = {
    "plain": lambda _, output, grad: output.backward(grad),
    "a slice": lambda _, output, grad: output.backward(grad.repeat(1, 2)[:, 8:24]),
    "transposed": lambda _, output, grad: output.backward(grad.t().contiguous().t()),
    "negated": lambda _, output, grad: output.backward(torch._neg_view(grad)),
    "with a graph": lambda t, output, grad: torch.autograd.grad(
        output, t.anchor, grad, create_graph=True
    ),
    "another rate": set_rate_unseen,
}


@pytest.mark.parametrize("weights", [None, torch.arange(6.0)])
@pytest.mark.parametrize("update", ["backward", "auto"])
@pytest.mark.parametrize("way", BACKWARDS)
def test_it_gives_the_bits_of_the_long_way(way, update, weights, monkeypatch):
    tables, grad = stepped(update), torch.randn(2, 16)
    twin = copy.deepcopy(tables)
    output = tables(new_ids(), OFFSETS, weights)
    assert output.grad_fn.name() == "_UsualLookupBackward"
    BACKWARDS[way](tables, output, grad)
    for name in ("try_lookup", "try_update"):
        monkeypatch.setattr(shortcut, name, lambda *_, **__: None)
    expected = twin(new_ids(), OFFSETS, weights)
    BACKWARDS[way](twin, expected, grad)
    assert_same_bits(output, expected)
    assert_same_state(tables, twin)


@pytest.mark.parametrize(
    "name", ["indices", "grad", "weights", "state_sum", "step", "seed", "hyperparameter_lr"]
)
def test_memory_that_was_freed_since_the_lookup_is_refused(name):
    tables, given = stepped(), {"indices": new_ids(), "grad": torch.ones(2, 16)}
    output = tables(given["indices"], OFFSETS)
    (given | dict(tables.named_buffers()))[name].untyped_storage().resize_(0)
    with pytest.raises(fj.InputError, match="has been freed"):
        output.backward(given["grad"])


def test_a_rate_is_read_as_the_view_that_has_replaced_it():
    tables = stepped()
    twin = copy.deepcopy(tables)
    tables.hyperparameter_lr = torch._neg_view(tables.hyperparameter_lr.neg_())
    for each in (tables, twin):
        each(new_ids(), OFFSETS).backward(torch.ones(2, 16))
    assert_same_bits(tables.weights, twin.weights)


@pytest.mark.parametrize("name", ["step", "seed"])
def test_a_counter_that_is_viewed_as_another_dtype_is_refused(name):
    tables = stepped()
    counter = getattr(tables, name)
    counter.data = counter.view(torch.float64)
    with pytest.raises(fj.InputError, match=f"{name} must be .*int64"):
        tables(new_ids(), OFFSETS).backward(torch.ones(2, 16))


def test_ids_that_changed_since_the_lookup_are_refused():
    tables, ids = stepped(), new_ids()
    twin, first, second = copy.deepcopy(tables), tables(ids, OFFSETS), tables(ids, OFFSETS)
    ids.data[4] = 10
    with pytest.raises(fj.InputError, match=r"indices\[4\] is 10"):
        first.backward(torch.ones(2, 16))
    ids[4] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward(torch.ones(2, 16))
    assert_same_state(tables, twin)


def test_a_lookup_in_eval_mode_makes_no_update():
    tables = stepped().eval()
    twin = copy.deepcopy(tables)
    tables(new_ids(), OFFSETS).backward(torch.ones(2, 16))
    assert_same_state(tables, twin)
