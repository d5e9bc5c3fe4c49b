"""A fused module's `weight` behaves as torch's, in any loop."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fbgemm_jit as fj
from fbgemm_jit.aot.models import needs_of
from fbgemm_jit.embedding.launcher import Launcher
from fbgemm_jit.embedding.variants import TableNeed
from tests.embedding.support import assert_same_bits, raises
from tests.fused.support import (
    DIM,
    ROWS,
    Ranker,
    assert_trains_as_twin,
    assert_twins,
    batches,
    pair,
    train,
)
from tests.loops.support import ADAGRAD, LR, adagrad, assert_close

each_tie = pytest.mark.parametrize("tie", ["none", "product", "linear"])


def mask_a_row(model):
    model.item.weight.grad[3].zero_()
    model.tags.weight.grad[ROWS - 1] += 1


def replace_by_hand(model):
    model.item.weight.grad = model.item.weight.grad.sign() / 2
    model.tags.weight.grad = model.tags.weight.grad * 3


def lend_another_weight(model):
    own, model.item.weight = model.item.weight, nn.Parameter(torch.zeros(ROWS, DIM))
    model.item.weight = own
    for _ in range(2):
        model.item.weight, model.tags.weight = model.tags.weight, model.item.weight


BEFORE_A_STEP = {
    "nothing": lambda model: None,
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    "largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, float("inf")),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.05),
    "read": lambda model: [model.item.weight.grad.norm(dim=1), model.tags.weight.grad + 0],
    "read and clip": lambda model: [
        model.item.weight.grad.abs().sum(0),
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True),
    ],
    "mask": mask_a_row,
    "raise": lambda model: model.item.weight.grad.clamp_(min=0.01) is None,
    "copy": lambda model: torch.tensor(model.item.weight.grad.clone().tolist()),
    "keep": lambda model: model.tags.weight.grad.detach(),
    "differentiate": lambda model: torch.autograd.grad(
        (model.head.bias * model.item.weight.grad.T).sum(), model.head.bias
    ),
    "lend": lend_another_weight,
    "replace": replace_by_hand,
    "move": lambda model: model.to("cpu", torch.float32).cpu() and None,
}


@each_tie
@pytest.mark.parametrize("every", [1, 2])
def test_it_trains_as_its_twin(device, tie, every):
    assert_trains_as_twin(pair(tie, device), every=every, before_step=BEFORE_A_STEP["norm"])


@each_tie
@pytest.mark.parametrize("before_step", BEFORE_A_STEP.values(), ids=BEFORE_A_STEP)
def test_its_gradient_acts_as_the_matrix(tie, before_step):
    assert_trains_as_twin(pair(tie), every=2, before_step=before_step)


def test_reading_the_gradient_changes_nothing():
    models = [pair(rule=fj.optim.Adam(lr=LR))[0]] * 2
    models[1], steps = copy.deepcopy(models[0]), batches()
    for model, look in zip(models, (BEFORE_A_STEP["read"], BEFORE_A_STEP["nothing"]), strict=True):
        train(model, adagrad(model.parameters()), steps, before_step=look)
    assert_twins(*models)


@each_tie
def test_a_scaler_and_zeroed_gradients(tie):
    steps = batches()

    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for count, ids in enumerate(steps):
            scaler.scale(model(ids) * (float("inf") if count == 1 else 1)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=False)
        return scaler.get_scale()

    assert_trains_as_twin(pair(tie), loop)


@each_tie
def test_compiled(tie):
    steps = batches()

    def loop(model, optimizer):
        torch.compiler.reset()
        train(torch.compile(model, fullgraph=True, backend="aot_eager"), optimizer, steps, 2)

    assert_trains_as_twin(pair(tie), loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_and_for_chosen_inputs(reentrant):
    steps, start = batches(), torch.ones((), requires_grad=True)

    def loop(model, optimizer):
        for ids in steps:
            loss = torch.utils.checkpoint.checkpoint(
                lambda x, ids=ids: model(ids) * x, start, use_reentrant=reentrant
            )
            (loss + model(ids)).backward(inputs=None if reentrant else [model.item.weight])
            optimizer.step(), optimizer.zero_grad()

    assert_trains_as_twin(pair("product"), loop)


class Decaying(torch.optim.Optimizer):
    """As a user would write one."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter].setdefault("sum", torch.zeros_like(parameter))
                parameter.mul_(0.5).sub_(state.add_(parameter.grad))


