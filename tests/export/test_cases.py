"""A library gives the package's bits for each valid call, and its words for each damaged one."""

import itertools

from tests.export.cases import LOOKUPS, OPERATORS, other_calls, valid_calls
from tests.export.support import assert_same_outcome, export_for, replayed

DAMAGED_CALLS = 150


def test_valid_and_damaged_calls_on_four_threads(can_export, tmp_path):
    """It is one test so that all calls share a library and a process."""
    valid = {group: valid_calls(group) for group in (*OPERATORS, *LOOKUPS)}
    export_for([*itertools.chain(*valid.values())], library := tmp_path / "all.so")
    calls = {g: [*valid[g], *other_calls(g, valid[g], DAMAGED_CALLS)] for g in valid}
    calls["buffers"] = [
        call
        for group in ("FBGEMM WARNING", "FBGEMM array", "FBGEMM hash", "FBGEMM shared")
        for call in other_calls(group, valid[group], DAMAGED_CALLS, of_the_model=True)
    ]
    every = iter(replayed([*itertools.chain(*calls.values())], library, threads=4)["outcomes"])
    outcomes = {group: [next(every) for _ in calls[group]] for group in calls}
    refusals = {g: [each for each in outcomes[g] if isinstance(each, str)] for g in calls}
    for group in valid:
        for call, found in zip(calls[group], outcomes[group], strict=True):
            assert_same_outcome(call, found)
        assert len(refusals[group]) > 10 or group == "all_to_one_device", group
    for name in ("weights", "rows_per_table", "warning", "index_remappings", "hash_table"):
        assert any(name in refusal for refusal in refusals["buffers"])
