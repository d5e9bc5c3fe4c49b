"""MANAGED and MANAGED_CACHING give what DEVICE gives. With no GPU, the CPU plays the device."""

import copy
import itertools
import pickle
import random
import types

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.caches import CacheAlgorithm, CacheState
from fbgemm_jit.runtime import host_memory
from tests.compat.training.modules import OURS, batch_for, feed, translated, wheel
from tests.compat.training.test_split import ADAM, COMPILED, ROWWISE, compile_whole
from tests.compat.twins import sharing_tensors

SHAPES = [(90, 8), (7, 8), (20, 8), (60, 8)]
FEATURES = [0, 0, 1, 2, 3]
MIXED = "MANAGED_CACHING", "DEVICE", "MANAGED", "MANAGED_CACHING"
ENSEMBLE = {
    "optimizer": "ENSEMBLE_ROWWISE_ADAGRAD",
    "ensemble_mode": {"step_ema": 2, "step_swap": 3, "step_start": 1, "step_ema_coef": 0.5},
}
CASES = {
    "sgd": {"cache_algorithm": CacheAlgorithm.LFU},
    "adam": ADAM | {"prefetch_pipeline": True, "gather_uvm_cache_stats": True},
    "adam in host": ADAM | {"uvm_non_rowwise_momentum": True},
    "half": ROWWISE | {"weights_precision": "FP16", "cache_precision": OURS.SparseType.FP32},
    "ema": COMPILED["ema"],
    "ensemble": ENSEMBLE | {"enforce_hbm": True},
    "ensemble in host": ENSEMBLE | {"uvm_non_rowwise_momentum": True},
    "counter": COMPILED["counter"],
    "decay": ROWWISE
    | {"weight_decay_mode": "DECOUPLE_GLOBAL", "global_weight_decay": {}, "weight_decay": 0.1},
}


def specs_of(places, library=OURS, shapes=SHAPES):
    pairs = zip(shapes, places, strict=True)
    return [
        (*shape, library.EmbeddingLocation[p], library.ComputeDevice.CUDA) for shape, p in pairs
    ]


def placed(device, places=MIXED, shapes=SHAPES, **options):
    defaults = {"learning_rate": 0.1, "cache_sets": 1, "uvm_host_mapped": True}
    with torch.random.fork_rng():  # so that twins draw the same seed for their rounding
        module = OURS.SplitTableBatchedEmbeddingBagsCodegen(
            specs_of(places, shapes=shapes),
            FEATURES,
            device=device,
            **translated(OURS, defaults | options),
        )
    generator = torch.Generator().manual_seed(1)
    for rows in module.split_embedding_weights():
        rows.copy_(torch.randn(rows.shape, generator=generator))
    return module


def twins(device, places=MIXED, **options):
    plain = options | {"uvm_non_rowwise_momentum": False}
    return placed(device, places, **options), placed(device, ["DEVICE"] * 4, **plain)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same(first, second):
    assert_equal(first.split_embedding_weights(), second.split_embedding_weights())
    assert_equal(first.split_optimizer_states(), second.split_optimizer_states())


def train(modules, steps=3):
    for _ in range(steps):
        batch = batch_for(modules[0], 6)
        outputs = [feed(module, batch) for module in modules]
        for output in outputs:
            assert_equal(output, outputs[0])
            output.sin().sum().backward()


def prefetch(module, batch, **options):
    device = module.current_device
    module.prefetch(batch.indices.to(device), batch.offsets.to(device), **options)


