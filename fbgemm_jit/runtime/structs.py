"""Declares the structs that Python passes to kernels, so that no packer counts bytes by hand."""

import struct
from collections.abc import Callable

WORD_BYTES = 8


class Struct:
    """A C++ struct of `namespace fj`, made of 8-byte words.

    `names` lists its fields in order. Each is one word, unless `wider` gives it another struct or
    the length of an array.
    """

    def __init__(self, name: str, names: str, **wider: "Struct | int") -> None:
        self.name, self.words = name, 0
        self._wider = wider
        self.nested = [field for field in wider.values() if isinstance(field, Struct)]
        # The first word and the length of each field, and of those within it, as "outer.inner".
        self._spans: dict[str, tuple[int, int]] = {}
        for field in names.split():
            kind = wider.get(field, 1)
            self._spans[field] = self.words, kind if isinstance(kind, int) else kind.words
            for inner, (first, length) in () if isinstance(kind, int) else kind._spans.items():
                self._spans[f"{field}.{inner}"] = self.words + first, length
            self.words += self._spans[field][1]

    def packer(self, names: str = "") -> Callable[..., bytes]:
        """Gives a function from the words of these fields, or of all, to the whole struct.

        The fields that are not named are zeros.
        """
        layout, end = "", 0
        for first, length in [self._spans[name] for name in names.split()] or [(0, self.words)]:
            assert first >= end, f"{names!r} is not in the order of {self.name}"
            layout += f"{WORD_BYTES * (first - end)}x{length}q"
            end = first + length
        return struct.Struct(f"{layout}{WORD_BYTES * (self.words - end)}x").pack

    def position(self, name: str) -> int:
        return self._spans[name][0]

    def to_words(self, **values: int | list[int]) -> list[int]:
        """Gives the words of one struct, as an element of an array.

        A list fills its field from the start; the rest are zeros.
        """
        words = [0] * self.words
        for name, value in values.items():
            first, given = self._spans[name][0], value if isinstance(value, list) else [value]
            words[first : first + len(given)] = given
        return words

    def assertions(self) -> str:
        """Gives C++ that compiles only if the kernel's struct has this size and these offsets."""
        tests = [f"sizeof({self.name}) == {WORD_BYTES * self.words}"] + [
            f"__builtin_offsetof({self.name}, {field}) == {WORD_BYTES * first}"
            for field, (first, _) in self._spans.items()
            if "." not in field
        ]
        own = f'static_assert({" && ".join(tests)}, "Python declares another {self.name}");\n'
        return "".join(inner.assertions() for inner in dict.fromkeys(self.nested)) + own

    def definitions(self) -> str:
        """Gives C++ that defines a back end's struct, and its structs within it, as plain words."""
        backend, _, name = self.name.partition("::")
        types = {f: kind.name for f, kind in self._wider.items() if isinstance(kind, Struct)}
        fields = (f"{types.get(f, 'int64_t')} {f};" for f in self._spans if "." not in f)
        inner = "".join(each.definitions() for each in self.nested if "::" in each.name)
        return f"{inner}namespace fj::{backend} {{ struct {name} {{ {' '.join(fields)} }}; }}\n"


def packer_of(size: int) -> Callable[..., bytes]:
    """Gives a function from words to a struct of `size` bytes, which refuses any other number."""
    return struct.Struct(f"{size // WORD_BYTES}q").pack


INTEGERS = Struct("Integers", "data wide")
TEAM = Struct("cpu::Team", "size torch_parallel_for openmp_parallel")
STREAM = Struct("cuda::Stream", "handle device report_is_taken mailbox sender")
