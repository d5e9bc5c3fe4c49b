"""Writes what a library holds. csrc/host/contents.h reads it."""

import struct
from collections.abc import Iterable


def words(numbers: Iterable[int]) -> bytes:
    """Packs integers as 64-bit words."""
    return b"".join(map(struct.Struct("q").pack, numbers))


def pack(value: object) -> bytes:
    """Serializes bytes, text, numbers, and lists and dicts of any of these."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace")
    if isinstance(value, int | float):
        return struct.pack("q" if isinstance(value, int) else "d", value)
    assert isinstance(value, dict | list | tuple), type(value)
    pieces = []
    for entry in value.items() if isinstance(value, dict) else [("", item) for item in value]:
        parts = [*map(pack, entry)]
        pieces += [words(map(len, parts)), *(part + bytes(-len(part) % 8) for part in parts)]
    return b"".join(pieces)
