"""What distinguishes one build of a kernel from another."""

import dataclasses
from typing import ClassVar

from fbgemm_jit.errors import printable


@dataclasses.dataclass(frozen=True)
class Variant:
    """The base of all variants. The fields of a subclass are the variables of its template.

    The template is `templates/<template>.cpp.j2`, and `headers` are those that it includes.
    A field declared with `compare=False` is for the label alone, so it may hold users' text; one
    declared with `repr=False` stays out of the label.
    """

    template: ClassVar[str]
    kernel: ClassVar[str]

    def headers(self, backend: str) -> list[str]:
        return [f"{backend}/{self.kernel}.h"]

    def assertions(self, backend: str) -> str:
        """Gives C++ for the template, which checks the kernel's structs against Python's."""
        return ""

    def variables(self) -> dict[str, object]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.compare}

    def label(self) -> str:
        """Names the variant for people, by its kernel and the fields that are set."""
        shown = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        words = [name if v is True else f"{name}={v}" for name, v in shown.items() if v]
        return printable(f"{self.kernel}({', '.join(words)})")
