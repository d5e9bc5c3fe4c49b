"""An optimizer as plain data: what tracing yields, kernels are emitted from, and pickles hold."""

import dataclasses
import enum
from typing import Any, Literal, NamedTuple

# The length of `Storage::states` in csrc/common/embedding.h.
MAX_STATES = 8
# FBGEMM counts lookups and not updates, so its rules get their step as a hyperparameter.
GIVEN_STEP = "the step"
GRADIENT_SCALE = "the gradient's scale"

StateKind = Literal["element", "row", "shared"]


class Scope(enum.IntEnum):
    """How often a value is computed."""

    STEP = 0
    ROW = 1
    ELEMENT = 2


class Node(NamedTuple):
    """One operation of a rule. Its inputs are the positions of earlier ones."""

    op: str
    scope: int
    # Earlier nodes, by position.
    inputs: tuple[int, ...] = ()
    # A constant's value, or the position of a hyperparameter or a state.
    number: float = 0


class StateSlot(NamedTuple):
    """A state of a rule, and the node that gives its new value."""

    name: str
    kind: StateKind
    # The node of its new value. For a shared state, the node that says when it is refreshed.
    value: int
    # For a shared state, the per-row state whose largest value it holds.
    source: int = -1


@dataclasses.dataclass(frozen=True)
class Rule:
    """A traced optimizer: its operations, and those that give the new row and states."""

    name: str
    hyperparameters: tuple[str, ...]
    nodes: tuple[Node, ...]
    weight: int
    states: tuple[StateSlot, ...] = ()
    lookup_scale: int | None = None
    per_occurrence: bool = False
    # A bit for each state that is stored in bfloat16. Only updates can read such a state.
    narrow_states: int = 0
    # The arguments that chose the code and are not the defaults, as text for checkpoints.
    options: str | None = dataclasses.field(default=None, compare=False)

    def scales_lookup(self, training: bool) -> bool:
        """Whether a lookup applies `lookup_scale`.

        FBGEMM's module evaluates its rows as they are stored.
        """
        is_in_force = training or GIVEN_STEP not in self.hyperparameters
        return self.lookup_scale is not None and is_in_force

    def with_gradient_scale(self) -> "Rule":
        """Gives the rule that first multiplies the gradient by one more hyperparameter."""
        first = (
            Node("hyperparameter", Scope.STEP, number=len(self.hyperparameters)),
            Node("gradient", Scope.ELEMENT),
            Node("mul", Scope.ELEMENT, (1, 0)),
        )
        new = [2 if node.op == "gradient" else i + 3 for i, node in enumerate(self.nodes)]
        moved = (node._replace(inputs=tuple(new[i] for i in node.inputs)) for node in self.nodes)
        return dataclasses.replace(
            self,
            hyperparameters=(*self.hyperparameters, GRADIENT_SCALE),
            nodes=(*first, *moved),
            weight=new[self.weight],
            states=tuple(slot._replace(value=new[slot.value]) for slot in self.states),
            lookup_scale=None if self.lookup_scale is None else new[self.lookup_scale],
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Rule":
        """Makes a rule from its fields, as `json.loads` gives them."""
        nested = {
            "hyperparameters": tuple(fields["hyperparameters"]),
            "nodes": tuple(Node(op, scope, tuple(i), n) for op, scope, i, n in fields["nodes"]),
            "states": tuple(StateSlot(*slot) for slot in fields["states"]),
        }
        return cls(**{**fields, **nested})
