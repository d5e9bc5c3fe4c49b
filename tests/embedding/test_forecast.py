"""The kernels that a lookup foresees are those that its step then uses."""

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.embedding import forecast, operators, passes

RULE = fj.optim.RowwiseAdagrad()
TABLE = fj.Table(10, 8)
OWN_RULES = [fj.Table(10, 8, optimizer=fj.optim.SGD()), TABLE]
FROZEN = [fj.Table(10, 8, optimizer=fj.optim.SGD(), frozen=True), TABLE]
MODULES = {
    "backward": ([TABLE] * 2, RULE, {"update": "backward"}),
    "step": ([TABLE] * 2, RULE, {"update": "step"}),
    "dense": ([TABLE] * 2, None, {}),
    "own rules": (OWN_RULES, RULE, {}),
    "frozen rule": (FROZEN, RULE, {}),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_the_forecast_is_what_a_step_uses(name, weighted, device, monkeypatch):
    foreseen, used, look_up, load = set(), set(), operators.lookup, passes.load_kernel

    def foresee(*arguments):
        foreseen.update(forecast.kernels_of_step(*arguments))
        return look_up(*arguments)

    def note(need, target):
        used.add((need.variant_for(target.backend), target))
        return load(need, target)

    monkeypatch.setattr(operators, "lookup", foresee)
    monkeypatch.setattr(passes, "load_kernel", note)
    described, rule, options = MODULES[name]
    tables = fj.TableBatchedEmbedding(described, rule, device=device, **options)
    optimizer = torch.optim.SGD(tables.parameters())
    ids = torch.arange(3, device=device)
    weights = torch.ones(2, device=device, requires_grad=True) if weighted else None
    tables(ids[:2], ids, weights).sum().backward()
    optimizer.step()
    assert len(used) >= 2 and foreseen == used
