"""A library's calls of its CUDA kernels, whose source runs on the host."""

import itertools
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fbgemm_jit.aot import builder
from fbgemm_jit.jit import loader
from fbgemm_jit.jit.source import Source
from fbgemm_jit.jit.target import Target
from tests.export import replay
from tests.export.cases import OPERATORS, other_calls, valid_calls
from tests.export.support import export_for, replayed
from tests.stand_in import backend as stand_in

LOOKUPS = "weights", "batch sizes", "keyed", "uint8", "no kept rows", "FBGEMM shared"


@pytest.fixture
def scheduler(can_export, monkeypatch, tmp_path):
    """Has libraries built for the stand-in. Gives the library that runs their threads."""
    flags = tuple(flag for flag in stand_in.target().flags if "sanitize" not in flag)
    build, read_header = loader.build, Source._read_header

    def build_for_either(source, target, *others):
        (stand_in.build if target.backend == "cuda" else build)(source, target, *others)

    def read_stand_in(source, name):
        read_header(source, name)
        if name == "host/gpu.h":
            source.headers[name] = Path(__file__).with_name("stand_in_gpu.h").read_text()

    monkeypatch.setattr(builder, "named_target", lambda name: Target("cuda", name, flags))
    monkeypatch.setattr(loader, "build", build_for_either)
    monkeypatch.setattr(Source, "_read_header", read_stand_in)
    path = tmp_path / "scheduler.so"
    stand_in.compile_library(stand_in.HERE / "scheduler.cpp", path, "-O2", "-fcf-protection=none")
    return str(path)


def test_a_gpu_gives_the_cpus_results_and_refuses_the_same_requests_at_once(scheduler, tmp_path):
    valid = {group: valid_calls(group, seeds=3) for group in (*OPERATORS, *LOOKUPS)}
    export_for([*itertools.chain(*valid.values())], path := tmp_path / "gpu.so", targets="sm_80")
    calls = [call for g in valid for call in (*valid[g], *other_calls(g, valid[g], 20))]
    found = replayed(calls, path, LD_PRELOAD=scheduler)
    assert {name.split()[0] for name in found["opened"]} == {"host", "sm_80"}
    same_words = 0
    for call, ours in zip(calls, found["outcomes"], strict=True):
        theirs = replay.outcome(*call)
        assert type(ours) is type(theirs), (ours, theirs, call)
        if isinstance(theirs, str):
            same_words += ours == theirs  # of several faults, a GPU may meet another first
            continue
        for result, expected in zip(tree_leaves(ours[0]), tree_leaves(theirs[0]), strict=True):
            torch.testing.assert_close(result, expected, equal_nan=True, msg=str(call))
    assert same_words > 0.9 * sum(isinstance(each, str) for each in found["outcomes"]) > 100
