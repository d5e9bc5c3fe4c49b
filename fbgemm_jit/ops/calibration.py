"""Histogram binning calibration: blends each prediction with the rate of positives in its bin."""

import math

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, has_no_data, run
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import offsets_of

_MESSAGES = (
    "bin_boundaries[{0}] is NaN, or below the boundary before it",
    "bin_num_examples[{0}] is 0, a divisor, since bin_ctr_in_use_after is negative",
)
_CALIBRATE = Operation("map", "calibration", "Calibrate", _MESSAGES)


def _doubles(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    return checks.dense(name, tensor, device, None, checks.REALS).double()


def _calibrate(
    logit: Tensor,
    segments: tuple[Tensor, Tensor, int] | None,
    examples: Tensor,
    positives: Tensor,
    bin_count: int,
    edges: Tensor | tuple[float, float],
    positive_weight: float,
    least_examples: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    """Runs the calibration, and gives the predictions and their bins.

    `edges` are the boundaries between a segment's bins, or the bounds of equal bins.
    """
    device = logit.device
    logit = checks.dense("logit", logit, device, None, checks.REALS)
    count = logit.numel()
    examples = _doubles("bin_num_examples", examples, device)
    positives = _doubles("bin_num_positives", positives, device)
    size, other = examples.numel(), positives.numel()
    message = "bin_num_positives has {} entries, but bin_num_examples has {}"
    require(other == size, message, other, size)
    require(positive_weight > 0, "positive_weight is {}, but must be above 0", positive_weight)
    require(not math.isnan(weight), "bin_ctr_weight_value is NaN")

    offsets, values, segment_count = None, None, 0
    if segments:
        values, lengths, segment_count = segments
        values = checks.dense("segment_value", values, device, None, checks.INTEGERS)
        lengths = checks.dense("segment_lengths", lengths, device, None, checks.INTEGERS)
        message = "segment_lengths has {} entries, but logit has {}"
        require(lengths.numel() == count, message, lengths.numel(), count)
        require(segment_count >= 0, "num_segments is {}, but cannot be negative", segment_count)
        offsets = offsets_of(
            "segment_lengths", lengths, ("the size of segment_value", values.numel())
        )
    message = "bin_num_examples has {} entries, but needs {} for each of {} segments"
    needed = (segment_count + 1) * bin_count
    # With boundaries, a longer table more likely means that one is missing.
    fits = size == needed if isinstance(edges, Tensor) else size >= needed
    require(fits, message, size, bin_count, segment_count + 1)

    boundaries, span = None, 1.0
    if isinstance(edges, Tensor):
        boundaries = _doubles("bin_boundaries", edges, device)
    else:
        span = edges[1] - edges[0]
        require(span > 0, "upper_bound is {1}, but must be above lower_bound, {0}", *edges)

    predictions, bins = logit.new_empty(logit.shape), logit.new_empty(count, dtype=torch.int64)
    if not has_no_data(bins):
        run(
            _CALIBRATE,
            bins,
            *(0 if boundaries is None else bin_count - 1, boundaries),
            *(count, checks.REALS.index(logit.dtype), logit, predictions, bins),
            *(math.log(positive_weight), bin_count, span / bin_count, boundaries),
            *(examples, positives, float(least_examples), weight),
            *(offsets, Integers(values), segment_count),
        )
    return predictions, bins


@operator("histogram_binning_calibration")
def calibrate(
    logit: Tensor,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    positive_weight: float,
    lower_bound: float,
    upper_bound: float,
    bin_ctr_in_use_after: SymInt,
    bin_ctr_weight_value: float,
) -> tuple[Tensor, Tensor]:
    """Gives each logit's prediction, blended with the rate of positives in its bin, and the bin."""
    bin_count = bin_num_examples.numel()
    require(bin_count > 0, "bin_num_examples is empty, but needs at least 1 bin")
    histogram = bin_num_examples, bin_num_positives, bin_count, (lower_bound, upper_bound)
    blend = positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value
    return _calibrate(logit, None, *histogram, *blend)


@operator("histogram_binning_calibration_by_feature")
def calibrate_by_feature(
    logit: Tensor,
    segment_value: Tensor,
    segment_lengths: Tensor,
    num_segments: SymInt,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    num_bins: SymInt,
    positive_weight: float,
    lower_bound: float,
    upper_bound: float,
    bin_ctr_in_use_after: SymInt,
    bin_ctr_weight_value: float,
) -> tuple[Tensor, Tensor]:
    """Calibrates each logit by the histogram of equal bins that its feature's value selects."""
    require(num_bins > 0, "num_bins is {}, but must be at least 1", num_bins)
    histogram = bin_num_examples, bin_num_positives, num_bins, (lower_bound, upper_bound)
    blend = positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value
    return _calibrate(logit, (segment_value, segment_lengths, num_segments), *histogram, *blend)


@operator("generic_histogram_binning_calibration_by_feature")
def calibrate_by_boundaries(
    logit: Tensor,
    segment_value: Tensor,
    segment_lengths: Tensor,
    num_segments: SymInt,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    bin_boundaries: Tensor,
    positive_weight: float,
    bin_ctr_in_use_after: SymInt,
    bin_ctr_weight_value: float,
) -> tuple[Tensor, Tensor]:
    """Calibrates each logit by its feature's histogram, whose bins meet at `bin_boundaries`."""
    histogram = bin_num_examples, bin_num_positives, bin_boundaries.numel() + 1, bin_boundaries
    blend = positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value
    return _calibrate(logit, (segment_value, segment_lengths, num_segments), *histogram, *blend)
