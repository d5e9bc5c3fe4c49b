"""The key-value modules by themselves, in what TorchRec's scenarios do not reach."""

import copy
import gc
import pickle

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.enums import BoundsCheckMode, ComputeDevice, EmbeddingLocation
from fbgemm_jit.compat.configs.key_value import BackendType, EvictionPolicy, KVZCHParams
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import WeightDecayMode
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_jit.compat.key_value.inference import KVEmbeddingInference
from fbgemm_jit.compat.key_value.training import SSDTableBatchedEmbeddingBags
from fbgemm_jit.compat.training.split import SplitTableBatchedEmbeddingBagsCodegen

DIM = 8


def virtual(policy=None, **options):
    """It has the ids from 200 to 399."""
    params = KVZCHParams([(2, 4)], [100], eviction_policy=policy or EvictionPolicy())
    options = {"backend_type": BackendType.DRAM, "kv_zch_params": params, **options}
    return SSDTableBatchedEmbeddingBags([(400, DIM)], None, 1, "", **options)


def train(module, *ids):
    module(torch.tensor(ids), torch.tensor([0, len(ids)])).sum().backward()


def held(module):
    return module.split_embedding_weights()[1][0].flatten().tolist()


@pytest.mark.parametrize("is_allocated", [False, True])
def test_variable_batches_and_options_equal_the_split_modules(tmp_path, is_allocated):
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.3, "eps": 0.1}
    options |= {"weight_decay": 0.2, "weight_decay_mode": WeightDecayMode.L2}
    options |= {"gradient_clipping": True, "max_gradient": 5.0}
    ours = SSDTableBatchedEmbeddingBags([(9, DIM)] * 2, [0, 1, 0], 1, str(tmp_path), **options)
    specs = [(9, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)] * 2
    split = SplitTableBatchedEmbeddingBagsCodegen(specs, [0, 1, 0], device="cpu", **options)
    pairs = list(
        zip(ours.split_embedding_weights()[0], split.split_embedding_weights(), strict=True)
    )
    for mine, theirs in pairs:
        theirs.copy_(mine)
    ids, offsets, found = torch.arange(18) * 5 % 9, torch.arange(10) * 2, []
    ours.prefetch(ids, offsets, batch_size_per_feature_per_rank=[[1, 2], [3, 0], [2, 1]])
    for module in (ours, split):
        given = {"batch_size_per_feature_per_rank": [[1, 2], [3, 0], [2, 1]]}
        if is_allocated:
            starts = DIM * torch.tensor([[9, 6, 4], [2, 1, 0]])
            given |= {"vbe_output": torch.zeros(10 * DIM), "vbe_output_offsets": starts}
        weights = torch.linspace(0, 1, 18).requires_grad_()
        given |= {"feature_requires_grad": torch.tensor([1, 0, 1], dtype=torch.int32)}
        output = module(ids, offsets, per_sample_weights=weights, **given)
        output.backward(torch.arange(len(output)) / 8)
        found.append((output, weights.grad, module.split_optimizer_states()))
    torch.testing.assert_close(*found)
    for mine, theirs in pairs:
        torch.testing.assert_close(mine.full_tensor(), theirs)


@pytest.mark.parametrize("kind", ["ordinary", "DRAM", "SSD"])
def test_two_weighted_lookups_share_a_backward_pass_as_in_the_split_module(tmp_path, kind):
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.3}
    specs = [(4000, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)]
    split = SplitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **options)
    options |= {"ssd_uniform_init_lower": 0.5, "ssd_uniform_init_upper": 0.5}
    if kind != "ordinary":
        options |= {"kv_zch_params": KVZCHParams([(0, 1)], [4000])}
        options |= {"backend_type": BackendType[kind]}
    ours = SSDTableBatchedEmbeddingBags([(4000, DIM)], None, 1, str(tmp_path), **options)
    split.split_embedding_weights()[0].fill_(0.5)
    ids, found = torch.arange(4000).flip(0), []
    for module in (ours, split):
        weights = torch.linspace(1, 2, 4000).requires_grad_()
        first, second = (  # of which the second makes a virtual table grow
            module(ids[:n], torch.arange(n + 1), per_sample_weights=weights[:n]) for n in (5, 4000)
        )
        (first.sum() + second.sum()).backward()
        found.append((weights.grad, module(ids, torch.arange(4001))))
    torch.testing.assert_close(*found)


