"""Remembers the kernels that this process has needed, so that they can be built ahead of time."""

import json
import os
import threading
from collections.abc import Hashable
from typing import Any, Protocol

from fbgemm_jit import settings
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit import loader
from fbgemm_jit.jit.target import Target, host_target
from fbgemm_jit.jit.variant import Variant

# Raise it when operators get other kernels, and tell aot/records.py how to read the older lines.
FORMAT = 2


class Need(Hashable, Protocol):
    """What a call needs, in terms that hold for any device. It has no source text."""

    def variant_for(self, backend: str) -> Variant: ...

    def to_record(self) -> dict[str, Any]: ...


met: dict[Need, None] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # another thread may hold it, and never release it in a child
    os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.Lock()))


def meet(need: Need, target: Target | None = None) -> loader.Kernel:
    """Records a need, and gives the kernel that meets it."""
    target = target or host_target()
    variant = need.variant_for(target.backend)
    met[need] = None
    if path := settings.record_path():
        line = json.dumps({"label": variant.label(), "format": FORMAT, **need.to_record()}) + "\n"
        try:
            # One write, which ranks that share the file do not interleave.
            with _lock, path.open("ab+", buffering=0) as file:
                file.seek(0)
                before = file.read()
                if line.encode() not in before:
                    file.write(b"\n" * (before[-1:] not in b"\n") + line.encode())
        except OSError as error:
            raise InputError(f"FBGEMM_JIT_RECORD cannot be written: {error}") from None
    return loader.load(variant, target)
