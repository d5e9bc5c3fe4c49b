"""The request generators and the dense helpers of `tbe.utils`."""

# ruff: noqa: B023  (each lambda runs before its loop goes on)

import pytest
import torch

from fbgemm_jit.compat.requests import random_ids
from fbgemm_jit.compat.requests.generate import (
    generate_requests,
    generate_requests_for_grouped_tables,
)
from tests.compat.twins import assert_same, assert_same_or_both_refuse, wheel_is_older, wheel_module

REQUESTS = "tbe.utils.requests"


def bags_of(request):
    assert request.offsets[0] == 0
    return [bag.tolist() for bag in request.indices.split(request.offsets.diff().tolist())]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weighted": True, "index_dtype": torch.int64, "offset_dtype": torch.int32},
        {"reuse": 0.5},
        {"Es": [5, 50, 500], "reuse": 0.25},
        {"Ls": [1, 0, 6], "weighted": True},
        {"Ls": [1, 3, 6], "Es": [5, 50, 500]},
        {"sigma_L": 0},
        {"sigma_B": 0, "vbe_num_ranks": 2, "weighted": True},
        {"sigma_B": 4, "batch_size_dist": "uniform", "vbe_num_ranks": 1, "reuse": 0.5},
    ],
    ids=str,
)
def test_a_seed_gives_the_wheels_uniform_requests(monkeypatch, options):
    # The wheel draws sizes from NumPy, which leaves torch's generator as it is.
    def sizes(*arguments, draw=random_ids.generate_int_data_from_stats):
        with torch.random.fork_rng([]):
            return draw(*arguments)

    def program(m):
        requests = m.generate_requests(3, 4, 3, 5, 100, use_cpu=True, **options)
        return [(each.unpack_2(), each.unpack_3(), each.unpack_4()) for each in requests]

    monkeypatch.setattr(random_ids, "generate_int_data_from_stats", sizes)
    assert_same(REQUESTS, program)


@pytest.mark.parametrize(
    "options",
    [
        {"Ls": [1, 2]},
        {"Ls": [1, 2, 3], "sigma_L": 1},
        {"Es": [5, 6]},
        {"sigma_B": 1},
        {"sigma_L": 1, "reuse": 0.5},
        {"sigma_L": 1, "emulate_pruning": True},
        {"sigma_B": 1, "vbe_num_ranks": 2, "emulate_pruning": True},
        {"sigma_L": 1, "length_dist": "uniform"},
        {"Ls": [1, 2, 101], "alpha": 1.2},
        {"indices_file": "unread"},
        {"indices_file": "unread", "requests_data_file": "unread"},
        {"requests_data_file": "unread", "sigma_L": 1},
    ],
    ids=str,
)
def test_bad_options_raise_as_in_the_wheel(options):
    with pytest.raises((AssertionError, ValueError)) as theirs:
        wheel_module(REQUESTS).generate_requests(3, 4, 3, 5, 100, use_cpu=True, **options)
    with pytest.raises(theirs.type):
        generate_requests(3, 4, 3, 5, 100, use_cpu=True, **options)


@pytest.mark.parametrize("alpha", [1.0, 1.1])
def test_variable_requests_keep_each_tables_ids_in_its_range(device, alpha):
    rows = [1000, 60, 100_000]
    options = {"sigma_L": 3, "sigma_B": 4, "vbe_num_ranks": 2, "weighted": True, "Es": rows}
    requests = generate_requests(
        3, 20, 3, 4, 1000, 0, alpha, use_cpu=device.type == "cpu", **options
    )
    for request in requests:
        assert {each.device.type for each in request.unpack_3()} == {device.type}
        assert request.per_sample_weights.shape == request.indices.shape
        sizes = map(sum, request.Bs_per_feature_per_rank)
        limits = [limit for limit, size in zip(rows, sizes, strict=True) for _ in range(size)]
        bags = bags_of(request)
        assert {0, 4, 8} <= {len(bag) for bag in bags}
        for bag, limit in zip(bags, limits, strict=True):
            assert all(0 <= each < limit for each in bag)
            assert alpha == 1 or len(set(bag)) == len(bag)
        assert request.indices.max() > 1000
    assert not torch.equal(requests[0].indices, requests[1].indices)


@pytest.mark.parametrize(("alpha", "zeta"), [(1.5, 2.612375), (2, 1.644934), (4, 1.082323)])
def test_zipf_ranks_follow_the_law(alpha, zeta):
    ranks = random_ids._zipf_ranks(alpha, 400_000)
    shares = ranks.clamp(max=9).bincount(minlength=9)[:9] / 400_000
    wanted = torch.tensor([0, *(rank**-alpha / zeta for rank in range(1, 9))])
    torch.testing.assert_close(shares, wanted, rtol=0, atol=0.003)


