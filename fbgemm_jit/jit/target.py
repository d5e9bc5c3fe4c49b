"""The machine that a kernel is built for, and the flags that this takes."""

import contextlib
import dataclasses
import functools
import os
import platform
import re
import sys

import torch

from fbgemm_jit import settings
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit import flags

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_ISA_FLAGS = {
    "generic": (),
    "neon": ("-DFJ_NEON",),  # every 64-bit Arm CPU has it, so compilers need no -m flag
    "avx2": _AVX2,
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}
_HOST_FLAGS = (
    "-O2",
    "-std=c++17",
    "-fvisibility=hidden",  # or GCC shares the statics of inline functions between variants
    "-ffp-contract=off",  # so that the bits do not depend on what the compiler inlined
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
)
_NVCC_FLAGS = (
    "-O2",
    "-std=c++17",
    "-fmad=false",  # as -ffp-contract=off
    "-Xcompiler=-fvisibility=hidden",
    "-Xptxas=-v",  # puts registers and spills in the log
    "-Wno-deprecated-gpu-targets",
    "-diag-suppress=177",  # each kernel leaves some of a rule's members unused
)


@dataclasses.dataclass(frozen=True)
class Target:
    """A back end and an architecture to build for, with their flags."""

    backend: str
    architecture: str
    flags: tuple[str, ...]
    # Kernels have none.
    link_flags: tuple[str, ...] = ()

    @property
    def folder_name(self) -> str:
        return f"torch-{torch.__version__}-{sys.platform}-{platform.machine()}-{self.architecture}"


def host_target() -> Target:
    """Gives the target for this CPU's best instruction set, or for that of `FBGEMM_JIT_ISA`."""
    available = _available_isas()
    isa = settings.isa() or available[-1]
    if isa not in available:
        limit = " under ATEN_CPU_CAPABILITY" if os.environ.get("ATEN_CPU_CAPABILITY") else ""
        raise InputError(
            f"FBGEMM_JIT_ISA is {isa!r}, but this CPU offers only {', '.join(available)}{limit}"
        )
    return cpu_target(isa)


def named_target(name: str) -> Target:
    """Gives the target for a name such as "avx2" or "sm_90", even if this machine cannot run it."""
    if found := re.fullmatch(r"sm_(\d{1,2})(\d)", name, re.ASCII):
        return cuda_target(int(found[1]), int(found[2]))
    if name not in (family := cpu_family()):
        raise InputError(
            f"on {platform.machine()} a target is {', '.join(family)} or an SM such as sm_90, "
            f"not {name!r}"
        )
    return cpu_target(name)


def cpu_family() -> list[str]:
    """Lists the instruction sets that CPUs like this one may have, from slowest to fastest."""
    return ["generic", "neon"] if _is_arm() else ["generic", "avx2", "avx512"]


def required_features(isa: str) -> list[str]:
    """Lists what a CPU needs for an instruction set, by the names that compilers use."""
    return [flag.removeprefix("-m") for flag in _ISA_FLAGS[isa] if flag.startswith("-m")]


def cpu_target(isa: str) -> Target:
    # A cluster's compiler may be a wrapper that builds for the CPU of the node it runs on.
    baseline = ["-march=x86-64"] if platform.machine() == "x86_64" and isa != "neon" else []
    return Target("cpu", isa, (*_HOST_FLAGS, *baseline, *_ISA_FLAGS[isa], *flags.for_host()))


def cuda_target(major: int, minor: int) -> Target:
    """Gives the target for GPUs of this compute capability, even if the machine has none."""
    return Target("cuda", f"sm_{major}{minor}", (*_NVCC_FLAGS, *flags.for_nvcc()))


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def _available_isas() -> list[str]:
    """Lists this CPU's instruction sets, from the slowest to the fastest."""
    if _is_arm():
        return ["generic", "neon"]
    above_generic = {"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}
    reported = above_generic.get(torch.backends.cpu.get_cpu_capability(), [])
    # torch reports what ATEN_CPU_CAPABILITY says, whatever the CPU has, and never looks for F16C.
    features = _cpu_features()
    if not features:
        return ["generic"] if os.environ.get("ATEN_CPU_CAPABILITY") else ["generic", *reported]
    offered = {f"-m{feature}" for feature in features}
    return ["generic", *(isa for isa in reported if offered.issuperset(_ISA_FLAGS[isa]))]


@functools.cache
def _cpu_features() -> tuple[str, ...]:
    """Gives the CPU's features as Linux lists them, or none on another system."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("flags"):
                return tuple(line.partition(":")[2].split())
    return ()
