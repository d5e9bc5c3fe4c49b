"""Keyed tables follow a dict under the sanitizers, and refuse damaged batches and checkpoints."""

import contextlib

import fbgemm_jit as fj
from tests.fuzz.damage import damaged
from tests.fuzz.test_modules import check_damaged
from tests.keyed.histories import History
from tests.ops.cases import Draw


def test_the_training_module(backend, seeds):
    refusals = 0
    for seed in seeds:
        history = History(draw := Draw("keyed", seed), "cpu")
        history.live(6)
        history.tables.update = "backward"
        refusals += sum(check_damaged(history.tables, history.batch(), draw) for _ in range(3))
        fresh = history.new_module()
        saved = history.tables.state_dict()
        own = {key: value for key, value in saved.items() if key.startswith("keyed_")}
        with contextlib.suppress(fj.InputError):
            fresh.load_state_dict(saved | damaged(own, draw))
        for _ in range(2):
            history.batch().feed(fresh).sum().backward()
        for t in (0, 2):
            assert len(fresh.table_keys(t).unique()) == fresh.table_statistics(t)["size"]
    assert refusals
