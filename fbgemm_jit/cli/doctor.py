"""The `doctor` command. Each check gives a line, or raises a cause and its remedy."""

import contextlib
import os
import platform
import re
import secrets
import shlex
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator

import torch

import fbgemm_jit as fj
from fbgemm_jit import settings
from fbgemm_jit.cache import Entry, inventory, location, trust
from fbgemm_jit.cli import smoke
from fbgemm_jit.cli.cache import summary
from fbgemm_jit.jit import diagnosis, loader, toolchain
from fbgemm_jit.jit.nvcc import driver_release, find_toolkit
from fbgemm_jit.jit.target import host_target
from fbgemm_jit.jit.toolchain import BuildFailure
from fbgemm_jit.runtime.backends import CUDA
from fbgemm_jit.runtime.threads import thread_team

_REPORT_REMEDY = "unset CXX and any flags of yours; if it stays, report it with this output"


def run() -> int:
    """Prints the result of each check, and gives 1 if any found a problem."""
    checks: dict[str, Callable[[], str]] = {
        "system": _system,
        "torch": _torch,
        "compiler": _compiler,
        "ISA": _isa,
        "CUDA": _cuda,
        "threads": _threads,
        "cache": _cache,
        "kernel": _kernel,
    }
    problems = _report(checks)
    # A deployment's cache need not have the kernels of the trial.
    if not problems and settings.may_compile():
        problems = sum(_report(smoke.checks(device)) for device in _gpus()[:1])
    print(f"\n{problems} problem{'s' * (problems > 1)}." if problems else "\nAll is well.")
    return int(problems > 0)


def _report(checks: dict[str, Callable[[], str]]) -> int:
    """Runs checks and prints a line for each. Gives the number of problems."""
    problems = 0
    for name, check in checks.items():
        try:
            print(f"{name:9}{check()}", flush=True)
            continue
        except (BuildFailure, trust.Untrusted, OSError) as error:
            text = "\n  remedy: ".join(diagnosis.explain(error))
        except fj.InputError as error:
            text = f"{error}\n  remedy: correct that setting, or unset it"
        except fj.BuildError as error:
            text = str(error)
        except Exception as error:  # as CUDA's own are
            text = f"{type(error).__name__}: {error}\n  remedy: {_REPORT_REMEDY}"
        print(f"{name:9}PROBLEM: {text}".replace("\n  ", "\n" + 9 * " "), flush=True)
        problems += 1
    return problems


def _system() -> str:
    loader.check_platform()
    python = platform.python_version()
    return f"fbgemm_jit {fj.__version__}, Python {python}, {platform.system()} {platform.machine()}"


def _torch() -> str:
    if torch.__version__ < "2.4.0.dev":
        raise BuildFailure(f"torch {torch.__version__} is too old", "install torch 2.4 or later")
    return f"{torch.__version__} in {os.path.dirname(torch.__file__)}"


