"""The settings of FBGEMM's optimizers."""

import dataclasses
import enum


class DoesNotHavePrefix(Exception):
    """The optimizer has no state of that name."""


class WeightDecayMode(enum.IntEnum):
    """How rowwise Adagrad decays rows."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CounterWeightDecayMode(enum.IntEnum):
    """How the counter and CowClip rules decay rows."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    ADAGRADW = 3


class StepMode(enum.IntEnum):
    """Whether `ENSEMBLE_ROWWISE_ADAGRAD` zeroes its average after each sweep (NONE) or keeps it."""

    NONE = 0
    USE_COUNTER = 1
    USE_ITER = 2


class LearningRateMode(enum.IntEnum):
    """How the counter rule adjusts a row's learning rate by its count."""

    EQUAL = -1
    TAIL_ID_LR_INCREASE = 0
    TAIL_ID_LR_DECREASE = 1
    COUNTER_SGD = 2


class GradSumDecay(enum.IntEnum):
    """Whether the counter rule decays its sum of squared gradients."""

    NO_DECAY = -1
    CTR_DECAY = 0


@dataclasses.dataclass(frozen=True)
class TailIdThreshold:
    """The count above which the counter rule adjusts a row's learning rate."""

    val: float = 0
    is_ratio: bool = False


@dataclasses.dataclass(frozen=True)
class CounterBasedRegularizationDefinition:
    """The settings of `WeightDecayMode.COUNTER`."""

    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: LearningRateMode = LearningRateMode.EQUAL
    grad_sum_decay: GradSumDecay = GradSumDecay.NO_DECAY
    tail_id_threshold: TailIdThreshold = dataclasses.field(default_factory=TailIdThreshold)
    max_counter_update_freq: int = 1000


@dataclasses.dataclass(frozen=True)
class CowClipDefinition:
    """The settings of `WeightDecayMode.COWCLIP`."""

    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0


@dataclasses.dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    """The settings of `WeightDecayMode.DECOUPLE_GLOBAL`."""

    start_iter: int = 0
    lower_bound: float = 0.0


@dataclasses.dataclass(frozen=True)
class UserEnabledConfigDefinition:
    """Switches for Adam's bias correction by row, and for writeback."""

    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclasses.dataclass(frozen=True)
class EnsembleModeDefinition:
    """The settings of `ENSEMBLE_ROWWISE_ADAGRAD`."""

    step_ema: float = 10000
    step_swap: float = 10000
    step_start: float = 0
    step_ema_coef: float = 0.6
    step_mode: StepMode = StepMode.USE_ITER


@dataclasses.dataclass(frozen=True)
class EmainplaceModeDefinition:
    """The settings of `EMAINPLACE_ROWWISE_ADAGRAD`."""

    step_ema: float = 10
    step_start: float = 0
    step_ema_coef: float = 0.6