@pytest.mark.parametrize("case", CASES)
def test_any_order_of_calls(case, device):
    modules = module, plain = twins(device, **CASES[case])
    chance, waiting, coming, saved = random.Random(case), [], [], None
    actions = ["forward", "backward"] * 4 + ["prefetch"] * 2
    actions += ["flush", "reset", "read", "write", "save", "load", "evaluate", "zero"]
    for action in chance.choices(actions, k=150):
        if action == "prefetch":
            coming.append(batch_for(module, 6))
            prefetch(module, coming[-1])
        elif action == "forward":
            batch = coming.pop() if coming and chance.random() < 0.7 else batch_for(module, 6)
            waiting.append([feed(each, batch) for each in modules])
            assert_equal(*waiting[-1])
        elif action == "backward" and waiting:
            for output in waiting.pop(chance.randrange(len(waiting))):
                output.sin().sum().backward()
        elif action in ("flush", "reset"):
            module.flush()
            if action == "reset":
                module.reset_cache_states()
        elif action == "read":
            assert_same(*modules)
        elif action == "write":
            for each in modules:
                each.split_embedding_weights()[0].data.mul_(0.5)
        elif action == "save":
            saved = [copy.deepcopy(each.state_dict()) for each in modules]
        elif action == "load" and saved:
            for each, state in zip(modules, saved, strict=True):
                each.load_state_dict(state)
        elif action == "evaluate":
            batch = batch_for(module, 6)
            with torch.no_grad():
                assert_equal(*(feed(each.eval(), batch) for each in modules))
            module.train(), plain.train()
        elif action == "zero":
            for each in modules:
                arguments = torch.arange(0, 60, 2), [0, 30], [4], [0]
                each.reset_embedding_weight_momentum(*map(torch.as_tensor, arguments))
    assert_same(*modules)


@pytest.mark.parametrize("places", [["MANAGED"] * 4, ["MANAGED_CACHING"] * 4, ["DEVICE"] * 4])
def test_tables_of_one_location(places, device):
    modules = twins(device, places, **CASES["adam in host"])
    train(modules)
    assert_same(*modules)
    assert not modules[0].momentum1_dev.numel()


@pytest.mark.parametrize("rows", [0, 5])
def test_cached_shards_with_no_rows(rows, device):
    modules = twins(device, shapes=[(0, 8), (7, 8), (20, 8), (rows, 8)], **ADAM)
    ids, offsets = torch.tensor([1, 2], device=device), torch.tensor([0, 0, 0, 1, 2, 2])
    for module in modules:
        module(ids, offsets.to(device)).sum().backward()
    assert_same(*modules)


def test_variable_batches_weights_and_repairs(device):
    modules = twins(device, record_cache_metrics=OURS.RecordCacheMetrics(True, True))
    sizes = [[1, 2], [0, 4], [2, 2], [1, 0], [3, 3]]
    batch, results = batch_for(modules[0], list(map(sum, sizes)), weighted=True), []
    batch.ids[4][0] = 60
    for module in modules:
        factors = batch.per_sample_weights.to(device).clone().requires_grad_()
        tensors = batch.indices.to(device), batch.offsets.to(device)
        output = module(*tensors, factors, batch_size_per_feature_per_rank=sizes)
        faults = module.bounds_check_warning.item()
        module.prefetch(*tensors, batch_size_per_feature_per_rank=sizes)
        output.sin().sum().backward()
        results.append((output, factors.grad, faults))
    assert_equal(*results)
    assert_same(*modules)


@pytest.mark.parametrize("in_host", [False, True])
def test_the_layout_is_the_wheels(in_host, device):
    library, module = wheel(), placed(device, uvm_non_rowwise_momentum=in_host, **ADAM)
    specs, moved = specs_of(MIXED, library), library.EmbeddingLocation.MANAGED if in_host else None
    for prefix, options in (("weights", {}), ("momentum2", {"placement": moved})):
        split = library.construct_split_state(specs, False, prefix == "weights", **options)
        dev, _, uvm, places, offsets = module.get_states(prefix)
        assert (len(dev), len(uvm)) == (split.dev_size, split.uvm_size)
        assert (places.tolist(), offsets.tolist()) == (split.placements, split.offsets)
    views = module.split_optimizer_states()
    assert views[3][1].data_ptr() == uvm[offsets[3] :].data_ptr()
    state = CacheState.construct([rows for rows, _ in SHAPES], [s[2] for s in specs], FEATURES)
    assert module.cache_hash_size_cumsum.tolist() == state.cache_hash_size_cumsum
    assert module.cache_index_table_map.tolist() == state.cache_index_table_map
    assert module.total_cache_hash_size == 150 and not module.use_homogeneous_placements


