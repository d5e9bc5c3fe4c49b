"""The `cache` commands."""

import argparse
import re
import shlex
import time
from collections.abc import Mapping, Sequence

import torch

from fbgemm_jit.cache import inventory, location
from fbgemm_jit.cache.inventory import Item
from fbgemm_jit.errors import InputError, printable


def list_all() -> None:
    for root in location.roots():
        found = list(inventory.items(root))
        _print(found)
        print(f"{summary(found)} in {root}")


def show(name: str) -> None:
    """Prints the flags, source and log of the latest kernel that matches a name."""
    found = [item for item in _all() if name in f"{item.entry.folder}\n{item.label}"]
    if not found:
        raise InputError(f"no kernel matches {name!r}; `cache list` has their names")
    latest = max(found, key=lambda item: item.used)
    entry, inputs = latest.entry, latest.entry.manifest().get("inputs", {})
    if len(found) > 1:
        print(f"The latest of {len(found)} kernels that match:")
    print(f"{latest.label or 'not built'}\n{entry.folder}")
    if "flags" in inputs:
        print(f"\n== flags\n{shlex.join(inputs['flags'])}")
    for path in (*entry.folder.glob("kernel.c*[up]"), entry.log):
        if path.exists():
            text = printable(path.read_text("utf-8", "replace").rstrip(), keep="\n\t")
            print(f"\n== {path.name}\n{text}")


def prune(
    older_than: float | None, max_size: float | None, stale_torch: bool, dry_run: bool
) -> None:
    """Removes the kernels that are too old, of another torch, or past a total size."""
    if older_than is None and max_size is None and not stale_torch:
        raise InputError("say what to prune: --older-than, --max-size or --stale-torch")
    doomed, kept_size = [], 0
    for item in sorted(_all(), key=lambda item: -item.used):
        is_old = older_than is not None and item.used < time.time() - older_than
        is_stale = is_old or (stale_torch and item.torch != str(torch.__version__))
        kept_size += 0 if is_stale else item.size
        if is_stale or (max_size is not None and kept_size > max_size):
            doomed.append(item)
    if dry_run:
        _print(doomed)
        print(f"would remove {summary(doomed)}")
    else:
        _remove(doomed)


def clear() -> None:
    """Removes all kernels, except those that are being built."""
    _remove(_all())


def summary(items: Sequence[Item]) -> str:
    """Gives the number and the size of some kernels, in words."""
    total = sum(item.size for item in items)
    return f"{len(items)} kernel{'s' * (len(items) != 1)} ({total / 2**20:.1f} MiB)"


def age(text: str) -> float:
    """Parses an age such as "30d" into seconds."""
    # No "m", which could be minutes or months.
    return _quantity(text, {"s": 1, "h": 3600, "d": 86400, "w": 7 * 86400}, "30d or 12h")


def size(text: str) -> float:
    """Parses a size such as "500M" into bytes."""
    units = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
    return _quantity(re.sub(r"(?i)i?b$", "", text), units, "500M or 2G")


def _quantity(text: str, units: Mapping[str, int], example: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]?)", text.lower())
    if not found or found[2] not in units:
        raise argparse.ArgumentTypeError(f"write it as {example}, not {text!r}")
    return float(found[1]) * units[found[2]]


def _all() -> list[Item]:
    return [item for root in location.roots() for item in inventory.items(root)]


def _remove(items: Sequence[Item]) -> None:
    stuck = [item for item in items if not location.is_writable(item.entry.folder.parent)]
    removed = [item for item in items if item not in stuck and inventory.remove(item)]
    busy = len(items) - len(removed) - len(stuck)
    print(f"removed {summary(removed)}" + (f"; left {busy} being built" if busy else ""))
    if stuck:
        raise PermissionError(f"left {summary(stuck)}: {stuck[0].entry.folder.parent} is read-only")


def _print(items: Sequence[Item]) -> None:
    rows = [
        (
            item.entry.folder.name[:-12],
            *(item.torch, item.architecture, f"{item.size >> 10} KiB"),
            time.strftime("%Y-%m-%d", time.localtime(item.used)),
            item.label or "(failed, or being built)",
        )
        for item in items
    ]
    rows[:0] = [("NAME", "TORCH", "TARGET", "SIZE", "USED", "LABEL")] if rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
