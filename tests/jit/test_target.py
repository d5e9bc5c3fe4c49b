"""No kernel is chosen that the CPU cannot run, whatever torch reports."""

import platform
import sys

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.jit import target

HASWELL = "sse2 avx avx2 fma f16c"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("features", "reported", "is_forced", "best", "refused"),
    [
        (SKYLAKE, "AVX512", False, "avx512", "neon"),
        (SKYLAKE, "AVX2", False, "avx2", "avx512"),  # as under valgrind
        (HASWELL, "AVX512", True, "avx2", "avx512"),
        (f"{HASWELL} avx512f", "AVX512", True, "avx2", "avx512"),
        ("sse2 avx", "AVX2", True, "generic", "avx2"),
        ("sse2 avx avx2 fma", "AVX2", False, "generic", "avx2"),
        ("", "AVX2", False, "avx2", "avx512"),
        ("", "AVX512", True, "generic", "avx2"),
    ],
)
def test_the_best_level_and_the_next(monkeypatch, features, reported, is_forced, best, refused):
    monkeypatch.setattr(target, "_is_arm", lambda: False)
    monkeypatch.setattr(target, "_cpu_features", features.split)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: reported)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", reported.lower() if is_forced else "")
    monkeypatch.delenv("FBGEMM_JIT_ISA", raising=False)
    assert target.host_target().architecture == best
    monkeypatch.setenv("FBGEMM_JIT_ISA", refused)
    with pytest.raises(fj.InputError, match=f"'{refused}', but this CPU offers only .*{best}"):
        target.host_target()


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux")
def test_the_features_of_this_cpu_are_found():
    assert "sse2" in target._cpu_features()
