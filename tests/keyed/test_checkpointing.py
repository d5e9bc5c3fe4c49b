"""Activation checkpointing repeats a lookup after others have admitted and evicted keys."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fbgemm_jit.embedding.keyed.retention import _ask_a_probe, retains_graph
from tests.embedding.support import raises
from tests.embedding.test_compile import _compile_afresh  # noqa: F401
from tests.keyed.support import by_key, held, ids, keyed, see, step


def wrapped(function, way):
    if way == "nested":
        return wrapped(wrapped(function, "reentrant"), "reentrant")
    repeated = functools.partial(checkpoint, function, use_reentrant=way == "reentrant")
    return function if way == "plain" else repeated


def loss_of(tables, way):
    """Each batch has a checkpoint of its own."""
    scale = torch.ones((), device=tables.weights.device, requires_grad=True)
    part = wrapped(lambda keys, by: ((tables(keys + 0) + 1) * by).square().sum(), way)

    def total(*batches):
        return sum(part(keys, scale) for keys in batches)

    if way == "compiled":
        total = torch.compile(total, backend="aot_eager", fullgraph=True)
    return lambda *batches: total(*(ids(tables, keys) for keys in batches)), scale


COMPILED = pytest.param("compiled", marks=pytest.mark.only_on("cpu", "cuda"))
each_way = pytest.mark.parametrize("way", ["hooks", "reentrant", "nested", COMPILED])


@each_way
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("options", [{"min_count": 2}, {"max_rows": 7}, {"max_idle_steps": 2}])
def test_it_changes_no_result(device, way, options):
    results = []
    for each in ("plain", way):
        tables = keyed(device, **options)
        loss, scale = loss_of(tables, each)
        total = loss([1, 2, 2], [1, 4, 5])
        step(tables, [11, 12, 13], [14, 15, 16], [17, 18, 19])
        optimizer = torch.optim.SGD(tables.parameters(), 1)
        if way != "compiled":
            total.backward(retain_graph=True)
        total.backward()
        optimizer.step()
        results.append((by_key(tables), scale.grad))
    torch.testing.assert_close(*results)


@each_way
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_it_holds_no_row_once_it_is_done_or_dropped(device, way):
    tables = keyed(device, max_rows=2)
    loss, _ = loss_of(tables, way)
    loss([1, 2])
    done = loss([3, 4])
    done.backward()
    with torch.no_grad():
        kept = loss([5, 6])
    see(tables, [7, 8])
    assert held(tables) == {7, 8} and kept > 0


def test_two_lookups_that_it_cannot_tell_apart_are_refused(device):
    loss, _ = loss_of(keyed(device, min_count=2), "hooks")
    with raises("min_count", "outside the checkpoint"):
        loss([1, 2], [1, 2]).backward()
    loss([1, 2], [1, 2]).backward()  # which read the same rows


def test_a_probe_tells_as_torch_does_whether_the_graph_is_retained():
    loss, answers = torch.ones((), requires_grad=True) * 2, []
    loss.register_hook(lambda _: answers.append((_ask_a_probe(), retains_graph())))
    loss.backward(retain_graph=True)
    loss.backward()
    assert answers == [(True, True), (False, False)]
