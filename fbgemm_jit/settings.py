"""Every environment variable that the package reads. An empty one counts as unset."""

import contextlib
import math
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from fbgemm_jit.errors import InputError

# The variables that add flags. The first two of nvcc's are its own.
HOST_FLAGS = ("FBGEMM_JIT_CXXFLAGS",)
NVCC_FLAGS = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "FBGEMM_JIT_NVCCFLAGS"


def cache_dir() -> Path | None:
    return _path("FBGEMM_JIT_CACHE_DIR")


def cache_group() -> int | None:
    text = os.environ.get("FBGEMM_JIT_CACHE_GROUP")
    if not text:
        return None
    if text.isdecimal() and int(text) < 2**32 - 1:
        return int(text)
    import grp  # here, since Windows has none

    try:
        return grp.getgrnam(text).gr_gid
    except KeyError:
        raise InputError(
            f"FBGEMM_JIT_CACHE_GROUP must be a group's name or number, not {text!r}"
        ) from None


def record_path() -> Path | None:
    return _path("FBGEMM_JIT_RECORD")


def may_compile() -> bool:
    return _is_on("FBGEMM_JIT_COMPILE")


def builds_beside() -> bool:
    return _is_on("FBGEMM_JIT_SIDE_BUILDS")


def isa() -> str | None:
    return os.environ.get("FBGEMM_JIT_ISA") or None


def compiler() -> str:
    return os.environ.get("CXX", "")


def compiler_command() -> list[str]:
    """Gives the compiler's command.

    `CXX` may be a path with spaces, or a command such as `ccache g++`.
    """
    return [compiler()] if os.path.isfile(compiler()) else words("CXX")


def build_environment() -> dict[str, str]:
    """Gives a build's environment, without variables that would add flags behind the key's back."""
    hidden = *NVCC_FLAGS, "CCC_OVERRIDE_OPTIONS"
    return {name: text for name, text in os.environ.items() if name not in hidden}


@contextlib.contextmanager
def with_flag(flag: str) -> Iterator[None]:
    """Adds a flag to all builds within the block, for both compilers and on all threads."""
    before = {n: os.environ.get(n, "") for n in (HOST_FLAGS[-1], NVCC_FLAGS[-1])}
    os.environ.update({name: f"{flags} {flag}" for name, flags in before.items()})
    try:
        yield
    finally:
        os.environ.update(before)


def cuda_home() -> Path | None:
    home = os.environ.get("CUDA_HOME")
    return Path(home).absolute() if home else None


def build_timeout() -> float:
    text = os.environ.get("FBGEMM_JIT_TIMEOUT") or "300"
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"FBGEMM_JIT_TIMEOUT must be a positive number of seconds, not {text!r}")


def _is_on(name: str) -> bool:
    text = os.environ.get(name) or "1"
    if text not in ("0", "1"):
        raise InputError(f"{name} must be 0 or 1, not {text!r}")
    return text == "1"


def _path(name: str) -> Path | None:
    text = os.environ.get(name)
    return Path(os.path.expanduser(text)).absolute() if text else None


def words(name: str) -> list[str]:
    """Splits an environment variable into words, as a shell would."""
    try:
        return shlex.split(os.environ.get(name, ""))
    except ValueError as error:
        raise InputError(f"{name} cannot be split into words: {error}") from None
