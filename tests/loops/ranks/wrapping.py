"""The ways in which a model gets its DDP and its optimizer, or loses them."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from fbgemm_jit.errors import InputError
from tests.loops.ranks.support import (
    LR,
    RANKS,
    ROWS,
    Bags,
    accumulate,
    assert_ranks_agree,
    batches,
    compare,
    make_pair,
    scenario,
    sgd,
    steps,
    values,
    with_options,
    without_the_anchor,
)


@with_options(
    no_sync={"loop": accumulate},
    unused={
        "loop": lambda *args: steps(*args, uses=[0][: dist.get_rank()]),
        "find_unused_parameters": True,
    },
    reentrant_checkpoint={"model": {"reentrant": True, "modules": 2}},
)
def no_holder(**options):
    compare(optimizer=without_the_anchor, **options)


@scenario()
def holder_that_comes_late():
    def loop(ddp, _, data):
        with ddp.no_sync():
            ddp(data[0]).backward()
        optimizer = sgd(ddp)
        ddp(data[1]).backward()
        optimizer.step()

    compare(loop, optimizer=lambda ddp: None)


@scenario()
def no_holder_and_a_scaler_is_refused():
    ddp = DDP(make_pair()[0])
    with pytest.raises(InputError, match=r"model\.parameters\(\)"):
        torch.amp.GradScaler("cpu").scale(ddp(next(batches()))).backward()


@scenario(inside={"is_inside": True}, outside={"is_inside": False})
def compiled(is_inside):
    def wrap(model):
        if isinstance(model.tables[0], Bags):
            return DDP(model)
        if is_inside:
            return DDP(torch.compile(model, backend="aot_eager", fullgraph=True))
        return torch.compile(DDP(model), backend="aot_eager")

    torch.compiler.reset()
    compare(accumulate, wrap=wrap)


@scenario(plain={}, bucket_view={"parameters_as_bucket_view": True})
def zero_redundancy(**options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def optimizer(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=LR, **options)

    compare(accumulate, {"modules": 2}, optimizer=optimizer)


@scenario(
    deepcopy={"duplicate": copy.deepcopy},
    pickle={"duplicate": lambda ddp: pickle.loads(pickle.dumps(ddp))},
)
def copied(duplicate):
    pair = []
    for model in make_pair():
        first = DDP(model, find_unused_parameters=True)
        steps(first, sgd(first), batches())
        second = duplicate(first)
        steps(second, sgd(second), batches(), uses=[0][: dist.get_rank()])
        pair.append(second.module)
    assert_ranks_agree(pair[0])
    torch.testing.assert_close(*map(values, pair))


@scenario(first={"kept": [0]}, second={"kept": [1]}, both={"kept": [0, 1]})
def wrapped_twice(kept):
    def loop(model, optimizer, data):
        both = [DDP(model), DDP(model)]
        both = [both[position] for position in kept]
        gc.collect()
        for ddp in both * 2:
            steps(ddp, optimizer, data[:1])

    compare(loop, wrap=lambda model: model)


@scenario()
def unwrapped_again():
    def loop(model, optimizer, data):
        steps(DDP(model), optimizer, data)
        gc.collect()
        steps(model, optimizer, data[: dist.get_rank()])

    compare(loop, wrap=lambda model: model, optimizer=without_the_anchor, agree=False)


@scenario(plain={}, buffers_not_broadcast={"broadcast_buffers": False})
def update_changed_to_step(**options):
    def wrap(model):
        ddp = DDP(model, **options)
        model.tables[0].update = "step"
        return ddp

    compare(accumulate, {"update": "backward"}, wrap=wrap)


@scenario()
def update_changed_to_backward():
    model = make_pair(has_dense=False)[0]
    ddp = DDP(model)
    model.tables[0].update = "backward"
    alone = copy.deepcopy(model)
    for each in ddp, alone:
        steps(each, sgd(each), batches())
    torch.testing.assert_close(values(model), values(alone), rtol=0, atol=0)


@scenario()
def subgroups():
    own, _ = dist.new_subgroups(1)
    compare(process_group=own, agree=False)
    compare(process_group=dist.new_group([0, 1]))


@scenario()
def join():
    ddp = DDP(make_pair()[0])
    with pytest.raises(InputError, match="throw_on_early_termination"), ddp.join():
        steps(ddp, sgd(ddp), batches(2 + dist.get_rank()))

    def loop(ddp, optimizer, data):
        with pytest.raises(RuntimeError, match="exhausted"):  # noqa: SIM117
            with ddp.join(throw_on_early_termination=True):
                steps(ddp, optimizer, data[dist.get_rank() :])

    compare(loop)


@scenario()
def other_reducers_are_refused():
    model = make_pair()[0]
    with pytest.raises(InputError, match="delay_all_reduce_named_params"):
        DDP(
            model,
            delay_all_reduce_named_params=list(model.named_parameters())[:2],
            param_to_hook_all_reduce=model.dense.weight,
        )


@scenario()
def traffic():
    def elements(rows, size):
        """All that gloo is given in two steps, whether by Python or by DDP's C++."""
        ddp = DDP(make_pair(rows=rows)[0])
        with torch.profiler.profile(record_shapes=True) as profile:
            steps(ddp, sgd(ddp), batches(2, (size, size)))
        events = [each for each in profile.events() if each.name.startswith("gloo:")]
        return sum(torch.Size(shape).numel() for each in events for shape in each.input_shapes)

    small, large, busy = elements(ROWS, 4), elements((9000, 9000), 4), elements(ROWS, 40)
    assert small == large < 9000
    assert 5 * small < busy < 15 * small


@scenario()
def replicate():
    from torch.distributed._composable import replicate

    def loop(model, optimizer, data):
        for step, batch in enumerate(data * 2):
            model.set_requires_gradient_sync(step % 2 == 1)
            model(batch, [0][: dist.get_rank()]).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()

    def change_mode(model, optimizer, data):
        with torch.no_grad():
            model(data[0])
        model.tables[0].update = "step"
        steps(model, optimizer, data)

    compare(wrap=replicate)
    compare(change_mode, {"update": "backward"}, wrap=replicate)
    compare(loop, wrap=replicate, find_unused_parameters=True)


@scenario()
def manual_all_reduce_is_refused():
    model = make_pair()[0]
    sgd(model)
    model(next(batches())).backward()
    gradient = model.tables[0].anchor.grad
    for each in gradient, gradient.data, gradient / RANKS:
        with pytest.raises(InputError, match="DistributedDataParallel"):
            dist.all_reduce(each)
