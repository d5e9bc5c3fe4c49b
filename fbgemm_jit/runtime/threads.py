"""Lends torch's own threads to kernels, which link neither torch nor OpenMP."""

import ctypes
import functools
import os
import sys
import warnings

import torch

_OMP_PAUSE_SOFT = 1
_is_pool_ended = False
# Whether this is a forked child whose pool counts on threads that only its parent has.
_is_pool_broken = False


def thread_team() -> tuple[int, int, int]:
    """Gives the words of `TEAM`: how many threads a kernel may use, and how it starts them."""
    return (1 if _is_pool_broken else torch.get_num_threads(), *_entry_points())


@functools.cache
def _entry_points() -> tuple[int, int]:
    """Finds the addresses of `torch_parallel_for` and `GOMP_parallel`, or 0 for a missing one."""
    if sys.platform == "win32":  # where the loader is about to say that no kernel can be built
        return 0, 0
    # torch_parallel_for came with torch 2.10. Before it, torch's OpenMP runtime serves.
    stable, openmp = _address_of("torch_parallel_for"), _address_of("GOMP_parallel")
    if not stable and not openmp:
        warnings.warn(
            "fbgemm_jit runs on one thread with this torch; upgrade to torch 2.10 or later",
            stacklevel=1,
        )
    return stable, openmp


@functools.cache
def _address_of(name: str) -> int:
    """Finds a function in torch, or in a library that it depends on. Gives 0 if there is none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _end_pool() -> None:
    """Ends this thread's OpenMP workers, so that each process starts its own when it needs them.

    A forked child would otherwise wait for its parent's, in our kernels and in torch's operators.
    """
    global _is_pool_ended
    # Asked of a broken pool, it would itself wait.
    pause = 0 if _is_pool_broken else _address_of("omp_pause_resource_all")
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
    _is_pool_ended = bool(pause) and prototype(pause)(_OMP_PAUSE_SOFT) == 0


def _start_child() -> None:
    """Has a forked child run on one thread, unless the parent's pool had been ended."""
    global _is_pool_broken
    if not _is_pool_ended:
        _is_pool_broken = True
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_pool, after_in_child=_start_child)
