"""Checks the arguments of FBGEMM's split module, and those of a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fbgemm_jit import optim
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import ComputeDevice, EmbeddingLocation, check_location
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import UserEnabledConfigDefinition, WeightDecayMode
from fbgemm_jit.compat.training import rules
from fbgemm_jit.compat.training.split_state import Spec
from fbgemm_jit.errors import InputError

_SWEEP_METHODS = {"ema": ["ema_inplace"], "ensemble": ["ensemble_and_swap"]}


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
    """Refuses an unknown optimizer, and settings that do not go with the chosen one."""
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


def check_replaced_methods(module: Any, own: Mapping[str, object]) -> None:
    """Refuses a program's own version of a method that FBGEMM would call, and we would not."""
    names = ["_apply_cache_state", "_generate_vbe_metadata", "_prefetch", "_set_learning_rate"]
    names += ["writeback_hook"] * module.use_writeback_bwd_prehook
    names += _SWEEP_METHODS.get(module._sweep and module._sweep.kind, [])
    for name in names:
        if getattr(type(module), name, None) is not own.get(name):
            raise NotImplementedError(
                f"{type(module).__name__}.{name} has been replaced, but fbgemm_jit would never "
                "call it; do that work in forward(), or in an fbgemm_jit.optim.Optimizer"
            )


def is_for_cpu(specs: list[Spec]) -> bool:
    """Whether the tables are for the CPU. It refuses locations and devices that disagree."""
    locations = {EmbeddingLocation(spec[2]) for spec in specs}
    devices = {ComputeDevice(spec[3]) for spec in specs}
    for location in locations:
        check_location(location)
    use_cpu = ComputeDevice.CUDA not in devices
    expect(
        len(devices) <= 1
        and all((each is EmbeddingLocation.HOST) == use_cpu for each in locations),
        "the tables must all be on the HOST with a CPU, or all be DEVICE, MANAGED or "
        "MANAGED_CACHING with CUDA",
    )
    return use_cpu


def placement_of(spec: Spec, is_fused: bool) -> Any:
    """Gives the native placement for a table's location."""
    rows, _, location, _ = spec
    is_managed = location in (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)
    expect(is_fused or not is_managed, "OptimType.NONE cannot have MANAGED tables")
    is_cached = location == EmbeddingLocation.MANAGED_CACHING and rows > 0
    return "cached" if is_cached else "host" if is_managed else "device"


def check_saved_places(
    entries: Mapping[str, Any], prefix: str, places: list[EmbeddingLocation], first_rows: list[int]
) -> None:
    """Refuses a checkpoint in which tables of one size have changed places."""
    saved, tags, starts = (
        found if isinstance(found := entries.get(key), Tensor) and not found.is_meta else None
        for key in ("weights_placements", "lxu_cache_state", "cache_hash_size_cumsum")
    )
    on_device = [place == EmbeddingLocation.DEVICE for place in places]
    if saved is not None and (saved == EmbeddingLocation.DEVICE.value).tolist() != on_device:
        raise InputError(
            f"the checkpoint's {prefix}weights_placements are {saved.tolist()}, but the module's "
            f"are {list(map(int, places))}; copy the tables through split_embedding_weights()"
        )
    if (
        tags is not None
        and starts is not None
        and (tags >= 0).any()
        and starts.tolist() != first_rows
    ):
        raise InputError(
            f"the checkpoint's {prefix}lxu_cache_state has rows of other tables than those that "
            "are MANAGED_CACHING here"
        )


def own_values(optimizer: optim.Optimizer, numbers: dict[str, float]) -> dict[str, float]:
    """Gives the numbers of a user's optimizer, with those that the module was given."""
    values = rules.own_rule(optimizer)[1]
    given = {name: float(value) for name, value in numbers.items() if type(value) is not Default}
    # TorchRec always reads and sets a learning rate.
    if unknown := sorted(given.keys() - values.keys() - {"lr"}):
        raise InputError(f"{type(optimizer).__name__} has no number named {' or '.join(unknown)}")
    return values | given
