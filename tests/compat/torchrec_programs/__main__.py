"""python -m tests.compat.torchrec_programs SIDE PROGRAM FOLDER [--rank N] [--only TEXT]

Saves what each of the program's scenarios returns, or its traceback, under FOLDER/SIDE.
The side is `wheel`, `ours`, or `newest`, which is ours under the newest release of TorchRec.
"""

import argparse
import importlib
import sys
import traceback
from pathlib import Path

import torch

from tests.compat.processes import NEWEST

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("side", choices=["wheel", "ours", "newest"])
parser.add_argument("program")
parser.add_argument("folder", type=Path)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--only", default="")
run = parser.parse_args()
run.output = run.folder / run.side
run.output.mkdir(parents=True, exist_ok=True)

if run.side == "newest":
    sys.path.insert(0, str(NEWEST))
if run.side != "wheel":
    importlib.import_module("fbgemm_jit").install()

results = {}
for name, scenario in importlib.import_module(f"{__package__}.{run.program}").scenarios(run):
    if run.only in name:
        torch.manual_seed(0)
        try:
            results[name] = scenario()
        except Exception:
            results[name] = traceback.format_exc()
            print(f"{name} failed: {results[name]}", flush=True)
torch.save(results, run.output / f"{run.program}{run.rank}.pt")
