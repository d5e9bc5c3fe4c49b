"""What FBGEMM runs only on a GPU, and a user's own rule, beside the rules in float64."""

import collections
import dataclasses
import functools

import pytest
import torch

import fbgemm_jit as fj
from tests.batches import reference_lookup
from tests.compat.training.modules import (
    FEATURES,
    OURS,
    assert_close,
    assert_same_state,
    batch_for,
    feed,
    split,
    train,
)
from tests.optim import reference


@dataclasses.dataclass
class Fading(fj.optim.Optimizer):
    pull: float = 0.5
    lr: float = 0.3
    eps: float = 1.0

    def update(self, weight, grad, state):
        state["trail"] = self.pull * state.per_element("trail") + grad
        state["uses"] = state.per_row("uses") + 1
        return weight - self.lr * state["trail"] / (state.step + self.eps)


def fading(w, g, s, t, *, lr, pull=0.5, eps=1.0):
    s["trail"], s["uses"] = pull * s["trail"] + g, s["uses"] + 1
    return w - lr * s["trail"] / (t + eps)


class Follower:
    """A float64 copy of a module, which counts every forward pass as FBGEMM does."""

    def __init__(self, module, rule):
        self.module, self.rule, self.step = module, rule, 0
        self.rows = [rows.to("cpu", torch.float64) for rows in module.split_embedding_weights()]
        self.states = [
            {
                name: torch.zeros(len(rows), value[0].numel(), dtype=torch.float64)
                for name, value in states.items()
                if name != "iter"
            }
            for rows, states in zip(self.rows, module.get_optimizer_state(), strict=True)
        ]

    def before_lookup(self):
        return self.rows

    def train(self, steps):
        for _ in range(steps):
            batch = batch_for(self.module, 2, max_length=2)
            self.step += 1
            seen = [rows.clone().requires_grad_() for rows in self.before_lookup()]
            expected = reference_lookup([seen[table] for table in FEATURES], batch)
            output = feed(self.module, batch)
            assert_close(output, expected.float())
            if self.step == 3:
                continue
            grad = torch.randn(output.shape)
            output.backward(grad.to(output))
            expected.backward(grad.double())
            for table, (rows, states) in enumerate(zip(self.rows, self.states, strict=True)):
                used = torch.cat(batch.ids[2 * table : 2 * table + 2]).unique()
                found = collections.UserDict({name: s[used] for name, s in states.items()})
                rows[used] = self.rule(rows[used], seen[table].grad[used], found, self.step)
                for name, value in found.items():
                    states[name][used] = value
        assert_close(self.module.split_embedding_weights(), self.rows, check_dtype=False)
        for found, expected in zip(self.module.get_optimizer_state(), self.states, strict=True):
            for name, value in expected.items():
                assert_close(found[name], value.squeeze(1), check_dtype=False)


MOMENTS = {"beta1": 0.7, "beta2": 0.8, "eps": 0.01, "weight_decay": 0.2}
ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "eps": 0.01}
rowwise = functools.partial(reference.rowwise_adagrad, lr=0.1, eps=0.01)


