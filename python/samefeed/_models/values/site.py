"""One operator, as the rule for one of its operands sees it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from samefeed._dtypes import Array
from samefeed._extras import require
from samefeed._models.flow.step import Shape, size_along
from samefeed._models.graph import operand
from samefeed._models.values.facts import CONVERTS, Facts

if TYPE_CHECKING:
    from onnx import NodeProto

_T = TypeVar("_T")
_MOST_ENTRIES = 4096


class Site(NamedTuple):
    """A tensor arriving at a node. Methods take the slot of one of the node's operands."""

    facts: Facts
    node: NodeProto
    slot: int
    output: int = 0  # Which of the node's outputs a demand comes back from.

    @property
    def operator(self) -> str:
        return self.node.op_type

    def once(self, question: Callable[[Site], _T]) -> _T:
        """Answer a question about a node once for all its operands, which may be thousands."""
        key = (question, self.node.output[0])
        if key not in self.facts.answers:
            self.facts.answers[key] = question(self)
        answer: _T = self.facts.answers[key]
        return answer

    def name(self, slot: int) -> str:
        return operand(self.node, slot)

    def label(self, slot: int) -> str:
        """Return the name by which the model's author knows an operand."""
        return self.facts.origin(self.name(slot), CONVERTS)

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name and not attribute.ref_attr_name:
                return require("onnx").helper.get_attribute_value(attribute)
        return default

    def shape(self, slot: int) -> Shape | None:
        return self.facts.shape(self.name(slot))

    def sizes(self, slot: int) -> tuple[int, ...] | None:
        """Return an operand's shape if all of it is known."""
        return complete(self.shape(slot))

    def extent(self, slot: int, axis: int) -> int | None:
        return size_along(self.shape(slot), axis)

    def elements(self, slot: int) -> int | None:
        """Return how many elements an operand has."""
        sizes = self.sizes(slot)
        return None if sizes is None else math.prod(sizes)

    def length(self, slot: int) -> int | None:
        """Return how many numbers a list of sizes or axes has, unless it is too long to be one."""
        count = self.elements(slot)
        return None if count is None or count > _MOST_ENTRIES else count

    def value(self, slot: int) -> Array | None:
        return self.facts.value(self.name(slot))

    def number(self, slot: int) -> float | None:
        """Return the one finite value that a constant operand holds throughout."""
        value = self.value(slot)
        if value is None or not value.size or not (value == value.flat[0]).all():
            return None
        return float(value.flat[0]) if np.isfinite(value.flat[0]) else None

    def whole_numbers(self, slot: int) -> list[int] | None:
        value = self.value(slot)
        if value is None or not np.isfinite(value).all():
            return None
        return [int(number) for number in value.flat]

    def entries(self, slot: int) -> list[int | None] | None:
        """Return a shape tensor's numbers, of which those that a Concat adds may be known."""
        if not self.name(slot):
            return None
        if slot != self.slot and (numbers := self.whole_numbers(slot)) is not None:
            return [*numbers]
        maker = self.facts.graph.producer(self.facts.origin(self.name(slot), CONVERTS))
        if maker is None or maker.op_type != "Concat":
            count = self.length(slot)
            return None if count is None else [None] * count
        joined, entries = Site(self.facts, maker, 0), list[int | None]()
        for piece in range(len(maker.input)):
            entries += joined.whole_numbers(piece) or [None] * (joined.length(piece) or 1)
        return entries

    def is_float(self, slot: int) -> bool:
        dtype = self.facts.dtype(self.name(slot))
        return dtype is not None and dtype.kind == "f"

    def result(self, index: int = 0) -> Shape | None:
        """Return the shape declared for one of the node's outputs."""
        outputs = self.node.output
        return self.facts.declared(outputs[index]) if index < len(outputs) else None

    def result_extent(self, axis: int, index: int = 0) -> int | None:
        return size_along(self.result(index), axis)


def complete(shape: Shape | None) -> tuple[int, ...] | None:
    known = tuple(size for size in shape or () if size is not None)
    return known if shape is not None and len(known) == len(shape) else None
