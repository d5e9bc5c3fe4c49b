"""Finds an nvcc that can build for a GPU."""

import contextlib
import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fbgemm_jit import settings
from fbgemm_jit.jit.toolchain import BuildFailure

# With no version, pip takes the one that torch has pinned, for all the parts.
PIP_COMMAND = 'pip install "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"'
_USUAL_HOME = Path("/usr/local/cuda")
# The oldest that the tests build with, and for.
_OLDEST_RELEASE, _OLDEST_SM = 12, 60
_OLDEST_SM_OF_CUDA_13 = 75


class Toolkit(NamedTuple):
    """An nvcc, with the GPU's SM and the SM that it builds for."""

    nvcc: Path
    release: tuple[int, int]
    # The GPU's SM, and the one that this nvcc builds for in its stead, which may be the same.
    gpu: int
    sm: int

    def flags(self) -> list[str]:
        """Gives nvcc's flags for the GPU.

        A driver runs the code of an earlier SM of the same family, or else compiles its PTX.
        """
        codes = ("sm",) if self.sm == self.gpu else ("sm", "compute")
        return [f"-gencode=arch=compute_{self.sm},code={code}_{self.sm}" for code in codes]


def find_toolkit(architecture: str) -> Toolkit:
    """Finds the first toolkit among those whose code comes nearest to the GPU."""
    gpu = int(architecture.removeprefix("sm_"))
    if gpu < _OLDEST_SM:
        raise BuildFailure(
            f"the GPU ({architecture}) is too old: the kernels need Pascal (sm_60) or later",
            "use a newer GPU, or the CPU",
        )
    if torch.version.cuda is None:
        raise BuildFailure(
            f"torch {torch.__version__} is built without CUDA",
            "install a CUDA build of torch: see https://pytorch.org/get-started",
        )
    torch_major, driver = int(torch.version.cuda.partition(".")[0]), driver_release()

    def distance(toolkit: Toolkit) -> tuple[bool, ...]:
        # Whatever machine gets this kernel has a driver for torch's CUDA, but maybe for no later.
        is_later = toolkit.release[0] > torch_major
        return toolkit.sm // 10 != gpu // 10, is_later, toolkit.sm != gpu

    usable, objections = [], []
    for nvcc in dict.fromkeys(_candidates()):
        found = _examine(nvcc, gpu, driver)
        if isinstance(found, str):
            objections.append(f"{nvcc} {found}")
        elif any(distance(found)):
            usable.append(found)
        else:
            return found
    if usable:
        return min(usable, key=distance)
    major = _OLDEST_RELEASE if gpu < _OLDEST_SM_OF_CUDA_13 else max(torch_major, _OLDEST_RELEASE)
    remedy = f"install a CUDA {major} toolkit, and set CUDA_HOME to it"
    if major >= 13:  # before that, NVIDIA's pip packages had no nvcc
        remedy += f"; or, with no CUDA_HOME, {PIP_COMMAND}"
    if driver and driver[0] < major:
        remedy = f"upgrade NVIDIA's driver, {remedy}"
    raise BuildFailure("; ".join(objections) or "nvcc, the CUDA compiler, was not found", remedy)


def driver_release() -> tuple[int, int] | None:
    """Gives the latest CUDA that the driver knows, if there is one. Asking does not start it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000, version.value % 1000 // 10
    return None


def _candidates() -> Iterator[Path]:
    """Lists the places where an nvcc may be, the preferred one first."""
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


def _examine(nvcc: Path, gpu: int, driver: tuple[int, int] | None) -> Toolkit | str:
    """Gives the toolkit, or what is wrong with it."""
    try:
        version, known = (
            subprocess.check_output(
                [nvcc, flag],
                env=settings.build_environment(),
                stderr=subprocess.STDOUT,
                text=True,
                timeout=settings.build_timeout(),
            )
            for flag in ("--version", "--list-gpu-code")
        )
    except (OSError, subprocess.SubprocessError) as error:
        return f"does not run: {error}"
    found = re.search(r"release (\d+)\.(\d+)", version)
    if found is None:
        return "does not tell its release"
    release, name = (int(found[1]), int(found[2])), f"is CUDA {found[1]}.{found[2]}"
    if release[0] < _OLDEST_RELEASE:
        return f"{name}, but the kernels need {_OLDEST_RELEASE}.0 or later"
    # Within a major release any driver runs machine code. One that has to compile PTX is for a GPU
    # that came after the toolkit, and so is the later of the two.
    if driver and release[0] > driver[0]:
        return f"{name}, but the driver is only for CUDA {driver[0]}.{driver[1]}"
    # Some of a family's later SMs are Tegra's, whose code runs on no other. Its first never is.
    sms = map(int, re.findall(r"sm_(\d+)\b", known))
    fitting = [sm for sm in sms if sm == gpu or (sm < gpu and sm % 10 == 0)]
    if not fitting:
        return f"{name}, and the GPU (sm_{gpu}) is older than any that it builds for"
    return Toolkit(nvcc, release, gpu, max(fitting))
