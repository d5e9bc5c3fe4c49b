"""Finds the programs that a build needs."""

import os
import shutil
import sys

from fbgemm_jit import settings


class BuildFailure(Exception):
    """A cause and its remedy. The loader adds the kernel's name and the log's path."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


def find_compiler() -> list[str]:
    program, *arguments = settings.compiler_command() or ["c++"]
    path = shutil.which(program)
    if path is None:
        install = "xcode-select --install" if sys.platform == "darwin" else "apt install g++"
        raise BuildFailure(
            f"the C++ compiler {program!r} was not found",
            f"install one ({install}), or set CXX to the one that you have",
        )
    return [os.path.abspath(path), *arguments]


def find_ninja() -> str:
    import ninja

    # The package's own folder comes first: it is not on PATH in a venv that is not activated.
    path = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
    if path is None:
        raise BuildFailure("the ninja program was not found", "pip install --force-reinstall ninja")
    return os.path.abspath(path)
