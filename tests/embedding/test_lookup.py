"""Lookups, gradients and fused updates against the float64 reference."""

import math
import typing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32, int32, int64

import fbgemm_jit as fj
from tests.batches import Batch, random_batch, reference_lookup, rows_of
from tests.embedding.support import (
    ADAGRAD,
    SGD,
    assert_rounded,
    assert_same_bits,
    batch_for,
    check_step,
    make,
    snapshot,
    unchanged,
)

# Around the edges of vectors and of tiles.
DIMS = st.integers(1, 140) | st.sampled_from([1, 15, 17, 127, 129, 255, 257, 512, 2048, 2051])
# On the CPU, these and any mix with one of them share a build. test_widths.py has the others.
WIDE = st.integers(257, 400) | st.sampled_from([512, 2048, 2051])


class Case(typing.NamedTuple):
    pooling: str = "sum"
    weighted: bool = False
    dtype: torch.dtype = float32
    output: torch.dtype = float32
    ids: torch.dtype = int64
    width: int | None = None
    fused: bool = False
    sparse: bool = False
    isa: str | None = None
    # On CUDA, where it keeps a case with no `width` to one build of each kernel.
    widest: int = 37

    def label(self):
        changed = {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}
        return ",".join(f"{key}={value}" for key, value in changed.items()) or "plain"


# Each costs a few builds, so the options are spread over the cases, not multiplied.
CASES = [
    Case(),
    Case(fused=True, widest=2051),
    Case(fused=True, weighted=True, widest=140),
    Case(sparse=True, widest=258),
    Case("none"),
    Case("none", sparse=True, widest=6),
    Case("none", width=5),
    Case("mean", weighted=True, ids=int32),
    Case("mean", weighted=True, ids=int32, isa="generic"),
    Case("mean", weighted=True, ids=int32, isa="avx2"),
    Case(weighted=True, dtype=float16, widest=30),
    Case(dtype=bfloat16, output=bfloat16, widest=20),
    Case(width=8, weighted=True, dtype=float16, output=float16),
    Case("mean", width=16, output=bfloat16),
    Case("none", width=32, dtype=bfloat16, ids=int32),
    Case(width=64, fused=True),
    Case("mean", width=128, output=float16, sparse=True),
    Case(width=256, weighted=True, fused=True),
]


@pytest.mark.parametrize("case", CASES, ids=Case.label)
def test_agrees_with_the_reference(backend, device, use_isa, case):
    use_isa(case.isa)

    @settings(max_examples=40)
    @given(st.data())
    def agrees(data):
        torch.manual_seed(data.draw(st.integers(0, 2**31)))
        dims = st.just(case.width) if case.width else DIMS
        is_pinned = backend != "cpu" and not case.width
        if is_pinned:
            pack = math.gcd(case.widest, 8)
            dims = st.sampled_from(range(pack, case.widest + 1, pack))
        if case.pooling == "none":
            dims = st.just(case.width or (case.widest if is_pinned else data.draw(WIDE)))
        rows = st.integers(1, 40)
        specs = data.draw(st.lists(st.builds(fj.Table, rows, dims), min_size=1, max_size=4))
        features = data.draw(st.lists(st.integers(0, len(specs) - 1), min_size=1, max_size=5))
        if is_pinned:
            specs[features[-1]] = fj.Table(specs[features[-1]].rows, case.widest)
        elif not case.width and case.pooling != "none":
            specs.append(fj.Table(3, data.draw(WIDE)))
            features.append(len(specs) - 1)
        sizes = st.integers(0, 9)
        bags = data.draw(sizes | st.tuples(*[sizes] * len(features)))
        longest = data.draw(st.sampled_from([4, 0, 1, 12]))
        tables = make(
            device,
            ADAGRAD if case.fused else None,
            specs,
            features=features,
            pooling=case.pooling,
            dtype=case.dtype,
            output_dtype=case.output,
            sparse=case.sparse,
            max_gradient=data.draw(st.sampled_from([None, 0.5])),
        )
        batch = random_batch([specs[t].rows for t in features], bags, longest, case.weighted)
        check_step(tables, batch, features, case.pooling, case.ids)

    agrees()


