"""`state_dict`, and files that earlier releases wrote."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

import fbgemm_jit as fj
from tests.batches import Batch
from tests.embedding.support import (
    SGD,
    assert_same_bits,
    batch_for,
    make,
    raises,
    snapshot,
    train,
    unchanged,
)

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential], ids=["alone", "nested"])
def test_training_resumes_bit_for_bit(device, wrap, assign):
    # Adam needs the step, and stochastic rounding the seed as well.
    tables = make(device, fj.optim.Adam(lr=0.1, beta1=0.8), dtype=torch.bfloat16, max_gradient=0.7)
    batches = [batch_for(tables) for _ in range(6)]
    train(tables, batches[:3])
    tables.hyperparameters["lr"] = 0.03
    file = io.BytesIO()
    torch.save(wrap(tables).state_dict(), file)
    file.seek(0)
    resumed = make(device, fj.optim.Adam(), dtype=torch.bfloat16, seed=99)
    wrap(resumed).load_state_dict(torch.load(file, weights_only=True), assign=assign)
    train(tables, batches[3:])
    train(resumed, batches[3:])
    assert_same_bits(snapshot(resumed), snapshot(tables))


def test_the_keys():
    common = {
        "weights",
        "step",
        "seed",
        "table_shapes",
        "table_names",
        "hyperparameter_max_gradient",
    }
    assert make("meta", None).state_dict().keys() == common
    fused = {"anchor", "state_sum", "hyperparameter_lr", "hyperparameter_eps"}
    assert make("meta").state_dict().keys() == common | fused


@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential], ids=["alone", "nested"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"table_shapes": torch.tensor([[20, 21], [10, 3]])},
            ["[[20, 21], [10, 3]], not [[10, 3]"],
        ),
        ({"weights": torch.ones(5, 3)}, ["weights has shape [5, 3], not [150, 3]"]),
        ({"state_sum": torch.ones(30)}, ["state_sum has shape [30]", "another optimizer"]),
        ({"step": torch.ones(2)}, ["step has shape [2]"]),
        ({"seed": 5}, ["seed must be a tensor"]),
        ({"hyperparameter_lr": torch.tensor(torch.nan)}, ["lr", "nan"]),
        ({"hyperparameter_max_gradient": torch.tensor(-1.0)}, ["max_gradient", "-1"]),
    ],
)
def test_a_mismatched_checkpoint_changes_nothing(device, wrap, change, words):
    tables = make(device)
    prefix = "" if wrap(tables) is tables else "0."
    checkpoint = {prefix + k: v for k, v in (snapshot(make(device, seed=2)) | change).items()}
    with unchanged(tables), raises(*words):
        wrap(tables).load_state_dict(checkpoint)


@pytest.mark.parametrize("key", ["weights", "state_sum", "step"])
def test_tensors_of_a_wrong_dtype_are_not_assigned(device, key):
    tables, checkpoint = make(device), snapshot(make(device, seed=2))
    with unchanged(tables), raises(key, "not torch.float64"):
        tables.load_state_dict(checkpoint | {key: checkpoint[key].double()}, assign=True)


@pytest.mark.parametrize("optimizer", [SGD, None, fj.optim.Adam()])
def test_another_optimizers_checkpoint_loads_only_when_not_strict(device, optimizer):
    tables, checkpoint = make(device), snapshot(make(device, optimizer, seed=2))
    with unchanged(tables), raises("lacks", "'state_sum'", "strict=False"):
        tables.load_state_dict(checkpoint)
    assert "state_sum" in tables.load_state_dict(checkpoint, strict=False).missing_keys
    assert_same_bits(tables.weights, checkpoint["weights"])


def test_tables_may_be_renamed_but_not_reordered(device):
    def named(*names, seed=1):
        return make(device, tables=[fj.Table(5, 3, name) for name in names], seed=seed)

    checkpoint, swapped, renamed = (
        snapshot(named("a", "b", seed=2)),
        named("b", "a"),
        named("a", "c"),
    )
    with unchanged(swapped), raises("table 'b' is at position 0 here, but at 1"):
        swapped.load_state_dict(checkpoint)
    renamed.load_state_dict(checkpoint)
    assert_same_bits(renamed.weights, checkpoint["weights"])


def test_taking_only_the_rows_keeps_the_optimizer(device):
    tables, source = make(device, fj.optim.Adam(lr=0.001)), make(device, SGD, seed=2)
    source.step.fill_(9)
    tables.load_state_dict({"weights": source.state_dict()["weights"]}, strict=False)
    assert_same_bits(tables.weights, source.weights)
    assert (tables.step, tables.hyperparameters["lr"]) == (0, 0.001)


def test_a_checkpoint_of_meta_tensors_loads_into_a_meta_module():
    tables = make("meta")
    checkpoint = {key: value.to("meta") for key, value in tables.state_dict().items()}
    assert tables.load_state_dict(checkpoint, assign=True) == ([], [])


# Never write these files again: a new format gets new ones beside them. Both hold
# Adagrad(lr=0.25, eps=1) over these tables, with rows 0, 1, 2..., sums of 5, step 7 and seed 11.
STORED_TABLES = (fj.Table(2, 3, "user"), fj.Table(3, 1))


def open_checkpoint(device):
    tables = make(device, tables=STORED_TABLES, features=[1, 0])
    tables.load_state_dict(torch.load(FIXTURES / "state_dict_1.pt", weights_only=True))
    return tables


def open_pickle(device):
    return torch.load(FIXTURES / "module_1.pt", weights_only=False).to(device)


@pytest.mark.parametrize("open_file", [open_checkpoint, open_pickle])
def test_stored_files_open_and_train_on(device, open_file):
    tables = open_file(device)
    assert (tables.tables, tables.step, tables.seed) == (STORED_TABLES, 7, 11)
    assert dict(tables.hyperparameters) == {"max_gradient": 2, "lr": 0.25, "eps": 1}
    output = Batch([torch.tensor([2]), torch.tensor([1])], [torch.tensor([1])] * 2).feed(tables)
    assert output.tolist() == [[8, 3, 4, 5]]
    output.backward(torch.full_like(output, 100))
    moved = 0.25 * 2 / (3 + 1)
    assert tables.table_weights(0).tolist() == [[0, 1, 2], [3 - moved, 4 - moved, 5 - moved]]
    assert tables.table_state(1)["sum"].tolist() == [[5], [5], [9]]