def test_the_keys_and_sizes_of_the_cache(device):
    options = {"cache_sets": 0, "cache_load_factor": 0.5, "weights_precision": "FP16"}
    module, plain = twins(
        device, shapes=[(rows, 12) for rows, _ in SHAPES], **options, **CASES["sgd"]
    )
    shapes = {key: tuple(value.shape) for key, value in module.state_dict().items()}
    assert {key: shapes[key] for key in shapes.keys() - plain.state_dict().keys()} == {
        "cache_hash_size_cumsum": (6,),
        "cache_index_table_map": (150,),
        "lxu_cache_state": (3, 32),
        "lxu_state": (151,),
        "cache_miss_counter": (2,),
        "lxu_cache_locking_counter": (0, 0),
    }
    assert shapes["lxu_cache_weights"] == (96, 12)


def test_kept_views_as_torchrec_uses_them(device):
    modules = module, plain = twins(device)
    views = [each.split_embedding_weights() for each in modules]
    train(modules)
    assert not torch.equal(views[0][0], views[1][0])
    module.flush()
    assert_equal(*views)
    assert (module.lxu_cache_state >= 0).all()
    for tables in views:
        tables[0].add_(1)
    train(modules)
    module.reset_cache_states()
    assert not torch.equal(module.split_embedding_weights()[0], plain.split_embedding_weights()[0])


def test_the_cache_may_be_freed_before_a_backward(device):
    modules = module, _ = twins(device)
    batch = batch_for(module, 6)
    outputs = [feed(each, batch) for each in modules]
    module.flush()
    storage = module.lxu_cache_weights.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    with pytest.raises(fj.InputError, match="cache"):
        feed(module, batch)
    storage.resize_(size)
    module.reset_cache_states()
    prefetch(module, batch)
    for output in outputs:
        output.sum().backward()
    assert_same(*modules)


def test_outside_changes_to_the_cache_and_the_dtype(device):
    modules = module, _ = twins(device, stochastic_rounding=False)
    train(modules)
    module.flush()
    module.lxu_cache_weights.zero_(), module.lxu_cache_state.fill_(-1)
    train(modules)
    for each in modules:
        each.weights_dev, each.weights_uvm = each.weights_dev.half(), each.weights_uvm.half()
    train(modules)
    assert_same(*modules)


def test_a_reset_keeps_what_was_written_through_a_view(device):
    modules = module, _ = twins(device)
    views = [view for each in modules for view in each.split_embedding_weights()]
    train(modules)
    for view in views:
        view.fill_(1)
    module.reset_cache_states()
    assert_same(*modules)


@pytest.mark.parametrize("change", ["purge", "populate", "zero"])
def test_a_batch_larger_than_a_cache_that_others_changed(change, device):
    modules = module, plain = twins(device)
    train(modules)
    module.flush()
    tags, slots = module.lxu_cache_state, module.lxu_cache_weights
    starts, total = module.cache_hash_size_cumsum, module.total_cache_hash_size
    if change == "purge":
        slots.zero_(), tags.fill_(-1)
    elif change == "populate":
        fj.ops.lru_cache_populate(
            *(module.weights_uvm, starts, total, module.cache_index_table_map),
            *(module.weights_offsets, module.D_offsets, torch.arange(100, 130, device=device)),
            *(tags, slots, 1000, module.lxu_state, False),
        )
    else:
        places = module.weights_placements
        sums = torch.zeros(90, device=device), torch.zeros(0, device=device)
        ids = [torch.as_tensor(x, device=device) for x in (range(90), [0, 90], [0], [0])]
        fj.ops.reset_weight_momentum(
            *(module.weights_dev, module.weights_uvm, slots, places, module.weights_offsets),
            *(*sums, places * 0, module.weights_offsets * 0, module.D_offsets),
            *(*ids, starts, tags, total),
        )
        plain.split_embedding_weights()[0].zero_()
    batch = batch_for(module, 100)
    assert_equal(*(feed(each, batch) for each in modules))
    assert_same(*modules)


