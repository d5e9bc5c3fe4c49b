"""What TorchRec does in one process: jagged tensors, fused DLRM, and quantized serving."""

import copy
import functools
import types
from unittest import mock

import torch
import torchrec
from torchrec.distributed import quant_embedding, quant_embeddingbag, sharding_plan
from torchrec.distributed.batched_embedding_kernel import BatchedFusedEmbeddingBag
from torchrec.distributed.embedding_types import EmbeddingComputeKernel, GroupedEmbeddingConfig
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.mc_modules import InferManagedCollisionCollectionSharder
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.distributed.utils import copy_to_device
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import (
    DEFAULT_FUSED_PARAMS,
    quantize_inference_model,
    shard_quant_model,
)
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.modules.tensor_pool import TensorPool
from torchrec.pt2.utils import register_fake_classes
from torchrec.quant import embedding_modules as quantized_modules
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias
from torchrec.sparse import jagged_tensor

from tests.compat.torchrec_programs import cases, models, plain, sharded_modules

CPU = torch.device("cpu")
QUANTIZED_PLACEMENTS = {
    "table_wise": sharding_plan.table_wise(1, compute_kernel="quant"),
    "row_wise": sharding_plan.row_wise(compute_kernel="quant"),
    "column_wise": sharding_plan.column_wise([0, 1], compute_kernel="quant"),
}


def contents(jagged):
    return [jagged.values(), jagged.weights_or_none(), jagged.lengths(), jagged.offsets()]


def keyed_jagged_tensors(variable):
    features = models.keyed(cases.batch(0, variable=variable), weighted=True, variable=variable)
    halves = features.split([1, 3])
    return {
        "whole": contents(features),
        "length_per_key": features.length_per_key(),
        "permute": contents(features.permute([3, 0, 2, 1])),
        "repeat": contents(features.permute([1, 1, 3])),
        "split": [contents(half) for half in halves],
        "concat": contents(torchrec.KeyedJaggedTensor.concat([features, features])),
        "to_dict": {name: contents(jagged) for name, jagged in features.to_dict().items()},
        "padded": features["item"].to_padded_dense(3, padding_value=-1),
        "padded weights": features["item"].to_padded_dense_weights(5),
    }


def keyed_tensors():
    values = [torch.randn(5, 12, requires_grad=True), torch.randn(5, 11, requires_grad=True)]
    groups = [["d", "a"], ["b", "c", "e"]]
    ways = {
        "regroup": torchrec.KeyedTensor.regroup,
        "permute_multi_embedding": jagged_tensor.permute_multi_embedding,
        "regroup_kts": jagged_tensor.regroup_kts,
        "module": lambda tensors, groups: list(
            KTRegroupAsDict(groups, ["x", "y"])(tensors).values()
        ),
    }
    results = {}
    for name, regroup in ways.items():
        tensors = [
            torchrec.KeyedTensor(["a", "b"], [4, 8], values[0]),
            torchrec.KeyedTensor(["c", "d", "e"], [3, 2, 6], values[1]),
        ]
        outputs = list(regroup(tensors, groups))
        gradients = [torch.randn_like(output) for output in outputs]
        results[name] = outputs, torch.autograd.grad(outputs, values, gradients)
    return results


def integer_pool():
    """It keeps each half of an integer as the bits of a float32."""
    pool = KeyedJaggedTensorPool(4, {"f": 2}, torch.int64, device=CPU, enable_uvm=True)
    values, lengths = torch.tensor(cases.POOLED_INTEGERS), torch.tensor([2, 2])
    pool.update(torch.tensor([1, 3]), torchrec.KeyedJaggedTensor(["f"], values, lengths=lengths))
    return pool.lookup(torch.tensor([1, 3])).values()


def partial_load(writes):
    """TorchRec caches tables only on a GPU, so this gives its `purge` a cached module."""
    from tests.compat.training.modules import batch_for, feed
    from tests.compat.training.test_placement import placed

    modules = placed(CPU), placed(CPU, ["DEVICE"] * 4)
    batch = batch_for(modules[0], 6)
    for module in modules:
        views = module.split_embedding_weights()
        feed(module, batch).sum().backward()
        for view in views if writes else ():
            view.fill_(1)
        BatchedFusedEmbeddingBag.purge(types.SimpleNamespace(_emb_module=module))
    return [module.split_embedding_weights() for module in modules]


def copied_model():
    """TorchRec's copy keeps the rows, so a step of either module is one of the other."""
    from tests.compat.training.test_placement import train, twins

    module, expected = twins(CPU)
    train([module, expected])
    (other,) = copy_to_device(torch.nn.Sequential(module), CPU, CPU)
    for each in (other, module, other):
        train([each, expected], 2)
    return [each.split_embedding_weights() for each in (module, expected)]


