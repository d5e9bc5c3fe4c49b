"""Finds an nvcc that can build for a GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from fbgemm_jit import settings
from fbgemm_jit.jit.toolchain import BuildFailure

_USUAL_HOME = Path("/usr/local/cuda")
# The first release with cudaLaunchKernelEx.
_OLDEST_RELEASE = (11, 8)


def find_nvcc(architecture: str) -> Path:
    """The first one that suits both the GPU and torch's CUDA."""
    if torch.version.cuda is None:
        raise BuildFailure(
            f"torch {torch.__version__} is built without CUDA",
            "install a CUDA build of torch: see https://pytorch.org/get-started",
        )
    major = int(torch.version.cuda.partition(".")[0])
    objections = []
    for nvcc in _candidates():
        objection = _objection(nvcc, architecture, major)
        if objection is None:
            return nvcc
        objections.append(f"{nvcc} {objection}")
    remedy = f"install a CUDA {major} toolkit that supports {architecture}, and set CUDA_HOME to it"
    if major >= 13:  # before that, NVIDIA's pip packages had no nvcc
        remedy += f'; or, with no CUDA_HOME, pip install "cuda-toolkit[nvcc,cccl]=={major}.*"'
    raise BuildFailure("; ".join(objections) or "nvcc, the CUDA compiler, was not found", remedy)


def _candidates() -> Iterator[Path]:
    # nvcc finds its own headers and libraries, so a wrapper script serves as well as the program.
    home = settings.cuda_home()
    if home is not None:
        yield home / "bin" / "nvcc"
        return
    on_path = shutil.which("nvcc")
    if on_path is not None:
        yield Path(os.path.abspath(on_path))
    packages = importlib.util.find_spec("nvidia")
    for folder in (packages and packages.submodule_search_locations) or ():
        yield from sorted(Path(folder).glob("*/bin/nvcc"))
    yield from _USUAL_HOME.glob("bin/nvcc")


def _objection(nvcc: Path, architecture: str, torch_major: int) -> str | None:
    try:
        version, known = (
            subprocess.check_output(
                [nvcc, flag], stderr=subprocess.STDOUT, text=True, timeout=settings.build_timeout()
            )
            for flag in ("--version", "--list-gpu-code")
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"does not run: {error}"
    found = re.search(r"release (\d+)\.(\d+)", version)
    if found is None:
        return "does not tell its release"
    release, name = (int(found[1]), int(found[2])), f"is CUDA {found[1]}.{found[2]}"
    if release < _OLDEST_RELEASE:
        return f"{name}, but the kernels need {'.'.join(map(str, _OLDEST_RELEASE))} or later"
    if release[0] > torch_major:
        return f"{name}, which may need a newer driver than torch's CUDA {torch_major} does"
    if architecture not in known.split():
        newest = max(map(int, re.findall(r"sm_(\d+)", known)), default=0)
        age = "newer" if int(architecture.removeprefix("sm_")) > newest else "older"
        return f"{name}, and the GPU ({architecture}) is {age} than any that it builds for"
    return None
