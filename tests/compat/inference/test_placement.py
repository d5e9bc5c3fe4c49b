"""The n-bit module with MANAGED and MANAGED_CACHING tables, whose memory here is mapped."""

import copy
import pickle

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.caches import CacheAlgorithm, CacheState
from fbgemm_jit.compat.configs.enums import EmbeddingLocation, RecordCacheMetrics
from fbgemm_jit.compat.inference import module as inference
from fbgemm_jit.runtime import host_memory
from tests.compat.inference.modules import (
    batch,
    call,
    ours,
    pruning,
    quantized_rows,
    specs_for,
    theirs,
)
from tests.compat.inference.test_graphs import compiled, exported, scripted
from tests.compat.twins import sharing_tensors
from tests.embedding.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

DEVICE, MANAGED, CACHING = map(EmbeddingLocation, range(3))
TABLES = [(200, 16, "int8"), (9, 16, "int8"), (70, 16, "int4")]
ROWS = [200, 9, 70]
COUNTED = {"record_cache_metrics": RecordCacheMetrics(True, True), "gather_uvm_cache_stats": True}


def located(tables, places):
    return [(*spec[:4], place) for spec, place in zip(specs_for(tables), places, strict=True)]


@pytest.fixture
def managed(device, monkeypatch):
    """Makes a module as for a GPU, on any device."""

    def make(places=(CACHING, DEVICE, CACHING), tables=TABLES, **options):
        with monkeypatch.context() as patch:
            if device.type == "cpu":
                patch.setattr(inference, "checked_device", lambda *_: (False, device))
            specs = located(tables, places)
            return ours(tables, device, embedding_specs=specs, uvm_host_mapped=True, **options)

    return make


def check(modules, inputs):
    assert_same_bits(*(call(module, *inputs) for module in modules))


@pytest.mark.parametrize("places", [(MANAGED,) * 3, (CACHING,) * 3, (CACHING, DEVICE, MANAGED)])
@pytest.mark.parametrize(
    "options",
    [
        {"cache_assoc": 1, "enforce_hbm": True},
        {"cache_algorithm": CacheAlgorithm.LFU, "cache_sets": 1, **COUNTED},
    ],
)
def test_results_are_those_of_ordinary_tables(device, managed, places, options):
    common = {"feature_table_map": [2, 0, 1, 0], "index_remapping": [pruning(300, 200), None, None]}
    modules = ours(TABLES, device, **common), managed(places, **common, **options)
    for step in range(4):
        inputs = batch([70, 300, 9, 300], 12)
        inputs[0][0] = 999
        if step % 2:
            modules[1].prefetch(*(each.to(device) for each in inputs))
        check(modules, inputs)
    is_unified = host_memory.allocation_of(modules[1].weights_uvm) is not None
    assert is_unified == (device.type == "cuda" and "enforce_hbm" not in options)


@pytest.mark.parametrize("places", [(CACHING, MANAGED), (MANAGED, CACHING), (CACHING, DEVICE)])
def test_a_shard_with_no_rows(device, managed, places):
    tables, inputs = [(0, 16, "int8"), TABLES[1]], batch([9], 6)
    inputs = inputs[0], torch.cat([inputs[1][:1].repeat(6), inputs[1]])
    rows = [tuple(part[:0] for part in quantized_rows(tables[1:])[0]), *quantized_rows(tables[1:])]
    modules = ours(tables, device, weight_lists=rows), managed(places, tables, weight_lists=rows)
    check(modules, inputs)


def test_the_layout_is_the_wheels():
    places, features = (CACHING, DEVICE, CACHING), [2, 0, 1, 0]
    options = {"embedding_specs": located(TABLES, places), "feature_table_map": features}
    options |= {"cache_sets": 3, "weight_lists": None}
    for more in ({}, {"cache_algorithm": CacheAlgorithm.LFU}, {"cache_assoc": 1}):
        modules = (
            ours(TABLES, "meta", **options, **more),
            theirs(TABLES, device="meta", **options, **more),
        )
        for name in ("uvm_size", "dev_size", "max_D_cache", "weights_physical_offsets"):
            assert getattr(modules[0], name) == getattr(modules[1], name)
        shapes = [{k: (v.shape, v.dtype) for k, v in m.state_dict().items()} for m in modules]
        assert shapes[0] == shapes[1]


def test_the_size_and_numbering_of_the_cache(device, managed):
    module = managed(cache_load_factor=0.5)
    state = CacheState.construct(ROWS, [CACHING, DEVICE, CACHING], [0, 1, 2])
    assert module.cache_hash_size_cumsum.tolist() == state.cache_hash_size_cumsum
    assert module.cache_index_table_map.tolist() == state.cache_index_table_map
    assert module.lxu_cache_state.shape == (5, 32)
    module.update_cache_load_factor(0.1)
    module.prefetch_32way(torch.tensor([201, 270], device=device))
    assert module.lxu_cache_state.unique().tolist() == [-1, 201]
    held = module.lxu_cache_weights[module.lxu_cache_state.flatten() == 201]
    assert torch.equal(held[0, :16], module.split_embedding_weights(False)[2][0][1])
    module.reset_cache_states()
    assert module.lxu_cache_state.tolist() == [[-1] * 32]
    for options in ({"cache_load_factor": 0}, {"cache_assoc": 64}):
        with pytest.raises(AssertionError, match=next(iter(options))):
            managed(**options)


