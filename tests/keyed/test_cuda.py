"""When the host waits for a GPU's keyed tables."""

import pytest

from fbgemm_jit.runtime.backends import CUDA
from tests.embedding.support import raises
from tests.keyed.support import held, keyed, look_up, random_keys, step

pytestmark = pytest.mark.only_on("cuda", "stand-in")


@pytest.mark.parametrize("options", [{}, {"max_rows": 300, "max_idle_steps": 20}])
def test_a_step_waits_only_if_the_table_grows(device, monkeypatch, options):
    tables, waits, wait = keyed(device, **options), [], CUDA.wait
    step(tables, random_keys(20))
    monkeypatch.setattr(CUDA, "wait", lambda device: waits.append(wait(device)))
    table, quiet_steps = tables._store.keyed.tables[0], 0
    for keys in random_keys(800).split(20):
        wait(device)  # a host that is far ahead cannot know how many of its keys were new
        before, waits[:] = (table.capacity, table.limit), []
        step(tables, keys)
        assert not waits or (table.capacity, table.limit) != before
        quiet_steps += not waits
    assert quiet_steps > 30


def test_a_graph_cannot_hold_a_training_lookup(device, monkeypatch):
    tables = keyed(device)
    step(tables, [1])
    with monkeypatch.context() as patch, raises("CUDA graph", "grow"):
        patch.setattr(CUDA, "is_capturing", lambda: True)
        look_up(tables, [2])
    assert held(tables) == {1}
