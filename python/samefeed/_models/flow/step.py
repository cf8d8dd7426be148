"""One node, with what is known of the tensors that reach it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from samefeed._extras import require

if TYPE_CHECKING:
    from onnx import NodeProto

Shape = tuple[int | None, ...]
FLOAT, INT32, INT64, BOOL = 1, 6, 7, 9  # As `onnx.TensorProto` numbers them.
# What a node that breaks its own specification can raise. The runtime will say what is wrong.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Tensor(NamedTuple):
    """An ONNX element type, a shape and values, as far as each is known."""

    element: int = 0
    shape: Shape | None = None
    value: NDArray[Any] | None = None

    @property
    def elements(self) -> int | None:
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)


UNKNOWN = Tensor()


def size_along(shape: Shape | None, axis: int) -> int | None:
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


class Body(NamedTuple):
    """A subgraph, with the names of its inputs and outputs."""

    operators: list[Operator]
    constants: dict[str, Tensor]
    parameters: list[str]
    results: list[str]


class Operator:
    """A node, read once: protobuf's fields are slow to reach. `place` is its rank in the walk."""

    def __init__(self, node: NodeProto, opset: int, place: int, has_fixed_operand: bool) -> None:
        self.node = node
        self.opset = opset
        self.place = place
        self.type: str = node.op_type
        self.inputs = list(node.input)
        self.outputs = list(node.output)
        self.has_fixed_operand = has_fixed_operand
        self.bodies: list[Body] = []
        self.declared: list[tuple[int, int, int]] = []  # An output, an axis and its static size.
        self.is_only_joined = False  # Whether nothing but Concat takes the result.

    @cached_property
    def attributes(self) -> dict[str, Any]:
        read = require("onnx").helper.get_attribute_value
        return {each.name: read(each) for each in self.node.attribute if not each.ref_attr_name}

    @cached_property
    def signature(self) -> tuple[object, ...]:
        """What nodes share if they treat the same inputs alike, as a model's layers do."""
        attributes = b"".join(each.SerializeToString() for each in self.node.attribute)
        return self.type, self.node.domain, attributes, tuple(map(bool, self.outputs))

    def __str__(self) -> str:
        return f"{self.type} node {self.node.name or next(iter(self.outputs), '')!r}"


class Misfit(NamedTuple):
    """An operator got one size where it needs another.

    `check` tells apart the demands of one operator, and `wording` has a place for each size.
    """

    operator: Operator
    check: int
    got: int
    needed: int
    wording: str

    def __str__(self) -> str:
        return f"{self.operator} {self.wording.format(got=self.got, needed=self.needed)}"


@dataclass
class Step:
    """Its demands are numbered in order. Each is met, a misfit, or could not be checked.

    A wish is a demand that the runtime does not enforce.
    """

    operator: Operator
    inputs: list[Tensor]
    misfits: list[Misfit] = field(default_factory=list)
    wishes: list[Misfit] = field(default_factory=list)
    met: list[int] = field(default_factory=list)
    _checks: int = 0
    _wishes: int = 0

    def tensor(self, slot: int) -> Tensor:
        return self.inputs[slot] if 0 <= slot < len(self.inputs) else UNKNOWN

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and bool(self.operator.inputs[slot])

    def shape(self, slot: int) -> Shape:
        """Return an input's shape, which is empty if unknown."""
        return self.tensor(slot).shape or ()

    def size(self, slot: int, axis: int) -> int | None:
        return size_along(self.shape(slot), axis)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.operator.attributes.get(name, default)

    def ints(self, slot: int, name: str = "") -> list[int] | None:
        """Return an operand that older opsets give as the attribute `name`."""
        if not self.has(slot):
            listed = self.attribute(name)
            return None if listed is None else list(listed)
        value = self.inputs[slot].value
        return None if value is None else [int(each) for each in value.flat]

    def demand(self, got: int | None, needed: int | None, wording: str, fits: bool = False) -> bool:
        """Record a misfit, unless the sizes are equal or unknown, or `fits`. Tell if all's well."""
        self._checks += 1
        if got is None or needed is None:
            return True
        if fits or got == needed:
            self.met.append(self._checks)
            return True
        self.misfits.append(Misfit(self.operator, self._checks, got, needed, wording))
        return False

    def wish(self, got: int | None, needed: int | None, wording: str, fits: bool = False) -> None:
        # Numbered apart, so that none passes for a demand that could not be made.
        self._wishes -= 1
        if got is None or needed is None:
            return
        if fits or got == needed:
            self.met.append(self._wishes)
        else:
            self.wishes.append(Misfit(self.operator, self._wishes, got, needed, wording))

    def require_size(self, slot: int, axis: int, needed: int | None, what: str = "") -> None:
        """Demand a size of an axis, and go on as if it had that, so later nodes are checked too."""
        wording = f"needs {{needed}} {what or f'along axis {axis}'}, not {{got}}"
        if not self.demand(self.size(slot, axis), needed, wording):
            self.resize(slot, axis, needed)

    def require_at_least(self, axis: int, least: int) -> None:
        """Demand a least size of an axis of the first input."""
        size = self.size(0, axis)
        wording = f"needs at least {{needed}} along axis {axis}, not {{got}}"
        if not self.demand(size, least, wording, (size or 0) >= least):
            self.resize(0, axis, least)

    def require_multiple(self, axis: int, factor: int) -> None:
        size = self.size(0, axis)
        self.require_size(0, axis, size and -(-size // factor) * factor)

    def require_rank(self, slot: int, needed: int, or_more: bool = False) -> bool:
        shape = self.tensor(slot).shape
        rank = None if shape is None else len(shape)
        enough = or_more and len(shape or ()) >= needed
        return self.demand(rank, needed, "needs {needed} axes, not {got}", enough)

    def resize(self, slot: int, axis: int, size: int | None) -> None:
        shape = list(self.shape(slot))
        shape[axis] = size
        self.inputs[slot] = Tensor(self.inputs[slot].element, tuple(shape))


Check = Callable[[Step], None]
