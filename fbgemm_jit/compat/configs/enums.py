"""Where tables live, how they are pooled and checked, and the small helpers beside those."""

import enum
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.errors import InputError

DEFAULT_SCALE_BIAS_SIZE_IN_BYTES = 4
INT8_EMB_ROW_DIM_OFFSET = 8
MAX_PREFETCH_DEPTH = 100

_Member = TypeVar("_Member", bound=enum.Enum)


class _Named(enum.IntEnum):
    @classmethod
    def from_str(cls: type[_Member], key: str) -> _Member:
        """Gives the member of this name in lower case."""
        members = {member.name.lower(): member for member in cls}
        if key not in members:
            raise InputError(f"{key!r} is no {cls.__name__}; there are {', '.join(members)}")
        return members[key]


class EmbeddingLocation(_Named):
    """Where a table's rows are kept."""

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def str_values(cls) -> list[str]:
        """Gives the members' names in lower case."""
        return [member.name.lower() for member in cls]

    @classmethod
    def from_device_and_clf(
        cls, device: torch.device, cache_load_factor: float
    ) -> "EmbeddingLocation":
        """Gives the location for a device and a cache load factor."""
        expect(device.type in ("cpu", "cuda"), f"the device must be a CPU or a GPU, not {device}")
        if not 0 <= cache_load_factor <= 1:
            raise InputError(f"cache_load_factor must be from 0 to 1, not {cache_load_factor}")
        on_gpu = {0.0: cls.MANAGED, 1.0: cls.DEVICE}.get(cache_load_factor, cls.MANAGED_CACHING)
        return cls.HOST if device.type == "cpu" else on_gpu


class PoolingMode(_Named):
    """How the rows of a bag are combined."""

    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        """Whether a bag gives one vector."""
        return self is not PoolingMode.NONE


class BoundsCheckMode(enum.IntEnum):
    """What happens to ids and offsets that are out of range."""

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class ComputeDevice(enum.IntEnum):
    """The kind of device that looks up a table."""

    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        """Gives CUDA if there is a GPU, and otherwise CPU."""
        return cls(torch.cuda.is_available())


class EmbeddingSpecInfo(enum.IntEnum):
    """The position of each field in a quantized table's spec."""

    feature_names = 0
    rows = 1
    dims = 2
    sparse_type = 3
    embedding_location = 4


class RecordCacheMetrics(NamedTuple):
    """Which of the cache's misses are counted."""

    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class SplitState(NamedTuple):
    """The sizes of a quantity's three flat tensors, and where each table lies in them."""

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def check_location(location: int) -> None:
    """Refuses the location MTIA. It takes the enum's value, since TorchScript compiles it."""
    if location == EmbeddingLocation.MTIA.value:
        raise NotImplementedError(
            "fbgemm_jit does not support MTIA; use HOST with a CPU, or DEVICE, MANAGED or "
            "MANAGED_CACHING with CUDA"
        )


def round_up(a: int, b: int) -> int:
    """Rounds `a` up to a multiple of `b`."""
    return int(-(-a // b)) * b


def tensor_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to a device. A meta tensor has nothing to copy, so it gives zeros."""
    return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


def get_bounds_check_version_for_platform() -> int:
    """Gives 1, the version of the bounds check. Version 2 is for AMD's GPUs."""
    return 1


get_new_embedding_location = EmbeddingLocation.from_device_and_clf
