"""Builds a training module here or in the wheel, from options that name neither's classes."""

import types

import pytest
import torch

from fbgemm_jit.compat.install import exports
from fbgemm_jit.compat.paths import PATHS
from tests.batches import random_batch

SHAPES = [(12, 8), (7, 8)]
# Each table has two adjacent features, without which the wheel's CPU forgets the weight decay.
FEATURES = [0, 0, 1, 1]
_ENUMS = {
    "optimizer": "OptimType",
    "weights_precision": "SparseType",
    "output_dtype": "SparseType",
    "pooling_mode": "PoolingMode",
    "weight_decay_mode": "WeightDecayMode",
    "bounds_check_mode": "BoundsCheckMode",
    "counter_weight_decay_mode": "CounterWeightDecayMode",
    "learning_rate_mode": "LearningRateMode",
    "step_mode": "StepMode",
}
_CONFIGS = {
    "counter_based_regularization": "CounterBasedRegularizationDefinition",
    "cowclip_regularization": "CowClipDefinition",
    "global_weight_decay": "GlobalWeightDecayDefinition",
    "emainplace_mode": "EmainplaceModeDefinition",
    "ensemble_mode": "EnsembleModeDefinition",
    "extra_optimizer_config": "UserEnabledConfigDefinition",
    "tail_id_threshold": "TailIdThreshold",
}
OURS = types.SimpleNamespace(**exports(*PATHS["split_table_batched_embeddings_ops_training"]))


def wheel():
    return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


def translated(library, options):
    def value_of(name, value):
        if name in _CONFIGS:
            return getattr(library, _CONFIGS[name])(**translated(library, value))
        is_named = name in _ENUMS and isinstance(value, str)
        return getattr(library, _ENUMS[name])[value] if is_named else value

    return {name: value_of(name, value) for name, value in options.items()}


def split(library=OURS, shapes=SHAPES, features=FEATURES, device="cpu", place=None, **options):
    """Its rows are the same each time."""
    on_gpu = (place or torch.device(device).type) == "cuda"
    location = library.EmbeddingLocation["DEVICE" if on_gpu else "HOST"]
    kind = library.ComputeDevice.MTIA if place == "mtia" else library.ComputeDevice(on_gpu)
    specs = [(*shape, location, kind) for shape in shapes]
    module = library.SplitTableBatchedEmbeddingBagsCodegen(
        specs, features, device=device, **translated(library, {"learning_rate": 0.1} | options)
    )
    generator = torch.Generator().manual_seed(1)
    for rows in module.split_embedding_weights():
        if rows.is_floating_point():
            rows.copy_(torch.randn(rows.shape, generator=generator))
    return module


def twins(**options):
    return split(**options), split(wheel(), **options)


def batch_for(module, bags=3, **options):
    return random_batch(module.rows_per_table.tolist(), bags, **options)


def feed(module, batch, **options):
    tensors = batch.indices, batch.offsets, batch.per_sample_weights
    device = module.D_offsets.device
    return module(*(t if t is None else t.to(device) for t in tensors), **options)


def train(modules, steps=4, **options):
    """On the same batches, with the same outputs."""
    for _ in range(steps):
        batch = batch_for(modules[0], **options)
        first, *others = outputs = [feed(module, batch) for module in modules]
        grad = torch.randn(first.shape)
        for output in others:
            assert_close(first, output)
        for output in outputs:
            output.backward(grad.to(output))


def assert_close(actual, expected, **options):
    options = {"rtol": 1e-4, "atol": 1e-5, "check_device": False} | options
    torch.testing.assert_close(actual, expected, **options)


def assert_same_state(first, second):
    assert_close(dict(first.state_dict()), dict(second.state_dict()))
