"""Builds many kernels side by side, and opens none."""

import concurrent.futures
import contextlib
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fbgemm_jit.aot.companions import with_companions
from fbgemm_jit.embedding.table import integer_or_none
from fbgemm_jit.errors import BuildError, InputError
from fbgemm_jit.jit import diagnosis, needs
from fbgemm_jit.jit.loader import Job
from fbgemm_jit.jit.side_builds import usable_cores
from fbgemm_jit.jit.target import Target, host_target, named_target
from fbgemm_jit.runtime.backends import CUDA


def prebuild(
    model: nn.Module, targets: str | Sequence[str] | None = None, jobs: int | None = None
) -> list[str]:
    """Fills the kernel cache, for a machine that will have no compiler. Gives the kernels' labels.

    It builds what the model's tables need for either width of ids, with and without per-sample
    weights, and also every kernel that this process has used. So if the model calls operators or
    hides its tables, as TorchRec's and scripted or exported ones do, run a step first.

    Args:
        model: any module, on any device, the meta device included.
        targets: such as "avx2" or "sm_90". By default this CPU's, and those of the model's GPUs.
        jobs: how many builds run at once. By default, one for each core that this process may use.
    """
    from fbgemm_jit.aot.models import needs_of  # which imports all of the drop-in

    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    chosen = choose_targets(model, targets)
    wanted = [*needs_of(model), *needs.met]
    if not wanted:
        raise InputError(
            f"this {type(model).__name__} shows no tables, and no kernel has been used; "
            "run a step of it first"
        )
    return build_all(wanted, chosen, jobs)


def choose_targets(model: Any, names: str | Sequence[str] | None) -> list[Target]:
    """Gives the named targets, or else this CPU's and those of the GPUs that hold the model."""
    if names is not None:
        return [*{named_target(str(name)): None for name in _as_list(names)}]
    tensors = *model.parameters(), *model.buffers()
    gpus: set[torch.device] = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [host_target(), *{CUDA.target(gpu) for gpu in gpus}]


def build_all(
    wanted: Iterable[needs.Need], targets: Sequence[Target], jobs: int | None
) -> list[str]:
    """Builds these kernels, and those that may come with them."""
    return build_each(with_companions(wanted), targets, jobs)


def build_each(
    wanted: Iterable[needs.Need], targets: Sequence[Target], jobs: int | None
) -> list[str]:
    """Builds all that it can, and then raises the first failure."""
    workers = usable_cores() if jobs is None else integer_or_none(jobs)
    if workers is None or workers < 1:
        raise InputError(f"jobs must be a positive integer, not {jobs!r}")
    pairs = {(need.variant_for(t.backend), t): None for need in wanted for t in targets}
    todo = [Job(*pair, announce=contextlib.nullcontext) for pair in pairs]
    failures = []
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        try:
            started = {pool.submit(_run, job): job for job in todo}
        except RuntimeError as error:
            raise BuildError(f"{error}: {diagnosis.PROCESS_REMEDY}") from None
        for done, future in enumerate(concurrent.futures.as_completed(started), 1):
            try:
                outcome = future.result()
            except BuildError as error:
                outcome = "failed"
                failures.append(error)
            line = f"fbgemm_jit: [{done}/{len(todo)}] {started[future].label} ... {outcome}"
            print(line, file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        raise BuildError(f"{len(failures)} of {len(todo)} builds failed. The first: {failures[0]}")
    return [job.label for job in todo]


def _run(job: Job) -> str:
    """Builds one kernel unless it is there, and gives the outcome in words."""
    start = time.monotonic()
    with job.explaining():
        job.provide(may_build=True)
    return f"{time.monotonic() - start:.1f} s" if job.has_built else "already built"


def _as_list(targets: object) -> list[object]:
    names = list(targets) if isinstance(targets, list | tuple | set) else [targets]
    if not names:
        raise InputError("targets is empty")
    return names
