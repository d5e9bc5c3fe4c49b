"""Checks the arguments of FBGEMM's n-bit module."""

import torch

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import EmbeddingLocation, PoolingMode, check_location
from fbgemm_jit.compat.configs.row_types import SparseType

Spec = tuple[str, int, int, SparseType, EmbeddingLocation]


def check_tables(specs: list[Spec], features: list[int], pooling: PoolingMode) -> None:
    """Refuses tables that no feature reads, or whose widths or locations cannot be served."""
    if not specs or set(features) != set(range(len(specs))):
        raise AssertionError(
            f"there must be a table, and feature_table_map must name each of the {len(specs)} "
            f"tables and no other, but is {features!s:.200}"
        )
    if pooling == PoolingMode.NONE and len({spec[2] for spec in specs}) > 1:
        raise AssertionError("with PoolingMode.NONE, all tables need the same width")
    for table, (_, _, dim, kind, location) in enumerate(specs):
        check_location(location)
        expect(
            dim * kind.bit_rate() % 8 == 0,
            f"table {table}: {dim} {kind} values do not fill whole bytes",
        )


def checked_device(
    specs: list[Spec], given: str | int | torch.device | None
) -> tuple[bool, torch.device]:
    """Gives whether the tables are for the CPU, and their device.

    A meta device leaves the first open.
    """
    on_host = {spec[4] == EmbeddingLocation.HOST for spec in specs}
    if given is None:
        given = "cpu" if True in on_host else torch.cuda.current_device()
    device = torch.device(given)
    use_cpu = True in on_host if device.type == "meta" else device.type == "cpu"
    expect(
        on_host == {use_cpu},
        f"tables are all at EmbeddingLocation.HOST on the CPU, and none is on a GPU, "
        f"but the device is {device} and they are at {sorted({s[4].name for s in specs})}",
    )
    return use_cpu, device