def test_a_small_batch_worked_by_hand(device):
    specs = [fj.Table(3, 1, "a"), fj.Table(2, 2, "b"), fj.Table(1, 1, "unused")]
    tables = make(device, SGD, specs, features=["b", "a", "b"])
    tables.weights.view(-1).copy_(torch.tensor([1, 2, 3, 10, 20, 30, 40, 7]))
    indices = torch.tensor([0, 1, 2, 2, 0, 1], device=device)
    output = tables(indices, lengths=torch.tensor([2, 0, 2, 1, 0, 1], device=device))
    assert output.tolist() == [[40, 60, 6, 0, 0], [0, 0, 1, 30, 40]]
    output.sum().backward()
    assert tables.weights.flatten().tolist() == [0.5, 2, 2, 9.5, 19.5, 29, 39, 7]


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_sums_are_kept_in_float32(device, dtype):
    # A 16-bit sum of ones would stall at 2048 or before.
    tables = make(device, SGD, [fj.Table(1, 3)], dtype=dtype, output_dtype=float32)
    tables.weights.fill_(1)
    assert Batch([torch.zeros(5001).long()], [torch.tensor([5001])]).feed(tables).eq(5001).all()


def strided(tensor):
    return torch.stack([tensor, torch.full_like(tensor, -7)], dim=1)[:, 0]


FORMS = {
    "int32 ids": lambda i, o, w: {"indices": i.int()},
    "int32 offsets": lambda i, o, w: {"offsets": o.int()},
    "lengths": lambda i, o, w: {"offsets": None, "lengths": o.diff()},
    "strided int32 lengths": lambda i, o, w: {"offsets": None, "lengths": strided(o.diff().int())},
    "strided ids": lambda i, o, w: {"indices": strided(i)},
    "strided offsets": lambda i, o, w: {"offsets": strided(o)},
    "strided weights": lambda i, o, w: {"per_sample_weights": strided(w)},
    "ids inside a storage": lambda i, o, w: {"indices": torch.cat([o, i])[len(o) :]},
    "float64 weights": lambda i, o, w: {"per_sample_weights": w.double()},
    "lazily negated weights": lambda i, o, w: {"per_sample_weights": torch._neg_view(-w)},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_inputs_makes_no_difference(device, form):
    plain, other = make(device), make(device)
    batch = batch_for(plain, weighted=True)
    tensors = [t.to(device) for t in (batch.indices, batch.offsets, batch.per_sample_weights)]
    arguments = dict(zip(("indices", "offsets", "per_sample_weights"), tensors, strict=True))
    outputs = plain(**arguments), other(**arguments | FORMS[form](*tensors))
    assert_same_bits(*outputs)
    for output in outputs:
        output.square().sum().backward()
    assert_same_bits(snapshot(other), snapshot(plain))


def test_tensor_subclasses_go_through_the_dispatcher(device):
    from torch.testing._internal.two_tensor import TwoTensor

    tables = make(device)
    batch = batch_for(tables, weighted=True)
    tensors = [t.to(device) for t in (batch.indices, batch.offsets, batch.per_sample_weights)]
    with torch.no_grad():
        for i, tensor in enumerate(tensors):
            output = tables(*tensors[:i], TwoTensor(tensor, tensor.clone()), *tensors[i + 1 :])
            assert_same_bits(output.b, tables(*tensors))


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor])
def test_equal_batch_sizes_still_give_flat_blocks(device, kind):
    tables = make(device)
    batch = batch_for(tables, 4)
    output = tables(batch.indices.to(device), batch.offsets.to(device), batch_sizes=kind([4, 4]))
    blocks = batch.feed(tables).split([3, 21], dim=1)
    assert_same_bits(output, torch.cat([block.flatten() for block in blocks]))