def test_files_go_with_their_module_and_views_outlive_them(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    module = SSDTableBatchedEmbeddingBags([(9, DIM)] * 2, None, 1, ",".join(map(str, folders)))
    assert [len(list(folder.glob("*/*.table"))) for folder in folders] == [1, 1]
    rows = module.split_embedding_weights(no_snapshot=False)[0][0]
    kept = copy.deepcopy(rows)
    assert kept.data_ptr() != rows.data_ptr()
    del module
    gc.collect()
    assert not list(tmp_path.glob("*/*")) and torch.equal(rows, kept)


def test_stray_ids_are_repaired_aloud_or_refused(caplog):
    module, ids = virtual(), torch.tensor([7, 200, -5], dtype=torch.int32)
    module(ids, torch.tensor([0, 3]))
    assert held(module) == [200, 207] and ids.tolist() == [7, 200, -5]
    assert "out of range" in caplog.text
    with pytest.raises(fj.InputError, match="is -1"):
        train(module, 8, -1)
    for mode in (BoundsCheckMode.FATAL, BoundsCheckMode.NONE):
        with pytest.raises((fj.Error, IndexError), match="200"):
            train(module := virtual(bounds_check_mode=mode), 8, 200)
        assert held(module) == []


def test_rounds_come_by_steps_and_zero_turns_them_off():
    policy = EvictionPolicy(1, 1, 3, None, [2], None, [1.0], interval_for_sufficient_eviction_s=0)
    for threshold, last in [(2, [201, 204]), (0, [201, 202, 203, 204])]:
        module = virtual(policy._replace(counter_thresholds=[threshold]))
        train(module, 1, 2)
        train(module, 1, 3)
        assert held(module) == [201, 202, 203]
        train(module, 4)
        assert held(module) == last


def test_rounds_wait_for_the_memory_limit():
    row_bytes = 16 + 4 * DIM + 4
    module = virtual(EvictionPolicy(2, 1, None, 3 * row_bytes / 2**30, [2], None, [1.0]))
    for key in (1, 2, 3, 4):
        train(module, key)
    assert held(module) == [201, 202, 203, 204]
    train(module, 5)
    assert held(module) == [205]


def test_a_lone_module_is_saved_and_copied_whole():
    module = virtual(EvictionPolicy(3, 1, None, None, [2], None, [1.0]))
    train(module, 1, 2)
    train(module, 1)
    loaded = virtual(module.kv_zch_params.eviction_policy)
    loaded.load_state_dict(module.state_dict())
    copies = loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
    for each in (module, *copies):
        train(each, 1, 3)
        assert held(each) == [201, 203]
        torch.testing.assert_close(each.tables.table_values(0), module.tables.table_values(0))
    with pytest.raises(fj.InputError, match="no row for the key 202"):
        module.get_optimizer_state([torch.tensor([[202]])])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"backend_type": BackendType.PS}, "BackendType.PS"),
        ({"backend_type": BackendType.DRAM_SSD}, "BackendType.DRAM_SSD"),
        ({"kv_zch_params": KVZCHParams(embedding_cache_mode=True)}, "embedding_cache_mode"),
        ({"kv_zch_params": KVZCHParams(load_ckpt_without_opt=True)}, "load_ckpt_without_opt"),
        ({"enable_raw_embedding_streaming": True}, "enable_raw_embedding_streaming"),
        ({"optimizer_state_dtypes": {"momentum1": SparseType.BF16}}, "optimizer_state_dtypes"),
        ({"weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}, "DECOUPLE_GLOBAL"),
    ],
)
def test_other_options_are_refused_by_name(options, name):
    with pytest.raises(NotImplementedError, match=name):
        virtual(**options)


def test_served_rows_read_as_the_ordinary_modules():
    kinds = SparseType.INT8, SparseType.FP16
    specs = [("", 6, DIM, kind, EmbeddingLocation.HOST) for kind in kinds]
    options = {"device": "cpu", "output_dtype": SparseType.FP32, "row_alignment": 8}
    ordinary = IntNBitTableBatchedEmbeddingBagsCodegen(specs, **options)
    ordinary.initialize_weights()
    (codes, scaling), (halves, _) = ordinary.split_embedding_weights()
    codes.random_(256)
    scaling.copy_(torch.rand(6, 2).half().view(torch.uint8))
    halves.copy_(torch.rand(6, DIM).half().view(torch.uint8))
    keyed = KVEmbeddingInference(specs, **options, embedding_cache_mode=True)
    padded = [rows for rows, _ in ordinary.split_embedding_weights(False)]
    update = [0, 1], [[*range(6)], [*range(50, 56)]], padded
    with pytest.raises(AssertionError, match="initialize_kv_embedding_cache"):
        keyed.embedding_inplace_update(*update)
    keyed.initialize_kv_embedding_cache()
    keyed.init_tbe_config([0, 50])
    keyed.embedding_inplace_update(*update)
    batch = torch.arange(8) % 6, torch.arange(5) * 2, torch.rand(8)
    assert torch.equal(keyed(*batch), ordinary(*batch))
    with pytest.raises(AssertionError, match="cannot write to keyed tables"):
        keyed.assign_embedding_weights(ordinary.split_embedding_weights())
    with pytest.raises(NotImplementedError, match="cannot be scripted"):
        torch.jit.script(keyed)
    keyed.embedding_trigger_evict(2**32 - 1)
    assert not keyed(*batch).any()
    keyed.fill_random_weights()
    assert keyed.keyed.table_keys(1).tolist() == [*range(6)]
