"""The split module beside the wheel's, wherever the wheel's CPU is right."""

import dataclasses
import inspect
import itertools

import pytest
import torch

from fbgemm_jit.compat.training import monitoring, split_state, variable_batches
from tests.compat.training.modules import (
    OURS,
    assert_close,
    assert_same_state,
    batch_for,
    feed,
    split,
    train,
    twins,
    wheel,
)
from tests.compat.training.test_split import compile_whole
from tests.compat.twins import wheel_lacks

ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay": 0.2, "eps": 0.01}


def counter(**config):
    return ROWWISE | {"weight_decay_mode": "COUNTER", "counter_based_regularization": config}


def cowclip(**config):
    config |= {"weight_norm_coefficient": 0.1, "lower_bound": 0.3, "counter_halflife": 3}
    return ROWWISE | {"weight_decay_mode": "COWCLIP", "cowclip_regularization": config}


CASES = {
    "sgd": {"weight_decay": 0.5},
    "clipped": {"gradient_clipping": True, "max_gradient": 0.3},
    "not clipped": {"max_gradient": 0.3},
    "mean": {"pooling_mode": "MEAN"},
    "no pooling": {"pooling_mode": "NONE"},
    "adagrad": {"optimizer": "EXACT_ADAGRAD", "eps": 0.1},
    "rowwise": ROWWISE,
    "l2": ROWWISE | {"weight_decay_mode": "L2"},
    "decoupled": ROWWISE | {"weight_decay_mode": "DECOUPLE"},
    "counter": counter(),
    "counter l2": counter(counter_weight_decay_mode="L2", counter_halflife=2, adjustment_iter=2),
    "counter adagradw": counter(
        counter_weight_decay_mode="ADAGRADW",
        counter_halflife=2,
        learning_rate_mode="COUNTER_SGD",
        adjustment_ub=0.7,
        tail_id_threshold={"val": 1.5, "is_ratio": True},
    ),
    "cowclip": cowclip(),
    "cowclip l2": cowclip(counter_weight_decay_mode="L2"),
    "ema": ROWWISE
    | {
        "optimizer": "EMAINPLACE_ROWWISE_ADAGRAD",
        "emainplace_mode": {"step_ema": 2, "step_start": 3, "step_ema_coef": 0.3},
    },
    "cache statistics": {"gather_uvm_cache_stats": True},
    "rmsprop": ROWWISE
    | {"optimizer": "ROWWISE_RMSPROP_AR", "ar_alpha": 2.0, "ema_beta": 0.8, "min_shrinkage": 0.5},
    "for MTIA": ROWWISE | {"place": "mtia"},
    "unused numbers": {"eps": None, "beta1": None},
}


def describe(module):
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    saved = module.state_dict()
    return {name: (type(t), t.dtype, t.shape, name in saved) for name, t in tensors}


@pytest.mark.parametrize("case", CASES)
def test_training_and_checkpoints(case):
    if wheel_lacks(CASES[case].get("optimizer")):
        pytest.skip("needs FBGEMM 1.9")
    ours, theirs = twins(**CASES[case])
    assert describe(ours) == describe(theirs)
    arguments = ours.optimizer_args._asdict().items()
    assert {k: v for k, v in arguments if not wheel_lacks(k)} == theirs.optimizer_args._asdict()
    train([ours, theirs], 3)
    assert_same_state(ours, theirs)
    for method in ("get_optimizer_state", "split_optimizer_states", "get_all_states"):
        assert_close(getattr(ours, method)(), getattr(theirs, method)())

    ours_next, theirs_next = twins(**CASES[case])
    ours_next.load_state_dict(theirs.state_dict())
    theirs_next.load_state_dict(ours.state_dict())
    train([ours_next, theirs_next], 3)
    assert_same_state(ours_next, theirs_next)


def test_half_rows():
    options = {"weights_precision": "FP16", "output_dtype": "FP16", "stochastic_rounding": False}
    ours, theirs = twins(**options)
    assert describe(ours) == describe(theirs)
    batch = batch_for(ours)
    outputs = [feed(module, batch) for module in (ours, theirs)]
    assert_close(*outputs, atol=4e-3)
    torch.autograd.backward(outputs, [torch.ones_like(outputs[0])] * 2)
    assert_close(ours.weights_host, theirs.weights_host, atol=4e-3)


def test_int8_rows():
    ours, theirs = twins(weights_precision="INT8")
    assert describe(ours) == describe(theirs)
    ours.init_embedding_weights_uniform(1, 2)
    theirs.load_state_dict(ours.state_dict())
    batch = batch_for(ours)
    assert_close(feed(ours, batch), feed(theirs, batch))
    assert feed(ours, batch).max() > 1


