"""Builds the benchmarks' own C++, with the flags that kernels get."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import fbgemm_jit as fj
from fbgemm_jit.jit import target, toolchain


@functools.cache
def load(name: str, *defines: str) -> ctypes.CDLL:
    """Opens a build of this folder's `NAME.cpp`."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, f"{name}.so"), Path(__file__).with_name(f"{name}.cpp")
        flags = *target.host_target().flags, f"-I{fj.__path__[0]}/csrc", *defines
        command = [*toolchain.find_compiler(), *flags, "-fPIC", "-shared", source, "-o", library]
        subprocess.run([*map(str, command)], check=True)
        return ctypes.CDLL(str(library))
