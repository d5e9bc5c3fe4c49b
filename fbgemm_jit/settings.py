"""Every environment variable that the package reads. An empty one counts as unset."""

import math
import os
import shlex
from pathlib import Path

from fbgemm_jit.errors import InputError


def cache_dir() -> Path:
    chosen = os.environ.get("FBGEMM_JIT_CACHE_DIR")
    if not chosen:
        import platformdirs  # here, to keep the package quick to import

        chosen = platformdirs.user_cache_dir("fbgemm_jit")
    return Path(chosen).expanduser().absolute()


def isa() -> str | None:
    return os.environ.get("FBGEMM_JIT_ISA") or None


def compiler() -> str:
    return os.environ.get("CXX", "")


def compiler_command() -> list[str]:
    """`CXX` may be a path with spaces, or a command such as `ccache g++`."""
    return [compiler()] if os.path.isfile(compiler()) else _words("CXX")


def extra_flags() -> list[str]:
    return _words("FBGEMM_JIT_CXXFLAGS")


def extra_nvcc_flags() -> list[str]:
    return _words("FBGEMM_JIT_NVCCFLAGS")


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


def _words(name: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(name, ""))
    except ValueError as error:
        raise InputError(f"{name} cannot be split into words: {error}") from None
