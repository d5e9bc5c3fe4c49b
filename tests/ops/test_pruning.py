"""The maps of pruned tables, and the operator that prunes."""

import itertools
import random

import pytest
import torch

import fbgemm_jit as fj
from tests.ops.pruning_support import (
    WIDTHS,
    assert_never_waits,
    assert_same,
    damage,
    finished,
    on,
    strided,
    wheel_operator,
)

# Table 1 is not pruned, and table 3 gets no indices.
SIZES = (50, 0, 300, 7, 64)
LOOKUPS = ["pruned_array_lookup", "pruned_array_lookup_from_row_idx", "pruned_hashmap_lookup"]
INSERT, PRUNE = "pruned_hashmap_insert", "embedding_bag_rowwise_prune"


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def murmur(x, dtype):
    bits, steps, last = {
        torch.int32: (32, [(16, 0x85EBCA6B), (13, 0xC2B2AE35)], 16),
        torch.int64: (64, [(33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)], 33),
    }[dtype]
    for shift, factor in steps:
        x = (x ^ x >> shift) * factor % 2**bits
    return x ^ x >> last


def hashed(pairs, capacity, dtype):
    slots = [(-1, -1)] * capacity
    for index, row in pairs:
        if row != -1:
            slot = murmur(index, dtype) % capacity
            while slots[slot][0] not in (-1, index):
                slot = (slot + 1) % capacity
            slots[slot] = index, row
    return torch.tensor(slots, dtype=dtype).view(-1, 2)