@pytest.mark.parametrize(
    "name", ["ADAM", "LAMB", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"]
)
def test_optimizers(name, device):
    numbers = {"momentum": 0.6, "eta": 0.3, "weight_decay": 0.2} if "LARS" in name else MOMENTS
    rule = getattr(reference, name.lower().removesuffix("_sgd"))
    module = split(device=device, optimizer=name, **numbers)
    Follower(module, functools.partial(rule, lr=0.1, **numbers)).train(5)
    assert ("iter" in module.state_dict()) == (name != "LARS_SGD")


def test_rmsprop_with_adaptive_regularization(device):
    numbers = {"eps": 0.01, "ar_alpha": 2.0, "ema_beta": 0.8, "min_shrinkage": 0.5}
    module = split(device=device, optimizer="ROWWISE_RMSPROP_AR", **numbers)

    def rule(w, g, s, t):
        named = {"square_avg": s["sum"], "prev_iter": s["prev_iter"]}
        new = reference.rowwise_rmsprop_ar(w, g, named, t, lr=0.1, **numbers)
        s["sum"], s["prev_iter"] = named.values()
        return new

    Follower(module, rule).train(8)
    assert module.get_optimizer_state()[0]["iter"] == module.state_dict()["iter"] == 8


def test_rowwise_bias_correction():
    config = {"use_rowwise_bias_correction": True}
    module = split(optimizer="ADAM", extra_optimizer_config=config, **MOMENTS)
    rule = functools.partial(reference.adam, lr=0.1, rowwise_bias_correction=True, **MOMENTS)
    Follower(module, rule).train(5)
    assert {"iter", "row_counter_host"} <= module.state_dict().keys()


def test_max_norm_at_an_odd_width():
    module = split(shapes=[(12, 3), (7, 5)], max_norm=1.5, **ROWWISE)
    Follower(module, functools.partial(rowwise, max_norm=1.5)).train(4)


def test_global_decay(device):
    module = split(
        device=device,
        weight_decay=2.0,
        weight_decay_mode="DECOUPLE_GLOBAL",
        global_weight_decay={"start_iter": 2},
        **ROWWISE,
    )
    module.update_hyper_parameters({"lower_bound": 0.6})
    numbers = {"lr": 0.1, "eps": 0.01, "weight_decay": 2.0, "start_step": 2, "lower_bound": 0.6}
    follower = Follower(module, functools.partial(reference.global_decay, **numbers))
    follower.before_lookup = lambda: [
        rows * reference.missed_decay(states, follower.step, **numbers)
        for rows, states in zip(follower.rows, follower.states, strict=True)
    ]
    follower.train(8)
    assert module.get_optimizer_state()[0]["iter"] == 8

    module.eval()
    follower.before_lookup = lambda: follower.rows
    follower.rule = functools.partial(rowwise, weight_decay=2.0, decay="decoupled")
    follower.train(2)


@pytest.mark.parametrize("mode", ["increase", "decrease"])
def test_max_counter_is_refreshed(mode, device):
    config = {"learning_rate_mode": f"TAIL_ID_LR_{mode.upper()}", "max_counter_update_freq": 3}
    module = split(
        device=device, weight_decay_mode="COUNTER", counter_based_regularization=config, **ROWWISE
    )
    numbers = {"lr": 0.1, "eps": 0.01, "lr_mode": mode, "max_counter": 1}
    follower = Follower(module, lambda *row: reference.counter(*row, **numbers))

    def refresh():
        if follower.step % 3 == 0:
            numbers["max_counter"] = 1 + max(s["row_counter"].max() for s in follower.states)
        return follower.rows

    follower.before_lookup = refresh
    follower.train(7)
    assert module.max_counter.item() == numbers["max_counter"] > 2


@pytest.mark.parametrize("step_mode", ["NONE", "USE_ITER"])
def test_ensemble(step_mode, device):
    config = {"step_ema": 2, "step_swap": 4, "step_start": 2, "step_mode": step_mode}
    module = split(
        device=device, optimizer="ENSEMBLE_ROWWISE_ADAGRAD", eps=0.01, ensemble_mode=config
    )
    follower = Follower(module, rowwise)

    def average():
        step = follower.step
        for rows, states in zip(follower.rows, follower.states, strict=True):
            if step % 2 == 0 and module.training:
                states["sparse_ema"].lerp_(rows, 0.4 if step > 2 else 1)
                if step % 4 == 0:
                    rows.copy_(states["sparse_ema"])
                states["sparse_ema"] *= step_mode != "NONE"
        return follower.rows

    follower.before_lookup = average
    follower.train(7)
    module.eval()
    follower.train(2)


def test_state_dtypes():
    narrow = {"momentum2": OURS.SparseType.BF16}
    module = split(
        optimizer="ENSEMBLE_ROWWISE_ADAGRAD",
        optimizer_state_dtypes=narrow,
        ensemble_mode={"step_ema": 1, "step_start": 1},
    )
    feed(module, batch_for(module))
    assert torch.equal(module.momentum2_host, module.weights_host.bfloat16())
    with pytest.raises(AssertionError, match="must be FP32 or BF16"):
        half = {"momentum1": OURS.SparseType.FP16}
        split(optimizer="PARTIAL_ROWWISE_ADAM", optimizer_state_dtypes=half)


@pytest.mark.parametrize("names", [["momentum1"], ["momentum2"]])
def test_narrow_adam_states_are_the_wide_ones_rounded_after_each_step(device, names):
    dtypes = dict.fromkeys(names, OURS.SparseType.BF16)
    options = {"device": device, "optimizer": "PARTIAL_ROWWISE_ADAM"}
    narrow, wide = split(**options, optimizer_state_dtypes=dtypes), split(**options)
    wide.load_state_dict(narrow.state_dict())
    for _ in range(3):
        batch = batch_for(narrow)
        for module in (narrow, wide):
            feed(module, batch).sin().sum().backward()
        for ours, theirs in zip(*(m.split_optimizer_states() for m in (narrow, wide)), strict=True):
            for name, state, exact in zip(("momentum1", "momentum2"), ours, theirs, strict=True):
                assert state.dtype is (torch.bfloat16 if name in names else torch.float32)
                assert state.any()
                assert torch.equal(state, exact.to(state.dtype))
                exact.copy_(state)
        assert all(map(torch.equal, *(m.split_embedding_weights() for m in (narrow, wide))))


def test_no_optimizer_gives_a_sparse_gradient(device):
    module = split(device=device, place="cuda", optimizer="NONE", gradient_clipping=True)
    before, batch = module.weights_dev.detach().clone(), batch_for(module)
    (3 * feed(module, batch, total_unique_indices=1)).sum().backward()
    rows = before.cpu().requires_grad_()
    (3 * reference_lookup([rows.split([12, 7])[t] for t in FEATURES], batch)).sum().backward()
    assert module.weights_dev.grad.is_sparse
    assert_close(module.weights_dev.grad.to_dense(), rows.grad)
    assert torch.equal(module.weights_dev, before)
    for method in (module.get_optimizer_state, lambda: module.set_learning_rate(1)):
        with pytest.raises(NotImplementedError, match="NONE"):
            method()


def test_a_sparse_gradient_on_the_host_under_compile():
    modules = [split(optimizer="NONE") for _ in range(2)]
    modules[0].compile(backend="aot_eager")
    train(modules, 1)
    assert_close(*(module.weights_host.grad.to_dense() for module in modules))


def test_own_optimizer(device):
    module = split(device=device, optimizer=Fading(), eps=2.0)
    follower = Follower(module, functools.partial(fading, lr=0.1, eps=2.0))
    follower.train(4)
    module.set_learning_rate(0.7)
    module.update_hyper_parameters({"pull": 0.2})
    follower.rule = functools.partial(fading, lr=0.7, eps=2.0, pull=0.2)
    follower.train(2)
    assert list(module.get_optimizer_state()[0]) == ["trail", "uses", "iter"]
    assert [state.shape for state in module.split_optimizer_states()[1]] == [(7, 8), (7,)]

    resumed = split(device=device, optimizer=Fading(pull=0.2, eps=2.0), learning_rate=0.7)
    resumed.load_state_dict(module.state_dict())
    train([module, resumed], 2)
    assert_same_state(module, resumed)


def test_own_optimizer_keeps_its_numbers():
    specs = [(3, 8, OURS.EmbeddingLocation.HOST, OURS.ComputeDevice.CPU)]
    module = OURS.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=Fading(lr=0.25))
    assert module.get_learning_rate() == 0.25
    with pytest.raises(fj.InputError, match="Fading has no number named beta1"):
        split(optimizer=Fading(), beta1=0.9)
    with pytest.raises(NotImplementedError, match="'beta1' cannot be set"):
        module.update_hyper_parameters({"lr": 1.0, "beta1": 0.5})
    assert module.get_learning_rate() == 0.25
