"""Other tables that take raw ids: TorchRec's remapper over the wheel, and TensorFlow's add-on."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import keyed
from benchmarks.contenders import LEARNING_RATE, has_wheel
from benchmarks.shapes import Shape, make_batches

# The Python of an environment that has tensorflow-recommenders-addons.
TFRA_PYTHON = "TFRA_PYTHON"
_BATCHES = 6


def run(shape: Shape = keyed.SHAPES[0]) -> None:
    """The sides take turns at the memory, so these are medians, in ms, and not a race."""
    batches = make_batches(shape, _BATCHES)
    offsets, everything = batches[0].offsets, keyed.as_keys(torch.arange(shape.rows))
    known = [keyed.as_keys(batch.indices) for batch in batches]
    new = [keyed.as_keys(b.indices + i * shape.rows) for i, b in enumerate(batches, 1)]
    grad = torch.randn(shape.batch, shape.dims[0])

    def report(name: str, times: Sequence[float]) -> None:
        print(f"| {name} | {' | '.join(f'{1e3 * each:.0f}' for each in times)} |", flush=True)

    def measure(module: Any, look_up: Callable[[Tensor], Tensor]) -> list[float]:
        module.eval()
        lookup = _median(torch.no_grad()(look_up), known)
        module.train()
        return [lookup, *(_median(lambda k: look_up(k).backward(grad), b) for b in (known, new))]

    print("| Table | Lookup, ms | Step with known keys | With new keys |\n|---|--:|--:|--:|")
    for name, most in (("`KeyedTable`", None), ("`KeyedTable`, full", shape.rows)):
        report(name, measure(*_ours(shape, most, offsets)))
    if has_wheel():
        report("TorchRec's MCH over the wheel, full", measure(*_mch(shape, everything, offsets)))
    if python := os.environ.get(TFRA_PYTHON):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "batches.npz"
            np.savez(path, keys=everything, known=known, new=new, grad=grad, lr=LEARNING_RATE)
            script = Path(__file__).with_name("keyed_tfra.py")
            output = subprocess.check_output([python, script, path], stderr=subprocess.DEVNULL)
        report("TensorFlow's add-on", json.loads(output.splitlines()[-1]))


def _median(call: Callable[[Tensor], object], batches: Sequence[Tensor]) -> float:
    seconds = []
    for keys in batches:
        start = time.perf_counter()
        call(keys)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def _ours(
    shape: Shape, most: int | None, offsets: Tensor
) -> tuple[Any, Callable[[Tensor], Tensor]]:
    tables = keyed.filled(shape, most)
    return tables, lambda keys: tables(keys, offsets)


def _mch(shape: Shape, keys: Tensor, offsets: Tensor) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """It adds keys at every step, as ours does."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as wheel
    from torchrec import JaggedTensor
    from torchrec.modules import mc_modules

    remapper = mc_modules.MCHManagedCollisionModule(
        shape.rows + 1, torch.device("cpu"), mc_modules.LRU_EvictionPolicy(), eviction_interval=1
    )
    spec = shape.rows + 1, shape.dims[0], wheel.EmbeddingLocation.HOST, wheel.ComputeDevice.CPU
    tables = wheel.SplitTableBatchedEmbeddingBagsCodegen(
        [spec], optimizer=wheel.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=LEARNING_RATE
    )

    def remap(keys: Tensor) -> Any:
        return remapper({"id": JaggedTensor(keys, offsets=offsets)})["id"].values()

    remap(keys)
    assert len(remap(keys[:1000]).unique()) == len(keys[:1000]), "it has not taken the keys"
    return remapper, lambda keys: tables(remap(keys), offsets)
