"""The quantized module as an `nn.Module`: its arguments, and saving, copying and moving it."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import fbgemm_jit as fj
from fbgemm_jit.runtime.backends import backend_of
from tests.batches import Batch
from tests.embedding import support as training
from tests.embedding import test_errors
from tests.embedding.quantized.support import (
    EVERY_FORMAT,
    PRUNED_TABLES,
    TABLES,
    batch_for,
    check_lookup,
    exact_lookup,
    make,
    one_id_a_bag,
    stored_bytes,
)
from tests.embedding.support import (
    assert_rounded,
    assert_same_bits,
    raises,
    raises_for_contents,
    snapshot,
    unchanged,
)

Module = fj.QuantizedTableBatchedEmbedding
FIXTURES = Path(__file__).parents[1] / "fixtures"
ALL_TABLES = (*EVERY_FORMAT, PRUNED_TABLES[1])
# A lookup takes another path for each.
PATHS = {
    "one format": (TABLES[0], dataclasses.replace(TABLES[1], format="int8")),
    "two formats": TABLES,
    "pruned": PRUNED_TABLES,
}


def assert_same_tables(actual, expected):
    for t in range(len(expected.tables)):
        assert_same_bits(stored_bytes(actual, t), stored_bytes(expected, t))
    batch = batch_for(expected)
    assert_same_bits(batch.feed(actual), batch.feed(expected))


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("remapping", ["array", "hash"])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("saved", "loaded"), [(None, None), (1, 16), (16, 1)])
def test_a_state_dict_loads_whatever_the_alignment(device, remapping, assign, saved, loaded):
    source = make(device, ALL_TABLES, remapping=remapping, row_alignment=saved)
    where = "meta" if assign else device
    tables = Module(ALL_TABLES, remapping=remapping, row_alignment=loaded, device=where)
    state = through_a_file(nn.Sequential(source).state_dict(), weights_only=True)
    assert nn.Sequential(tables).load_state_dict(state, assign=assign) == ([], [])
    assert (tables.weights.data_ptr() == state["0.weights"].data_ptr()) == assign
    assert_same_tables(tables, source)


def with_item(**changes):
    return {"tables": [*EVERY_FORMAT, dataclasses.replace(ALL_TABLES[-1], **changes)]}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tables": EVERY_FORMAT}, ["[rows, dim]"]),
        (with_item(dim=20), ["[20, 20]", "[20, 22]"]),
        (with_item(format="int8"), ["'item' has format='int4'", "but 'int8'"]),
        (with_item(kept_rows=7), ["'item'", "kept_rows=8", "and 7"]),
        (with_item(kept_rows=None), ["'item'", "kept_rows=8", "and None"]),
        ({"fp8_exponent_bits": 5}, ["fp8", "[5, 7]", "[4, 7]"]),
        ({"remapping": "hash"}, ["remapping='array'"]),
        ({"pooling": "mean"}, ["pooling='mean'", "delete its 'table_meaning'"]),
        ({"features": [1, 0]}, ["tables [1, 0]", "delete its 'table_meaning'"]),
    ],
)
def test_a_checkpoint_of_other_tables_changes_nothing(device, options, words, assign):
    tables, other = make(device, ALL_TABLES), make(device, **{"tables": ALL_TABLES} | options)
    with unchanged(tables), raises(*words):
        tables.load_state_dict(other.state_dict(), assign=assign)


@pytest.mark.parametrize(
    ("key", "damage", "words"),
    [
        ("weights", lambda t: t[1:], ["weights has shape"]),
        ("weights", torch.Tensor.float, ["weights must be torch.uint8"]),
        ("weights", lambda t: t.to("meta"), ["weights", "meta"]),
        ("remapping", lambda t: t.to("meta"), ["remapping", "meta"]),
        ("remapping", torch.Tensor.to_sparse, ["remapping", "dense"]),
        ("remapping", torch.Tensor.float, ["remapping must be torch.int32"]),
        ("remapping", torch.Tensor.tolist, ["remapping must be a tensor"]),
        ("row_alignment", lambda t: t * 3, ["row_alignment"]),
        ("table_formats", lambda t: t + 50, ["'user'", "in the checkpoint"]),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(device, key, damage, words):
    tables, state = make(device, PRUNED_TABLES), make(device, PRUNED_TABLES).state_dict()
    with unchanged(tables), raises(*words):
        tables.load_state_dict(state | {key: damage(state[key])})


def test_checkpoints_do_not_cross_between_trained_and_quantized_tables(device):
    trained = training.make(device)
    tables = fj.quantize(trained)
    with unchanged(tables), raises("lacks", "not of quantized tables"):
        tables.load_state_dict(trained.state_dict(), strict=False)
    with unchanged(trained), raises("weights"):
        trained.load_state_dict(tables.state_dict(), strict=False)


def test_a_checkpoint_without_its_meaning_loads_into_other_features(device):
    source = make(device, ALL_TABLES)
    tables = Module(ALL_TABLES, features=[1, 0], pooling="mean", device=device)
    state = source.state_dict()
    del state["table_meaning"]
    tables.load_state_dict(state)
    assert_same_bits(tables.weights, source.weights)


def test_missing_and_unexpected_keys(device):
    tables = make(device)
    with unchanged(tables):
        missing, unexpected = tables.load_state_dict({"bias": torch.ones(1)}, strict=False)
    assert (missing, unexpected) == (list(tables.state_dict()), ["bias"])


def test_a_hook_can_rename_a_checkpoints_keys(device):
    tables, source = make(device), make(device)
    state = source.state_dict()
    state["rows"] = state.pop("weights")
    # Its public name came after torch 2.4.
    tables._register_load_state_dict_pre_hook(lambda s, *rest: s.update(weights=s.pop("rows")))
    tables.load_state_dict(state)
    assert_same_tables(tables, source)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda tables: pickle.loads(pickle.dumps(tables)),
    "torch.save": lambda tables: through_a_file(tables, weights_only=False),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_equal_and_has_rows_of_its_own(device, how):
    tables = make(device, ALL_TABLES, remapping="hash")
    check_lookup(tables)
    twin = COPIES[how](tables)
    assert repr(twin) == repr(tables)
    assert_same_tables(twin, tables)
    with unchanged(tables):
        twin.update_rows(0, torch.tensor([1]), torch.full((1, 3), 5.0))
        twin.set_remapping("item", torch.full((20,), -1))
    assert twin.table_values(0)[1].tolist() == [5] * 3


# Never write these files again: a new format gets new ones beside them. Row r of each table is
# (r + 1) * [-1, 0, 1, 2], and "item" keeps its ids 3 and 1, in that order.
STORED_TABLES = (
    *(fj.QuantizedTable(2, 4, format=format) for format in ("fp32", "fp16", "fp8", "int8", "int2")),
    fj.QuantizedTable(5, 4, "item", format="int4", kept_rows=2),
)


def open_checkpoint(device):
    tables = Module(STORED_TABLES, remapping="hash", device=device)
    tables.load_state_dict(torch.load(FIXTURES / "quantized_state_dict_1.pt", weights_only=True))
    return tables


def open_pickle(device):
    """The file also holds a quantized `nn.EmbeddingBag`, of the first table's rows."""
    model = torch.load(FIXTURES / "quantized_model_1.pt", weights_only=False).to(device)
    ids = torch.tensor([[1, 0], [0, 0]], device=device)  # 0 is the padding, in a mean
    assert model["bag"](ids).tolist() == [[-2, 0, 2, 4], [0] * 4]
    return model["tables"]


