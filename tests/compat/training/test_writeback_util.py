import itertools

import pytest
import torch

from tests.compat.twins import assert_same, our_module

PATH = "utils.writeback_util"


@pytest.mark.parametrize(("first_only", "nobag"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("features", [[0], [0, 0, 1]], ids=str)
@pytest.mark.parametrize("count", [0, 12])
def test_it_matches_the_wheel_where_each_bag_has_one_id(first_only, nobag, features, count):
    def program(m):
        ids, offsets = torch.randint(4, (count,)).int(), torch.arange(13).clamp(max=count).int()
        batch, grad = (ids, offsets), (torch.randn(12, 3),)
        kept = m.compute_writeback_indices_dispatch(*batch, features, first_only, nobag)
        ending = "_first_feature_only" if first_only else "_nobag" * nobag
        update = getattr(m, f"writeback_update_gradient{ending}")
        masked = m.writeback_gradient(grad, *batch, features, first_only, nobag)
        return kept, masked, update(*batch, grad, features), update(*batch, grad, [], kept[:1])

    assert_same(PATH, program)


def test_bags_of_any_length():
    """The wheel takes an id's position for its bag's, and raises for a bag of several."""
    ids, offsets = torch.tensor([7, 7, 2**62, 7, 3]), torch.tensor([0, 0, 1, 3, 4, 4, 5])
    m, batch = our_module(PATH), (ids, offsets, [0, 1])
    assert m.compute_writeback_indices(*batch).tolist() == [1, 5, 3]
    assert m.compute_writeback_indices_nobag(*batch).tolist() == [0, 2, 4, 3]
    assert m.compute_writeback_indices_first_feature_only(*batch).tolist() == [0, 2]
