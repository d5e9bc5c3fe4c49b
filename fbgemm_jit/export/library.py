"""`export_library`, which gathers what a model needs and has it built."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fbgemm_jit.aot import builder
from fbgemm_jit.embedding.table import absolute_path
from fbgemm_jit.errors import BuildError, InputError
from fbgemm_jit.export import contents, host
from fbgemm_jit.export.operators import ALIASES, KERNELS
from fbgemm_jit.jit.loader import Job
from fbgemm_jit.jit.needs import Need
from fbgemm_jit.jit.target import Target
from fbgemm_jit.ops.declare import declared
from fbgemm_jit.ops.launch import SCAN_WORDS, Operation

# Whoever else defines operators in either namespace has this one.
_FIRST_OPERATOR = "asynchronous_complete_cumsum"
# A list of tensors, whose name can also be that of its alias set.
_LIST = re.compile(r"Tensor\[\](\?? (\w+))")


def export_library(
    model: "nn.Module | torch.export.ExportedProgram",
    path: str | os.PathLike[str],
    targets: str | Sequence[str] | None = None,
    *,
    example_inputs: Any = None,
    jobs: int | None = None,
) -> list[str]:
    """Writes a shared library with which a C++ program runs the model. Gives its kernels' labels.

    The program needs libtorch 2.10 or later, and no Python, compiler or kernel cache. It opens the
    library, and then loads the model as TorchScript or as an AOTInductor package. The library has
    the kernels and the tables' shapes, and the model keeps the rows.

    Args:
        model: a scripted, traced or exported model whose tables are quantized, or an eager one.
        path: of the library, such as "runtime.so".
        targets: such as "avx2" or "sm_90". The program uses the best of them that its machine
            has. By default this CPU's, and those of the model's GPUs.
        example_inputs: for an eager model, the tuple of arguments with which to call it once.
        jobs: how many builds run at once. By default, one for each core that this process may use.
    """
    from fbgemm_jit.export import calls, tables  # which import the drop-in

    if sys.platform != "linux" or torch.__version__ < host.OLDEST_TORCH:  # type: ignore[operator]
        raise BuildError(
            f"export_library needs Linux and torch 2.10 or later, but this is {sys.platform} "
            f"with torch {torch.__version__}"
        )
    destination, found = Path(absolute_path(path, "path")), calls.calls_of(model, example_inputs)
    chosen = builder.choose_targets(model, targets)
    _check_served(model, [call.name for call in found])
    needs, lookups = dict[Need, None](), dict[bytes, None]()
    for qualified, arguments in found:
        name = qualified.partition("::")[2]
        needs |= dict.fromkeys(KERNELS[ALIASES.get(name, name)])
        if describe := tables.DESCRIBERS.get(name):
            lookup = describe(arguments)
            needs |= dict.fromkeys(lookup.needs)
            lookups[contents.pack(lookup.record)] = None
    named = {tables.kernel_name(need): need for need in needs}
    labels = builder.build_each(named.values(), chosen, jobs)
    code, release = host.host_code()
    whole = {
        "release": release,
        "host": code,
        "schemas": _schemas(),
        "builds": [_build(*each, target) for each in named.items() for target in chosen],
        "tables": [*lookups],
    }
    host.write_library(contents.pack(whole), destination)
    return labels


def _check_served(model: object, names: Sequence[str]) -> None:
    """Refuses a model that calls none of our operators, or one that a library lacks."""
    if not names:
        raise InputError(
            f"this {type(model).__name__} calls none of this package's operators, so it needs no "
            "library; to serve torch's own or fused tables with our kernels, quantize them first"
        )
    served = {*KERNELS, *ALIASES}
    if others := sorted({name for name in names if name.partition("::")[2] not in served}):
        remedy = f"it serves {', '.join(KERNELS)}"
        if "fbgemm_jit::embedding_forward" in others:
            remedy = "quantize the trained tables first, which with the format 'fp32' loses nothing"
        raise InputError(f"the model calls {', '.join(others)}, which a library lacks; {remedy}")


def _schemas() -> dict[str, list[str]]:
    """Lists the schemas of all operators.

    A script does not load if any of its methods names an unknown one.
    """
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("fbgemm_jit::")]
    schemas = {}
    for name in sorted(name.partition("::")[2] for name in names):
        packet, _, overload = name.partition(".")
        schema = torch._C._get_schema(f"fbgemm_jit::{packet}", overload)
        schemas[name] = str(schema).partition("::")[2]
    for name in (*KERNELS, *ALIASES):
        # The stable ABI takes the tensors out of a list. Told that the list is written to,
        # TorchScript makes a new one for each call.
        arguments, arrow, results = schemas[name].partition("->")
        schemas[name] = _LIST.sub(r"Tensor[](\2!)\1", arguments) + arrow + results
    schemas = {_FIRST_OPERATOR: "", **schemas}
    public = [schema for name, schema in schemas.items() if name in declared]
    return {"fbgemm_jit": [*schemas.values()], "fbgemm": public}


def _build(name: str, need: Need, target: Target) -> dict[str, object]:
    """Gives a library's record of one kernel for one target, with its code."""
    job = Job(need.variant_for(target.backend), target)
    with job.explaining():
        code = job.provide(may_build=True).library.read_bytes()
    record: dict[str, object] = {"name": name, "target": target.architecture, "code": code}
    if isinstance(need, Operation):
        record["messages"] = need.messages
        record["scratch_words"] = SCAN_WORDS * (need.primitive == "steps")
    return record