@pytest.mark.parametrize("open_file", [open_checkpoint, open_pickle])
def test_stored_files_open_and_serve(device, open_file):
    tables = open_file(device)
    assert tables.tables == STORED_TABLES
    output = one_id_a_bag(*[[0, 1, 1]] * 5, [3, 1, 0]).feed(tables).cpu()
    factors = torch.tensor([[1.0] * 6, [2] * 6, [2] * 5 + [0]])
    expected = (factors[..., None] * torch.tensor([-1, 0, 1, 2])).flatten(1)
    torch.testing.assert_close(output, expected, rtol=0, atol=2e-3)


def test_moving_to_the_cpu_and_back(device):
    tables = make(device, ALL_TABLES)
    moved = copy.deepcopy(tables).cpu()
    assert moved.weights.is_cpu and moved.remapping.is_cpu
    assert_same_tables(moved.to(device), tables)


@pytest.mark.parametrize(("given", "strides"), [(None, [16, 7]), (4, [8, 8])])
def test_rows_take_the_alignment_of_a_new_device_unless_one_was_given(
    device, monkeypatch, given, strides
):
    tables = make(device, ALL_TABLES, row_alignment=given)
    moved = copy.deepcopy(tables)
    for alignment, stride in zip((16, 1), strides, strict=True):
        monkeypatch.setattr(backend_of(tables.weights), "row_alignment", alignment)
        assert moved.to(device).table_weights(0).shape == (14, stride)
        assert_same_tables(moved, tables)