@pytest.mark.parametrize("alpha", [1.01, 1.15])
def test_zipf_requests_are_as_skewed_as_the_wheels(alpha):
    pytest.importorskip("numpy").random.seed(0)
    shares = []
    for generate in (generate_requests, wheel_module(REQUESTS).generate_requests):
        (request,) = generate(1, 4000, 2, 8, 1009, alpha=alpha, use_cpu=True)
        assert (request.indices.dtype, request.indices.shape) == (torch.int32, (64_000,))
        shares.append(request.indices.bincount().topk(20).values / 8000)
    torch.testing.assert_close(*shares, rtol=0, atol=0.025)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_deterministic_output_fixes_the_popular_rows(is_fixed):
    options = {"alpha": 1.5, "deterministic_output": is_fixed, "use_cpu": True}
    requests = [generate_requests(1, 200, 1, 1, 10_000, **options)[0] for _ in range(2)]
    assert len({int(request.indices.mode().values) for request in requests}) == 2 - is_fixed


def test_too_much_skew_falls_back_to_uniform_ids(caplog):
    (request,) = generate_requests(1, 50, 2, 10, 100, alpha=2000.0, use_cpu=True)
    assert "too few distinct" in caplog.text
    assert len(request.indices.unique()) > 90


@pytest.mark.parametrize("options", [{}, {"alpha": 1.2}, {"emulate_pruning": True}], ids=str)
def test_empty_bags(options):
    requests = generate_requests(2, 2, 2, 0, 10, use_cpu=True, **options)
    assert [bags_of(request) for request in requests] == [[[]] * 4] * 2


def test_pruning_marks_a_few_ids_of_each_table(device):
    use_cpu = device.type == "cpu"
    for request in generate_requests(2, 8, 3, 50, 100, emulate_pruning=True, use_cpu=use_cpu):
        assert set((request.indices.view(3, -1) == -1).sum(1).tolist()) <= {3, 4}


@pytest.mark.parametrize(
    ("tables", "T", "L", "E"),
    [(None, 3, 5, 11), ("2,0", 2, 4, 11), ("1", 2, 1, 11), (None, 3, 4, 11), (None, 3, 5, 10)],
)
def test_requests_from_files(tmp_path, tables, T, L, E):
    data = {"indices": torch.arange(11), "offsets": torch.tensor([0, 1, 4, 4, 6, 9, 11]).int()}
    files = {f"{name}_file": str(tmp_path / name) for name in data}
    for name, tensor in [*data.items(), ("both", (*data.values(), None))]:
        torch.save(tensor, tmp_path / name)
    options = {"tables": tables, "weighted": True, "use_cpu": True, "index_dtype": torch.int32}
    for source in (files, {"requests_data_file": str(tmp_path / "both")}):
        assert_same_or_both_refuse(
            REQUESTS, lambda m: m.generate_requests(2, 2, T, L, E, **options, **source)
        )


def test_dense_helpers():
    def program(m):
        ids = torch.randint(9, (2, 4, 3)).transpose(1, 2)
        bag = torch.nn.EmbeddingBag(9, 2, mode="sum")
        return (
            m.get_table_batched_offsets_from_dense(ids, use_cpu=True),
            m.get_table_batched_offsets_from_dense(ids, 2, 12, use_cpu=True),
            m.get_offsets_from_dense(ids[0]),
            m.b_indices(m.to_device(bag, True), ids[0], torch.rand(12), use_cpu=True),
            m.b_indices(torch.nn.Embedding(9, 2), ids[1], use_cpu=True, do_pooling=False),
        )

    assert_same("tbe.utils.offsets", program)


GROUPED = {"iters": 2, "B": 3, "T": 2, "L": 4, "E": 50}
GROUPED |= {"Ls": [4, 0, 2], "feature_table_map": [1, 0, 0], "Es": [5, 50]}


@pytest.mark.parametrize("alpha", [1, 1.2])
def test_each_feature_of_grouped_tables_gets_its_own_bags_and_its_tables_ids(alpha):
    options = GROUPED | {"B": [9, 1, 8], "alpha": alpha}
    for request in generate_requests_for_grouped_tables(**options):
        bags = bags_of(request)
        assert [*map(len, bags)] == [4] * 9 + [0] + [2] * 8
        assert max(map(max, bags[10:])) < 5 <= max(map(max, bags[:9])) < 50
        assert request.Bs_per_feature_per_rank == [[9], [1], [8]]


@pytest.mark.parametrize(
    "options",
    [
        *({}, {"B": [2, 1, 3], "weighted": True}, {"B": [2]}, {"B": 0}, {"iters": 0}, {"T": 3}),
        *({"L": 3}, {"E": 5}, {"Ls": [4, -1, 2]}, {"feature_table_map": [0, 0, 0]}),
    ],
    ids=str,
)
def test_requests_for_grouped_tables_are_the_wheels(options):
    if wheel_is_older():
        pytest.skip("needs FBGEMM 1.9")
    assert_same_or_both_refuse(
        REQUESTS, lambda m: m.generate_requests_for_grouped_tables(**GROUPED | options)
    )
