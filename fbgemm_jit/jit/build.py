"""Compiles one source into a library, through `torch.utils.cpp_extension.load`."""

import contextvars
import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fbgemm_jit import settings
from fbgemm_jit.cache import LIBRARY_NAME
from fbgemm_jit.jit import flags, toolchain
from fbgemm_jit.jit.nvcc import PIP_COMMAND, find_toolkit
from fbgemm_jit.jit.source import Source
from fbgemm_jit.jit.target import Target
from fbgemm_jit.jit.toolchain import BuildFailure

# ninja's own lines, its echo of each command, and the compiler's summary of a failed link.
_NOISE = re.compile(
    r"^(\[\d+/\d+\] |FAILED: |ninja: build stopped)| -o kernel\.|ld returned|linker command failed"
)

# How often a build looks whether its compiler has ended.
_POLL_SECONDS = 0.005

Log = Callable[[str], object]
# Once this event is set, the builds of the thread that has it stop.
cancellation = contextvars.ContextVar[threading.Event]("cancellation")
_sysconfig_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # another thread may hold it, and never release it in a child
    os.register_at_fork(after_in_child=lambda: globals().update(_sysconfig_lock=threading.Lock()))


def build(source: Source, target: Target, folder: Path, log: Log) -> None:
    """Compiles a source into a library in `folder`, and gives the tools' output to `log`."""
    # Before Python 3.12, a thread finds these empty while another is the first to ask for them.
    with _sysconfig_lock:
        sysconfig.get_config_vars()
    tools = _cuda_tools(target) if target.backend == "cuda" else _host_tools(target)
    source.write(folder / tools.source_name)

    def run_recipe(*_: object, **__: object) -> None:
        _amend_recipe(folder, tools.programs)
        _run_ninja(folder, log, tools.remedy)

    extension = _private_cpp_extension()
    extension._run_ninja_build = run_recipe
    extension.load(
        Path(LIBRARY_NAME).stem,
        [str(folder / tools.source_name)],
        **{name: [*map(_quote, words)] for name, words in tools.flags.items()},
        build_directory=str(folder),
        is_python_module=False,
    )
    if not (folder / LIBRARY_NAME).exists():
        raise BuildFailure("the compiler reported success but wrote no library", tools.remedy)


class _Tools(NamedTuple):
    """The programs and flags of one back end's builds, and what to suggest if they fail."""

    source_name: str
    # By the names of torch's ninja variables, and of `load`'s arguments.
    programs: dict[str, list[str]]
    flags: dict[str, list[str]]
    remedy: str


def _host_tools(target: Target) -> _Tools:
    return _Tools(
        "kernel.cpp",
        {"cxx": toolchain.find_compiler()},
        {
            "extra_cflags": ["-I.", *target.flags],
            "extra_ldflags": [*target.link_flags, *flags.for_host()],
        },
        "check that CXX is a working GCC or clang, and FBGEMM_JIT_CXXFLAGS if you set it",
    )


def _cuda_tools(target: Target) -> _Tools:
    toolkit = find_toolkit(target.architecture)
    nvcc, common = toolkit.nvcc, [*_host_compiler(target), *toolkit.flags(), *target.flags]
    # It also links, and so adds its runtime statically: a cached kernel then needs no toolkit.
    # In NVIDIA's pip packages, that runtime is not where nvcc looks.
    link = [*common, "--no-device-link", f"-L{nvcc.parent.parent / 'lib'}"]
    remedy = "set CXX to a compiler that this nvcc supports, and check any flags that you gave it"
    if "nvidia" in nvcc.parts:
        remedy = f"{PIP_COMMAND}, so that nvcc's parts match; or {remedy}"
    return _Tools(
        "kernel.cu",
        {"nvcc": [str(nvcc)], "cxx": [str(nvcc)]},
        {"extra_cuda_cflags": ["-I.", *common], "extra_ldflags": link},
        remedy,
    )


