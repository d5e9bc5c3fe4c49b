"""Runs the scripts that `single` saved, in a process that imports no more than a server would."""

import functools

import fbgemm_gpu  # noqa: F401
import torch


def serve(path):
    return torch.jit.load(path)(*torch.load(path.with_suffix(".inputs")))


def scenarios(run):
    for path in run.output.glob("*.script"):
        yield f"script {path.stem}", functools.partial(serve, path)
