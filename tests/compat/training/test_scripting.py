"""`torch.jit.script` of the training modules, beside the wheel's."""

import copy
import gc
import pickle
import types
from unittest import mock

import pytest
import torch

import fbgemm_jit as fj
from tests.batches import random_batch
from tests.compat.training.modules import OURS, assert_close, batch_for, feed, split, train, wheel
from tests.compat.training.test_dense import ROWS, dense
from tests.compat.training.test_placement import CASES, assert_same, placed
from tests.compat.training.test_rules import Fading
from tests.compat.training.test_split import ROWWISE

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore:The TorchScript")


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, indices: torch.Tensor, offsets: torch.Tensor, rate: float):
        self.tables.set_learning_rate(rate)
        return self.tables(indices, offsets=offsets).sin()


def test_a_scripted_model_trains_as_the_wheels_does():
    models = [torch.jit.script(Model(split(library, **ROWWISE))) for library in (OURS, wheel())]
    gc.collect()
    for step in range(4):
        batch = batch_for(models[0].tables)
        outputs = [model(batch.indices, batch.offsets, 0.1 + step / 10) for model in models]
        assert_close(*outputs)
        torch.stack(outputs).sum().backward()
    assert_close(*(dict(model.state_dict()) for model in models))
    for method in ("split_embedding_weights", "get_optimizer_state", "split_optimizer_states"):
        assert_close(*(getattr(model.tables, method)() for model in models))


def test_a_scripted_dense_module_gives_the_wheels_gradient():
    batch, found = random_batch(ROWS, 4, weighted=True), []
    for module in map(torch.jit.script, (dense(), dense(wheel()))):
        feed(module, batch).square().sum().backward()
        found.append((module.weights.grad, module.split_embedding_weights()))
    assert_close(*found)


@pytest.mark.parametrize("case", ["adam", "ema", "decay"])
def test_scripted_tables_of_every_placement_follow_their_mode(case, device):
    module, expected = (placed(device, **CASES[case]) for _ in range(2))
    modules = torch.jit.script(module), expected
    for mode in (True, False, True):
        train([each.train(mode) for each in modules], 2)
    assert_same(*modules)
    assert_same(pickle.loads(pickle.dumps(module)), expected)


def test_attributes_that_torchscript_cannot_convert_still_count():
    reporter = mock.Mock()
    config = types.SimpleNamespace(create_reporter=lambda: reporter)
    options = {"optimizer": Fading(), "stats_reporter_config": config}
    modules = torch.jit.script(split(**options)), split(optimizer=Fading())
    train(modules, 2)
    assert_same(*modules)
    assert reporter.report_data_amount.called


def test_scripted_tables_may_wait_for_a_step():
    modules = torch.jit.script(split(update="step")), split(update="step")
    optimizer = torch.optim.SGD([p for module in modules for p in module.parameters()])
    train(modules, 2)
    optimizer.step()
    assert_same(*modules)
    assert not torch.equal(modules[0].weights_host, split().weights_host)


def test_a_copy_of_a_script_trains_on_by_itself(device):
    module, expected = (placed(device, **CASES["adam"]) for _ in range(2))
    model = torch.jit.script(Model(module))
    train([model.tables, expected], 2)
    twin, before = copy.deepcopy(copy.deepcopy(model)), copy.deepcopy(expected)
    gc.collect()
    train([twin.tables, expected], 2)
    assert_same(twin.tables, expected)
    assert_same(model.tables, before)
    batch = batch_for(expected)
    inputs = batch.indices.to(device), batch.offsets.to(device), 0.75
    assert_close(twin(*inputs), Model(expected)(*inputs))
    assert twin.tables.get_learning_rate() == 0.75 != module.get_learning_rate()


def test_a_copy_of_a_dense_script_gets_its_own_gradient():
    scripted, batch = torch.jit.script(dense()), random_batch(ROWS, 4, weighted=True)
    twin = copy.deepcopy(scripted)
    feed(twin, batch).square().sum().backward()
    assert scripted.weights.grad is None
    feed(scripted, batch).square().sum().backward()
    assert_close(next(twin.parameters()).grad, scripted.weights.grad)


def test_a_script_that_has_other_tensors_than_its_module_is_refused():
    scripted = torch.jit.script(placed("cpu", **CASES["adam"])).half()
    with pytest.raises((fj.InputError, RuntimeError), match="and then script it"):
        feed(scripted, batch_for(scripted))
