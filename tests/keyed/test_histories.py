import random

import pytest

from tests.keyed.histories import History


@pytest.mark.parametrize("seed", range(16))
def test_a_module_follows_a_dict(seed, device, backend):
    History(random.Random(seed), device).live(12 if backend == "stand-in" else 60)
