"""FBGEMM's switches, each of which is on if the variable FBGEMM_<NAME> is 1."""

import enum
import os


class FeatureGateName(enum.Enum):
    """FBGEMM's switches for features."""

    TBE_V2 = 1
    TBE_ENSEMBLE_ROWWISE_ADAGRAD = 2
    TBE_ROCM_INFERENCE_PACKED_BAGS = 3
    TBE_ROCM_HIP_BACKWARD_KERNEL = 4
    BOUNDS_CHECK_INDICES_V2 = 5
    TBE_REPORT_INPUT_PARAMS = 6
    TBE_USE_TUNED_SEGMENT_LENGTHS_CTA_B200 = 7
    BUCKETIZED_PERMUTE_WARP_KERNEL = 8
    RES_HBM_STREAMING = 9
    DISABLE_OFFSETS_ADJUSTMENT = 10

    def is_enabled(self) -> bool:
        """Whether the environment variable FBGEMM_<name> is 1."""
        return os.environ.get(f"FBGEMM_{self.name}", "").strip() == "1"


class FeatureGate:
    """Tells which of FBGEMM's switches are on."""

    @classmethod
    def is_enabled(cls, feature: FeatureGateName) -> bool:
        """Whether a switch is on."""
        return feature.is_enabled()
