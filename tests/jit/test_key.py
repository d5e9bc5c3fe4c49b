"""What makes a new build, and what does not."""

import functools
import platform
import shutil
from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.jit import source
from tests.jit.workers import look_up


def is_a_hit(machine, job=look_up, **environment):
    """With no compiler on PATH, a new key shows as a build that cannot start."""
    result = machine.start(job, PATH="", **environment).result()
    assert result == "right" or "was not found" in str(result)
    return result == "right"


def with_sources(package):
    source._PACKAGE = package
    return look_up()


@pytest.mark.parametrize(
    ("changed", "hit"),
    [
        ("templates/embedding.cpp.j2", False),
        ("csrc/cpu/lookup.h", False),
        ("csrc/common/platform.h", False),  # reached through other headers
        ("csrc/cpu/update.h", True),  # not reached by a lookup
    ],
)
def test_only_the_files_that_a_kernel_reaches_count(warm, changed, hit):
    package = shutil.copytree(Path(fj.__file__).parent, warm.folder / "package")
    (package / changed).write_text((package / changed).read_text() + "// changed\n")
    assert is_a_hit(warm, functools.partial(with_sources, package)) == hit


def with_torch(version, commit):
    torch.__version__, torch.version.git_version = version, commit
    return look_up()


def test_another_torch_build_gives_a_new_key(warm):
    version, commit = str(torch.__version__), torch.version.git_version
    assert is_a_hit(warm, functools.partial(with_torch, version, commit))
    assert not is_a_hit(warm, functools.partial(with_torch, "2.99.0", commit))
    assert not is_a_hit(warm, functools.partial(with_torch, version, "0" * 40))


def test_another_isa_gives_a_new_key(warm):
    if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU offers only the generic level")
    assert not is_a_hit(warm, FBGEMM_JIT_ISA="")


def test_another_variant_gives_a_new_key(warm):
    assert not is_a_hit(warm, functools.partial(look_up, 16))


@pytest.mark.parametrize(
    ("name", "value", "hit"),
    [
        ("CXX", "clang++", False),
        ("FBGEMM_JIT_CXXFLAGS", "-O1", False),
        ("CXX", "", True),
        ("FBGEMM_JIT_TIMEOUT", "7", True),
    ],
)
def test_only_the_settings_that_change_the_code_count(warm, name, value, hit):
    assert is_a_hit(warm, **{name: value}) == hit
