"""What the step applies: all the gradient since the last `zero_grad()`."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fbgemm_jit as fj
from tests.embedding.support import raises_by_the_end, unchanged
from tests.loops.support import (
    ADAGRAD,
    SGD,
    adagrad,
    assert_close,
    assert_trains_as_twin,
    calls,
    clip,
    make,
    pair,
    rows,
    sgd,
    train,
)


def micro_batches(model, optimizer, a, b):
    (model(*a) / 2).backward()
    (model(*b) / 2).backward()


def two_lookups(model, optimizer, a, b):
    (model(*a) * model(*b)).backward()


def the_same_lookup_twice(model, optimizer, a, b):
    (model(*a) + model(*a).square()).backward()


def two_losses(model, optimizer, a, b):
    output = model.tables(*a)
    model.head(output).backward(retain_graph=True)
    output.square().sum().backward()


def backward_passes_out_of_order(model, optimizer, a, b):
    first, second = model(*a), model(*b)
    second.backward()
    first.backward()


def an_unused_lookup(model, optimizer, a, b):
    loss, _ = model(*a), model(*b)
    loss.backward()


def an_expanded_gradient(model, optimizer, a, b):
    model.tables(*a).sum().backward()
    model.tables(*b).t().mean(0).sum().backward()


def an_empty_batch(model, optimizer, a, b):
    model(a[0][:0], torch.zeros_like(a[1])).backward()
    model(*b).backward()


def batches_of_other_sizes_and_types(model, optimizer, a, b):
    model(a[0].int(), a[1].int()).backward()
    model(b[0][:2] % 10, b[1].new_tensor([0, 1, 2])).backward()


def a_dropped_batch(model, optimizer, a, b):
    model(*a).backward()
    optimizer.zero_grad()
    model(*b).backward()


def a_zeroed_batch(model, optimizer, a, b):
    model(*a).backward()
    optimizer.zero_grad(set_to_none=False)
    model(*b).backward()


def a_batch_that_the_model_drops(model, optimizer, a, b):
    (model(*a) * torch.nan).backward()
    model.zero_grad()
    model(*b).backward()


def a_batch_that_the_model_zeroes(model, optimizer, a, b):
    (model(*a) * torch.nan).backward()
    model.zero_grad(set_to_none=False)
    model(*b).backward()


def zero_grad_after_the_forward(model, optimizer, a, b):
    model(*a).backward()
    loss = model(*b)
    optimizer.zero_grad()
    loss.backward()


def attribution(model, optimizer, a, b):
    model(*a[:2]).backward()
    weights = torch.ones_like(b[0], dtype=torch.float32, requires_grad=True)
    return torch.autograd.grad(model(*b[:2], weights), [weights, model.dense.weight])


def a_gradient_of_all_parameters(model, optimizer, a, b):
    torch.autograd.grad(model(*b), list(model.parameters()), allow_unused=True)
    model(*a).backward()


def a_backward_pass_for_other_inputs(model, optimizer, a, b):
    model(*b).backward(inputs=list(model.dense.parameters()))
    model(*a).backward()


def validation_in_between(model, optimizer, a, b):
    model(*a).backward()
    with torch.no_grad():
        loss = model.eval()(*b)
    with torch.inference_mode():
        model.train()(*b)
    return loss


def eval_mode(model, optimizer, a, b):
    model.eval()
    micro_batches(model, optimizer, a, b)


def learned_weights(model, optimizer, a, b):
    weights = [call[2].clone().requires_grad_() for call in (a, b)]
    (model(*a[:2], weights[0]) * model(*b[:2], weights[1])).backward()
    return [each.grad for each in weights]


def checkpoints(use_reentrant):
    def backward(model, optimizer, a, b):
        x = torch.ones((), device=a[0].device, requires_grad=True)
        y = checkpoint(lambda x: (x * model(*a)).sin(), x, use_reentrant=use_reentrant)
        checkpoint(lambda y: y * model(*b), y, use_reentrant=use_reentrant).backward()
        return x.grad

    backward.__name__ = f"checkpoints_reentrant_{use_reentrant}"
    return backward


def overwritten_buffers(model, optimizer, a, b):
    """As a loader with static buffers does."""
    for call in (a, b):
        call = [tensor.clone() for tensor in call]
        output = model.tables(*call)
        grad = output.detach().cos()
        output.backward(grad)
        for tensor in (*call, grad):
            tensor.zero_()


def buffers_overwritten_unseen(model, optimizer, a, b):
    """As through NumPy, or by another process: torch counts no new version."""
    call = [tensor.clone() for tensor in a]
    output = model.tables(*call)
    grad = output.detach().cos()
    output.backward(grad)
    for tensor in (*call, grad):
        tensor.data.zero_()


def a_gradient_shared_with_a_parameter(model, optimizer, a, b):
    """Addition hands one tensor to both sides, and the leaf may keep it and add to it."""
    bias = torch.zeros(4, 16, device=a[0].device, requires_grad=True)
    for call in (a, b):
        (model.tables(*call) + bias).sin().sum().backward()
    bias.grad.mul_(100)


UNWEIGHTED = [
    micro_batches,
    two_lookups,
    the_same_lookup_twice,
    two_losses,
    backward_passes_out_of_order,
    an_unused_lookup,
    an_expanded_gradient,
    an_empty_batch,
    batches_of_other_sizes_and_types,
    a_dropped_batch,
    a_zeroed_batch,
    a_batch_that_the_model_drops,
    a_batch_that_the_model_zeroes,
    zero_grad_after_the_forward,
    attribution,
    a_gradient_of_all_parameters,
    a_backward_pass_for_other_inputs,
    validation_in_between,
    eval_mode,
    checkpoints(False),
    checkpoints(True),
    a_gradient_shared_with_a_parameter,
]
WEIGHTED = [learned_weights, overwritten_buffers, buffers_overwritten_unseen]


@pytest.mark.parametrize("clips", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize("backward", UNWEIGHTED + WEIGHTED, ids=lambda f: f.__name__)
def test_a_step_applies_the_summed_gradient(device, backward, clips):
    batches = calls(device, weighted=backward in WEIGHTED)

    def loop(model, optimizer):
        seen = []
        for a, b in zip(batches[::2], batches[1::2], strict=True):
            optimizer.zero_grad()
            seen += [backward(model, optimizer, a, b), clip(model) if clips else None]
            optimizer.step()
        return [each for each in seen if each is not None]

    assert_trains_as_twin(loop, pair(device), steps=3)


@pytest.mark.parametrize(
    "backward", [learned_weights, checkpoints(False), checkpoints(True)], ids=lambda f: f.__name__
)
def test_with_no_holder_rows_do_not_change_within_a_backward_pass(device, backward):
    (model, twin), batches = pair(device), calls(device, 2, weighted=True)
    optimizer = adagrad(twin.tables.parameters())
    assert_close(*(backward(each, None, *batches) for each in (model, twin)))
    assert_close(model.dense.weight.grad, twin.dense.weight.grad)
    optimizer.step()
    assert_close(rows(model), rows(twin))
    assert model.tables.step == 1


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_after_a_dropped_batch_changes_nothing(device, set_to_none, foreach):
    model = make(device)
    optimizer = sgd(model.parameters(), foreach=foreach)
    with unchanged(model):
        optimizer.step()
        model(*calls(device, 1)[0]).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()


@pytest.mark.parametrize(("rule", "holder"), [(SGD, sgd), (ADAGRAD, adagrad)])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_closures(device, rule, holder, set_to_none):
    batches = calls(device, 3)

    def loop(model, optimizer):
        def closure():
            optimizer.zero_grad(set_to_none)
            loss = model(*next(remaining))
            loss.backward()
            clip(model)
            return loss

        remaining = iter(batches)
        return [optimizer.step(closure) for _ in batches]

    assert_trains_as_twin(loop, pair(device, rule), holder, steps=3)


@pytest.mark.parametrize("held", [True, False])
def test_a_backward_pass_that_fails_can_be_dropped(device, held):
    (model, twin), (a, b) = pair(device), calls(device, 2, weighted=True)
    optimizers = adagrad((model if held else model.dense).parameters()), adagrad(twin.parameters())
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        weights = a[2].clone().requires_grad_()
        weights.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            each(*a[:2], weights).backward()
        each.zero_grad()
        train(each, optimizer, [b])
    assert_close(rows(model), rows(twin))


def test_a_bad_id_leaves_the_module_usable(device):
    (model, twin), (a, b) = pair(device), calls(device, 2)
    optimizers = [adagrad(each.parameters()) for each in (model, twin)]
    with raises_by_the_end(model.tables, "indices"):
        model(a[0] + 100, a[1])
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        train(each, optimizer, [a, b], every=2)
    assert_close(rows(model), rows(twin))


def test_many_micro_batches_sum_as_few_do(device):
    """Enough for what is pending to be merged several times, with a rescaling on the way."""
    batches = calls(device, 40)

    def loop(model, optimizer):
        for count, call in enumerate(batches):
            (model(*call) / 8).backward()
            if count % 15 == 7:
                clip(model)
        norm = clip(model)
        optimizer.step()
        return norm

    assert_trains_as_twin(loop, pair(device), steps=1)


def live_storages():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    plain = (x for x in tensors if x.layout is torch.strided and x.device.type == "cpu")
    return {x.untyped_storage()._cdata: x.untyped_storage() for x in plain}


def bytes_since(before):
    """Counts only new memory, so what an earlier test left may be freed meanwhile."""
    return sum(storage.nbytes() for key, storage in live_storages().items() if key not in before)


@pytest.mark.parametrize(
    ("size", "bags", "count", "most"),
    [
        pytest.param(10**6, 16, 4, 100_000, id="grows with the ids and not the table"),
        pytest.param(4096, 512, 100, 4 * 4096 * 8 * 4, id="stays near a dense gradient"),
    ],
)
def test_pending_memory(size, bags, count, most):
    model = make("cpu", tables=[fj.Table(size, 8)])
    optimizer = sgd(model.parameters())
    before = live_storages()
    for _ in range(count):
        model(*calls("cpu", 1, [size], bags)[0]).backward()
    clip(model)
    pending = bytes_since(before)
    assert 0 < pending < most
    optimizer.step()
    assert bytes_since(before) < pending