class Case:
    """Maps in which about half of the rows are pruned, and a batch for them."""

    def __init__(self, ids=torch.int32, entries=torch.int32, bags=5, longest=9, least=-1):
        self.ids, self.entries = ids, entries
        self.maps = [torch.randperm(n).sub(n // 2).clamp(min=-1).to(entries) for n in SIZES]
        # The last is exactly full.
        self.capacities = [32, 0, 211, 9, 32]
        lengths = torch.randint(1, longest + 1, (len(SIZES), bags))
        lengths[3], lengths[0, 0] = 0, 0
        self.offsets = offsets_of(lengths.flatten().tolist(), ids)
        counts = lengths.sum(1)
        self.tables = torch.arange(len(SIZES)).repeat_interleave(counts).int()
        each = [torch.randint(least, n or 999, (k,)) for n, k in zip(SIZES, counts, strict=True)]
        self.indices = torch.cat(each).to(ids)

    def rows(self):
        maps = [m.tolist() for m in self.maps]
        pairs = zip(self.tables.tolist(), self.indices.tolist(), strict=True)
        return torch.tensor([maps[t][i] if maps[t] and i >= 0 else i for t, i in pairs]).to(
            self.ids
        )

    def hash_table(self):
        pairs = zip(self.maps, self.capacities, strict=True)
        return torch.cat([hashed(enumerate(m.tolist()), n, self.entries) for m, n in pairs])

    def arguments(self, name):
        batch = {"indices": self.indices, "offsets": self.offsets}
        arrays = {
            "index_remappings": torch.cat(self.maps),
            "index_remappings_offsets": offsets_of(SIZES),
        }
        hashes = {
            "hash_table": self.hash_table(),
            "hash_table_offsets": offsets_of(self.capacities),
        }
        if name == INSERT:
            hashes["hash_table"].fill_(-1)
            return {
                "indices": torch.cat([torch.arange(n) for n in SIZES]).to(self.ids),
                "dense_indices": torch.cat(self.maps).to(self.ids),
                "offsets": offsets_of(SIZES, self.ids),
                **hashes,
            }
        if name == "pruned_array_lookup_from_row_idx":
            return {
                "update_row_indices": self.indices,
                "update_table_indices": self.tables,
                **arrays,
            }
        return batch | (hashes if name == "pruned_hashmap_lookup" else arrays)


@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.parametrize("ids", WIDTHS)
@pytest.mark.parametrize("entries", WIDTHS)
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_give_the_stored_rows(device, name, ids, entries, layout):
    case = Case(ids, entries)
    assert -1 in case.indices
    assert_same(finished(name, on(device, case.arguments(name), layout)), case.rows())


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_batch_that_threads_share(device, name, set_threads):
    set_threads(3)
    case = Case(bags=500, longest=40)
    assert_same(finished(name, on(device, case.arguments(name))), case.rows())


@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.parametrize("ids", WIDTHS)
@pytest.mark.parametrize("entries", WIDTHS)
def test_insertion_hashes_by_the_width_of_the_table(device, ids, entries, layout):
    case = Case(ids, entries)
    arguments = on(device, case.arguments(INSERT), layout)
    finished(INSERT, arguments)
    assert_same(arguments["hash_table"], case.hash_table())


def test_a_full_table_takes_new_rows_for_its_own_indices(device):
    table, ends = torch.full((3, 2), -1, device=device), offsets_of([3]).to(device)
    pairs = [(2**40, 1), (7, 2), (0, 2**35), (7, 4), (0, -1)]
    indices, rows = torch.tensor(pairs, device=device).T
    fj.ops.pruned_hashmap_insert(indices, rows, offsets_of([5]).to(device), table, ends)
    assert_same(table, hashed(pairs, 3, torch.int64))
    asked = torch.tensor([7, 8, 2**40], device=device)
    assert fj.ops.pruned_hashmap_lookup(asked, ends, table, ends).tolist() == [4, -1, 1]


def test_an_index_too_wide_for_a_hash_table_is_not_in_it(device):
    table, ends = hashed([(5, 9)], 2, torch.int32).to(device), offsets_of([2]).to(device)
    asked = torch.tensor([5, 2**32 + 5], device=device)
    assert fj.ops.pruned_hashmap_lookup(asked, ends, table, ends).tolist() == [9, -1]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", [*LOOKUPS, INSERT])
def test_maps_agree_with_the_wheel(device, name, width):
    # The wheel reads before the map for -1, and never gives up its search of a full table.
    case = Case(width, width, least=0)
    case.capacities[-1] += 1
    theirs = case.arguments(name)
    ours = on(device, theirs)
    expected, result = wheel_operator(name)(**theirs), finished(name, ours)
    if name == INSERT:
        expected, result = theirs["hash_table"], ours["hash_table"]
    assert_same(result, expected)


@pytest.mark.parametrize(("tables", "bags"), [(0, 0), (2, 0), (2, 6)])
def test_no_indices(device, tables, bags):
    none = torch.empty(0, dtype=torch.int32, device=device)
    offsets, ends = none.new_zeros(bags + 1), none.new_zeros(tables + 1)
    fj.ops.pruned_hashmap_insert(none, none, offsets, none.view(0, 2), ends)
    assert_same(fj.ops.pruned_array_lookup(none, offsets, none, ends), none)
    assert_same(fj.ops.pruned_array_lookup_from_row_idx(none, none, none, ends), none)
    assert_same(fj.ops.pruned_hashmap_lookup(none, offsets, none.view(0, 2), ends), none)
    fj.ops.synchronize(device)


ARRAY, BY_TABLE, HASH = LOOKUPS
BAD_VALUES = [
    *[
        (name, "offsets", position, value)
        for name in (ARRAY, HASH, INSERT)
        for position, value in [(0, 1), (2, -4), (4, 2**40), (5, 1)]
    ],
    *[(name, "offsets", 25, 2**40) for name in (ARRAY, HASH)],
    *[(name, "index_remappings_offsets", 0, -1) for name in (ARRAY, BY_TABLE)],
    *[(name, "index_remappings_offsets", 5, 422) for name in (ARRAY, BY_TABLE)],
    *[(name, "hash_table_offsets", 3, 31) for name in (HASH, INSERT)],
    *[(name, "hash_table_offsets", 5, 285) for name in (HASH, INSERT)],
    (ARRAY, "indices", 1, 50),
    (ARRAY, "indices", 1, -2),
    (HASH, "indices", 1, -2),
    (BY_TABLE, "update_row_indices", 1, 2**32),
    (BY_TABLE, "update_table_indices", 2, 5),
    (BY_TABLE, "update_table_indices", 2, -1),
    (INSERT, "dense_indices", 400, -2),
    (INSERT, "dense_indices", 400, 2**31),
]


def assert_refused(name, arguments, message):
    before = on("cpu", arguments)
    with pytest.raises(fj.InputError, match=message):
        finished(name, arguments)
    for key, tensor in arguments.items():
        assert_same(tensor, before[key])


@pytest.mark.parametrize(("name", "key", "position", "value"), BAD_VALUES)
def test_a_bad_value_is_named_and_changes_nothing(device, name, key, position, value):
    arguments = on(device, Case(torch.int64).arguments(name))
    arguments[key][position] = value
    assert_refused(name, arguments, rf"^{key}\[{position}\] is {value},")


@pytest.mark.parametrize("name", [ARRAY, HASH, INSERT])
def test_offsets_must_reach_the_last_index(device, name):
    arguments = on(device, Case().arguments(name))
    arguments["offsets"][-1] -= 1
    assert_refused(name, arguments, rf"^offsets\[\d+\] is {arguments['offsets'][-1]},")


@pytest.mark.parametrize("index", [-1, 2**31, 1000])
def test_a_failed_insertion_restores_what_it_had_added_and_overwritten(device, index):
    case = Case(torch.int64)
    arguments = case.arguments(INSERT) | {"hash_table": case.hash_table()}
    arguments["dense_indices"][arguments["dense_indices"] >= 0] += 100
    arguments["dense_indices"][50:100] = 3
    arguments["indices"][60:70] = 0
    arguments["indices"][-1], arguments["dense_indices"][-1] = index, 0
    cause = "all 32 slots that hash_table has for table 4" if index == 1000 else "negative or too"
    assert_refused(INSERT, on(device, arguments), rf"^indices\[420\] is {index}, .*{cause}")


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_row_too_large_for_the_result_is_refused(device, name):
    case = Case(torch.int32, torch.int64, least=0)
    case.maps[0][case.indices[0]] = 2**31
    assert_refused(name, on(device, case.arguments(name)), f"maps to {2**31}: too large for int32")


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        (ARRAY, "indices", torch.Tensor.float, "indices must be .* but is torch.float32"),
        (ARRAY, "indices", lambda t: t.float(), "indices must be torch.int32 or"),
        (ARRAY, "offsets", lambda t: t[1:], "offsets has 24 bags .* 5 tables"),
        (ARRAY, "offsets", lambda t: t[:0], "offsets has 0 entries"),
        (ARRAY, "index_remappings_offsets", lambda t: t[:1], "among 0 tables"),
        (BY_TABLE, "update_table_indices", lambda t: t[:3], "update_table_indices has 3 entries"),
        (HASH, "hash_table", lambda t: t[:, :1], "hash_table must have 2 columns"),
        (INSERT, "dense_indices", lambda t: t[:3], "dense_indices has 3 entries, but needs 421"),
        (INSERT, "hash_table", lambda t: t[:1].expand(284, 2), r"cannot have strides \(0, 1\)"),
    ],
)
def test_a_bad_shape_or_type_is_named(device, name, key, change, message):
    arguments = on(device, Case().arguments(name))
    assert_refused(name, arguments | {key: change(arguments[key])}, message)


