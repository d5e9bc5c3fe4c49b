"""python -m tests.compat.torchrec_programs {wheel,ours} PROGRAM FOLDER [--rank N] [--only TEXT]

Saves what each of the program's scenarios returns, or its traceback, under FOLDER/SIDE.
"""

import argparse
import importlib
import traceback
from pathlib import Path

import torch

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("side", choices=["wheel", "ours"])
parser.add_argument("program")
parser.add_argument("folder", type=Path)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--only", default="")
run = parser.parse_args()
run.output = run.folder / run.side
run.output.mkdir(parents=True, exist_ok=True)

if run.side == "ours":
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
