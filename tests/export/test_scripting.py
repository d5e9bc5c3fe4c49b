"""`torch.jit.script` of the native modules, whose results must have the bits of eager ones."""

import copy
import gc
import io

import pytest
import torch
from torch import Tensor, nn

import fbgemm_jit as fj
from tests.batches import random_batch
from tests.embedding.quantized.support import PRUNED_TABLES, batch_for, make
from tests.embedding.support import ADAGRAD, assert_same_bits, raises

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
TABLES = fj.Table(10, 3, "user"), fj.Table(20, 21, "item")
FEATURES = {
    "user": "user",
    "words": fj.Feature("user", "none"),
    "seen": fj.Feature("item", "mean"),
    "liked": "item",
}


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Parent(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, indices: Tensor, lengths: Tensor) -> Tensor:
        return self.tables(indices, lengths=lengths)


def test_a_quantized_module_takes_every_flat_call():
    tables = make("cpu", PRUNED_TABLES)
    scripted = reloaded(torch.jit.script(tables))
    assert scripted.state_dict().keys() == tables.state_dict().keys()
    for batch in (batch_for(tables), batch_for(tables, [2, 5], weighted=True)):
        call = {"per_sample_weights": batch.per_sample_weights, "batch_sizes": batch.batch_sizes}
        expected = batch.feed(tables)
        assert_same_bits(scripted(batch.indices, batch.offsets, **call), expected)
        assert_same_bits(
            scripted(batch.indices, lengths=torch.cat(batch.lengths), **call), expected
        )
    with pytest.raises(torch.jit.Error, match="pass either offsets or lengths"):
        scripted(batch.indices)


def test_the_eager_model_stays_as_it_was_and_shares_its_rows():
    tables = make("cpu")
    model, batch = Parent(tables), batch_for(tables)
    scripted = torch.jit.script(model)
    assert model.tables is tables
    tables.update_rows("item", torch.arange(20), torch.randn(20, 22))
    assert_same_bits(scripted(batch.indices, torch.cat(batch.lengths)), batch.feed(tables))
    model.forward = lambda: None
    with pytest.raises(RuntimeError, match="single top-level function"):
        torch.jit.script(model)
    assert model.tables is tables


@pytest.mark.parametrize("optimizer", [None, ADAGRAD], ids=["gradient", "fused"])
def test_a_scripted_module_trains_as_the_eager_one_does(optimizer):
    eager = Parent(fj.TableBatchedEmbedding(TABLES, optimizer))
    scripted = torch.jit.script(copy.deepcopy(eager))
    gc.collect()
    batches = [random_batch([10, 20], 4) for _ in range(4)]
    for model in (eager, scripted):
        stepper = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(batches):
            model(batch.indices, torch.cat(batch.lengths)).square().sum().backward()
            if step % 2:  # so that two gradients meet in one update
                stepper.step(), stepper.zero_grad()
    assert_same_bits(dict(scripted.state_dict()), dict(eager.state_dict()))
    call = batch.indices, torch.cat(batch.lengths)
    assert_same_bits(reloaded(scripted)(*call), eager(*call))


def named_calls():
    ids = {"user": torch.randint(10, (4,)), "words": torch.randint(10, (4, 2))}
    dense = ids | {"seen": torch.randint(20, (4, 3)), "liked": torch.randint(20, (4,)).int()}
    jagged = ids | {"seen": torch.randint(20, (5,)), "liked": torch.randint(20, (2,))}
    bags = {"lengths": {"seen": torch.tensor([2, 0, 3, 0])}}
    yield dense, {}
    yield dense, {"concatenate_as": "all", "per_sample_weights": {"seen": torch.rand(4, 3)}}
    yield jagged, bags
    yield jagged, bags | {"offsets": {"liked": torch.tensor([0, 0, 1, 1, 2])}, "concatenate_as": ""}