def unflushed_checkpoint(module, dtype=torch.float32):
    """As FBGEMM leaves one, with a cache of another size."""
    saved = copy.deepcopy(module.state_dict())
    saved["lxu_cache_state"] = torch.full((2, 32), -1)
    saved["lxu_cache_state"][[0, 1], [3, 1]] = torch.tensor([89, 92])
    saved["lxu_cache_weights"] = torch.arange(64.0, dtype=dtype)[:, None].repeat(1, 8)
    saved["lxu_state"] = torch.ones(2, 32, dtype=torch.int64)
    return saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_checkpoint_with_unflushed_rows(dtype, device):
    modules = module, plain = twins(device)
    saved = unflushed_checkpoint(module, dtype)
    train([module])
    module.load_state_dict(saved)
    tables = plain.split_embedding_weights()
    tables[0][89], tables[3][2] = 3, 33
    train(modules)
    assert_same(*modules)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lxu_cache_state", torch.full((2, 32), 150)),
        ("lxu_cache_weights", torch.zeros(32, 8)),
        ("weights_placements", torch.tensor([2, 2, 1, 0, 2])),
    ],
)
def test_a_checkpoint_of_other_tables_changes_nothing(key, value, device):
    modules = twins(device)
    saved = unflushed_checkpoint(modules[0]) | {key: value}
    train(modules)
    with pytest.raises(fj.InputError, match=key):
        modules[0].load_state_dict(saved)
    assert_same(*modules)


def through_meta(module, assign):
    other = placed("meta", **ADAM)
    assert feed(other, batch_for(module)).shape == (3, 40)
    prefetch(other, batch_for(module)), other.flush(), other.reset_cache_states()
    if not assign:
        other.to_empty(device=module.current_device)
    other.load_state_dict(copy.deepcopy(module.state_dict()), assign=assign)
    return other


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "to_empty": lambda module: through_meta(module, False),
    "assign": lambda module: through_meta(module, True),
}


@pytest.mark.parametrize("way", COPIES)
def test_copies_train_on_alone(way, device):
    modules = twins(device, **ADAM)
    train(modules)
    other = COPIES[way](modules[0])
    train([other, *modules])
    assert (other.lxu_cache_state >= 0).any()
    assert_same(other, modules[1])
    assert device.type == "cpu" or host_memory.allocation_of(other.momentum1_uvm)


@pytest.mark.parametrize("case", ["adam", "sgd"])
def test_a_copy_that_keeps_the_tensors_shares_the_cache_too(case, device):
    modules = module, plain = twins(device, **CASES[case])
    train(modules)
    with sharing_tensors():
        other = copy.deepcopy(copy.deepcopy(module))
    assert other.weights_uvm.data_ptr() == module.weights_uvm.data_ptr()
    for each in (other, module, other):
        train([each, plain], 2)
    other.half()  # which parts the two
    train(modules)
    assert_same(module, plain)


def test_moving_and_casting(device):
    modules = module, _ = twins(device, **ROWWISE)
    train(modules)
    address = module.weights_uvm.data_ptr()
    assert module.to(device).weights_uvm.data_ptr() == address
    with pytest.raises(fj.InputError, match="float64"):
        module.double()
    for change in (lambda m: m.half(), lambda m: m.float().cpu(), copy.copy):
        changed = []
        for each in modules:
            with torch.random.fork_rng():  # since `half` draws the seed for rounding
                changed.append(change(each))
        train(changed)
    assert_same(*modules)
    with pytest.raises(fj.InputError, match="share_memory"):
        module.share_memory()


