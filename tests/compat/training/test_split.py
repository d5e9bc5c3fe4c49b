"""The split module as a torch module, and what the wheel cannot be asked about."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.caches import MultiPassPrefetchConfig
from fbgemm_jit.embedding import launch, operators
from fbgemm_jit.embedding.store import store
from tests.batches import random_batch
from tests.compat.training.modules import (
    OURS,
    assert_close,
    assert_same_state,
    batch_for,
    feed,
    split,
    train,
)

ADAM = {"optimizer": "ADAM", "eps": 0.01}
ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD"}
COMPILED = {
    "sgd": {},
    "adam": ADAM,
    "ema": {"optimizer": "EMAINPLACE_ROWWISE_ADAGRAD", "emainplace_mode": {"step_ema": 2}},
    "counter": ROWWISE
    | {
        "weight_decay_mode": "COUNTER",
        "counter_based_regularization": {
            "learning_rate_mode": "TAIL_ID_LR_INCREASE",
            "max_counter_update_freq": 2,
        },
    },
    "writeback": {"extra_optimizer_config": {"use_writeback_bwd_prehook": True}},
}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_train_on_alone(clone, device):
    module = split(device=device, **ADAM)
    train([module], 2)
    other = clone(module)
    train([module, other], 2)
    assert_same_state(module, other)


@pytest.mark.parametrize("assign", [False, True])
def test_from_the_meta_device(assign, device):
    source = split(device=device, **ADAM)
    module = split(device="meta", place=device.type, **ADAM)
    train([source], 2)
    assert feed(module, batch_for(source)).shape == (3, 32)
    if not assign:
        module.to_empty(device=device).rows_per_table.zero_()
    module.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    train([source, module], 2)
    assert_same_state(source, module)


@pytest.mark.parametrize("assign", [False, True])
def test_a_step_that_is_not_saved_starts_at_0_after_the_meta_device(assign, monkeypatch):
    source, module = split(**COMPILED["counter"]), split(device="meta", **COMPILED["counter"])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", lambda like, **to: torch.full_like(like, 77, **to))
        if not assign:
            module.to_empty(device="cpu")
    module.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    train([source, module], 2)
    assert_same_state(source, module)


def test_new_storage_asks_for_huge_pages(monkeypatch):
    source, advised = split(**ADAM), set()

    def note(tensor):
        if type(tensor) is torch.Tensor:
            advised.add(tensor.data_ptr())

    monkeypatch.setattr(store, "prefer_huge_pages", note)
    emptied, assigned = (split(device="meta", **ADAM) for _ in range(2))
    saved = copy.deepcopy(source.state_dict())

    def assign():
        assigned.load_state_dict(saved, assign=True)
        return assigned

    for make in (lambda: copy.deepcopy(source), lambda: emptied.to_empty(device="cpu"), assign):
        advised.clear()
        module = make()
        assert {module.weights_host.data_ptr(), module.momentum2_host.data_ptr()} <= advised


def test_casting_changes_only_the_rows():
    module = split(**ADAM).half()
    assert module.weights_precision is OURS.SparseType.FP16
    assert (module.weights_host.dtype, module.momentum1_host.dtype) == (torch.half, torch.float)
    with pytest.raises(fj.InputError, match="float64"):
        module.double()
    expected = split(**ADAM)
    expected.weights_host.data.copy_(module.weights_host)
    train([module.float(), expected], 2)


def test_replaced_rows_are_the_ones_trained():
    module, expected = split(place="cuda"), split()
    old, module.weights_dev = module.weights_dev, module.weights_dev.clone()
    old.untyped_storage().resize_(0)
    train([module, expected], 2)
    assert_close(module.weights_dev, expected.weights_host)


def test_assigned_settings_take_effect():
    module, expected = split(), split(pooling_mode="MEAN", gradient_clipping=True)
    module.pooling_mode = OURS.PoolingMode.MEAN
    module.optimizer_args = module.optimizer_args._replace(gradient_clipping=True)
    train([module, expected], 2)
    assert_same_state(module, expected)


def test_preallocated_buffers_are_used():
    given = {"weights": torch.zeros(19 * 8), "momentum1": torch.zeros(19)}
    module = split(preallocated_host_buffers=given, **ROWWISE)
    train([module], 1)
    assert given["momentum1"].any()
    assert torch.equal(given["weights"], module.weights_host)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_refused_batch_is_no_step(is_late, device, monkeypatch):
    options = COMPILED["ema"] | {"device": device}
    module, expected = split(**options), split(**options)
    train([module, expected], 2 if is_late else 1)
    batch = batch_for(module, weighted=True)
    with monkeypatch.context() as patch, pytest.raises(fj.InputError, match="weights"):
        if is_late:
            patch.setattr(operators, "lookup", mock.Mock(side_effect=fj.InputError("weights")))
        else:
            batch.per_sample_weights = torch.ones(1000)
        feed(module, batch)
    assert module._sweep.host_steps.item() == module.iter.item()
    train([module, expected], 3)
    assert_same_state(module, expected)


def test_the_step_can_be_set_at_any_time(device):
    late, early = split(device=device, **COMPILED["ema"]), split(device=device, **COMPILED["ema"])
    feed(late, batch_for(late))
    for module in (late, early):
        module.set_optimizer_step(4)
    train([late, early], 2)
    assert_same_state(late, early)


@pytest.mark.parametrize("rows", [(0, 7), (7, 0), (0, 0)])
def test_shards_with_no_rows(rows, device):
    module = split(shapes=[(count, 8) for count in rows], features=None, device=device, **ROWWISE)
    batch = random_batch([7, 7], 3)
    for feature in (f for f, count in enumerate(rows) if not count):
        batch.ids[feature], batch.lengths[feature] = batch.ids[feature][:0], 0 * batch.lengths[0]
    output = feed(module, batch)
    output.sum().backward()
    assert [bool(part.any()) for part in output.chunk(2, 1)] == list(map(bool, rows))
    assert [bool(s["sum"].any()) for s in module.get_optimizer_state()] == list(map(bool, rows))
    with pytest.raises(RuntimeError, match="rows"):
        module(torch.zeros(2, dtype=torch.int64, device=device), torch.arange(3, device=device))
        launch.synchronize(module._store, module.split_embedding_weights()[0])


@pytest.mark.parametrize("shapes", [[(8, 8), (0, 8)], [(1, 8), (0, 64)]])
def test_a_bad_id_reads_nothing_outside_for_a_shard_with_no_rows(shapes, device):
    """The stand-in's sanitizer sees such a read, of a row or of its last step."""
    decay = {"weight_decay": 0.1, "weight_decay_mode": "DECOUPLE_GLOBAL", "global_weight_decay": {}}
    module = split(OURS, shapes, None, device, bounds_check_mode="NONE", **ROWWISE, **decay)
    ids = torch.zeros(2, dtype=torch.int64, device=device)
    output = module(ids[:1], torch.tensor([0, 1, 1], device=device))
    assert torch.equal(output[0, :8], module.split_embedding_weights()[0][0])
    with pytest.raises(RuntimeError, match=r"indices\[1\] is 0"):
        module(ids, torch.arange(3, device=device))
        launch.synchronize(module._store, module.split_embedding_weights()[0])