def test_counters(device, managed):
    module = managed(cache_sets=8, **COUNTED)
    inputs = torch.tensor([5, 5, 6, 1, 5], device=device), torch.tensor([0, 3, 4, 5], device=device)
    module.prefetch(*inputs)
    module(*inputs), module(*inputs)
    assert module.get_cache_miss_counter().tolist() == [1, 3, 6, 10]
    assert module.get_table_wise_cache_miss().tolist() == [2, 0, 1]
    assert module.get_uvm_cache_stats().tolist() == [2, 10, 6, 3, 0, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_leaves_the_cache_stale(device, managed, mode):
    with mode():
        modules = managed([MANAGED] * 3), managed(cache_sets=9)
        inputs, other = batch(ROWS, 30), managed(cache_sets=9)
        kept = {module: module.split_embedding_weights()[0][0] for module in modules}
        row, data = int(inputs[0][0]), torch.full((1, 32), 48, dtype=torch.uint8, device=device)
        call(other, *inputs)
        for write in (
            lambda m: m.embedding_inplace_update([0], [[row]], [data]),
            lambda m: m.embedding_inplace_update_internal([0], [row], data[0] + 1),
            lambda m: kept[m].fill_(3),
            lambda m: m.split_embedding_weights()[2][0].data.fill_(7),
            lambda m: m is modules[1] and m.load_state_dict(other.state_dict()),
            lambda m: m.assign_embedding_weights(quantized_rows(TABLES)),
        ):
            check(modules, inputs)
            for module in modules:
                write(module)
            check(modules, inputs)
        copies = copy.deepcopy(modules[1]), pickle.loads(pickle.dumps(modules[1]))
        kept[modules[1]].zero_()
    for each in copies:
        check([modules[0], each], inputs)


@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_another_modules_cache(device, managed, sets, assign):
    modules, other = (ours(TABLES, device), managed(cache_sets=1)), managed(cache_sets=sets)
    inputs = batch(ROWS, 60)
    check(modules, inputs)
    call(other, *batch(ROWS, 5))
    modules[1].load_state_dict(other.state_dict(), assign=assign)
    check(modules, inputs)


@pytest.mark.parametrize("operator", ["populate", "update"])
def test_operators_on_the_modules_tensors(device, managed, operator):
    modules, inputs = (managed([MANAGED] * 3), managed(cache_sets=1)), batch(ROWS, 60)
    check(modules, inputs)
    for m in modules if operator == "update" else ():
        ids = [torch.as_tensor(x, device=device) for x in ([0] * 200, range(200), [0] * 200)]
        fj.ops.emb_inplace_update(
            *(m.weights_dev, m.weights_uvm, m.weights_placements, m.weights_offsets),
            *(m.weights_tys, m.D_offsets, m.weights_uvm.new_full((32,), 48), *ids, 16),
        )
    for m in modules[1:] if operator == "populate" else ():
        fj.ops.lru_cache_populate_byte(
            *(m.weights_uvm, m.cache_hash_size_cumsum, m.total_cache_hash_size),
            *(m.cache_index_table_map, m.weights_offsets, m.weights_tys, m.D_offsets),
            *(torch.arange(100, 140, device=device), m.lxu_cache_state, m.lxu_cache_weights),
            *(1000, m.lxu_state),
        )
    check(modules, inputs)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda module, _: scripted(module), id="script"),
        pytest.param(lambda module, _: torch.fx.symbolic_trace(module), id="fx"),
        pytest.param(exported, id="export"),
        pytest.param(compiled("inductor"), id="compile"),
    ],
)
def test_graphs(device, managed, transform):
    tables = TABLES[:2]
    ordinary, module = ours(tables, device), managed((CACHING, MANAGED), tables, **COUNTED)
    inputs = tuple(each.to(device) for each in batch(ROWS[:2], 20))
    graph = transform(module, inputs)
    for _ in range(2):
        assert_same_bits(graph(*inputs), ordinary(*inputs))
    assert graph.uvm_cache_stats[0] == 2


def test_a_script_prefetches_and_updates(device, managed):
    modules = ours(TABLES, device, row_alignment=16), scripted(managed(cache_sets=9))
    inputs = tuple(each.to(device) for each in batch(ROWS, 20))
    modules[1].prefetch(*inputs)
    assert int(inputs[0][0]) in modules[1].lxu_cache_state
    for module in modules:
        data = torch.full((1, 32), 48, dtype=torch.uint8, device=device)
        module.embedding_inplace_update([0], [[int(inputs[0][0])]], [data])
    assert_same_bits(*(module(*inputs) for module in modules))


def test_moving(device, managed):
    ordinary, module, inputs = ours(TABLES, device), managed(), batch(ROWS)
    for factor in (0.0, 0.5, 1.0):
        module.move_to_device_with_cache(torch.empty(0, device=device).device, factor)
        assert bool(module.lxu_cache_weights.numel()) == (device.type == "cuda" and factor == 0.5)
        check([ordinary, module], inputs)


def test_a_cpu_takes_the_location_but_makes_no_rows():
    for module in (ours(TABLES, weight_lists=None), theirs(TABLES, weight_lists=None)):
        module.reset_weights_placements_and_offsets(torch.device("cpu"), int(CACHING))
        assert module.weights_placements.tolist() == [2] * 3
        with pytest.raises(AssertionError):
            module.initialize_weights()


def test_a_copy_that_keeps_the_tensors_shares_the_rows_and_their_cache(device, managed):
    modules = plain, module = ours(TABLES, device), managed()
    inputs = batch(ROWS, 12)
    check(modules, inputs)
    with sharing_tensors():
        other = copy.deepcopy(module)
    assert other.weights_uvm.data_ptr() == module.weights_uvm.data_ptr()
    check([plain, other], inputs)
    for each in modules:
        each.split_embedding_weights()[0][0].fill_(3)
    check([plain, other], inputs)