class Prepared(Decaying):
    def __init__(self, parameters):
        super().__init__(parameters)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(sum=torch.zeros_like(parameter), count=0)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] += 1
        super().step()


@pytest.mark.parametrize(
    "holder", [torch.optim.AdamW, adagrad, Decaying, Prepared, torch.optim.SparseAdam]
)
@pytest.mark.parametrize("is_early", [False, True], ids=["built after", "built before"])
def test_the_holder_keeps_no_state_and_leaves_the_rows_to_the_rule(holder, is_early):
    twin, steps = Ranker("product"), batches()
    model = copy.deepcopy(twin)
    parameters = list(model.parameters())
    optimizer = holder(parameters) if is_early else None
    assert fj.fuse(model, ADAGRAD) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    optimizer = optimizer or holder(model.parameters())
    train(model, optimizer, steps), train(twin, adagrad(twin.parameters()), steps)
    assert_twins(model, twin)
    for weight in (model.item.weight, model.tags.weight):
        assert all(torch.as_tensor(each).numel() <= 1 for each in optimizer.state[weight].values())
    assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], parameters, strict=True))
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("holder", [torch.optim.AdamW, adagrad])
def test_it_resumes_through_distributed_checkpoints(tmp_path, holder):
    models, steps = [pair("linear")[0] for _ in range(2)], batches()
    optimizers = [holder(model.parameters()) for model in models]
    train(models[0], optimizers[0], steps[:2])
    saved, loaded = (
        dict(enumerate(get_state_dict(*e))) for e in zip(models, optimizers, strict=True)
    )
    dcp.save(saved, checkpoint_id=tmp_path), dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(models[1], optimizers[1], model_state_dict=loaded[0], optim_state_dict=loaded[1])
    for each in zip(models, optimizers, strict=True):
        train(*each, steps[2:])
    assert_same_bits(*(model.state_dict() for model in models))