def _compiler() -> str:
    if not settings.may_compile():
        return "not needed, since FBGEMM_JIT_COMPILE is 0"
    command, ninja = toolchain.find_compiler(), toolchain.find_ninja()
    try:
        version = subprocess.check_output(
            [*command, "--version"], text=True, errors="replace", timeout=settings.build_timeout()
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildFailure(f"it does not run: {error}", "set CXX to a GCC or clang") from None
    return f"{shlex.join(command)}: {version.partition(chr(10))[0]}; {ninja}"


def _isa() -> str:
    return host_target().architecture + (", from FBGEMM_JIT_ISA" if settings.isa() else "")


def _cuda() -> str:
    """Describes the GPUs, and checks that torch and nvcc can serve them."""
    if not _gpus():
        release, major = driver_release(), int((torch.version.cuda or "0").split(".")[0])
        if release and release[0] < major:
            raise BuildFailure(
                f"torch has {torch.version.cuda}, but the driver knows only CUDA {release[0]}",
                f"upgrade NVIDIA's driver, or install a torch that is built for CUDA {release[0]}",
            )
        return f"torch has {torch.version.cuda}, and sees no GPU" if torch.version.cuda else "none"
    lines = []
    for device in _gpus():
        sm = CUDA.target(device).architecture
        _check_torch_knows(sm)
        nvcc = f", {_toolkit(sm)}" if settings.may_compile() else ""
        lines.append(f"{torch.cuda.get_device_name(device)} ({sm}){nvcc}")
    driver = ".".join(map(str, driver_release() or "?"))
    return f"torch has {torch.version.cuda}, the driver {driver}: {'; '.join(dict.fromkeys(lines))}"


def _check_torch_knows(sm: str) -> None:
    """Refuses a GPU that is older than all those that this torch was built for."""
    known = [
        int(number) for name in torch.cuda.get_arch_list() for number in re.findall(r"\d+", name)
    ]
    if known and int(sm.removeprefix("sm_")) < min(known):
        raise BuildFailure(
            f"this torch is built for sm_{min(known)} and later, but the GPU is {sm}",
            "install torch's build for CUDA 12.6, which has Pascal and Volta",
        )


def _toolkit(architecture: str) -> str:
    nvcc, (major, minor), gpu, sm = find_toolkit(architecture)
    return f"{nvcc} {major}.{minor}" + f", which builds for sm_{sm}" * (sm != gpu)


def _threads() -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        count, stable, openmp = thread_team()
    if not stable and not openmp:
        raise BuildFailure("this torch cannot lend its threads", "upgrade to torch 2.10 or later")
    return f"{count}, through {'torch' if stable else 'OpenMP'}"


def _cache() -> str:
    """Describes the kernel cache, and checks that it is trusted and usable."""
    lines, entries = [], []
    for root in location.roots():
        items = list(inventory.items(root))
        entries += [item.entry for item in items]
        trust.check(root)
        for item in items:
            item.entry.check_trust()
        lines.append(
            f"{root}: {summary(items)}{'' if location.is_writable(root) else ', read-only'}"
        )
    if not settings.may_compile():
        _check_prebuilt(entries, lines[-1])
    elif not location.is_writable(root):
        remedy = (
            f"{diagnosis.CACHE_REMEDY}, or set FBGEMM_JIT_COMPILE=0 if it has all that you need"
        )
        raise BuildFailure(lines[-1], remedy)
    elif shutil.disk_usage(location.nearest_existing(root)).free < diagnosis.LEAST_ROOM:
        raise BuildFailure(f"the disk that holds {root} is full", diagnosis.ROOM_REMEDY)
    return "; ".join(lines)


def _check_prebuilt(entries: list[Entry], description: str) -> None:
    """Checks that some cached kernel suits this machine, and opens.

    None does on a `noexec` mount.
    """
    targets = dict.fromkeys([host_target(), *map(CUDA.target, _gpus())])
    usable = [(t.folder_name, settings.compiler(), [*t.flags]) for t in targets]
    for entry in entries:
        inputs = entry.manifest().get("inputs", {})
        built_for = entry.folder.parent.name, inputs.get("compiler"), inputs.get("flags")
        if built_for in usable and entry.is_intact():
            loader.open_kernel(entry)
            return
    names = " or ".join(target.architecture for target in targets)
    raise BuildFailure(
        f"{description}, none for this torch and {names}, with this CXX and these flags",
        "prebuild for them, or set FBGEMM_JIT_ISA, CXX and the flags as they were then",
    )


def _kernel() -> str:
    """Builds a lookup anew for the CPU and for one GPU, and checks its numbers."""
    if not settings.may_compile():
        return "none is built, since FBGEMM_JIT_COMPILE is 0"
    devices = [torch.device("cpu"), *_gpus()[:1]]
    with _building_anew():
        for device in devices:
            tables = fj.TableBatchedEmbedding([fj.Table(10, 8)], device=device)
            ids = torch.tensor([1, 7], device=device)
            with torch.no_grad():
                output = tables(ids, lengths=ids.new_tensor([2]))
            if not torch.equal(output[0], tables.table_weights(0)[ids].sum(0)):
                raise BuildFailure(f"a lookup on {device} gave wrong numbers", _REPORT_REMEDY)
    return f"built, and right on {' and '.join(map(str, devices))}"


@contextlib.contextmanager
def _building_anew() -> Iterator[None]:
    """Forces a build within the block, since a cache hit would not try the compiler.

    The log of a failure stays in the cache.
    """
    flag = f"-DFJ_DOCTOR_{secrets.token_hex(8)}"
    try:
        with settings.with_flag(flag):
            yield
    finally:
        for item in (item for root in location.roots() for item in inventory.items(root)):
            if flag in item.entry.manifest().get("inputs", {}).get("flags", ()):
                inventory.remove(item)


def _gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return [torch.device("cuda", i) for i in range(count)]
