"""TorchRec's modules that remap ids, which the CPU wheel cannot run for comparison."""

import pytest

from tests.compat.test_torchrec import RANKS, programs, pytestmark  # noqa: F401


@pytest.mark.parametrize(
    "scenario",
    [
        "collisions sorted",
        "collisions hashed",
        "collisions hashed, with eviction",
        "collisions without repeats",
        "pruning table_wise",
        "pruning row_wise",
        "pruning column_wise",
        "pruning sequences",
        "pruning unsharded",
        "pruning variable batches",
    ],
)
def test_remapped_ids_train_their_own_rows_on_two_ranks(programs, scenario):  # noqa: F811
    for rank in RANKS:  # each has checked itself
        assert programs.result("ours", "remapped", scenario, rank) is None