@pytest.mark.parametrize("quantizes", [False, True])
def test_calls_by_name(quantizes):
    tables = fj.TableBatchedEmbedding(TABLES, ADAGRAD, features=FEATURES)
    tables = fj.quantize(tables) if quantizes else tables
    scripted = reloaded(torch.jit.script(tables))
    for ids, options in named_calls():
        found, expected = scripted(ids, **options), tables(ids, **options)
        assert [*found] == [*expected]
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"other": torch.tensor([1])}, {}, "'other' is unknown"),
        ({"user": None}, {}, "lacks the feature 'user'"),
        ({"user": torch.rand(4)}, {}, "'user' must be torch.int32"),
        ({"user": torch.tensor([1, 10, 2, 3])}, {}, "an id is 10, but feature 'user'"),
        ({}, {"lengths": {"user": torch.tensor([1, 1, 1, 0])}}, "'user' .* do not fit its ids"),
        ({}, {"offsets": {"liked": torch.tensor([1, 1, 2, 3, 4])}}, "'liked' .* do not fit"),
        ({}, {"lengths": {"nobody": torch.tensor([4])}}, "'nobody' is unknown"),
        ({}, {"per_sample_weights": {"user": torch.rand(3)}}, "weights of feature 'user'"),
        ({}, {"per_sample_weights": {"words": torch.rand(4, 2)}}, "sum or mean pooling"),
        ({}, {"concatenate_as": "words"}, "would hide"),
        ({"user": torch.tensor([1])}, {"concatenate_as": "all"}, "one batch size"),
    ],
)
def test_what_an_eager_call_by_name_refuses(changes, options, words):
    tables = fj.quantize(fj.TableBatchedEmbedding(TABLES, features=FEATURES))
    ids = next(named_calls())[0] | changes
    ids = {name: tensor for name, tensor in ids.items() if tensor is not None}
    with pytest.raises(fj.InputError):
        tables(ids, **options)
    with pytest.raises((RuntimeError, torch.jit.Error), match=words):
        torch.jit.script(tables)(ids, **options)


def test_keyed_tables_are_scripted_once_they_are_quantized():
    tables = fj.TableBatchedEmbedding([fj.KeyedTable(3, "user")], ADAGRAD, features={"a": "user"})
    keys = torch.tensor([-(2**63), 5, 2**62, -1])
    tables({"a": keys[:3]})["a"].sum().backward()
    with raises("keyed tables grow in Python"):
        torch.jit.script(tables)
    served = fj.quantize(tables)
    scripted, expected = reloaded(torch.jit.script(served)), served({"a": keys})
    assert expected["a"][:3].all() and not expected["a"][3].any()
    assert_same_bits(scripted({"a": keys}), expected)
    assert_same_bits(scripted({"a": keys.view(torch.uint64)}), expected)


def test_a_script_is_saved_with_the_keys_that_came_after_scripting(tmp_path):
    tables = fj.QuantizedTableBatchedEmbedding([fj.QuantizedTable(None, 3, "user")])
    scripted = torch.jit.script(Parent(tables))
    for count in (100, 1000):
        keys = torch.arange(count) << 40
        tables.update_rows("user", keys, torch.randn(count, 3))
        scripted.save(tmp_path / "model.pt")
        call = keys, torch.ones_like(keys)
        for saved in (reloaded(scripted), torch.jit.load(tmp_path / "model.pt")):
            assert_same_bits(saved(*call), Parent(tables)(*call))


def test_a_parent_may_call_named_features_either_way():
    class Both(Parent):
        def forward(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
            flat = self.tables(torch.cat([user, item]), torch.arange(2 * len(user) + 1))
            return flat, self.tables({"a": user, "b": item}, concatenate_as="all")["all"]

    model = Both(fj.quantize(fj.TableBatchedEmbedding(TABLES, features={"a": 0, "b": 1})))
    call = torch.randint(10, (4,)), torch.randint(20, (4,))
    assert_same_bits(reloaded(torch.jit.script(model))(*call), model(*call))


def test_what_quantize_makes_of_torchs_modules():
    ids, bag = torch.arange(12), fj.quantize(nn.EmbeddingBag(20, 5, mode="sum"))
    for module, call in [
        (bag, (ids.view(3, 4),)),
        (bag, (ids, ids[::5], torch.rand(12))),
        (fj.quantize(nn.Embedding(20, 5)), (ids.view(2, 3, 2),)),
    ]:
        assert_same_bits(reloaded(torch.jit.script(module))(*call), module(*call))


def test_a_subclass_with_its_own_forward_is_refused():
    class Doubled(fj.TableBatchedEmbedding):
        def forward(self, indices, offsets):
            return 2 * super().forward(indices, offsets)

    with raises("forward of Doubled"):
        torch.jit.script(Doubled(TABLES))
