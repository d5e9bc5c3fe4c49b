"""Writes docs/operator-reference.md from the operators' declarations."""

import inspect
import itertools
from pathlib import Path

import fbgemm_jit as fj
from fbgemm_jit.ops.declare import declared

PAGE = Path(__file__).parent.parent / "docs" / "operator-reference.md"
_HEAD = """# Operator reference

Each is `fj.ops.NAME` and `torch.ops.fbgemm_jit.NAME`, on the CPU and on CUDA.
[Operators](operators.md) has what they share.
`python -m scripts.operator_reference` writes this page.
"""


def _family(name: str) -> str:
    return declared[name].__module__.split(".")[2]


def _row(name: str) -> str:
    signature = str(getattr(fj.ops, name).default._schema).partition(name)[2]
    sentence = " ".join((inspect.getdoc(declared[name]) or "").split())
    if not sentence:
        raise SystemExit(f"{name} needs a docstring")
    return f"- **`{name}`** {sentence}  \n  `{signature}`\n"


def render() -> str:
    parts = [_HEAD]
    names = sorted(declared, key=lambda name: (_family(name), name.lower()))
    for family, members in itertools.groupby(names, _family):
        title = family.upper() if family == "tbe" else family.replace("_", " ").capitalize()
        parts += [f"\n## {title}\n\n", *map(_row, members)]
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
