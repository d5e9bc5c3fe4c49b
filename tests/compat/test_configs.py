"""The enums' and settings' methods against the wheel's. Their signatures are in test_surface."""

# ruff: noqa: B023  (each lambda runs before its loop goes on)

import itertools
import pickle

import pytest
import torch

from fbgemm_jit.compat import unsupported
from fbgemm_jit.compat.configs import enums, feature_gates
from fbgemm_jit.compat.configs.optimizer_types import EmbOptimType
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.configs.streaming import res_bitmap_compact
from tests.compat.twins import (
    assert_same,
    assert_same_or_both_refuse,
    plain,
    wheel_lacks,
    wheel_module,
)

CONFIGS = "split_embedding_configs"
COMMON = "split_table_batched_embeddings_ops_common"


@pytest.mark.parametrize("name", SparseType.__members__)
def test_facts_of_a_sparse_type(name):
    def facts(m):
        kind = m.SparseType[name]
        methods = kind.as_int, kind.as_dtype, kind.bit_rate, kind.align_size, kind.is_float
        config = kind.default_config()
        extras = str(kind), m.sparse_type_to_int(kind), config.config, config.get("exponent_bias")
        return [method() for method in methods], extras

    assert_same(CONFIGS, facts)


def test_sparse_types_from_numbers_and_dtypes():
    for number in range(-1, 11):
        assert_same_or_both_refuse(CONFIGS, lambda m: m.SparseType.from_int(number))
        assert_same_or_both_refuse(CONFIGS, lambda m: m.sparse_type_int_to_dtype(number))
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for dtype, is_mx in itertools.product(dtypes, (False, True)):
        assert_same_or_both_refuse(CONFIGS, lambda m: m.SparseType.from_dtype(dtype, is_mx))


@pytest.mark.parametrize("format", [(4, 7), (5, 15), (4, 14), (2, 0)])
@pytest.mark.parametrize("key", ["exponent_bits", "exponent_bias", "max_position", "other"])
def test_fp8_settings(format, key):
    assert_same_or_both_refuse(CONFIGS, lambda m: m.FP8QuantizationConfig(*format).get(key))


@pytest.mark.parametrize("name", EmbOptimType.__members__)
def test_states_of_an_optimizer(name):
    if wheel_lacks(name):
        pytest.skip("needs FBGEMM 1.9")

    def layouts(m):
        kind = m.EmbOptimType[name]
        yield str(kind), kind.state_names()
        for dim, halves in itertools.product((1, 5, 8), ("", "1", "2", "12")):
            types = {f"momentum{number}": m.SparseType.BF16 for number in halves}
            yield kind.state_size_table(dim), kind.state_size_nbytes(dim, types)
            yield kind.byte_offsets_along_row(dim, m.SparseType.FP16, types)
            tables = kind.empty_states([3, 1], [dim, 4], types)
            yield [[(state.shape, state.dtype) for state in states] for states in tables]
            for offloads in (False, True):
                yield kind.ssd_state_splits([(3, dim), (7, 4)], types, offloads)

    assert_same(CONFIGS, lambda m: list(layouts(m)))
    assert_same_or_both_refuse(CONFIGS, lambda m: m.EmbOptimType[name].empty_states([1], []))


@pytest.mark.parametrize("kind", ["EmbeddingLocation", "PoolingMode", "BackendType"])
def test_members_by_name(kind):
    names = getattr(wheel_module(COMMON), kind).__members__
    for key in [*names, *map(str.lower, names), ""]:
        assert_same_or_both_refuse(COMMON, lambda m: getattr(m, kind).from_str(key))


@pytest.mark.parametrize("place", ["cpu", "cuda:1", "meta"])
def test_location_from_a_load_factor(place):
    for factor in (-0.1, 0, 0.5, 1, 1.1):
        assert_same_or_both_refuse(
            COMMON, lambda m: m.get_new_embedding_location(torch.device(place), factor)
        )