def test_casts_leave_the_rows_and_the_output_alone(device):
    tables = make(device, PRUNED_TABLES)
    with unchanged(tables):
        nn.Sequential(tables).half().double().to(device, torch.bfloat16)
        for dtype in (torch.float32, torch.uint8, torch.int32):
            with raises("cannot be cast", str(dtype)):
                tables.type(dtype)
    assert check_lookup(tables).dtype == torch.float32


def test_a_meta_module_gives_shapes_and_becomes_a_new_one(device):
    tables = make(device, PRUNED_TABLES).to("meta")
    output = batch_for(tables).feed(tables)
    assert (output.is_meta, output.shape) == (True, (6, 25))
    assert tables.load_state_dict(tables.state_dict()) == ([], [])
    expected = Module(PRUNED_TABLES, device=device)
    assert_same_bits(snapshot(tables.to_empty(device=device)), snapshot(expected))


def test_repr():
    assert repr(Module(PRUNED_TABLES)) == (
        "QuantizedTableBatchedEmbedding([user: 10 x 3 int8, item: 20 x 22 int4 (8 kept)], "
        "pooling='sum')"
    )
    options = (
        "pooling='none', features=[0, 0], output_dtype='stored', remapping='hash', "
        "row_alignment=4, fp8_exponent_bits=5, fp8_exponent_bias=0, bad_ids='skip'"
    )
    assert eval(f"Module(TABLES[:1], {options})").extra_repr() == f"[user: 10 x 3 int8], {options}"
    assert Module([fj.QuantizedTable(None, 8)]).extra_repr().startswith("[keyed x 8 int8]")
    assert "output_dtype=torch.float16" in repr(Module(TABLES, output_dtype=torch.float16))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tables": []}, ["one or more QuantizedTable"]),
        ({"tables": training.TABLES}, ["one or more QuantizedTable"]),
        ({"tables": TABLES * 2}, ["two tables are named"]),
        ({"features": []}, ["at least one feature"]),
        ({"features": ["movie"]}, ["no table 'movie'"]),
        ({"pooling": "min"}, ["pooling", "'min'"]),
        ({"pooling": "none"}, ["same dim", "[3, 22]"]),
        ({"output_dtype": torch.float64}, ["output_dtype", "torch.float64"]),
        ({"output_dtype": "float16"}, ["output_dtype", "'float16'"]),
        ({"output_dtype": [torch.float16]}, ["output_dtype", "[torch.float16]"]),
        ({"output_dtype": "stored", "features": [0]}, ["pooling='none'"]),
        ({"output_dtype": "stored", "pooling": "none", "tables": STORED_TABLES}, ["one format"]),
        ({"remapping": "tree"}, ["remapping", "'tree'"]),
        *(({"row_alignment": n}, ["row_alignment", str(n)]) for n in (0, 3, 256, 4.0, True)),
        *(({"fp8_exponent_bits": n}, ["exponent", str(n)]) for n in (0, 8, -1, 4.0, 10**6)),
        *(({"fp8_exponent_bias": n}, ["bias", str(n)]) for n in (200, -200, 10**6, -(10**6), 7.0)),
        ({"bad_ids": "clip"}, ["bad_ids", "'clip'"]),
    ],
)
def test_a_bad_option(options, words):
    with raises(*words):
        Module(**{"tables": TABLES} | options)


