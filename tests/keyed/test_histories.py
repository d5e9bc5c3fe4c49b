import random

import pytest

from tests.keyed.histories import History


@pytest.mark.parametrize("seed", range(16))
def test_a_module_follows_a_dict(seed, device, backend):
    History(random.Random(seed), device).live(12 if backend == "stand-in" else 60)


@pytest.mark.parametrize("seed", range(6))
def test_a_module_follows_a_dict_through_files(seed, tmp_path):
    history = History(random.Random(seed), "cpu", tmp_path)
    for _ in range(6):
        history.restart()
        history.live(10)
    assert any(history.specs[t].path for t in history.dicts)