def test_the_largest_counter_of_no_rows():
    module = split(shapes=[(0, 8)], features=None, **COMPILED["counter"])
    for _ in range(2):
        module(torch.zeros(0, dtype=torch.int64), torch.zeros(2, dtype=torch.int64))
    assert module.max_counter == 1


@pytest.mark.parametrize(
    "options",
    [{"pooling_mode": "NONE"}, COMPILED["ema"], COMPILED["writeback"]],
    ids=["sequence", "ema", "writeback"],
)
def test_ids_before_the_first_bag_play_no_part(options):
    module, expected = split(**options), split(**options)
    ids, offsets = torch.tensor([3, 99, 3, 1, 2, 4]), torch.arange(2, 7)
    output, wanted = module(ids, offsets), expected(ids[2:], offsets - 2)
    assert torch.equal(output, torch.cat([0 * wanted[: len(output) - len(wanted)], wanted]))
    (output.square().sum() + wanted.square().sum()).backward()
    assert_same_state(module, expected)


def test_an_own_rule_does_not_scale_lookups_in_evaluation():
    module = split(optimizer=fj.optim.GlobalDecayRowwiseAdagrad(weight_decay=2.0))
    ids, offsets = torch.arange(4), torch.arange(5)
    module(ids, offsets).sum().backward()
    module.set_optimizer_step(9)
    with torch.no_grad():
        scaled, stored = module(ids, offsets), module.eval()(ids, offsets)
    assert not torch.equal(scaled, stored)
    assert torch.equal(module(ids, offsets), stored)


@pytest.mark.parametrize(("mode", "bad"), [("FATAL", 12), ("NONE", 12), ("WARNING", -1)])
def test_a_refused_batch_changes_nothing(mode, bad):
    module = split(bounds_check_mode=mode, **ADAM)
    with pytest.raises(RuntimeError, match=rf"indices\[1\] is {bad}"):
        module(torch.tensor([1, bad, 2, 3]), torch.arange(5))
    assert_same_state(module, split(**ADAM))


def test_the_environment_sets_the_bounds_mode(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "6")
    assert split().bounds_check_mode_int == OURS.BoundsCheckMode.FATAL