def test_small_helpers():
    assert_same(
        COMMON,
        lambda m: (
            m.EmbeddingLocation.str_values(),
            [mode.do_pooling() for mode in m.PoolingMode],
            m.ComputeDevice.get_available(),
            m.get_bounds_check_version_for_platform(),
            [m.round_up(a, b) for a in range(-3, 10) for b in (1, 4)],
            torch.jit.script(m.round_up)(5, 4),
            m.tensor_to_device(torch.ones(2), torch.device("cpu")),
        ),
    )
    assert_same(CONFIGS, lambda m: [(m.pad4(n), m.pad16(n)) for n in range(34)])
    assert_same("tbe.ssd.common", lambda m: m.tensor_pad4(torch.arange(9)))
    assert_same("tbe.config", lambda m: m.CounterBasedRegularizationDefinition())
    moved = enums.tensor_to_device(torch.empty(3, device="meta"), torch.device("cpu"))
    assert moved.tolist() == [0, 0, 0]


@pytest.mark.parametrize("features", [[0, 1, 2], [0, 0, 2, 1, 2], [2]])
def test_cache_numbering(features):
    for places in itertools.product((0, 2), repeat=3):
        assert_same(
            COMMON,
            lambda m: m.construct_cache_state(
                [2, 3, 4], [m.EmbeddingLocation(place) for place in places], features
            ),
        )


@pytest.mark.parametrize("mode", range(7))
def test_eviction_policies_are_validated(mode):
    policy = wheel_module(COMMON).EvictionPolicy
    unset = [name for name, value in policy()._asdict().items() if value is None]
    is_number = ("_intervals", "_gb", "_batch")
    full = {name: 1 if name.endswith(is_number) else [1, 1] for name in unset}
    changes = [{name: None} for name in (*unset, "threshold_calculation_bucket_num")]
    changes += [{name: 0 if name.endswith(is_number) else [1]} for name in unset]
    for strategy, change in itertools.product(range(7), [{}, *changes]):
        assert_same_or_both_refuse(
            COMMON, lambda m: m.EvictionPolicy(mode, strategy, **full | change).validate()
        )


def test_key_value_parameters_are_validated():
    choices = [None, [(0, 1)]], [None, [], [4]], [False, True], [False, True], [0, 9]
    for *fields, mode in itertools.product(*choices):
        assert_same_or_both_refuse(
            COMMON, lambda m: m.KVZCHParams(*fields, m.EvictionPolicy(mode)).validate()
        )


def test_settings_survive_pickling():
    values = [SparseType.FP16, EmbOptimType.ADAM, unsupported.DramKvPerfStat.KV_NUM_ROWS]
    assert plain(pickle.loads(pickle.dumps(values))) == plain(values)


@pytest.mark.parametrize(("value", "is_on"), [("1", True), ("0", False), ("2", False), ("", False)])
def test_feature_gate_reads_its_variable(monkeypatch, value, is_on):
    monkeypatch.setenv("FBGEMM_TBE_V2", value)
    monkeypatch.delenv("FBGEMM_BOUNDS_CHECK_INDICES_V2", raising=False)
    assert feature_gates.FeatureGate.is_enabled(feature_gates.FeatureGateName.TBE_V2) is is_on
    assert not feature_gates.FeatureGateName.BOUNDS_CHECK_INDICES_V2.is_enabled()


@pytest.mark.parametrize("kind", unsupported._Unsupported.__subclasses__())
def test_unsupported_class_says_so(kind):
    with pytest.raises(NotImplementedError, match=f"{kind.__name__} is not supported"):
        kind([(4, 4)], device=None)
    with pytest.raises(NotImplementedError, match="SSD or key-value"):
        type("Subclass", (kind,), {})()


def test_flags_are_compacted():
    rows, count = res_bitmap_compact(torch.tensor([False, True, True, False, True]))
    assert (rows[:count].tolist(), len(rows)) == ([1, 2, 4], 6)