def stashed_cache():
    """Gives whether each forward loaded its batch, and the rows beside those of a plain module."""
    from tests.compat.training.modules import batch_for, feed
    from tests.compat.training.test_placement import FEATURES, twins

    module, expected = twins(CPU, cache_sets=8)
    config = mock.Mock(spec=GroupedEmbeddingConfig)
    config.embedding_tables = [mock.Mock(compute_kernel=EmbeddingComputeKernel.FUSED_UVM_CACHING)]
    kernel = types.SimpleNamespace(_config=config, _emb_module=module)
    lookup = types.SimpleNamespace(_emb_modules=[kernel], _feature_splits=[len(FEATURES)])
    loaded, keys = [], list("abcde")
    for _ in range(3):
        batch = batch_for(module, 6)
        outputs = [feed(each, batch) for each in (module, expected)]
        loaded.append(torch.isin(batch.ids[0], module.lxu_cache_state).all().item())
        features = torchrec.KeyedJaggedTensor(keys, batch.indices, offsets=batch.offsets)
        assert MemoryStashingManager.stash_emo_cache(lookup, features)
        MemoryStashingManager.restore_emo_cache()
        torch.stack(outputs).sin().sum().backward()
    return loaded, [each.split_embedding_weights() for each in (module, expected)]


def tensor_pool():
    pool = TensorPool(10, 4, torch.float32, device=CPU, enable_uvm=True)
    pool.update(torch.tensor([7, 2]), torch.randn(2, 4))
    return pool.lookup(torch.tensor([2, 3, 7]))


def dlrm(optimizer, fused=True):
    model = DLRM(models.collection("cpu"), 3, [8, cases.DIM], [8, 1])
    dense = [tensor for key, tensor in model.named_parameters() if "sparse_arch" not in key]
    optimizer_class, options = models.FUSED_OPTIMIZERS[optimizer], {"lr": cases.LR, "eps": 1e-3}
    inputs, labels = torch.randn(cases.BATCH, 3), torch.rand(cases.BATCH, 1)
    if fused:
        model = fuse_embedding_optimizer(model, optimizer_class, options, CPU)
    bags = model.sparse_arch.embedding_bag_collection
    tables = {table: bags.embedding_bags[table].weight for table in cases.ROWS}
    for table, rows in cases.first_rows().items():
        tables[table].detach().copy_(rows)
    unfused = None if fused else optimizer_class(tables.values(), **options)
    dense_optimizer, losses = torch.optim.SGD(dense, cases.LR), []
    for step in range(cases.STEPS):
        batch = cases.batch(step)
        logits = model(inputs, models.keyed(batch))
        losses.append(torch.nn.functional.binary_cross_entropy_with_logits(logits, labels))
        dense_optimizer.zero_grad()
        losses[-1].backward()
        dense_optimizer.step()
        if unfused:
            plain.step_used_rows(unfused, tables, [batch])
    rows = {table: rows.detach().clone() for table, rows in tables.items()}
    return {"losses": torch.stack(losses).detach(), "rows": rows}


def quantized(dtype=torch.int8, split_scale_bias=False, **kind):
    model = models.Lookup(models.collection("cpu", **kind))
    rows = cases.first_rows()
    model.load_state_dict({key: rows[models.table_in(key)] for key in model.state_dict()})
    if split_scale_bias:
        quant_prep_enable_quant_state_dict_split_scale_bias(model.tables)
    return quantize_inference_model(model, quantization_dtype=dtype)


def serve(dtype=torch.int8, **kind):
    model = quantized(dtype, **kind)
    with torch.inference_mode():
        outputs = model(models.keyed(cases.batch(0), kind.get("weighted", False)))
    return {"outputs": outputs, "shapes": {key: x.shape for key, x in model.state_dict().items()}}


def sharded(way, sequences=False):
    model = quantized(split_scale_bias=True, sequences=sequences)
    sharder = (
        QuantEmbeddingCollectionSharder if sequences else QuantEmbeddingBagCollectionSharder
    )(fused_params=DEFAULT_FUSED_PARAMS)
    state = copy.deepcopy(model.state_dict())
    model = shard_quantized(model, sharder, QUANTIZED_PLACEMENTS[way])
    model.load_state_dict(
        {key: rows for key, rows in state.items() if ".tbes." not in key}, strict=False
    )
    return model


def shard_quantized(model, sharder, placement):
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, dict.fromkeys(cases.ROWS, placement), sharder, 2, 2, "cpu"
    )
    set_propogate_device(True)
    model, _ = shard_quant_model(
        model, 2, "cpu", "cpu", [sharder], sharding_plan=ShardingPlan({"tables": plan})
    )
    return model


def serve_position_weighted():
    model = sharded_modules.Flat(sharded_modules.Flat(sharded_modules.position_weighted(CPU)))
    for parameter in model.parameters():
        parameter.data.normal_()
    model = quantize_inference_model(model).tables
    sharder = quant_embeddingbag.QuantFeatureProcessedEmbeddingBagCollectionSharder
    return serve_shards(model, sharder(DEFAULT_FUSED_PARAMS), QUANTIZED_PLACEMENTS["table_wise"])


