"""The user's flags. The key holds their text, so the text has to say all that they do."""

import itertools
import re
from collections.abc import Sequence

from fbgemm_jit import settings
from fbgemm_jit.errors import InputError

# These choose the toolchain, which the key knows by name alone, or hold text that is not opened.
_HARMLESS = re.compile(
    r"-[DUB]|-ccbin|--compiler-bindir|-isysroot|--sysroot|--gcc-(toolchain|install-dir)"
    r"|-fuse-ld|--ld-path|-Wl,-rpath(?=[,=][^,]*$)|-f(file|debug|macro)-prefix-map"
)
# A compiler runs in a private folder, so it reaches the user's files only by one of these.
_FILE = re.compile(r"/|\.\.|(^|[, =])(@|--?(pre-)?include|-imacros|--options-file|-optf)")
_THIS_MACHINE = re.compile(r"(^|[= ])native\b|(^|[, =])-xHost")
_FAST_MATH = re.compile(
    r"(^|[, =])(-Ofast|--optimize=fast|--?use_fast_math|-[f-]no-(honor-|signed-zeros)"
    r"|-[f-](fast|unsafe|associative|reciprocal|finite)-math|-ffp-model=(fast|aggressive))"
)
_NO_PROGRAM = re.compile(r"^[-@]|\.([ahos]|so|cc?|cpp)$")
_REFUSALS = {
    _FILE: "it reads files that could change while the cache went on serving the old code. "
    "Name the system's own folders in CPATH and LIBRARY_PATH",
    _THIS_MACHINE: "its code differs from one machine to the next, and would crash others that "
    "share the cache. Kernels already use the best instruction set that each machine has",
    _FAST_MATH: "it lets the compiler drop the kernels' rounding and their checks for NaN",
}


def for_host() -> list[str]:
    """Gives the user's checked flags for the host's compiler."""
    return _of(settings.HOST_FLAGS)


def for_nvcc() -> list[str]:
    """Gives the user's checked flags for nvcc."""
    return _of(settings.NVCC_FLAGS)


def compiler() -> str:
    """Gives the text of `CXX`, after checking the flags that follow its programs."""
    try:
        words = settings.compiler_command()
    except InputError:  # it may be an odd path that only the building machine has
        words = []
    _checked("CXX", [*itertools.dropwhile(lambda word: not _NO_PROGRAM.search(word), words[1:])])
    return settings.compiler()


def _of(variables: Sequence[str]) -> list[str]:
    """Gives the checked flags of these environment variables."""
    return [flag for name in variables for flag in _checked(name, settings.words(name))]


def _checked(variable: str, flags: list[str]) -> list[str]:
    """Gives a variable's flags, or refuses one that would make a cached kernel wrong."""
    for before, flag in itertools.pairwise(["", *flags]):
        if _HARMLESS.match(flag) or (_HARMLESS.fullmatch(before) and not flag.startswith("@")):
            continue
        for pattern, reason in _REFUSALS.items():
            if pattern.search(flag):
                raise InputError(f"{variable} must not have {flag!r}: {reason}")
    return flags