@pytest.mark.parametrize("name", [*LOOKUPS, INSERT])
def test_damaged_input_is_answered_or_refused(device, name):
    generator, refusals = random.Random(0), 0
    clean = Case(torch.int64, torch.int64).arguments(name)
    for _ in range(60):
        arguments = on(device, damage(clean, generator))
        before = on("cpu", arguments)
        try:
            finished(name, arguments)
        except fj.InputError:
            refusals += 1
            for key, tensor in arguments.items():
                assert_same(tensor, before[key])
    assert 10 < refusals < 60


@pytest.mark.only_on("cuda", "stand-in")
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_gpu_gives_no_row_for_a_bad_index_and_raises_later(backend, device, name):
    case = Case()
    arguments, expected = on(device, case.arguments(name)), case.rows()
    assert_never_waits(backend, lambda: getattr(fj.ops, name)(**arguments))
    next(iter(arguments.values()))[1], expected[1] = -7, -1
    assert_same(getattr(fj.ops, name)(**arguments), expected)
    with pytest.raises(fj.InputError, match=r"indices\[1\] is -7"):
        fj.ops.synchronize(device)


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("name", [*LOOKUPS, INSERT])
def test_maps_pass_opcheck(device, name):
    arguments = on(device, Case().arguments(name))
    torch.library.opcheck(getattr(fj.ops, name).default, tuple(arguments.values()))