def test_members_and_signatures():
    ours, theirs = twins(table_names=["b", "a"], **ROWWISE)
    train([ours, theirs], 2)

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, str(p.default)) for p in found if not wheel_lacks(p.name)]

    for name in ("__init__", *(n for n in dir(theirs) if n[0] != "_" and n != "uuid")):
        mine, expected = getattr(ours, name), getattr(theirs, name)
        if inspect.isroutine(expected):
            added = [("update", "backward")] if name == "__init__" else []
            assert parameters(mine) == parameters(expected) + added, name
        elif isinstance(expected, int | float | str | list | tuple | None):
            assert (mine[: len(expected)] if name == "optimizer_args" else mine) == expected, name
        elif isinstance(expected, torch.Tensor):
            assert_close(mine, expected)


def test_construction_leaves_the_generator_alone():
    rows = []
    for library in (OURS, wheel()):
        torch.manual_seed(3)
        module = split(library)
        module.init_embedding_weights_uniform(-1, 1)
        rows.append(module.weights_host)
    assert torch.equal(*rows)


@pytest.mark.parametrize("case", ["counter l2", "l2"])
def test_each_forward_counts_and_keeps_its_numbers(case):
    modules = twins(**CASES[case])
    first, second = (batch_for(modules[0]) for _ in range(2))
    for module in modules:
        module.set_optimizer_step(1)
        with torch.no_grad():
            feed(module, first)
        early = feed(module, first)
        module.set_learning_rate(0.5)
        module.update_hyper_parameters({"eps": 0.3, "weight_decay": 0.05})
        late = feed(module.eval(), second)
        module.learning_rate_tensor.fill_(0.02)
        early.sum().backward()
        late.sum().backward()
    train(modules, 1)
    assert_same_state(*modules)
    assert modules[0].iter == 5


@pytest.mark.parametrize("mode", ["WARNING", "IGNORE", "V2_WARNING"])
@pytest.mark.parametrize("last_offsets", [[3, 4], [9, 2]])
def test_repairs(mode, last_offsets, device):
    modules = split(device=device, bounds_check_mode=mode), split(wheel(), bounds_check_mode=mode)
    if device.type == "cuda" and last_offsets != [3, 4]:
        pytest.skip("a GPU's count of bad offsets is not fixed")
    found = []
    for module in modules:
        place = module.current_device
        ids = torch.tensor([3, 12, -2, 6], device=place)
        offsets = torch.tensor([0, 1, 2, *last_offsets], device=place)
        output = module(ids, offsets)
        output.sum().backward()
        count = module.bounds_check_warning.clone()
        module(ids, offsets)
        found.append((output, ids, offsets, count, dict(module.state_dict())))
    assert_close(*found)


@pytest.mark.parametrize("mode", ["WARNING", "FATAL", "NONE"])
def test_a_first_offset_above_0(mode, caplog):
    found = []
    for module in twins(bounds_check_mode=mode):
        factors = torch.linspace(1, 2, 7).requires_grad_()
        output = module(torch.tensor([5, 6, 3, 1, 2, 2, 4]), torch.tensor([2, 3, 3, 5, 7]), factors)
        output.square().sum().backward()
        found.append((output, factors.grad, dict(module.state_dict())))
    assert_close(*found)
    assert "repaired" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_ids_are_cast_to_the_index_type_and_weights_may_be_a_column(dtype):
    found = []
    for module in twins(embedding_table_index_type=torch.int32):
        ids = torch.tensor([5, 99, 3, 1], dtype=dtype)
        found.append((module(ids, torch.arange(5), torch.linspace(1, 2, 4)[:, None]), ids))
    assert_close(*found)


def test_rows_train_while_only_the_placeholder_is_frozen():
    modules = twins()
    for module in modules:
        module.placeholder_autograd_tensor.requires_grad_(False)
    train(modules, 2)
    assert_same_state(*modules)


@pytest.mark.parametrize("wanted", [None, [1, 0, 0, 1]])
@pytest.mark.parametrize("sizes", [None, [[2], [0], [3], [1]], [[2, 1], [0, 3], [1, 1], [4, 0]]])
def test_weights_and_variable_batches(sizes, wanted, device):
    modules = split(device=device), split(wheel())
    batch = batch_for(modules[0], 3 if sizes is None else list(map(sum, sizes)), weighted=True)
    batch.ids[0][:1] = 99
    found = []
    for module in modules:
        factors = batch.per_sample_weights.double().requires_grad_()
        output = feed(
            module,
            dataclasses.replace(batch, per_sample_weights=factors),
            feature_requires_grad=wanted and torch.tensor(wanted, dtype=torch.int32),
            batch_size_per_feature_per_rank=sizes,
        )
        output.square().sum().backward()
        found.append((output, factors.grad, module.split_embedding_weights()))
    assert_close(*found)


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_the_gradient_of_weights_takes_the_rows_as_they_are_then(compiler, device):
    modules, found = (split(device=device, **ROWWISE), split(wheel(), **ROWWISE)), []
    batches = [batch_for(modules[0], weighted=True) for _ in range(3)]
    for module in (compile_whole(modules[0], compiler) if compiler else modules[0], modules[1]):
        factors = [batch.per_sample_weights.clone().requires_grad_() for batch in batches]
        first, second, third = (
            feed(module, dataclasses.replace(batch, per_sample_weights=weights))
            for batch, weights in zip(batches, factors, strict=True)
        )
        first.square().sum().backward()
        (second * third).sum().backward()
        found.append(([each.grad for each in factors], module.split_embedding_weights()))
    assert_close(*found)