def test_it_resumes_through_accelerates_loader(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, steps = pair()[0], batches()
    train(model, torch.optim.SGD(model.parameters()), steps[:2])
    torch.save(model.state_dict(), tmp_path / "saved")
    with accelerate.init_empty_weights():
        loaded = fj.fuse(Ranker(), fj.optim.Adagrad())
    accelerate.load_checkpoint_and_dispatch(loaded, str(tmp_path / "saved"), {"": "cpu"})
    for each in (model, loaded):
        train(each, torch.optim.SGD(each.parameters()), steps[2:])
    assert_same_bits(loaded.state_dict(), model.state_dict())


def test_a_table_that_no_optimizer_holds_or_that_is_frozen_stays():
    for freezes in (False, True):
        models = pair()
        for model in models:
            model.tags.weight.requires_grad = not freezes
        before = models[0].tags.weight.clone()
        holder = lambda ps, f=freezes: adagrad(p for i, p in enumerate(ps) if f or i != 1)  # noqa: E731
        assert_trains_as_twin(models, holder=holder)
        assert_same_bits(models[0].tags.weight, before)
        assert models[0].tags.tables.step == 0


def test_a_table_may_be_unfrozen():
    twin = Ranker("product").requires_grad_(False)
    models = fj.fuse(copy.deepcopy(twin), ADAGRAD), twin
    assert_trains_as_twin([model.requires_grad_() for model in models])


def assign(model):
    model.item.weight = nn.Parameter(torch.randn(ROWS, DIM))


def assign_data(model):
    model.item.weight.data = torch.randn(DIM, ROWS).T


def grow(model):
    model.tags.weight.data = torch.cat([model.tags.weight.data, torch.randn(5, DIM)])


def share(model):
    model.tags.weight = model.item.weight


def part_again(model):
    share(model), assign(model)


CHANGES = {
    "init": lambda model: [nn.init.xavier_uniform_(p) for p in model.parameters() if p.dim() > 1],
    "reset": lambda model: model.item.reset_parameters(),
    "assign": assign,
    "data": assign_data,
    "grow": grow,
    "share": share,
    "part again": part_again,
    "tie": lambda model: setattr(model.head, "weight", model.item.weight),
    "tie backwards": lambda model: setattr(model.item, "weight", model.head.weight),
    "mode": lambda model: setattr(model.tags, "mode", "mean"),
    "cast": lambda model: model.half().float(),
    "shared memory": lambda model: model.share_memory(),
    "load": lambda model: model.load_state_dict(Ranker().state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_after_fuse_reach_the_table(change):
    models = pair()
    for model in models:
        torch.manual_seed(5), change(model)
    assert_trains_as_twin(models)


def test_modules_that_share_a_weight_make_one_update():
    twin = Ranker("linear")
    share(twin)
    model = fj.fuse(copy.deepcopy(twin), ADAGRAD)
    assert_trains_as_twin((model, twin))
    assert model.item.tables is model.tags.tables and model.item.tables.step == 4
    assert sum(key.endswith("state_sum") for key in model.state_dict()) == 1


def test_it_copies_no_table_and_draws_no_number():
    model, state = Ranker(), torch.get_rng_state()
    address, state = model.item.weight.data_ptr(), torch.get_rng_state()
    fj.fuse(model, ADAGRAD)
    assert model.item.weight.data_ptr() == model.item.tables.table_weights(0).data_ptr() == address
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("how", ["to_empty", "assign", "in place"])
def test_from_the_meta_device(how):
    twin = Ranker()
    with torch.device("meta"):
        model = fj.fuse(Ranker(), ADAGRAD)
    assert model(batches(1, "meta")[0]).is_meta
    saved = copy.deepcopy(twin.state_dict())
    if how == "in place":  # as Accelerate does
        for key, value in saved.items():
            path, name = key.split(".")
            model.get_submodule(path)._parameters[name] = nn.Parameter(value)
    else:
        model = model.to_empty(device="cpu") if how == "to_empty" else model
        model.load_state_dict(saved, assign=how == "assign")
    assert_trains_as_twin((model, twin))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded_into_a_new_model(model):
    fresh = fj.fuse(Ranker("linear"), fj.optim.Adagrad())
    fresh.load_state_dict(saved_and_loaded(model.state_dict()))
    return fresh


@pytest.mark.parametrize(
    "resume",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda m: pickle.loads(pickle.dumps(m)),
        loaded_into_a_new_model,
    ],
)
def test_a_copy_resumes_with_the_states(resume):
    model, steps = pair("linear")[0], batches()
    train(model, torch.optim.SGD(model.parameters()), steps[:2])
    models = model, resume(model)
    for each in models:
        train(each, torch.optim.SGD(each.parameters()), steps[2:])
    assert_same_bits(*(each.state_dict() for each in models))
    assert models[1].head.weight is models[1].item.weight and models[1].item.tables.step == 4


def test_another_rules_checkpoint_is_refused():
    saved, model = pair(rule=fj.optim.SGD(lr=LR))[0].state_dict(), pair()[0]
    with raises("delete the keys that begin with 'item.tables.'"):
        model.load_state_dict(saved)
    model.load_state_dict({key: saved[key] for key in saved if ".tables." not in key})
    assert_same_bits(model.tags.weight, saved["tags.weight"])


def test_weights_on_loan_give_torchs_results():
    (model, twin), (ids,), other = pair("product"), batches(1), Ranker()
    gradient = torch.func.grad(lambda each, ps: torch.func.functional_call(each, ps, ids), 1)
    lent = {name: each.detach() for name, each in other.named_parameters()}
    assert_close(gradient(model, lent), gradient(twin, lent))
    lent = dict(other.named_parameters())
    assert_close(*(torch.func.functional_call(each, lent, ids) for each in (model, twin)))
    with torch.device("meta"):
        skeleton = fj.fuse(Ranker("product"), ADAGRAD)
    torch.func.functional_call(skeleton, lent, ids).backward()
    assert type(other.item.weight.grad) is torch.Tensor
    assert_close(*(torch.vmap(each.item)(ids) for each in (model, twin)))
    program = torch.export.export(model, (ids,), strict=False)
    assert "fbgemm_jit" not in program.graph_module.code
    assert_close(program.module()(ids), twin(ids))
    assert_close(torch.fx.symbolic_trace(model)(ids), twin(ids))
    assert_trains_as_twin((model, twin))


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


def test_a_subclass_and_hooks_keep_their_effect():
    twin = Ranker()
    twin.item = Scaled(ROWS, DIM)
    model = saved_and_loaded(fj.fuse(copy.deepcopy(twin), ADAGRAD))
    for each in (model, twin):
        each.tags.register_forward_hook(lambda *call: call[2] + 1)
    assert_trains_as_twin((model, twin))
    assert isinstance(model.item, Scaled) and "optimizer=Adagrad(lr=0.25" in repr(model)


def test_chosen_modules():
    model = nn.ModuleDict({"a": Ranker(), "b": Ranker()})
    fj.fuse(fj.fuse(model, fj.optim.SGD(), ["a", "b.tags"]), ADAGRAD)
    assert [repr(each).count("Adagrad") for each in model.values()] == [0, 1]
    assert "Adagrad" in repr(model.b.item)
    assert fj.fuse(bag := nn.EmbeddingBag(3, 2), ADAGRAD) is bag and bag.tables.step == 0


def test_what_is_refused_changes_nothing():
    model = Ranker()
    model.tags.double()
    decay = fj.optim.GlobalDecayRowwiseAdagrad(weight_decay=0.1)
    for words, arguments in {
        "module 'tags' must be float32": (model, ADAGRAD),
        "must be a fused one": (model, adagrad(model.parameters())),
        "not torch.optim.sgd.SGD": (model, torch.optim.SGD(model.parameters())),
        "not the class SGD itself": (model, fj.optim.SGD),
        "'head', which is no path to any of ['item', 'tags']": (model, ADAGRAD, ["head"]),
        "no global decay": (model, decay, "item"),
        "no nn.Embedding": (model.head, ADAGRAD),
        "must be an nn.Module": ([model], ADAGRAD),
        "parametrized": (nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)), ADAGRAD),
    }.items():
        with raises(words):
            fj.fuse(*arguments)
    assert type(model.item) is nn.Embedding
    share(model), fj.fuse(model, ADAGRAD, "item")
    with raises("'tags' shares its weight"):
        fj.fuse(model, fj.optim.SGD())
    with raises("not torch.float64"):
        model.double()
    assert model.item.weight.dtype is torch.float32


