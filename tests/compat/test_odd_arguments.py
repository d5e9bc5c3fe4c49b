"""Arguments that are unusual, but with which the wheel's modules compute rightly."""

import pytest
import torch

from fbgemm_jit.compat.configs.enums import BoundsCheckMode
from tests.compat.inference import modules as nbit
from tests.compat.training.modules import OURS, assert_close, split, wheel
from tests.compat.training.test_dense import dense

IDS, OFFSETS, WEIGHTS = torch.arange(1, 6), torch.tensor([0, 1, 2, 5]), torch.linspace(1, 2, 5)
FEATURES = [0, 0, 1]


def twins(kind, features=FEATURES):
    if kind == "split":
        return [split(m, features=features, bounds_check_mode="NONE") for m in (OURS, wheel())]
    if kind == "dense":
        return dense(), dense(wheel())
    options = {"feature_table_map": features, "bounds_check_mode": BoundsCheckMode.NONE}
    return nbit.ours(nbit.TWO, **options), nbit.theirs(nbit.TWO, **options)


BATCHES = {
    "spare weights": (IDS, OFFSETS, torch.linspace(1, 2, 8)),
    "short offsets": (IDS, OFFSETS.short(), None),
    "float offsets": (IDS, OFFSETS.float(), None),
    "no offsets": (IDS[:0], OFFSETS[:0], None),
}


@pytest.mark.parametrize("kind", ["split", "dense", "nbit"])
@pytest.mark.parametrize("batch", BATCHES)
def test_batches(kind, batch):
    assert_close(*(module(*BATCHES[batch]) for module in twins(kind)))


def test_columns():
    batch = IDS[:, None], OFFSETS[:, None], WEIGHTS[:, None, None]
    assert_close(*(module(*batch) for module in twins("nbit")))


@pytest.mark.parametrize("kind", ["split", "dense"])
@pytest.mark.parametrize("wanted", [[1, 0, 1, 1], [[1], [0], [1]]], ids=["spare", "column"])
def test_features_that_need_a_gradient(kind, wanted):
    weights = [WEIGHTS.clone().requires_grad_() for _ in range(2)]
    for module, own in zip(twins(kind), weights, strict=True):
        module(IDS, OFFSETS, own, torch.tensor(wanted).int()).sum().backward()
    assert_close(*(own.grad for own in weights))


@pytest.mark.parametrize("kind", ["split", "nbit"])
@pytest.mark.parametrize("features", [torch.tensor([1, 0, 1]), [-1, 0, -1]], ids=str)
def test_maps_of_features(kind, features):
    assert_close(*(module(IDS, OFFSETS) for module in twins(kind, features)))


def test_a_step_that_is_a_tensor():
    modules = twins("split")
    for module in modules:
        module.set_optimizer_step(torch.tensor([3]))
    assert_close(*(module.iter for module in modules))