@pytest.mark.parametrize(
    ("field", "value"),
    [("rows", 0), ("dim", 6), ("format", "INT8"), ("format", ["int8"])]
    + [("kept_rows", value) for value in (-1, 2**32, 1.0, True)],
)
def test_a_bad_table(field, value):
    with raises(field, "table 'user'", repr(value)):
        fj.QuantizedTable(**{"rows": 4, "dim": 4, "name": "user", "format": "int2", field: value})


call = test_errors.call


@pytest.mark.parametrize("path", PATHS)
class TestInput:
    @pytest.fixture(autouse=True)
    def _in_the_training_modules_place(self, monkeypatch, path):
        monkeypatch.setattr(test_errors, "make", lambda on, **more: make(on, PATHS[path], **more))

    test_a_bad_offset_or_length = staticmethod(test_errors.test_a_bad_offset_or_length)
    test_a_bad_kind_of_argument = staticmethod(test_errors.test_a_bad_kind_of_argument)
    test_sizes_that_do_not_fit = staticmethod(test_errors.test_sizes_that_do_not_fit_together)
    test_an_input_without_storage = staticmethod(test_errors.test_an_input_without_its_storage)

    @pytest.mark.parametrize(
        ("position", "value"), [(0, -1), (2, 10), (3, 20), (4, -1), (5, 2**32 + 1), (5, -(2**63))]
    )
    def test_a_bad_id_is_raised_or_skipped(self, device, path, call, position, value):
        tables, skipping = make(device, PATHS[path]), make(device, PATHS[path], bad_ids="skip")
        call["per_sample_weights"][position] = 0
        expected = skipping(**call)
        call["indices"][position], call["per_sample_weights"][position] = value, 1
        owner = "'user') has rows 0 to 9" if position < 3 else "'item') has rows 0 to 19"
        with raises_for_contents(tables, f"indices[{position}] is {value}", owner):
            tables(**call)
        assert_same_bits(skipping(**call), expected)
        skipping.synchronize()

    @pytest.mark.parametrize("how", [*test_errors.REPLACEMENTS, "expanded"])
    def test_a_tensor_of_the_module_that_was_replaced(self, device, path, call, how):
        replace = test_errors.REPLACEMENTS.get(how, lambda t: t[:1].expand_as(t))
        for name in ["weights", "remapping"][: 1 + (path == "pruned")]:
            tables = make(device, PATHS[path])
            setattr(tables, name, replace(getattr(tables, name)))
            with raises():
                tables(**call)

    @pytest.mark.parametrize(
        "form",
        [
            lambda t: torch.stack([t, t * 0], 1)[:, 0],
            lambda t: torch.cat([t[:1], t])[1:],
            lambda t: torch._neg_view(-t),
            lambda t: t.half() if t.is_floating_point() else t.int(),
            lambda t: torch._neg_view(-t.half()) if t.is_floating_point() else t,
            lambda t: t.double().requires_grad_() if t.is_floating_point() else t,
        ],
        ids=["strided", "offset", "negated", "narrow", "negated half", "learned"],
    )
    def test_every_form_of_input(self, device, path, form):
        tables = make(device, PATHS[path])
        batch = batch_for(tables, weighted=True)
        batch.per_sample_weights = batch.per_sample_weights.half().float()
        tensors = batch.indices, batch.offsets, batch.offsets.diff(), batch.per_sample_weights
        indices, offsets, lengths, factors = (form(t.to(device)) for t in tensors)
        for output in (
            tables(indices, offsets, factors),
            tables(indices, None, factors, lengths=lengths),
        ):
            assert not output.requires_grad
            assert_rounded(output, exact_lookup(tables, batch))

    @pytest.mark.parametrize("bags", [[0, 0], [3, 3], [0, 2]], ids=str)
    def test_no_ids(self, device, path, bags):
        nothing = torch.zeros(0).long()
        batch = Batch([nothing] * 2, [nothing.new_zeros(count) for count in bags])
        check_lookup(make(device, PATHS[path]), batch)