GRADIENTS = {
    "a slice": lambda g: torch.cat([g, g, g], dim=1)[:, 5 : 5 + g.shape[1]],
    "transposed": lambda g: g.T.contiguous().T,
    "one row expanded": lambda g: g[:1].expand_as(g),
    "one column expanded": lambda g: g[:, :1].expand_as(g),
    "one number expanded": lambda g: g[0, 0].expand_as(g),
    "lazily negated": torch._neg_view,
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("form", GRADIENTS)
@pytest.mark.parametrize("longest", [1, 8], ids=["read in place", "copied"])
def test_the_form_of_the_gradient_makes_no_difference(device, form, longest):
    batch = batch_for(make(device), max_length=longest, weighted=True)
    batch.per_sample_weights.requires_grad_()
    grad, results = GRADIENTS[form](torch.randn(6, 24, device=device)), []
    for each in (grad, torch.empty(6, 24, device=device).copy_(grad.to_dense())):
        tables = make(device)
        batch.per_sample_weights.grad = None
        batch.feed(tables).backward(each)
        assert tables.step == 1
        results.append((snapshot(tables), batch.per_sample_weights.grad))
    assert_same_bits(*results)


def test_a_gradient_of_zeros_that_has_no_memory(device):
    tables = make(device)
    before = tables.weights.clone()
    batch_for(tables).feed(tables).sgn().sum().backward()
    assert tables.step == 1
    assert_same_bits(tables.weights, before)


@pytest.mark.parametrize("bags", [0, 3])
def test_a_batch_with_no_ids_is_no_step(device, bags):
    tables = make(device)
    with unchanged(tables):
        output = batch_for(tables, bags, max_length=0).feed(tables)
        output.sum().backward()
    assert_same_bits(output, torch.zeros(bags, 24))


def test_inputs_and_gradient_are_left_as_they_were(device):
    tables = make(device, max_gradient=0.1, bad_ids="skip")
    tensors = [torch.tensor([9, -1, 99]), torch.tensor([0, 2, 3]), torch.randn(3)]
    tensors = [tensor.to(device) for tensor in (*tensors, torch.randn(1, 24))]
    before = [tensor.clone() for tensor in tensors]
    tables(*tensors[:3]).backward(tensors[3])
    assert_same_bits(tensors, before)


@pytest.mark.parametrize(
    ("options", "weighted", "dtype"),
    [
        ({}, True, int64),
        ({"optimizer": None, "sparse": True}, False, int64),
        ({"optimizer": None, "pooling": "none"}, False, int64),
        ({"optimizer": None, "pooling": "mean"}, True, int32),
    ],
)
def test_a_skipped_id_is_a_row_of_zeros(device, options, weighted, dtype):
    # 16 rows fill four bits, so the mark for a skipped id needs a fifth.
    skipping = make(device, tables=[fj.Table(16, 5)], bad_ids="skip", **options)
    padded = make(device, tables=[fj.Table(17, 5)], **options)
    padded.table_weights(0).zero_()[:16] = skipping.table_weights(0)
    batch, limits = batch_for(padded, 30, weighted=weighted), torch.iinfo(dtype)
    bad = torch.tensor([-1, 16, 17, limits.min, limits.max, limits.max // 2 + 1])
    batch.ids[0][: 2 * len(bad) : 2] = 16
    damaged = batch.indices
    damaged[: 2 * len(bad) : 2] = bad
    results = []
    for tables, ids in ((skipping, damaged), (padded, batch.indices)):
        factors = batch.per_sample_weights.to(device).clone().requires_grad_() if weighted else None
        output = tables(ids.to(device, dtype), batch.offsets.to(device), factors)
        output.sin().sum().backward()
        rows = tables.weights.grad.to_dense() if tables.weights.requires_grad else tables.weights
        results.append((output, rows[:16], factors.grad if weighted else None))
    assert_same_bits(*results)


def test_addresses_past_two_to_the_31st_elements(device):
    # The second table starts past that mark. Few of the 4 GiB are touched.
    specs = [fj.Table(2**31 // 3 + 1000, 3), fj.Table(5, 7)]
    tables = make("meta", SGD, specs, dtype=bfloat16, output_dtype=float32).to_empty(device=device)
    ids = [torch.tensor([specs[0].rows - 1, 2**31 // 3, 999, 0]), torch.tensor([4, 0])]
    values = [torch.arange(12.0).view(4, 3), torch.arange(14.0).view(2, 7) + 20]
    for table in range(2):
        tables.table_weights(table)[ids[table]] = values[table].to(device, bfloat16)
    output = Batch(ids, [torch.ones(4).long(), torch.ones(2).long()]).feed(tables)
    assert output.tolist() == [*range(12), *range(20, 34)]
    output.sum().backward()
    for table in range(2):
        assert_same_bits(tables.table_weights(table)[ids[table]].float(), values[table] - 0.5)


@pytest.mark.parametrize("rows", [1, 2, 2048, 2049, 2**22 + 1])
def test_rows_that_take_any_number_of_sorting_passes(device, rows):
    tables = make(device, None, [fj.Table(rows, 1)])
    batch = batch_for(tables, 1500)
    batch.ids[0][::100] = rows - 1
    check_step(tables, batch, atol=1e-3 if rows < 3 else 2e-5)


def test_lookups_follow_rows_that_were_replaced(device):
    tables = make(device)
    batch = batch_for(tables)
    batch.feed(tables)
    tables.weights = torch.randn_like(tables.weights)
    assert_rounded(batch.feed(tables), reference_lookup(rows_of(tables), batch))
