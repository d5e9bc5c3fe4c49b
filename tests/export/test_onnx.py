"""Through `to_torch`, ONNX Runtime gives a model's outputs, for batches of any size."""

import pytest
import torch
from torch import nn

import fbgemm_jit as fj
from tests.batches import random_batch
from tests.embedding.support import ADAGRAD

onnxruntime = pytest.importorskip("onnxruntime")
TABLES = fj.Table(10, 3, "user"), fj.Table(20, 3, "item", padding_idx=2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        features = {"a": "user", "b": fj.Feature("item", "mean"), "c": fj.Feature("item", "none")}
        self.flat = fj.TableBatchedEmbedding(TABLES, ADAGRAD)
        self.named = fj.TableBatchedEmbedding(TABLES, ADAGRAD, features=features)
        self.bag = nn.EmbeddingBag(20, 3, mode="max")

    def forward(self, indices, offsets, weights, users, items):
        named = self.named({"a": users, "b": items, "c": items})
        return self.flat(indices, offsets, weights), *named.values(), self.bag(items)


def arguments(size):
    batch = random_batch([10, 20], size, weighted=True)
    dense = torch.randint(10, (size,)), torch.randint(5, (size, 3))
    return batch.indices, batch.offsets, batch.per_sample_weights, *dense


def test_a_quantized_model(tmp_path):
    model, path = fj.quantize(Model()).eval(), tmp_path / "model.onnx"
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 5
    torch.onnx.export(fj.to_torch(model), arguments(6), path, dynamic_shapes=shapes, dynamo=True)
    session = onnxruntime.InferenceSession(path)
    for size in (6, 1, 31):
        call = arguments(size)
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), call, strict=True)}
        found = [*map(torch.from_numpy, session.run(None, feed))]
        torch.testing.assert_close(found, [*model(*call)])
