"""A first training step builds its kernels at the same time."""

import functools
import multiprocessing
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.jit import loader
from fbgemm_jit.jit.toolchain import BuildFailure
from tests.jit.workers import PATIENCE, attempt, is_running, wait_until

IDS, OFFSETS = torch.tensor([1, 7, 4]), torch.tensor([0, 2, 3])


@pytest.fixture(autouse=True)
def _side_builds_on(machine):
    del machine.environment["FBGEMM_JIT_SIDE_BUILDS"]


def new_tables(cores=2):
    os.sched_getaffinity = lambda _: set(range(cores))
    return fj.TableBatchedEmbedding([fj.Table(10, 8)], fj.optim.SGD(lr=1))


def step():
    tables = new_tables()
    expected = tables.table_weights(0).index_add(0, IDS, -torch.ones(3, 8))
    output = tables(IDS, OFFSETS)
    assert "fbgemm_jit build" not in [thread.name for thread in threading.enumerate()]
    output.sum().backward()
    assert torch.equal(tables.table_weights(0), expected)
    return "right"


def built(worker):
    return re.findall(r"fbgemm_jit: building (\w+).* \.\.\. \d", worker.stderr.read_text())


def start_with_two_compilers(machine, job, **options):
    worker = machine.start_stalled(job, **options)
    wait_until(lambda: len(machine.compiler.pids()) == 2)
    return worker


def step_and_fork(compiler):
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(attempt, lambda: new_tables()(IDS, OFFSETS).sum().backward())
        wait_until(lambda: len(compiler.pids()) == 2)
        child = multiprocessing.get_context("fork").Process(target=step)
        child.start()
        compiler.stall.unlink()
        child.join(PATIENCE / 2)
        child.kill()
        return parent.result(), child.exitcode


def test_both_compilers_run_at_once_and_serve_a_fork_and_another_process(machine):
    first = start_with_two_compilers(machine, functools.partial(step_and_fork, machine.compiler))
    second = machine.start(step)
    assert first.result() == (None, 0) and second.result() == "right"
    assert built(first) == ["lookup", "update"] and not built(second)
    assert len(machine.compiler.pids()) == 2
    warm = machine.start(step, FBGEMM_JIT_COMPILE=0)
    assert warm.result() == "right" and not warm.lines()


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        step()
    return "interrupted"


def test_an_interrupt_stops_both_compilers(machine):
    worker = start_with_two_compilers(machine, interrupted)
    os.kill(worker.process.pid, signal.SIGINT)
    assert worker.result() == "interrupted"
    assert not any(map(is_running, machine.compiler.pids()))
    assert not [*machine.folder.glob("**/*build-*"), *machine.cache.glob("*/*.lock")]


def test_a_failing_compiler_gives_the_lookups_error_and_none_runs_where_that_is_off(machine):
    error = machine.start(step, FBGEMM_JIT_COMPILE=0).result()
    assert "cannot build lookup" in str(error) and not machine.compiler.pids()
    machine.compiler.fail.write_text("error: out of order")
    worker = machine.start(step)
    assert re.match("(?s)cannot build lookup.*out of order", str(worker.result()))
    assert len(worker.lines()) == 1


def failing_once(kernel, cause):
    build, failures = loader.build, [BuildFailure(cause, "")]

    def fail_or_build(source, *rest):
        if source.variables["kernel"] == kernel and failures:
            raise failures.pop()
        build(source, *rest)

    loader.build = fail_or_build
    return step()


@pytest.mark.parametrize(("kernel", "cause"), [("update", "a fault"), ("lookup", "cannot fork")])
def test_a_failure_that_side_builds_could_cause_is_tried_again(machine, kernel, cause):
    worker = machine.start(functools.partial(failing_once, kernel, cause))
    assert worker.result() == "right"
    assert built(worker) == ["lookup", "update"]


def kernels_begun(case):
    """Gives the kinds of kernel whose builds begin in a forward pass. None is compiled."""
    begun = []

    def note(source, *_):
        begun.append(source.variables["kernel"])
        raise BuildFailure("noted", "")

    loader.build = note
    assert isinstance(attempt(CASES[case][0]), fj.BuildError)
    return sorted(begun)


def drop_in():
    from fbgemm_jit.compat.configs.enums import ComputeDevice, EmbeddingLocation
    from fbgemm_jit.compat.training.split import SplitTableBatchedEmbeddingBagsCodegen

    new_tables()
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(10, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)]
    )


def fused():
    new_tables()
    return fj.fuse(torch.nn.Sequential(torch.nn.Embedding(10, 8)), fj.optim.SGD())


def weighted(tables):
    return tables(IDS, OFFSETS, torch.ones(3, requires_grad=True))


BOTH = ["lookup", "update"]
CASES = {
    "drop-in": (lambda: drop_in()(IDS, OFFSETS), BOTH),
    "fused": (lambda: fused()(IDS), BOTH),
    "weighted": (lambda: weighted(new_tables()), ["lookup", "sample_gradient", "update"]),
    "frozen": (lambda: weighted(new_tables().requires_grad_(False)), ["lookup", "sample_gradient"]),
    "no_grad": (lambda: torch.no_grad()(new_tables())(IDS, OFFSETS), ["lookup"]),
    "eval": (lambda: new_tables().eval()(IDS, OFFSETS), ["lookup"]),
    "drop-in, eval": (lambda: drop_in().eval()(IDS, OFFSETS), ["lookup"]),
    "fused, eval": (lambda: fused().eval()(IDS), ["lookup"]),
    "one core": (lambda: new_tables(cores=1)(IDS, OFFSETS), ["lookup"]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_the_backward_pass_would_need_is_begun(machine, case):
    assert machine.start(functools.partial(kernels_begun, case)).result() == CASES[case][1]
