import bisect
import math

import torch

from tests.ops.cases import bags_of, case


def calibrated(
    logit,
    bin_num_examples,
    bin_num_positives,
    positive_weight,
    bin_ctr_in_use_after,
    bin_ctr_weight_value,
    segment_value=None,
    segment_lengths=None,
    num_segments=0,
    bin_boundaries=None,
    lower_bound=0,
    upper_bound=1,
    num_bins=None,
):
    count, share = len(bin_num_examples) // (num_segments + 1), bin_ctr_weight_value
    shifted = (logit.double() + math.log(positive_weight)).to(logit.dtype).double()
    bags = None if segment_value is None else bags_of(segment_value, segment_lengths)
    predictions, bins = [], []
    for i, p in enumerate(shifted.flatten().sigmoid().tolist()):
        if bin_boundaries is None:
            k = min(math.ceil(p * count / (upper_bound - lower_bound)), count) - 1
        else:
            k = bisect.bisect_left(bin_boundaries.tolist(), p)
        if bags and len(bags[i]) == 1 and 0 <= bags[i] < num_segments:
            k += (int(bags[i]) + 1) * count
        if bin_num_examples[k] > bin_ctr_in_use_after:
            p = share * float(bin_num_positives[k] / bin_num_examples[k]) + (1 - share) * p
        predictions.append(p)
        bins.append(k)
    return torch.tensor(predictions, dtype=logit.dtype).view(logit.shape), torch.tensor(bins).long()


@case(
    "histogram_binning_calibration",
    "histogram_binning_calibration_by_feature",
    "generic_histogram_binning_calibration_by_feature",
    reference=calibrated,
    exact=False,
)
def _(draw):
    shape = (draw.size(20),) if draw.flag() else (draw.size(), draw.size(3))
    count, segments, arguments = draw.size(9, 1 + 2 * draw.plain), 0, {}
    if "feature" in draw.name:
        lengths, segments = draw.lengths(math.prod(shape), most=2), draw.size(3)
        arguments = {
            "segment_value": draw.ints(segments + 1, int(lengths.sum()), least=-1),
            "segment_lengths": lengths,
            "num_segments": segments,
        }
    if "generic" in draw.name:
        arguments["bin_boundaries"] = (
            draw.floats(count - 1, dtype=torch.float64).sigmoid().sort()[0]
        )
    else:
        # Where the bins do not reach to 1, the wheel reads past them.
        arguments["lower_bound"] = draw.choice([0.0, -0.25 if draw.for_wheel else 0.25])
        arguments["upper_bound"] = draw.choice([1.0, 1.5])
        if "feature" in draw.name:
            arguments["num_bins"] = count
    examples = draw.ints(9, (segments + 1) * count, dtype=torch.float64)
    return {
        "logit": draw.floats(*shape),
        "bin_num_examples": examples,
        "bin_num_positives": examples * draw.floats(len(examples)).sigmoid(),
        "positive_weight": draw.choice([0.4, 1.0, 3.0]),
        "bin_ctr_in_use_after": draw.randrange(5),
        "bin_ctr_weight_value": draw.choice([0.25, 0.9995]),
        **arguments,
    }
