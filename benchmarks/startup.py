"""Import plus a first training step, beside the build of an empty `torch/extension.h` extension.

Each runs in a new process, and the clock starts once torch is imported.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ninja

FIRST_STEP = """
import fbgemm_jit as fj
tables = fj.TableBatchedEmbedding([fj.Table(10_000, 64)] * 4, fj.optim.RowwiseAdagrad(lr=0.05))
tables(torch.randint(10_000, (640,)), torch.arange(0, 641, 5)).sum().backward()
tables.synchronize()
"""
# In this order, since the first fills the cache.
_STARTS = {
    "First step, cold": FIRST_STEP,
    "First step, warm": FIRST_STEP,
    "The import alone": "import fbgemm_jit",
}
_ROOT = Path(__file__).parent.parent
_EMPTY_EXTENSION = """
from torch.utils.cpp_extension import load
load("empty", ["empty.cpp"], extra_cflags=["-O3"], build_directory=".")
"""
_TIMED = """
import time, torch
if {device!r} != "cpu":
    torch.set_default_device({device!r})
    torch.zeros(1)
start = time.perf_counter()
{code}
print(time.perf_counter() - start)
"""
_EMPTY_SOURCE = "#include <torch/extension.h>\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}\n"


def run() -> None:
    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append([seconds(code, folder) for code in _STARTS.values()])
    # Once only: it takes longer than all the rest.
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "empty.cpp").write_text(_EMPTY_SOURCE)
        empty = seconds(_EMPTY_EXTENSION, folder)
    medians = dict(zip(_STARTS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print("| Start | Seconds | Share of the empty extension |\n|---|--:|--:|")
    for name, taken in {"Empty extension": empty, **medians}.items():
        print(f"| {name} | {taken:.2f} | 1/{empty / taken:.1f} |")


def seconds(code: str, folder: str, device: str = "cpu") -> float:
    """Runs `code` with `folder` as the working folder and the kernel cache."""
    compileall.compile_dir(_ROOT / "fbgemm_jit", quiet=1)  # as pip does when it installs
    timed = _TIMED.format(code=code, device=device)
    environment = {
        **os.environ,
        "FBGEMM_JIT_CACHE_DIR": folder,
        "PYTHONPATH": str(_ROOT),
        "PATH": ninja.BIN_DIR + os.pathsep + os.environ["PATH"],
    }
    command = [sys.executable, "-c", timed]
    return float(subprocess.check_output(command, cwd=folder, env=environment))