def test_two_modules_fill_one_output(device):
    sizes = [[2, 1], [0, 3], [1, 1], [4, 0]]
    modules, expected = ([split(device=device), split(device=device)] for _ in range(2))
    batch = batch_for(modules[0], list(map(sum, sizes)))
    lengths = 8 * torch.tensor(sizes).t()[:, None].expand(2, 2, 4)  # rank, module, feature
    starts = (lengths.flatten().cumsum(0).view(2, 2, 4) - lengths).to(device)
    output = torch.full((int(lengths.sum()),), torch.nan, device=device)
    for i, module in enumerate(modules):
        places = {"vbe_output": output, "vbe_output_offsets": starts[:, i].contiguous()}
        output = feed(module, batch, batch_size_per_feature_per_rank=sizes, **places)
    parts = [
        feed(m, batch, batch_size_per_feature_per_rank=sizes).split([56, 40]) for m in expected
    ]
    joined = torch.cat([part[rank] for rank in range(2) for part in parts])
    assert torch.equal(output, joined)
    torch.autograd.backward([output, joined], [torch.randn_like(output)] * 2)
    for pair in zip(modules, expected, strict=True):
        assert_same_state(*pair)


def test_writeback_of_several_pooled_features(device):
    module = split(shapes=[(3, 8)] * 2, features=None, device=device, **COMPILED["writeback"])
    rows = torch.stack(module.split_embedding_weights())
    grad = torch.randn(3, 16, device=device)
    ids, offsets = torch.tensor([1, 1, 1, 2, 1]), torch.tensor([0, 0, 1, 2, 3, 4, 5])
    module(ids.to(device), offsets.to(device)).backward(grad)
    rows[0, 1] -= 0.1 * grad[1, :8]
    rows[1, 1:] -= 0.1 * grad[:2, 8:]
    assert_close(torch.stack(module.split_embedding_weights()), rows)


def test_resetting_rows(device):
    module = split(device=device, **ROWWISE)
    train([module], 3, bags=20)
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([5, 1, 4], [0, 1, 3], [2], [1])))
    sums = torch.cat([states[0] for states in module.split_optimizer_states()])
    for values in (sums, torch.cat(module.split_embedding_weights()).abs().sum(1)):
        assert (values == 0).nonzero().flatten().tolist() == [13, 16]


def test_an_empty_cache():
    module = split(gather_uvm_cache_stats=True, prefetch_pipeline=True)
    ids, offsets = torch.tensor([1, 99, 2, 3]), torch.arange(5)
    module.prefetch(ids, offsets)
    assert (ids[1], module.timesteps_prefetched) == (0, [2])
    module(ids, offsets)
    assert (module.timestep, module.timesteps_prefetched) == (2, [])
    assert module.get_uvm_cache_stats().tolist() == [0] * 6
    passes = module.get_prefetch_passes(MultiPassPrefetchConfig(2, 3), ids, ids)
    assert [(len(part), start) for part, _, start in passes] == [(3, 0), (1, 3)]


def test_what_is_not_supported():
    specs = [(3, 8, OURS.EmbeddingLocation.MTIA, OURS.ComputeDevice.MTIA)]
    with pytest.raises(NotImplementedError, match="MTIA"):
        OURS.SplitTableBatchedEmbeddingBagsCodegen(specs)
    with pytest.raises(AssertionError, match="MANAGED only with CUDA"):
        split(uvm_non_rowwise_momentum=True, **ADAM)


def compile_whole(module, backend):
    torch._dynamo.reset()
    module.compile(fullgraph=True, backend=backend)
    return module


@pytest.mark.parametrize(
    ("case", "compiler"), [*((case, "aot_eager") for case in COMPILED), ("counter", "inductor")]
)
def test_compiled_training(case, compiler, device):
    modules = [split(device=device, **COMPILED[case]) for _ in range(2)]
    compile_whole(modules[0], compiler)
    batch = batch_for(modules[0])
    batch.ids[0][0] = 99
    for step in range(4):
        for module in modules:
            output = feed(module, batch)
            module.set_learning_rate(0.2 + step / 10)
            output.square().sum().backward()
    assert_same_state(*modules)
    assert modules[0].bounds_check_warning == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_two_lookups_of_one_batch_before_a_backward(compiles, device):
    module, expected = split(device=device, **ADAM), split(**ADAM)
    batch = batch_for(module)
    for each in (compile_whole(module, "inductor") if compiles else module, expected):
        tensors = [tensor.to(each.current_device) for tensor in (batch.indices, batch.offsets)]
        (each(*tensors) + 2 * each(*tensors)).sum().backward()
    assert_same_state(module, expected)


def test_compiled_variable_batch(device):
    modules = compile_whole(split(device=device), "aot_eager"), split(device=device)
    for sizes in ([[2, 1], [0, 3], [1, 1], [4, 0]], [[3, 2], [2, 2], [1, 4], [2, 5]]):
        batch, grads = batch_for(modules[0], list(map(sum, sizes)), weighted=True), []
        options = {"batch_size_per_feature_per_rank": sizes}
        options["feature_requires_grad"] = torch.tensor([0, 1, 1, 0], device=device)
        for module in modules:
            batch.per_sample_weights = batch.per_sample_weights.detach().requires_grad_()
            output = feed(module, batch, **options)
            output.square().sum().backward()
            grads.append((output, batch.per_sample_weights.grad))
        assert_close(*grads)
    assert_same_state(*modules)
