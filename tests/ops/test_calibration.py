"""Histogram calibration, beyond what tests/ops/cases covers."""

import math

import pytest
import torch

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, outcome
from tests.ops.cases.calibration import calibrated

t = torch.tensor
SHARED = {
    "logit": t([0.0, 0.0]),
    "segment_value": t([0]),
    "segment_lengths": t([0, 1]),
    "num_segments": 1,
    "bin_num_examples": t([0.0, 10, 10, 10]).double(),
    "bin_num_positives": t([0.0, 2, 3, 4]).double(),
    "positive_weight": 1.0,
    "bin_ctr_in_use_after": 0,
    "bin_ctr_weight_value": 0.5,
}
EQUAL = SHARED | {"num_bins": 2, "lower_bound": 0.0, "upper_bound": 1.0}
GENERIC = SHARED | {"bin_boundaries": t([0.5]).double()}


def calibrate(call, device):
    name = "generic_" * ("bin_boundaries" in call) + "histogram_binning_calibration_by_feature"
    return outcome(getattr(fj.ops, name), call, device)[0]


@pytest.mark.parametrize("call", [EQUAL, GENERIC])
def test_a_prediction_on_an_edge_takes_the_lower_bin(call, device):
    assert_alike(calibrate(call, device), [t([0.5, 0.4]), t([0, 2])])


@pytest.mark.parametrize("call", [EQUAL, EQUAL | {"upper_bound": 0.5}, GENERIC])
def test_extreme_logits_stay_in_their_segment(call, device):
    logits = t([-200, -math.inf, 200, math.inf, math.nan])
    ones = torch.ones(5, dtype=torch.int64)
    call = call | {"logit": logits, "segment_lengths": ones, "segment_value": 0 * ones}
    expected = [t([0.15, 0.15, 0.7, 0.7, math.nan]), t([2, 2, 3, 3, 2])]
    assert_alike(calibrate(call, device), expected)


def test_many_logits_on_several_threads(device, set_threads):
    set_threads(2)
    lengths = torch.randint(3, (4200,))
    values = torch.randint(2, (int(lengths.sum()),))
    logits = torch.randn(4200).double()
    call = EQUAL | {"logit": logits, "segment_lengths": lengths, "segment_value": values}
    torch.testing.assert_close(calibrate(call, device), calibrated(**call), check_device=False)


@pytest.mark.parametrize(
    ("valid", "argument", "value", "message"),
    [
        (EQUAL, "positive_weight", 0.0, "positive_weight is 0.0"),
        (EQUAL, "upper_bound", 0.0, "upper_bound is 0.0, but must be above lower_bound"),
        (EQUAL, "num_bins", 0, "num_bins is 0"),
        (EQUAL, "num_segments", 2, "bin_num_examples has 4 entries, but needs 2 for each of 3"),
        (EQUAL, "bin_num_positives", t([1.0]), "bin_num_positives has 1 entries"),
        (EQUAL, "bin_ctr_in_use_after", -1, "bin_num_examples[0] is 0"),
        (EQUAL, "segment_lengths", t([-1, 1]), "segment_lengths[0] is -1"),
        (EQUAL, "segment_lengths", t([1, 1]), "the sum of segment_lengths is 2"),
        (GENERIC, "bin_boundaries", t([math.nan]), "bin_boundaries[0] is NaN"),
    ],
)
def test_bad_input_is_named(valid, argument, value, message, device):
    with pytest.raises(fj.InputError) as raised:
        calibrate(valid | {argument: value}, device)
    assert message in str(raised.value)
