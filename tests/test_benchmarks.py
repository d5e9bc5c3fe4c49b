"""The benchmarks run, and notice a contender that computes something else."""

import pytest
import torch

from benchmarks import gpu, throughput, timing
from benchmarks.contenders import EmbeddingBag, Ours
from benchmarks.shapes import Shape, make_batches

SHAPE = Shape("small", 50, (4, 4, 12), 8, 3, zipf=1.5, ragged=True)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)


def test_every_pass_is_reported(capsys):
    throughput.run([SHAPE], [torch.get_num_threads()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    passes = [row[1] for row in rows if row[0] == "| small"]
    assert passes == ["forward", "SGD step", "rowwise Adagrad step"]


def test_the_gpu_benchmarks_own_code_runs_on_the_cpu(capsys):
    gpu.run([SHAPE], "cpu")
    output = capsys.readouterr().out
    assert all(word in output for word in ("| forward |", "| backward |", "| step |", "cold"))


def test_disagreement_is_noticed():
    sides = {"ours": Ours(SHAPE, "sgd"), "torch": EmbeddingBag(SHAPE, "sgd")}
    sides["ours"].module.hyperparameters["lr"] *= 1.1
    with pytest.raises(AssertionError, match="not close"):
        throughput.check_agreement(SHAPE, sides, make_batches(SHAPE, 1)[0], torch.ones(8, 20))
