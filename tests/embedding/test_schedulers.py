"""Changing hyperparameters, by hand and through torch's schedulers."""

import copy
import io

import pytest
import torch
from torch.optim import lr_scheduler

import fbgemm_jit as fj
from tests.batches import Batch
from tests.embedding.support import SGD, make, raises, unchanged

pytestmark = pytest.mark.filterwarnings("error")

SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 1.0, 10, cycle_momentum=False),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 6)], [3]
    ),
}


def look_up(tables):
    tables.weights.zero_()
    return Batch([torch.tensor([0])] * 2, [torch.tensor([1])] * 2).feed(tables).sum()


def applied_rate(tables):
    """The learning rate that an update of SGD really uses."""
    look_up(tables).backward()
    return -tables.table_weights(0)[0, 0].item()


def advance(scheduler):
    scheduler.step(*[1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else [])


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_updates_follow_the_schedule(device, name, resume):
    def start():
        tables = make(device, SGD)
        view = tables.as_optimizer()
        return tables, view, SCHEDULERS[name](view)

    plain = torch.optim.SGD([torch.zeros(1)], lr=SGD.lr)
    plain_scheduler, ours, rates = SCHEDULERS[name](plain), start(), set()
    for step in range(8):
        if resume and step == 4:
            file = io.BytesIO()
            torch.save([part.state_dict() for part in ours], file)
            file.seek(0)
            ours = start()
            for part, saved in zip(ours, torch.load(file, weights_only=False), strict=True):
                part.load_state_dict(saved)
        rates.add(plain.param_groups[0]["lr"])
        assert applied_rate(ours[0]) == pytest.approx(plain.param_groups[0]["lr"], rel=1e-6)
        plain.step()
        advance(plain_scheduler)
        advance(ours[2])
    assert len(rates) > 2


@pytest.mark.parametrize(
    ("optimizer", "name"), [(fj.optim.Adam, "beta1"), (fj.optim.LARS, "momentum")]
)
def test_one_cycle_cycles_the_momentum(device, optimizer, name):
    tables, plain = make(device, optimizer()), torch.optim.SGD([torch.zeros(1)], momentum=0.9)
    schedulers = [lr_scheduler.OneCycleLR(o, 1.0, 10) for o in (tables.as_optimizer(), plain)]
    for _ in range(5):
        plain.step()
        for scheduler in schedulers:
            scheduler.step()
        assert tables.hyperparameters[name] == plain.param_groups[0]["momentum"]


def test_the_view_and_the_module_are_one(device):
    tables = make(device, SGD)
    view = tables.as_optimizer()
    tables.to_empty(device=device).reset_parameters()
    view.param_groups[0]["lr"] = 0.25
    assert tables.hyperparameters["lr"] == applied_rate(tables) == 0.25
    tables.hyperparameters["lr"] = torch.tensor(2.0)
    assert view.param_groups[0]["lr"] == applied_rate(tables) == 2
    saved = view.state_dict()
    tables.hyperparameters["lr"] = 3
    view.load_state_dict(saved)
    assert applied_rate(tables) == 2


def test_the_view_makes_no_update_of_its_own(device):
    tables = make(device, SGD)
    view = tables.as_optimizer()
    applied_rate(tables)
    with unchanged(tables):
        assert view.step(lambda: 5) == 5
        view.zero_grad()
    with raises("trains nothing"):
        view.add_param_group({"params": [torch.zeros(1)]})


def test_a_copied_view_drives_the_copied_module(device):
    tables = make(device, SGD)
    twin, view = copy.deepcopy((tables, tables.as_optimizer()))
    lr_scheduler.StepLR(view, 1, 0.5).step()
    assert (applied_rate(tables), applied_rate(twin)) == (0.5, 0.25)


def test_a_change_between_the_passes_applies_to_that_update(device):
    tables = make(device, SGD)
    loss = look_up(tables)
    tables.hyperparameters["lr"] = 8
    tables.hyperparameters["max_gradient"] = 0.25
    loss.backward()
    assert tables.table_weights(0)[0, 0] == -2


def test_bad_hyperparameters(device):
    tables = make(device, SGD)
    for name, value in (("rate", 1), ("lr", "1"), ("lr", torch.nan), ("max_gradient", 0)):
        with unchanged(tables), raises(name):
            tables.hyperparameters[name] = value
    with raises("no fused optimizer"):
        make(device, None).as_optimizer()


def test_every_way_to_read_the_group_is_current():
    tables = make("cpu", SGD, max_gradient=1)
    view = tables.as_optimizer()
    [group] = view.param_groups
    tables.hyperparameters["lr"], tables.hyperparameters["max_gradient"] = 0.125, None
    copies = [group, {**group}, dict(group.items()), dict(zip(group, group.values(), strict=True))]
    for entries in (*copies, view.state_dict()["param_groups"][0]):
        assert (entries.get("lr"), entries["max_gradient"]) == (0.125, torch.inf)
