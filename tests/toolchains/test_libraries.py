"""What the libraries hold, of all the kernels that the tests before these have built."""

import platform
import re
import subprocess

import pytest

from fbgemm_jit import settings
from fbgemm_jit.cache import LIBRARY_NAME
from fbgemm_jit.jit.target import host_target

# The linker exports these marks if another library, such as libc++, does.
SECTION_ENDS = {"__bss_start", "_edata", "_end"}


@pytest.fixture
def libraries():
    found = sorted((settings.cache_dir() / host_target().folder_name).glob(f"*/{LIBRARY_NAME}"))
    assert len(found) > 1
    return found


def output_of(*command):
    return subprocess.check_output(command, text=True)


def symbols(library, *options):
    """Pairs of nm's letter for the kind, and the name."""
    return re.findall(r"(\S) (\S+)$", output_of("nm", *options, library), re.MULTILINE)


def test_a_kernel_exports_its_entry_alone(libraries):
    """Any other symbol could bind to another variant's, as GNU's unique ones always do."""
    for library in libraries:
        names = {name for _, name in symbols(library, "--dynamic", "--defined-only")}
        assert names - SECTION_ENDS == {"fj_run"}, library


def test_a_kernel_has_no_variable_that_outlives_a_call(libraries):
    for library in libraries:
        variables = [name for kind, name in symbols(library) if kind in "bBdDuV"]
        # The C runtime's own have no mangled names.
        assert not [name for name in variables if name.startswith("_Z")], library


def test_a_kernel_needs_the_c_library_alone(libraries):
    """So neither OpenMP nor a C++ runtime, of which torch has brought its own."""
    for library in libraries:
        for kind, name in symbols(library, "--dynamic", "--undefined-only"):
            assert kind == "w" or "@GLIBC_" in name, (library, name)


INSTRUCTIONS = {
    "avx2": [r"vcvtph2ps\s.*ymm", r"vcvtps2ph\s.*ymm", r"vfmadd\w+ps\s.*ymm", r"vsqrtps\s.*ymm"],
    "avx512": [r"vcvtph2ps\s.*zmm", r"vcvtps2ph\s.*zmm", r"vfmadd\w+ps\s.*zmm", r"vsqrtps\s.*zmm"],
    "generic": [r"addps\s.*xmm", r"mulps\s.*xmm"],
    "neon": [r"fcvtl\sv\d+\.4s", r"fcvtn\sv\d+\.4h", r"fmla\sv\d+\.4s", r"fsqrt\sv\d+\.4s"],
}


def test_a_level_uses_its_vector_instructions(libraries):
    isa = host_target().architecture
    is_foreign = isa == "neon" and platform.machine() != "aarch64"
    objdump = "aarch64-linux-gnu-objdump" if is_foreign else "objdump"
    unseen = INSTRUCTIONS[isa]
    for library in reversed(libraries):
        code = output_of(objdump, "--disassemble", "--no-show-raw-insn", library)
        unseen = [pattern for pattern in unseen if not re.search(pattern, code)]
        if not unseen:
            break
    assert not unseen
