import copy
import inspect
import pickle

import pytest
import torch

from tests.batches import random_batch, reference_lookup
from tests.compat.training.modules import OURS, SHAPES, assert_close, feed, translated, wheel

FEATURES = [0, 0, 1]
ROWS = [SHAPES[table][0] for table in FEATURES]


def dense(library=OURS, device="cpu", shapes=SHAPES, **options):
    torch.manual_seed(1)
    use_cpu = torch.device(device).type == "cpu"
    return library.DenseTableBatchedEmbeddingBagsCodegen(
        shapes, FEATURES, use_cpu=use_cpu, **translated(library, options)
    )


def test_it_matches_the_wheel():
    ours, theirs = dense(), dense(wheel())
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), rtol=0, atol=0)
    assert [name for name, _ in ours.named_parameters()] == ["weights"]
    for name in ("__init__", *(n for n in dir(theirs) if n[0] != "_" and n != "uuid")):
        mine, expected = getattr(ours, name), getattr(theirs, name)
        if inspect.isroutine(expected):
            assert [*inspect.signature(mine).parameters] == [
                *inspect.signature(expected).parameters
            ]
        elif isinstance(expected, int | list):
            assert mine == expected, name

    batch, found = random_batch(ROWS, 4, weighted=True), []
    for module in (ours, theirs):
        batch.per_sample_weights = batch.per_sample_weights.detach().requires_grad_()
        output = feed(module, batch, feature_requires_grad=torch.tensor([1, 0, 1]).int())
        output.square().sum().backward()
        found.append((output, module.weights.grad, batch.per_sample_weights.grad))
    assert_close(*found)


@pytest.mark.parametrize(
    ("pooling", "sizes", "compiles"),
    [("NONE", None, False), ("SUM", [[2, 1], [0, 3], [1, 1]], False), ("SUM", None, True)],
)
def test_gradient(pooling, sizes, compiles, device):
    module = pickle.loads(pickle.dumps(dense(device=device, pooling_mode=pooling)))
    if compiles:
        torch._dynamo.reset()
        module.compile(fullgraph=True, backend="aot_eager")
    batch = random_batch(ROWS, 3 if sizes is None else list(map(sum, sizes)))
    weights = module.weights.detach().cpu().requires_grad_()
    tables = weights.view(-1, 8).split([12, 7])
    expected = reference_lookup([tables[table] for table in FEATURES], batch, pooling.lower())
    if sizes:
        blocks = expected.split([8 * size for feature in sizes for size in feature])
        expected = torch.cat(blocks[::2] + blocks[1::2])
    output, grad = feed(module, batch, batch_size_per_feature_per_rank=sizes), expected.detach() + 1
    torch.autograd.backward([output, expected], [grad.to(output), grad])
    assert_close((output, module.weights.grad), (expected.float(), weights.grad))


def test_ids_in_no_bag_are_passed_over():
    ids, offsets, found = torch.tensor([5, 6, 3, 1, 2, 4]), torch.tensor([2, 3, 3, 5]), []
    for module in (dense(), dense(wheel())):
        output = module(ids, offsets, torch.linspace(1, 2, 6))
        output.square().sum().backward()
        found.append((output, module.weights.grad))
    assert_close(*found)
    with pytest.raises(RuntimeError, match="per_sample_weights has shape"):
        dense()(ids, offsets, torch.ones(5))


def test_a_bad_id_is_refused():
    with pytest.raises(RuntimeError, match=r"indices\[2\] is 7"):
        dense()(torch.tensor([7, 7, 7]), torch.arange(4))


def test_through_the_meta_device():
    source, batch = dense(), random_batch(ROWS, 3)
    module = copy.deepcopy(source).to("meta")
    assert feed(module, batch).is_meta
    module.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(feed(module, batch), feed(source, batch))
