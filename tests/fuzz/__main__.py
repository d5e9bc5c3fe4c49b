"""Runs the property tests with the kernels of both devices built under the sanitizers.

`python -m tests.fuzz --fuzz-seeds 1000` is a long run. Other arguments go to pytest too.
"""

import os
import sys

environment = os.environ | {
    "FBGEMM_JIT_CXXFLAGS": "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
    # A damaged length may ask for a huge result. That has to fail at once, and as an error.
    "ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=256",
}
command = [sys.executable, "-m", "tests.stand_in", "tests/fuzz", "--fuzz-seeds=20", *sys.argv[1:]]
os.execve(sys.executable, command, environment)
