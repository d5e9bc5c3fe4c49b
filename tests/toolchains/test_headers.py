"""The headers can be included together, define nothing twice, and draw no warning."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fbgemm_jit as fj
from fbgemm_jit.jit.target import cpu_target, cuda_target
from tests.toolchains.emulator import ARM_COMPILER

CSRC = Path(fj.__file__).parent / "csrc"
WARNINGS = "-Wall", "-Wextra", "-Werror"
CLANG = "clang++ -stdlib=libc++"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr[:3000]


def headers(backend):
    folders = "common", backend, "ops"
    names = [f"{path.parent.name}/{path.name}" for f in folders for path in CSRC.glob(f"{f}/*.h")]
    return sorted(names, key=lambda name: (name.startswith("ops"), name))


def two_units(folder, backend, suffix):
    units = [folder / f"first{suffix}", folder / f"second{suffix}"]
    for unit in units:
        unit.write_text("".join(f'#include "{name}"\n' for name in headers(backend)))
    return [f"-I{CSRC}", *units, "-shared", "-o", folder / "both.so"]


@pytest.mark.parametrize(
    ("compiler", "isa"),
    [
        *((compiler, isa) for compiler in ("g++", CLANG) for isa in ("generic", "avx2", "avx512")),
        (ARM_COMPILER, "neon"),
        ("clang++ --target=aarch64-linux-gnu", "neon"),
    ],
)
def test_two_units_with_every_header_link(tmp_path, compiler, isa):
    flags = *cpu_target(isa).flags, *WARNINGS, "-fPIC", "-Wl,--no-undefined"
    run(*shlex.split(compiler), *flags, *two_units(tmp_path, "cpu", ".cpp"))


@pytest.mark.parametrize("compiler", ["g++", "clang++", CLANG])
def test_the_host_code_of_a_library_builds_with_torchs_standard_library(tmp_path, compiler):
    settings = {"CXX": " ".join([compiler, *WARNINGS])}
    settings["FBGEMM_JIT_CACHE_DIR"] = str(tmp_path)
    command = sys.executable, "-c", "from fbgemm_jit.export import host; host.host_code()"
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if compiler == CLANG:
        assert "must use libstdc++" in done.stderr.partition("BuildError")[2]
    else:
        assert done.returncode == 0, done.stderr[-3000:]


def test_two_units_with_every_cuda_header_link(tmp_path, pytestconfig):
    found = sorted(pytestconfig.rootpath.glob(".venv-cuda/lib/*/site-packages/nvidia/*/bin/nvcc"))
    if not found:
        pytest.skip("needs the nvcc that `make test-cuda` installs")
    flags = [flag for flag in cuda_target(9, 0).flags if flag != "-Xptxas=-v"]
    libraries = f"-L{found[0].parent.parent / 'lib'}"
    run(found[0], *flags, "-Xcompiler=-fPIC", libraries, *two_units(tmp_path, "cuda", ".cu"))
