"""Starts pytest with AddressSanitizer preloaded, so that it guards the ends of every tensor."""

import os
import subprocess
import sys

ASAN_OPTIONS = (
    "abort_on_error=1",  # so that Python prints where it was
    "detect_leaks=0",
    "detect_stack_use_after_return=0",  # it knows nothing of our fibers
    "malloc_context_size=0",
    "quarantine_size_mb=32",
    # What no kernel has written reads as NaN, or as -1.
    "malloc_fill_byte=255",
    f"max_malloc_fill_size={2**24}",
)


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


environment = os.environ | {
    # The sanitizer looks for C++'s `throw` as it starts, and Python itself has none.
    "LD_PRELOAD": f"{library('libasan.so')}:{library('libstdc++.so')}",
    "ASAN_OPTIONS": ":".join([*ASAN_OPTIONS, os.environ.get("ASAN_OPTIONS", "")]),
    "UBSAN_OPTIONS": "abort_on_error=1",
    "OMP_NUM_THREADS": "1",
}
# A fault ends the process, and its report would be lost with a captured file descriptor.
command = [sys.executable, "-m", "pytest", "--cuda-stand-in", "--capture=sys", *sys.argv[1:]]
os.execve(sys.executable, command, environment)