def prune_reference(weight, indicator, threshold, dtype, abs, min_num_rows, min_save_ratio):
    rows, dim = weight.shape
    if min_save_ratio is not None and rows + min_num_rows * dim >= min_save_ratio * rows * dim:
        return weight, torch.zeros(1, dtype=dtype)
    scores = (indicator.abs() if abs else indicator).tolist()
    kept = [i for i in range(rows) if scores[i] > threshold]
    failing = [i for i in reversed(range(rows)) if i not in kept]
    kept = sorted(kept + failing[: max(min_num_rows - len(kept), 0)])
    numbers = [kept.index(i) if i in kept else -1 for i in range(rows)]
    return weight[kept], torch.tensor(numbers, dtype=dtype)


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("oracle", ["reference", "wheel"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_pruning(device, dtype, oracle):
    expect = prune_reference if oracle == "reference" else wheel_operator(PRUNE)
    weight, indicator = torch.randint(100, (40, 8)).to(dtype), torch.randn(40)
    # As a float32, 0.1 is above the threshold 0.1.
    indicator[:4] = torch.tensor([0.1, 0.5, torch.nan, -torch.inf])
    for options in itertools.product(
        [0, 0.1, 0.5, torch.inf], WIDTHS, [True, False], [0, 1, 30, 35, 50], [1.0, 0.5, None]
    ):
        results = fj.ops.embedding_bag_rowwise_prune(
            strided(weight.to(device)), strided(indicator.to(device)), *options
        )
        for result, expected in zip(results, expect(weight, indicator, *options), strict=True):
            assert_same(result, expected)


@pytest.mark.only_on("cpu", "cuda")
def test_pruning_no_rows(device):
    weight = torch.empty(0, 4, device=device)
    kept, numbers = fj.ops.embedding_bag_rowwise_prune(
        weight, weight[:, 0], 0, torch.int32, min_num_rows=2, min_save_ratio=None
    )
    assert (kept.shape, numbers.shape) == ((0, 4), (0,))


@pytest.mark.parametrize(
    ("indicator", "threshold", "dtype", "message"),
    [
        (torch.ones(3), 0, torch.int32, "indicator has 3 entries, but needs 4"),
        (torch.ones(4).half(), 0, torch.int32, "indicator must be .* but is torch.float16"),
        (torch.ones(4), -1, torch.int32, "threshold .* is -1"),
        (torch.ones(4), torch.nan, torch.int32, "threshold .* is nan"),
        (torch.ones(4), 0, torch.int16, "compressed_indices_dtype .* is torch.int16"),
    ],
)
def test_pruning_refuses(indicator, threshold, dtype, message):
    with pytest.raises(fj.InputError, match=message):
        fj.ops.embedding_bag_rowwise_prune(torch.ones(4, 8), indicator, threshold, dtype)


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("ratio", [1.0, 0.01, None])
def test_pruning_passes_opcheck(device, ratio):
    weight = torch.randn(20, 8, device=device)
    arguments = weight, weight[:, 0].clone(), 0.5, torch.int32, True, 3, ratio
    torch.library.opcheck(fj.ops.embedding_bag_rowwise_prune.default, arguments)


@pytest.mark.only_on("cpu", "cuda")
def test_the_whole_path_compiles_once_for_any_size(device):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(fullgraph=True, dynamic=True, backend=counting)
    def path(weight, indices, ends, table):
        kept, numbers = fj.ops.embedding_bag_rowwise_prune(weight, weight[:, 0], 0.5, torch.int64)
        fj.ops.pruned_hashmap_insert(indices, numbers[indices], ends, table, ends)
        return (
            kept,
            fj.ops.pruned_array_lookup(indices, ends, numbers, ends),
            fj.ops.pruned_array_lookup_from_row_idx(indices, 0 * indices, numbers, ends),
            fj.ops.pruned_hashmap_lookup(indices, ends, table, ends),
        )

    for rows in (20, 33):
        weight, indices = torch.randn(rows, 8), torch.randperm(rows)
        kept, numbers = prune_reference(weight, weight[:, 0], 0.5, torch.int64, True, 0, 1)
        inputs = weight, indices, offsets_of([rows]), torch.full((rows, 2), -1)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            results = path(*(tensor.to(device) for tensor in inputs))
        for result, expected in zip(results, [kept, *3 * [numbers[indices]]], strict=True):
            assert_same(result, expected)
    assert len(graphs) == 1


@pytest.mark.only_on("cpu", "cuda")
def test_maps_past_two_to_the_31(device):
    """Only a few pages of the memory are touched."""
    entries = torch.empty(2**31 + 8, dtype=torch.int32, device=device)
    entries[-8:] = -1
    index, one = torch.tensor([2**31 + 3], device=device), offsets_of([1]).to(device)
    table, ends = entries.view(-1, 2), torch.tensor([2**30, 2**30 + 4], device=device)
    fj.ops.pruned_hashmap_insert(one[1:], one[1:] + 6, one, table, ends)
    assert_same(entries[-8:].view(4, 2), hashed([(1, 7)], 4, torch.int32))
    assert fj.ops.pruned_hashmap_lookup(one[1:], one, table, ends).tolist() == [7]
    entries[index] = 9
    assert fj.ops.pruned_array_lookup(index, one, entries, one * len(entries)).tolist() == [9]