def test_what_would_miss_the_lookups_gradient_is_refused():
    model, (ids,) = pair("product")[0], batches(1)
    with raises("autograd.grad cannot give"):
        torch.autograd.grad(model(ids), [model.item.weight])
    with raises("create_graph=True"):
        model(ids).backward(create_graph=True)
    model.item.weight.register_hook(lambda grad: grad * 2)
    with raises("a hook on a fused embedding's weight"):
        model(ids).backward()


def test_a_graph_from_before_a_step_refuses_to_run():
    model, (ids,) = pair("product")[0], batches(1)
    loss = model(ids)
    loss.backward(retain_graph=True), adagrad([model.item.weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dropped_model_is_freed():
    model = pair("linear")[0]
    train(model, adagrad(model.parameters()), batches(3), every=2)
    parts = [weakref.ref(each) for each in (model.item.weight, model.item.tables.state_sum)]
    del model
    gc.collect()
    assert [part() for part in parts] == [None, None]


def test_prebuild_foresees_its_kernels():
    model = pair("linear")[0]
    share(model)
    foreseen = set(needs_of(model))
    train(model, adagrad(model.parameters()), batches(), 2, BEFORE_A_STEP["norm"])
    launchers = [
        each for each in model.item.tables._store.prepared.values() if type(each) is Launcher
    ]
    used = {
        TableNeed(each.plan, run._usage(*key[:4]))
        for each in launchers
        for run in each.passes
        for key in run.kernels
    }
    assert len(used) > 4 and used <= foreseen
