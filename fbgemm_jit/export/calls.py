"""Finds a model's calls of our operators: in its graph, or by running it."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fbgemm_jit.compat.inference import lookup
from fbgemm_jit.errors import InputError
from fbgemm_jit.export.lists import check_lists

NAMESPACES = "fbgemm_jit", "fbgemm"
# For an argument that is worked out as the model runs: one that is there, and one that may be None.
COMPUTED, COMPUTED_OR_NONE = object(), object()


class OperatorCall(NamedTuple):
    """One call of an operator, with the arguments that are known, by name."""

    # With its namespace, as in "fbgemm::offsets_range".
    name: str
    arguments: Mapping[str, Any]


def calls_of(model: object, example_inputs: object) -> list[OperatorCall]:
    """Lists the calls that a model makes of our operators."""
    if isinstance(model, torch.export.ExportedProgram):
        calls = [*_in_program(model)]
    elif isinstance(model, torch.jit.ScriptModule):
        calls = [*_in_script(model)]
    elif not isinstance(model, nn.Module):
        raise InputError(
            f"model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    elif example_inputs is None:
        raise InputError(
            f"this {type(model).__name__} is neither scripted nor exported, so only a call can "
            "show what it needs; pass example_inputs"
        )
    else:
        calls = _in_a_run(model, example_inputs)
    return [call for call in calls if call.name.partition("::")[0] in NAMESPACES]


def _bound(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OperatorCall:
    """Makes an `OperatorCall`, with each argument under its name and the defaults filled in."""
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return OperatorCall(
        schema.name, {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
    )


def _in_a_run(model: nn.Module, example_inputs: object) -> list[OperatorCall]:
    """Records the operators that a model calls on some inputs."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            calls.append(_bound(op._schema, args, kwargs or {}))
            return op(*args, **kwargs or {})

    # Below autograd, a composite operator is seen whole, as TorchScript would call it.
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), Recorder():
        model(*example_inputs if isinstance(example_inputs, tuple) else [example_inputs])
    return calls


def _in_program(program: torch.export.ExportedProgram) -> Iterator[OperatorCall]:
    """Finds the operator calls of an exported program."""
    held = {**program.state_dict, **program.constants}
    inputs = [
        held.get(spec.target or "", getattr(spec.arg, "value", COMPUTED))
        for spec in program.graph_signature.input_specs
    ]
    return _in_graph(program.graph_module, inputs)


def _in_graph(module: Any, inputs: Sequence[Any]) -> Iterator[OperatorCall]:
    """Finds the operator calls of a graph, and of those inside it.

    The graph takes the last of `inputs`, as those under `no_grad` or `cond` do.
    """
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    known = dict(zip(reversed(placeholders), reversed(inputs), strict=False))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(module)
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: known.get(n, COMPUTED))
        if isinstance(node.target, torch._ops.OpOverload):
            yield _bound(node.target._schema, args, kwargs)
        elif args and isinstance(args[0], torch._ops.OpOverload):  # one that writes, made pure
            yield _bound(args[0]._schema, (), kwargs)
        for inner in args:
            if isinstance(inner, fx.GraphModule):
                yield from _in_graph(inner, tree_leaves([*args]))


def _in_script(model: Any) -> Iterator[OperatorCall]:
    """Finds the operator calls of a scripted model, in every branch of `forward`."""
    if not model._c._has_method("forward"):
        raise InputError("the scripted module has no forward")
    graph = model.inlined_graph
    torch._C._jit_pass_inline_fork_wait(graph)
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    root = next(graph.inputs())

    def value_of(value: Any) -> Any:
        value = _through_tuples(value)
        node = value.node()
        if value.unique() == root.unique():
            return model._c
        if node.kind() == "prim::Constant" or value.type().kind() == "NoneType":
            return value.toIValue()
        if node.kind() == "prim::ListConstruct":
            return [*map(value_of, node.inputs())]
        if node.kind() == "prim::GetAttr" and hasattr(owner := value_of(node.input()), "getattr"):
            return owner.getattr(node.s("name"))
        return COMPUTED_OR_NONE if value.type().kind() == "OptionalType" else COMPUTED

    def walk(block: Any) -> Iterator[OperatorCall]:
        for node in block.nodes():
            if node.kind().partition("::")[0] in NAMESPACES:
                schema, inputs = (
                    torch._C.parse_schema(node.schema()),
                    [*map(_through_tuples, node.inputs())],
                )
                call = _bound(schema, [*map(value_of, inputs)], {})
                check_lists(node, [*call.arguments])
                text = dict(zip(call.arguments, inputs, strict=True)).get("tables")
                if text and text.node().kind() == "prim::GetAttr":
                    call = _asked_of(value_of(text.node().input()), call)
                yield call
            for inner in node.blocks():
                yield from walk(inner)

    return walk(graph)


def _through_tuples(value: Any) -> Any:
    """Follows a value of TorchScript back to where it was put in a tuple."""
    if value.node().kind() == "prim::TupleUnpack":
        whole = _through_tuples(value.node().input()).node()
        if whole.kind() == "prim::TupleConstruct":
            return _through_tuples(whole.inputsAt(value.offset()))
    return value


def _asked_of(module: Any, call: OperatorCall) -> OperatorCall:
    """Fills in a call's arguments by asking the scripted module that makes it.

    FBGEMM's module works its arguments out in each call, by a method that we can call too.
    """
    if not (hasattr(module, "getattr") and module._has_method("_arguments")):
        return call
    nothing: Tensor = torch.empty(0)
    arguments = lookup.Call(*module._get_method("_arguments")(nothing, nothing, None))._asdict()
    samples = call.arguments["per_sample_weights"]
    return call._replace(arguments=arguments | {"per_sample_weights": samples})
