"""The checks on the arguments of FBGEMM's split module."""

from fbgemm_jit import optim
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import ComputeDevice, EmbeddingLocation, check_location
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import UserEnabledConfigDefinition, WeightDecayMode
from fbgemm_jit.compat.training import rules
from fbgemm_jit.compat.training.split_state import Spec
from fbgemm_jit.errors import InputError


class Default(float):
    """Tells a number that was left out from one that was given."""


def check_optimizer(
    kind: object,
    mode: WeightDecayMode,
    extra: UserEnabledConfigDefinition,
    counter: object,
    cowclip: object,
    global_decay: object,
) -> None:
    is_own = isinstance(kind, optim.Optimizer)
    expect(
        is_own or kind in rules.SUPPORTED,
        "optimizer must be an instance of fbgemm_jit.optim.Optimizer, or one of "
        f"{', '.join(known.name for known in rules.SUPPORTED)}, not {kind!r}",
    )
    expect(not (is_own and mode), "an Optimizer has its own decay, and no weight_decay_mode")
    expect(
        (mode == WeightDecayMode.COUNTER) == (counter is not None),
        "WeightDecayMode.COUNTER and counter_based_regularization need each other",
    )
    expect(
        (mode == WeightDecayMode.COWCLIP) == (cowclip is not None),
        "WeightDecayMode.COWCLIP and cowclip_regularization need each other",
    )
    expect(
        mode != WeightDecayMode.DECOUPLE_GLOBAL
        or (kind is OptimType.EXACT_ROWWISE_ADAGRAD and global_decay is not None),
        "WeightDecayMode.DECOUPLE_GLOBAL needs EXACT_ROWWISE_ADAGRAD and global_weight_decay",
    )
    expect(
        not extra.use_rowwise_bias_correction or kind is OptimType.ADAM,
        "use_rowwise_bias_correction needs OptimType.ADAM",
    )
    expect(
        not extra.use_writeback_bwd_prehook or kind is OptimType.EXACT_SGD,
        "use_writeback_bwd_prehook needs OptimType.EXACT_SGD",
    )


def is_for_cpu(specs: list[Spec]) -> bool:
    locations = {EmbeddingLocation(spec[2]) for spec in specs}
    devices = {ComputeDevice(spec[3]) for spec in specs}
    for location in {EmbeddingLocation.MTIA} if ComputeDevice.MTIA in devices else locations:
        check_location(location)
    use_cpu = ComputeDevice.CUDA not in devices
    expect(
        len(devices) <= 1
        and all((each is EmbeddingLocation.HOST) == use_cpu for each in locations),
        "the tables must all be on the HOST with a CPU, or all be DEVICE, MANAGED or "
        "MANAGED_CACHING with CUDA",
    )
    return use_cpu


def own_values(optimizer: optim.Optimizer, numbers: dict[str, float]) -> dict[str, float]:
    values = rules.own_rule(optimizer)[1]
    given = {name: float(value) for name, value in numbers.items() if type(value) is not Default}
    # TorchRec always reads and sets a learning rate.
    if unknown := sorted(given.keys() - values.keys() - {"lr"}):
        raise InputError(f"{type(optimizer).__name__} has no number named {' or '.join(unknown)}")
    return values | given