def _host_compiler(target: Target) -> list[str]:
    """Gives the flags that pass `CXX` to nvcc, if it is set.

    Left alone, a distribution's nvcc picks a GCC that is old enough for it.
    """
    is_named = any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in target.flags)
    if is_named or not settings.compiler():
        return []
    # nvcc takes a program, not a command: of `ccache g++ -m64`, that is g++.
    return ["-ccbin", [*filter(shutil.which, toolchain.find_compiler())][-1]]


def _private_cpp_extension() -> Any:
    """Loads a copy of torch's module for one build, cut down to what a torch-free kernel needs.

    The shared module remembers a failed build as done, and can be steered only through the
    environment, which other threads see. A child process would spend seconds importing torch.
    """
    name = "torch.utils.cpp_extension_for_fbgemm_jit"
    logging.getLogger(name).disabled = True  # it warns about a toolkit that we will not use
    path = Path(torch.__file__).parent / "utils" / "cpp_extension.py"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    extension: Any = importlib.util.module_from_spec(spec)
    extension.print = lambda *_, **__: None  # which is how an older torch warns
    spec.loader.exec_module(extension)
    extension.verify_ninja_availability = lambda: None  # it looks on PATH alone
    extension.get_compiler_abi_compatibility_and_version = lambda _: None  # no ABI is shared
    extension._prepare_ldflags = lambda flags, *_, **__: flags  # nothing of torch's is linked
    extension._import_module_from_library = lambda *_: None  # opened once it is published
    extension.CUDA_HOME = "."  # it has to be set, but nvcc is named outright
    return extension


def _amend_recipe(folder: Path, programs: dict[str, list[str]]) -> None:
    """Takes absolute paths out of build.ninja, where torch escapes neither `$` nor `:`."""
    recipe = folder / "build.ninja"
    text = recipe.read_text().replace(os.path.abspath(folder).replace(" ", "$ ") + os.sep, "")
    # torch's, Python's and CUDA's include folders, which no kernel uses.
    text = re.sub(r"""-isystem ('[^']*'|"'"|[^\s'])+""", "", text)
    # On macOS it would put off a missing symbol from the link to the first call.
    text = text.replace("-undefined dynamic_lookup", "")
    # torch would have nvcc use the C compiler in CC, which the key does not hold.
    if "CC" in os.environ:
        text = text.replace(f"cuda_cflags = -ccbin {os.environ['CC']}", "cuda_cflags =")
    for name, command in programs.items():
        text = re.sub(rf"(?m)^{name} = .*\n", "", text)
        text += f"{name} = {' '.join(map(_quote, command))}\n"
    recipe.write_text(text)


def _run_ninja(folder: Path, log: Log, remedy: str) -> None:
    timeout, cancelled = settings.build_timeout(), cancellation.get(threading.Event())
    deadline = time.monotonic() + timeout
    with (folder / "build.log").open("w+", encoding="utf-8", errors="replace") as output:
        ninja = subprocess.Popen(
            [toolchain.find_ninja(), "-v"],
            cwd=folder,
            env=settings.build_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            while (status := ninja.poll()) is None:
                if cancelled.wait(_POLL_SECONDS):
                    raise BuildFailure("the build was cancelled", "call again")
                if time.monotonic() > deadline:
                    raise BuildFailure(
                        f"the compiler did not finish within {timeout:g} s",
                        "check that the compiler works, or raise FBGEMM_JIT_TIMEOUT",
                    )
        finally:
            _stop(ninja)
            output.seek(0)
            log(text := output.read())
    if status:
        raise BuildFailure(_first_error(text), remedy)


def _stop(ninja: "subprocess.Popen[bytes]") -> None:
    ninja.terminate()  # ninja passes this on to the compiler
    try:
        ninja.wait(5)
    except subprocess.TimeoutExpired:
        ninja.kill()
        ninja.wait()


def _first_error(output: str) -> str:
    lines = [
        line for line in map(str.strip, output.splitlines()) if line and not _NOISE.search(line)
    ]
    errors = [line for line in lines if "error" in line.lower()] or lines
    return errors[0][:300] if errors else "the compiler failed and printed nothing"


def _quote(flag: str) -> str:
    """Quotes a flag for ninja and the shell, to which torch hands it as it is."""
    return shlex.quote(flag).replace("$", "$$")
