"""The life of a kernel: look, lock, look again, build, publish, open."""

import contextlib
import ctypes
import platform
import sys
import traceback
from collections.abc import Callable

import torch

from fbgemm_jit import settings
from fbgemm_jit.cache import Entry
from fbgemm_jit.errors import BuildError, InputError
from fbgemm_jit.jit.build import build
from fbgemm_jit.jit.progress import announce
from fbgemm_jit.jit.source import Source
from fbgemm_jit.jit.target import Target, host_target
from fbgemm_jit.jit.toolchain import BuildFailure
from fbgemm_jit.jit.variant import Variant

# Takes its packed arguments and a place to describe a fault, and returns a status.
Kernel = Callable[[bytes, object], int]

_CACHE_REMEDY = "set FBGEMM_JIT_CACHE_DIR to a folder that you can write to and run code from"


def load(variant: Variant, target: Target | None = None) -> Kernel:
    """Opens the variant's library, and builds it first if the cache lacks it."""
    target = target or host_target()
    source = Source(variant, target.backend)
    entry = cache_entry(variant, source, target)
    label = f"{variant.label()} for {target.architecture}"
    try:
        if not entry.is_intact():
            with _lock(entry, label):
                if not entry.is_intact():
                    _build(entry, source, target, label)
        return _open(entry)
    except BuildFailure as failure:
        cause, remedy = failure.cause, failure.remedy
    except OSError as error:
        cause, remedy = f"the cache cannot be used: {error}", _CACHE_REMEDY
    log = f"\n  log: {entry.log}" if _append(entry, f"{label}: {cause}\n") else ""
    raise BuildError(f"cannot build {label}\n  cause: {cause}\n  remedy: {remedy}{log}")


def cache_entry(variant: Variant, source: Source, target: Target) -> Entry:
    """The key asks no compiler and names no location, so a cache works wherever it is copied."""
    inputs = {
        **source.fingerprint(),
        "torch": [torch.__version__, torch.version.git_version],
        "platform": [sys.platform, platform.machine(), platform.libc_ver()[0]],
        "architecture": target.architecture,
        "flags": target.flags,
        "compiler": settings.compiler(),
    }
    return Entry(settings.cache_dir() / target.folder_name, variant.kernel, inputs)


def _lock(entry: Entry, label: str) -> contextlib.AbstractContextManager[object]:
    with contextlib.suppress(TimeoutError):
        return entry.lock(0)
    # Long enough for the holder to give up first.
    patience = 2 * settings.build_timeout()
    try:
        with announce(f"waiting for another build of {label}"):
            return entry.lock(patience)
    except TimeoutError:
        raise BuildFailure(
            f"another process or thread has been building it for over {patience:g} s",
            "stop that process, or raise FBGEMM_JIT_TIMEOUT",
        ) from None


def _build(entry: Entry, source: Source, target: Target, label: str) -> None:
    with announce(f"building {label}"), entry.publishing() as folder:
        try:
            build(source, target, folder, entry.log)
        except (BuildFailure, InputError, OSError):
            raise
        except Exception as error:
            _append(entry, traceback.format_exc())
            raise BuildFailure(
                f"torch.utils.cpp_extension failed: {error!r:.300}",
                "check that torch and setuptools are installed whole",
            ) from error


def _open(entry: Entry) -> Kernel:
    try:
        kernel = ctypes.CDLL(str(entry.library)).fj_run
    except (OSError, AttributeError) as error:
        raise BuildFailure(
            f"the library does not open: {error}", f"delete {entry.folder}, or {_CACHE_REMEDY}"
        ) from None
    return kernel


def _append(entry: Entry, text: str) -> bool:
    """Adds to the log, and tells whether that was possible."""
    try:
        with entry.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(text)
    except OSError:
        return False
    return True
