"""Tables with no fused optimizer, trained by torch's."""

import functools

import pytest
import torch
from torch import nn

import fbgemm_jit as fj
from tests.batches import Batch
from tests.embedding.support import batch_for, flat, make, train


@pytest.mark.parametrize("dims", [(6, 6), (6, 4), (3, 7)])
@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [
        (functools.partial(torch.optim.SGD, momentum=0.9), False),
        (torch.optim.AdamW, False),
        (torch.optim.SGD, True),
        (torch.optim.Adagrad, True),
        (torch.optim.SparseAdam, True),
    ],
)
def test_trains_as_embedding_bags_do(device, optimizer, sparse, dims):
    bags = nn.ModuleList(
        nn.EmbeddingBag(30, dim, mode="sum", sparse=sparse, device=device) for dim in dims
    )
    tables = fj.TableBatchedEmbedding.from_modules(bags)
    optimizers = [optimizer(module.parameters(), lr=0.1) for module in (bags, tables)]
    for _ in range(4):
        batch = batch_for(tables)
        train(tables, [batch])
        for bag, ids, lengths in zip(bags, batch.ids, batch.lengths, strict=True):
            bag(ids.to(device), (lengths.cumsum(0) - lengths).to(device)).sin().sum().backward()
        assert tables.weights.grad.is_sparse == sparse
        for each in optimizers:
            each.step()
            each.zero_grad()
    torch.testing.assert_close(tables.weights.flatten(), flat(bag.weight for bag in bags))


def test_a_sparse_gradient_has_each_used_row_once(device):
    tables = make(device, None, [fj.Table(1000, 5)] * 2, sparse=True)
    batch = Batch(
        [torch.tensor([7, 3, 7]), torch.tensor([7])], [torch.tensor([3]), torch.tensor([1])]
    )
    batch.feed(tables).sum().backward()
    grad = tables.weights.grad
    assert grad._nnz() == 3
    assert grad.coalesce().indices().tolist() == [[3, 7, 1007]]
    assert grad.coalesce().values().tolist() == [[1] * 5, [2] * 5, [1] * 5]


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_accumulate(device, sparse):
    tables = make(device, None, sparse=sparse)
    batches = [batch_for(tables) for _ in range(3)]
    each = [torch.autograd.grad(b.feed(tables).sin().sum(), tables.weights)[0] for b in batches]
    train(tables, batches)
    torch.testing.assert_close(tables.weights.grad.to_dense(), sum(g.to_dense() for g in each))


def test_a_second_derivative_is_refused(device):
    tables = make(device, None)
    loss = batch_for(tables).feed(tables).square().sum()
    (grad,) = torch.autograd.grad(loss, tables.weights, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()
