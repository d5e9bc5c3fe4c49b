"""The forms in which FBGEMM takes per-sample weights."""

from torch import Tensor


def as_vector(factors: Tensor) -> Tensor:
    """FBGEMM also takes `per_sample_weights` as one column."""
    return factors[:, 0] if factors.dim() == 2 and factors.shape[1] == 1 else factors