def serve_collisions(sequences):
    tables = sharded_modules.managed_collisions(sequences, CPU)
    for step in range(2):  # which fills the maps of ids
        tables(models.keyed(cases.batch(step)))
    kind, sharder, inner = (
        quantized_modules.QuantManagedCollisionEmbeddingBagCollection,
        quant_embeddingbag.QuantManagedCollisionEmbeddingBagCollectionSharder,
        QuantEmbeddingBagCollectionSharder,
    )
    if sequences:
        kind = quantized_modules.QuantManagedCollisionEmbeddingCollection
        sharder = quant_embedding.QuantManagedCollisionEmbeddingCollectionSharder
        inner = QuantEmbeddingCollectionSharder
    model = sharded_modules.Flat(tables.eval())
    quant_prep_enable_quant_state_dict_split_scale_bias(tables)
    model = quantize_inference_model(model, {torch.typename(type(tables)): kind})
    assert isinstance(model.tables, kind)
    sharder = sharder(inner(DEFAULT_FUSED_PARAMS), InferManagedCollisionCollectionSharder())
    return serve_shards(model, sharder, QUANTIZED_PLACEMENTS["row_wise"])


@torch.no_grad()
def serve_shards(model, sharder, placement):
    """TorchRec does not carry these modules' rows over to their shards, so they are drawn anew."""
    model = shard_quantized(model, sharder, placement)
    for tables in model.tables.tbes_configs():
        for rows in tables.split_embedding_weights_with_scale_bias(split_scale_bias_mode=2):
            for part in rows:
                part.copy_(torch.randint(1, 60, part.shape))
    return model(models.keyed(cases.batch(0)))


def serve_sharded(way, sequences=False):
    return sharded(way, sequences)(models.keyed(cases.batch(0)))


class FromTensors(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, values: torch.Tensor, lengths: torch.Tensor):
        keys = list(cases.TABLE_OF)
        return self.model(torchrec.KeyedJaggedTensor(keys, values, lengths=lengths))


def tensors(step):
    features = models.keyed(cases.batch(step))
    return features.values(), features.lengths()


def script(build, path):
    model = FromTensors(build())
    model(*tensors(0))
    traced = symbolic_trace(model, leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"])
    scripted = torch.jit.script(traced)
    scripted.save(path)
    torch.save(tensors(1), path.with_suffix(".inputs"))
    return {"eager": model(*tensors(1)), "converted": scripted(*tensors(1))}


def export(strict):
    register_fake_classes()
    model = FromTensors(quantized())
    model(*tensors(0))  # TorchRec's first call stores the order of the features
    shapes = {0: torch.export.Dim.DYNAMIC}, None
    program = torch.export.export(model, tensors(0), dynamic_shapes=shapes, strict=strict)
    return {"eager": model(*tensors(1)), "converted": program.module()(*tensors(1))}


def scenarios(run):
    # TorchRec's copies patch this class, which a CPU build of torch lacks.
    vars(torch._C._distributed_c10d).setdefault("ProcessGroupNCCL", type("NCCL", (), {}))
    call = functools.partial
    yield "keyed jagged tensors", call(keyed_jagged_tensors, False)
    yield "keyed jagged tensors variable", call(keyed_jagged_tensors, True)
    yield "keyed tensors", keyed_tensors
    yield "tensor pool", tensor_pool
    yield "integer pool", integer_pool
    if run.side != "wheel":  # whose cache needs a GPU
        yield from ((f"partial load {w}", call(partial_load, w)) for w in (False, True))
        yield "copied model", copied_model
        yield "stashed cache", stashed_cache
    for optimizer in models.FUSED_OPTIMIZERS:
        # The CPU wheel has no Adam, so torch's own tables and optimizer stand in.
        fused = run.side != "wheel" or optimizer != "adam"
        yield f"dlrm {optimizer}", call(dlrm, optimizer, fused)
    yield "serve int8", serve
    yield "serve int4", call(serve, torch.quint4x2)
    yield "serve fp16", call(serve, torch.float16)
    yield "serve weighted", call(serve, weighted=True)
    yield "serve sequences", call(serve, sequences=True)
    for way in cases.SHARDINGS[:3]:
        yield f"serve {way}", call(serve_sharded, way)
        if way != "column_wise":  # which TorchRec refuses on the CPU
            yield f"serve {way} sequences", call(serve_sharded, way, True)
    yield "serve position weights", serve_position_weighted
    yield "serve collisions bags", call(serve_collisions, False)
    yield "serve collisions sequences", call(serve_collisions, True)
    yield "script plain", call(script, quantized, run.output / "plain.script")
    yield "script sharded", call(script, call(sharded, "table_wise"), run.output / "sharded.script")
    yield "export", call(export, False)
    if run.side != "wheel":  # torch refuses the queue that the wheel's module holds
        yield "export strict", call(export, True)