def test_streaming_goes_nowhere_as_in_the_wheel():
    modules = twins(enable_raw_embedding_streaming=True)
    train(modules, 2)
    assert_same_state(*modules)
    assert modules[0].res_params.res_store_shards == modules[1].res_params.res_store_shards


def test_weights_do_not_count_without_pooling():
    modules = twins(pooling_mode="NONE")
    train(modules, 1, weighted=True)
    assert_same_state(*modules)


@pytest.mark.parametrize(
    ("pooling", "features", "first_only"),
    [("SUM", 1, False), ("NONE", 2, False), ("NONE", 2, True)],
)
def test_writeback(pooling, features, first_only):
    config = {"use_writeback_bwd_prehook": True, "writeback_first_feature_only": first_only}
    modules = twins(
        shapes=[(4, 8)] * features,
        features=None,
        pooling_mode=pooling,
        extra_optimizer_config=config,
    )
    ids, grad = torch.randint(4, (12,)), torch.randn(12, 8)
    for module in modules:
        module(ids, torch.arange(13)).backward(grad)
    assert_same_state(*modules)
    assert_close(*(module.writeback_hook(module, (grad,)) for module in modules))


def test_reports():
    def record(library, names):
        events = []

        class Recorder:
            def create_reporter(self):
                return self

            def create_tbe_input_multiplexer(self, tbe_info):
                fields = vars(tbe_info).items()
                events.append({name: list(value) for name, value in fields if name != "tbe_uuid"})
                return self

            def should_report(self, step):
                return step % 2 == 0

            should_run = should_report

            def run(self, tbe_input_info):
                assert isinstance(tbe_input_info, names.TBEInputInfo)
                events.append(tbe_input_info.indices.tolist())

            def report_data_amount(self, tbe_id, **event):
                events.append(event)

        hooks = {"stats_reporter_config": Recorder(), "tbe_input_multiplexer_config": Recorder()}
        torch.manual_seed(0)
        train([split(library, table_names=["a", "b"], **hooks, **ROWWISE)], 24)
        return sorted(map(str, events))

    assert record(OURS, monitoring) == record(wheel(), wheel())


@pytest.mark.parametrize(("rowwise", "cacheable"), list(itertools.product([False, True], repeat=2)))
def test_construct_split_state(rowwise, cacheable):
    found = []
    for names, library in ((split_state, OURS), (wheel(), wheel())):
        specs = [(3 + i, 4 * (i + 1), library.EmbeddingLocation(i % 5), 1) for i in range(8)]
        found.append(
            names.construct_split_state(specs, rowwise, cacheable, library.SparseType.INT8)
        )
    assert tuple(found[0]) == tuple(found[1])


@pytest.mark.parametrize("sizes", [None, [[2, 1, 0], [0, 3, 5]]])
def test_generate_vbe_metadata(sizes):
    arguments = torch.arange(12), sizes, 0, torch.tensor([4, 8]), torch.device("cpu")
    found = [names.generate_vbe_metadata(*arguments) for names in (variable_batches, wheel())]
    assert_close(*(metadata._asdict() for metadata in found))


def test_prepare_inputs():
    found = []
    for module in twins(embedding_table_index_type=torch.int32):
        batch = (
            torch.tensor([1, 50, 2]),
            torch.arange(4),
            torch.ones(3).half(),
            [[1], [2], [0], [0]],
        )
        found.append(module.prepare_inputs(*batch))
    assert_close(*found)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "SGD"},
        {"optimizer": "SHAMPOO"},
        {"features": [0, 0]},
        {"output_dtype": "INT8"},
        {"shapes": [(3, 4), (3, 8)], "pooling_mode": "NONE"},
        {"weight_decay_mode": "COUNTER"},
        {"cowclip_regularization": {}},
        {"weight_decay_mode": "DECOUPLE_GLOBAL", "global_weight_decay": {}},
        {"extra_optimizer_config": {"use_rowwise_bias_correction": True}},
        {"extra_optimizer_config": {"use_writeback_bwd_prehook": True}, **ROWWISE},
        {"optimizer_state_dtypes": {}},
        {"preallocated_host_buffers": {"momentum1": torch.zeros(19)}},
        {"preallocated_host_buffers": {"weights": torch.zeros(3)}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_both_refuse(options):
    for library in (OURS, wheel()):
        with pytest.raises(AssertionError):
            split(library, **options)