@pytest.mark.parametrize(("case", "compiler"), [("ema", "aot_eager"), ("adam in host", "inductor")])
def test_compiled_training(case, compiler, device):
    modules = module, _ = twins(device, **CASES[case])
    compile_whole(module, compiler)
    batch = batch_for(module, 6)
    for _ in range(4):
        outputs = [feed(each, batch) for each in modules]
        module.flush(), module.reset_cache_states(), prefetch(module, batch_for(module, 6))
        for output in outputs:
            output.sin().sum().backward()
    assert_same(*modules)


@pytest.mark.parametrize("compiles", [False, True])
def test_counters_and_reports(compiles, device):
    events = {}
    reporter = types.SimpleNamespace(
        should_report=lambda step: True,
        report_data_amount=lambda event_name, data_bytes, **_: events.update(
            {event_name: data_bytes}
        ),
    )
    module = placed(
        device,
        record_cache_metrics=OURS.RecordCacheMetrics(True, True),
        gather_uvm_cache_stats=True,
        stats_reporter_config=types.SimpleNamespace(create_reporter=lambda: reporter),
    )
    if compiles:
        torch._dynamo.reset()
        module.compile(backend="eager")

    def batch(*ids):
        offsets = torch.tensor([0, *map(len, ids)]).cumsum(0)
        return torch.tensor([i for each in ids for i in each], device=device), offsets.to(device)

    small = batch([1, 1, 2], [2, 3], [0], [0], [1])
    module.prefetch(*small)
    module(*small), module(*small)
    assert module.get_uvm_cache_stats().tolist() == [2, 16, 8, 4, 0, 0]
    assert module.get_table_wise_cache_miss().tolist() == [2, 2, 0, 0, 1]
    module(*batch([], [], [], [], [*range(40)] * 2))
    assert module.get_uvm_cache_stats(use_local_cache=True).tolist() == [1, 80, 40, 39, 8, 16]
    assert module.get_cache_miss_counter().tolist() == [2, 43]
    assert events["tbe.prefetch_input_count"] == 80
    if not compiles:
        assert events["tbe.prefetch.cache_stats_by_data_size.num_unique_misses"] == 39 * 32
        assert (events["tbe.total_uvm_usage"], events["tbe.hbm.cache_weights"]) == (170 * 32, 1024)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {False}), ({"uvm_host_mapped": False}, {True}), ({"enforce_hbm": True}, set())],
)
def test_the_kind_of_memory(options, expected, monkeypatch):
    kinds, zeros = [], host_memory.zeros

    def noted(shape, dtype, device, managed):
        kinds.append(managed)
        return zeros(shape, dtype, device)

    monkeypatch.setattr(host_memory, "zeros", noted)
    placed("cpu", **ADAM, **options)
    assert set(kinds) == expected and len(kinds) in (0, 3)


def test_prefetching_on_another_stream(device):
    if device.type != "cuda":
        pytest.skip("needs streams")
    modules = module, _ = twins(device, **CASES["adam"])
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    batches = [batch_for(module, 6) for _ in range(20)]
    for batch, following in itertools.pairwise(batches):
        outputs = [feed(each, batch) for each in modules]
        with torch.cuda.stream(side):
            prefetch(module, following, forward_stream=main)
        for output in outputs:
            output.sin().sum().backward()
    assert_same(*modules)


def test_what_is_refused():
    with pytest.raises(AssertionError, match="NONE cannot have MANAGED"):
        placed("cpu", optimizer="NONE")
    with pytest.raises(AssertionError, match="cache_load_factor"):
        placed("cpu", cache_load_factor=0)
    with pytest.raises(AssertionError, match="HOST with a CPU"):
        placed("cpu", ["MANAGED", "HOST", "DEVICE", "DEVICE"])
