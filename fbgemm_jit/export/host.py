"""Builds a library's C++: the host code, which no model changes, and the shell that holds all."""

import dataclasses
import hashlib
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from fbgemm_jit import jit
from fbgemm_jit.cache import LIBRARY_NAME
from fbgemm_jit.embedding.structs import CUDA_RUNTIME
from fbgemm_jit.errors import InputError
from fbgemm_jit.export.operators import ALIASES, KERNELS
from fbgemm_jit.jit import build, target
from fbgemm_jit.jit.loader import Job
from fbgemm_jit.jit.source import Source

# The first whose stable ABI has lists, strings and threads.
OLDEST_TORCH = 2, 10
# By this name a second library finds the first one's host code.
_HOST_NAME = "libfbgemm_jit_host.so"
_CONTENTS_NAME = "contents.bin"


class HostCode(NamedTuple):
    """The built code of `csrc/host`."""

    code: bytes
    # Tells apart the host codes that could not read each other's contents.
    release: str


@dataclasses.dataclass(frozen=True)
class _Host(jit.Variant):
    """The variant that builds the host code."""

    template = kernel = "host"
    release: str = dataclasses.field(repr=False)

    def headers(self, backend: str) -> list[str]:
        return ["host/registry.h"]

    def variables(self) -> dict[str, object]:
        return super().variables() | {
            "cuda_structs": CUDA_RUNTIME.definitions() + CUDA_RUNTIME.assertions(),
            "isas": [(isa, target.required_features(isa)) for isa in target.cpu_family()],
            "operators": [*{**{name: name for name in KERNELS}, **ALIASES}.items()],
        }


@dataclasses.dataclass(frozen=True)
class _Shell(jit.Variant):
    """The variant that builds the shell around a library's contents."""

    template = kernel = "library"

    def headers(self, backend: str) -> list[str]:
        return ["common/platform.h", "host/contents.h", "host/embedded.h"]

    def variables(self) -> dict[str, object]:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return {"contents_name": _CONTENTS_NAME, "host_name": _HOST_NAME, "oldest_torch": oldest}


def host_code() -> HostCode:
    """Gives the host code, which it builds into the kernel cache unless it is there."""
    fingerprint = json.dumps(Source(_Host(""), "cpu").fingerprint(), sort_keys=True)
    release = hashlib.sha256(fingerprint.encode()).hexdigest()
    torch_folder, (major, minor) = Path(torch.__file__).parent, OLDEST_TORCH
    flags = (
        f"-I{torch_folder / 'include'}",
        f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#x}",
    )
    linking = f"-L{torch_folder / 'lib'}", "-ltorch_cpu", f"-Wl,-soname,{_HOST_NAME}"
    job = Job(_Host(release), _target(flags, linking))
    with job.explaining():
        return HostCode(job.provide(may_build=True).library.read_bytes(), release)


def write_library(contents: bytes, path: Path) -> None:
    """Builds the shell around `contents`, and writes it to `path`.

    The file appears whole, and a process that has the old one open keeps that.
    """
    # torch refers to the contents for as long as the process lives.
    job = Job(_Shell(), _target((), ("-Wl,-z,nodelete", "-Wl,-z,noexecstack")))
    with job.explaining(), tempfile.TemporaryDirectory(prefix="fbgemm_jit-build-") as name:
        (Path(name) / _CONTENTS_NAME).write_bytes(contents)
        build.build(job.source, job.target, Path(name), log=len)
        code = (Path(name) / LIBRARY_NAME).read_bytes()
    draft = path.with_name(f".fbgemm_jit-{secrets.token_hex(6)}")
    try:
        draft.touch(0o755, exist_ok=False)
        draft.write_bytes(code)
        os.replace(draft, path)
    except OSError as error:
        if os.path.exists(draft):
            draft.unlink()
        raise InputError(f"{str(path)!r} cannot be written: {error.strerror}") from None


def _target(flags: tuple[str, ...], linking: tuple[str, ...]) -> target.Target:
    """Gives a target for C++ that runs on any CPU and may throw, with these further flags."""
    plain = target.cpu_target("generic")
    flags = *plain.flags, "-fexceptions", "-frtti", *flags
    return dataclasses.replace(plain, flags=flags, link_flags=(*linking, "-ldl"))
