"""When the host waits for a GPU's keyed tables."""

import pytest

import fbgemm_jit as fj
from fbgemm_jit.embedding.keyed import gpu_room
from fbgemm_jit.runtime.backends import CUDA
from tests.embedding.support import make, raises
from tests.keyed.support import DIM, held, ids, keyed, look_up, random_keys, step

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


def test_spare_rows_do_not_grow_as_tables_times_ids(device, monkeypatch):
    monkeypatch.setattr(gpu_room, "_SPARE_BYTES", 10_000)
    tables = make(device, tables=[fj.KeyedTable(DIM)] * 12, pooling="none")
    batches = random_keys(3 * 12 * 100).view(3, 12, 100)
    for keys in batches:
        tables(ids(tables, keys.flatten()), ids(tables, range(0, 1201, 100))).sum().backward()
    tables.synchronize()
    for t, table in tables._store.keyed.tables.items():
        assert tables.table_keys(t).cpu().equal(batches[:, t].flatten()) and table.capacity < 600
