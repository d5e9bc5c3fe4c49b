"""Worked repairs, large batches, and the messages of `bounds_check_indices`."""

import pytest
import torch
from torch import tensor

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import Draw, offsets_of
from tests.ops.cases.tbe import repaired
from tests.ops.pruning_support import WIDTHS, strided
from tests.stand_in.graph import launches

FATAL, WARNING, IGNORE, V2_IGNORE, V2_WARNING, V2_FATAL = 0, 1, 2, 4, 5, 6
check = fj.ops.bounds_check_indices


def call(**changes):
    sound = {
        "rows_per_table": tensor([5, 3]),
        "indices": tensor([4, -1, 2, 0]),
        "offsets": tensor([0, 1, 2, 2, 4]),
        "bounds_check_mode": FATAL,
        "warning": tensor([9]),
    }
    return sound | changes


@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.parametrize(
    ("mode", "count"), [(WARNING, 6), (V2_WARNING, 6), (IGNORE, 9), (V2_IGNORE, 9)]
)
def test_it_repairs_the_callers_tensors_and_prints_nothing(device, layout, mode, count, capfd):
    bad = {"indices": tensor([5, -1, 4, 3]), "offsets": tensor([-1, 3, 2, 9, 3]).int()}
    _, (_, *left) = outcome(check, call(**bad, bounds_check_mode=mode), device, layout)
    assert [t.tolist() for t in left] == [[0, -1, 4, 0], [0, 3, 3, 4, 4], [count]]
    assert not capfd.readouterr().out


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("falls", [False, True])
def test_a_large_batch(device, backend, set_threads, width, falls):
    set_threads(3)
    draw, batch = Draw("large", 0), 200 if backend == "stand-in" else 25_000
    rows, lengths = tensor([2**40, 100, 2**31 - 1, 7]), draw.lengths(4 * batch)
    indices, offsets = draw.ints(7, int(lengths.sum()), least=-1, dtype=width), offsets_of(lengths)
    limits = torch.iinfo(width)
    for value in [-2, 7, 99, 100, 2**31 - 1, limits.min, limits.max] * 12:
        indices[draw.randrange(len(indices))] = value
    if falls:
        offsets[batch + 5] += 900
    arguments = call(
        rows_per_table=rows, indices=indices, offsets=offsets, bounds_check_mode=WARNING
    )
    assert_alike(outcome(check, arguments, device), outcome(repaired, arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": tensor([4, 0, 3, 0])}, r"indices\[2\] is 3, but rows_per_table\[1\] is 3"),
        ({"indices": tensor([-2, 0, 0, 0]), "bounds_check_mode": V2_FATAL}, r"indices\[0\] is -2"),
        ({"offsets": tensor([0, 1, 2, 2, 3])}, "the last of offsets is 3, but indices has 4"),
        ({"offsets": tensor([0, 2, 1, 2, 4])}, r"offsets\[1\] is 2 and the next is 1"),
        ({"offsets": tensor([-1, 1, 2, 2, 4])}, r"offsets\[0\] is -1"),
        ({"offsets": tensor([0, 1, 2, 4])}, "offsets has 4 entries"),
        ({"rows_per_table": tensor([5, -3])}, r"rows_per_table\[1\] is -3"),
        ({"weights": torch.ones(3)}, "weights has 3 entries, but needs 4"),
        ({"B_offsets": tensor([0, 2, 5])}, r"B_offsets\[2\] is 5"),
        ({"bounds_check_mode": 7}, "bounds_check_mode is 7"),
        ({"bounds_check_mode": WARNING, "warning": tensor([1])[:0]}, "warning is empty"),
    ],
)
def test_an_error_names_its_cause_and_changes_nothing(device, changes, message):
    arguments = on(device, call(**changes))
    with pytest.raises(fj.InputError, match=message):
        check(**arguments), fj.ops.synchronize(device)
    for name in ("indices", "offsets"):
        assert_alike(arguments[name], call(**changes)[name])


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_lookup_sees_the_repairs_and_its_weights_keep_their_gradient(device, compiled):
    def lookup(table, weights, **arguments):
        weights = weights * 2
        check(**arguments, weights=weights)
        return (table[arguments["indices"]] * weights).sum()

    if compiled:
        lookup = torch.compile(lookup, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = on(device, call(indices=tensor([4, 77, 2, 1]), bounds_check_mode=WARNING))
    weights = torch.ones(4, device=device, requires_grad=True)
    lookup(torch.arange(1.0, 6, device=device), weights, **arguments).backward()
    assert weights.grad.tolist() == [10, 2, 6, 4]
    assert arguments["warning"].tolist() == [1]


@pytest.mark.only_on("stand-in")
@pytest.mark.parametrize("spoiled", [None, 0, 128, 65_536, 69_999, 70_000])
def test_two_launches_find_a_bad_offset_wherever_it_is(device, spoiled):
    offsets, indices = torch.arange(70_001) // 100, torch.arange(700) % 7
    if spoiled is not None:
        offsets[spoiled] = 701
    arguments = call(indices=indices, offsets=offsets, bounds_check_mode=WARNING)
    expected = outcome(repaired, arguments)
    assert len(launches(lambda: check(**arguments))) == 2
    assert_alike([arguments[name] for name in ("indices", "offsets", "warning")], expected[1][1:])
