"""Refuses a script that could read a list of tensors after giving it to one of our operators.

torch's stable ABI moves the tensors out of such a list, before a library's code runs. What stays
behind reads as tensors with no elements, so the script could give a wrong result with no error.
"""

from typing import Any

from fbgemm_jit.errors import InputError
from fbgemm_jit.export.operators import ALIASES, KERNELS

# Our own modules call these, and give each call new lists.
_LOOKUPS = {"quantized_embedding_forward", "nbit_module_lookup"}
# Those whose result is the same list as their first argument.
_SAME_LIST = {"prim::unchecked_cast", "aten::append", "aten::add_", "aten::mul_"}
# Those whose result is a list that a container has held.
_TAKING_OUT = {"aten::__getitem__", "aten::get", "aten::pop", "aten::setdefault", "aten::wait"}
# Those that keep an argument in their first one.
_PUTTING_IN = {"aten::append", "aten::insert", "aten::_set_item", "aten::setdefault"}


def check_lists(call: Any, names: list[str]) -> None:
    """Checks a node of an inlined graph, whose arguments have these names."""
    if call.kind().partition("::")[2] not in {*KERNELS, *ALIASES} - _LOOKUPS:
        return
    for name, value in zip(names, call.inputs(), strict=True):
        if value.type().annotation_str == "List[Tensor]" and not _is_last_read(value, call):
            raise InputError(
                f"the script may use the list `{name}` again after giving it to {call.kind()}, "
                "but in a library torch empties it; pass a copy, as in `list(tensors)`, and do "
                "not call torch.jit.freeze before saving, since that shares equal lists. The call "
                f"is here:\n{call.sourceRange()}"
            )


def _is_last_read(value: Any, reader: Any) -> bool:
    """Tells whether the graph makes the list anew for `reader`, and does not read it later."""
    maker = value.node()
    if sum(not _is_over(use, reader) for use in value.uses()) > 1:  # one is the reader's own
        return False
    # A loop would come back to a list that was made outside it.
    if any(node.kind() == "prim::Loop" for node in _around(reader).keys() - _around(maker).keys()):
        return False
    if maker.kind() == "prim::If":
        ends = [block.returnNode() for block in maker.blocks()]
        return all(_is_last_read(end.inputsAt(value.offset()), end) for end in ends)
    if maker.kind() in _SAME_LIST:
        return _is_last_read(maker.inputsAt(0), maker)
    if maker.kind().startswith("prim::"):
        return bool(maker.kind() == "prim::ListConstruct")
    return maker.kind() not in _TAKING_OUT


def _is_over(use: Any, reader: Any) -> bool:
    """Tells whether this use of a list has ended before `reader` runs, or never meets it."""
    node = use.user
    if node.kind() in ("aten::len", "aten::__is__", "aten::__isnot__") or _are_apart(node, reader):
        return True
    if node.kind() in _PUTTING_IN and use.offset:
        return False
    if node.kind() in _SAME_LIST and not use.offset:
        return node.isBefore(reader) and all(_is_over(u, reader) for u in node.output().uses())
    may_keep = node.kind().startswith("prim::") and node.kind() != "prim::ListUnpack"
    return not may_keep and node.isBefore(reader)


def _are_apart(first: Any, second: Any) -> bool:
    """Tells whether two nodes are in different branches of one `if`."""
    blocks = _around(first)
    return any(blocks.get(node, block) is not block for node, block in _around(second).items())


def _around(node: Any) -> dict[Any, Any]:
    """Gives each loop and `if` around a node, and which of its blocks has the node."""
    blocks = {}
    while node := (block := node.owningBlock()).owningNode():
        blocks[node] = block
    return blocks
