"""Visits a graph's nodes in order, with given shapes for its inputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from samefeed._extras import require
from samefeed._models.flow.checks import CHECKS, is_fully_checked
from samefeed._models.flow.folding import is_small, with_value
from samefeed._models.flow.outputs import Inference
from samefeed._models.flow.program import Program
from samefeed._models.flow.step import (
    BOOL,
    INT64,
    MALFORMED,
    UNKNOWN,
    Body,
    Misfit,
    Operator,
    Shape,
    Step,
    Tensor,
    size_along,
)
from samefeed._models.graph import Graph
from samefeed._models.signature import tensor_type

if TYPE_CHECKING:
    from onnx import ModelProto

# These take any shape, so nothing is missed if theirs is not known.
_UNDEMANDING = {"Cast", "Identity", "Relu", "Shape", "Sigmoid", "Softmax", "Tanh", "Unsqueeze"}
_MOST_ELEMENTS = 2**28  # In one tensor, or a guess could exhaust the memory of whoever runs it.
Watch = Callable[[Step], None] | None
_WALKERS: WeakKeyDictionary[Graph, _Walker] = WeakKeyDictionary()


@dataclass
class Walk:
    """What a walk found.

    Attributes:
        misfits: The demands that were not met, in order. Later ones may follow from the first.
        wishes: Those that a run survives: a declared size missed, an empty slice, a huge tensor.
        unchecked: The first operator that could not be checked, if there is one.
        steps: The nodes visited, a measure of work that no machine's load changes.
    """

    tensors: dict[str, Tensor]
    misfits: list[Misfit] = field(default_factory=list)
    wishes: list[Misfit] = field(default_factory=list)
    unchecked: Operator | None = None
    steps: int = 0

    def shape(self, tensor: str) -> Shape | None:
        return self.tensors.get(tensor, UNKNOWN).shape

    def value(self, tensor: str) -> NDArray[Any] | None:
        return self.tensors.get(tensor, UNKNOWN).value


def walk(
    graph: Graph,
    shapes: Mapping[str, Shape | None],
    known: Mapping[str, Any] | None = None,
    until: Operator | None = None,
    watch: Watch = None,
) -> Walk:
    """Work out the shape of every tensor, or of those made up to the operator `until`.

    `known` has values that broadcast to their inputs. `watch` is shown each step, also in a
    branch that may not be taken.
    """
    if graph not in _WALKERS:
        _WALKERS[graph] = _Walker(graph.model)
    return _WALKERS[graph].walk(shapes, known or {}, until, watch)


class _Walker:
    def __init__(self, model: ModelProto) -> None:
        self._elements = {each.name: tensor_type(each.type).elem_type for each in model.graph.input}
        self._infer = Inference()
        self._program = Program(model)

    def walk(
        self,
        shapes: Mapping[str, Shape | None],
        values: Mapping[str, Any],
        until: Operator | None,
        watch: Watch,
    ) -> Walk:
        walk = Walk(dict(self._program.constants))
        to_numpy = require("onnx").helper.tensor_dtype_to_np_dtype
        with np.errstate(all="ignore"):
            for name, element in self._elements.items():
                if name in self._program.main.constants:
                    continue
                shape = shapes.get(name)
                tensor = walk.tensors[name] = Tensor(element, shape)
                if name in values and is_small(tensor):
                    with contextlib.suppress(*MALFORMED):
                        array = np.asarray(values[name]).astype(to_numpy(tensor.element))
                        whole = tuple(size or 0 for size in shape or ())
                        walk.tensors[name] = tensor._replace(value=np.broadcast_to(array, whole))
            self._visit(self._program.main, walk, until, watch)
        return walk

    def _visit(
        self,
        body: Body,
        walk: Walk,
        until: Operator | None,
        watch: Watch,
    ) -> None:
        walk.tensors |= body.constants
        for operator in body.operators:
            if until is not None and operator.place > until.place:
                return
            walk.steps += 1
            step = Step(operator, [walk.tensors.get(name, UNKNOWN) for name in operator.inputs])
            if operator.bodies:
                enter = self._branch if operator.type == "If" else self._repeat
                outputs = enter(step, walk, until, watch)
            else:
                outputs = self._apply(step, walk)
                if watch is not None:
                    watch(step)
            for name, tensor in itertools.zip_longest(operator.outputs, outputs):
                if name:
                    walk.tensors[name] = tensor or UNKNOWN

    def _apply(self, step: Step, walk: Walk) -> list[Tensor]:
        operator, outputs = step.operator, []
        with contextlib.suppress(*MALFORMED):
            if check := CHECKS.get(operator.type):
                check(step)
            outputs = self._infer(step)
            outputs = [with_value(step, outputs[0]), *outputs[1:]]
            _wish_for(step, outputs)
        walk.misfits += step.misfits
        walk.wishes += step.wishes
        if walk.unchecked is None and operator.type not in _UNDEMANDING:
            given = [each for slot, each in enumerate(step.inputs) if step.has(slot)]
            is_seen = all(each.elements is not None for each in given)
            is_seen &= bool(outputs) or operator.type in CHECKS
            if not is_seen or not is_fully_checked(step):
                walk.unchecked = operator
        return outputs

    def _branch(self, step: Step, walk: Walk, until: Operator | None, watch: Watch) -> list[Tensor]:
        condition, branches = step.tensor(0).value, step.operator.bodies
        if condition is not None and condition.size == 1:
            body = branches[0 if condition.item() else 1]
            self._visit(body, walk, until, watch)
            return [walk.tensors.get(name, UNKNOWN) for name in body.results]
        results = []
        for body in branches:
            doubtful = Walk(walk.tensors)
            self._visit(body, doubtful, until, watch)
            walk.steps += doubtful.steps
            results.append([walk.tensors.get(name, UNKNOWN) for name in body.results])
            if doubtful.misfits or doubtful.unchecked:
                walk.unchecked = walk.unchecked or step.operator
        return [
            Tensor(a.element, a.shape if a.shape == b.shape else None)
            for a, b in zip(*results, strict=False)
        ]

    def _repeat(self, step: Step, walk: Walk, until: Operator | None, watch: Watch) -> list[Tensor]:
        """Check the first turn of a Loop or a Scan. Later turns may differ."""
        body = step.operator.bodies[0]
        results = body.results
        walk.unchecked = walk.unchecked or step.operator
        if step.operator.type == "Loop":
            carried, results = step.inputs[2:], results[1:]
            arguments = [Tensor(INT64, ()), Tensor(BOOL, ()), *carried]
        else:
            count = step.attribute("num_scan_inputs", 1)
            axes = step.attribute("scan_input_axes") or [0] * count
            carried, scanned = step.inputs[:-count], step.inputs[-count:]
            arguments = [*carried, *map(_without_axis, scanned, axes)]
            if watch is not None:
                watch(step)
        for name, argument in zip(body.parameters, arguments, strict=False):
            walk.tensors[name] = Tensor(argument.element, argument.shape)
        self._visit(body, walk, until, watch)
        return [
            Tensor(before.element, before.shape if walk.shape(name) == before.shape else None)
            for before, name in zip(carried, results, strict=False)
        ]


def _wish_for(step: Step, outputs: list[Tensor]) -> None:
    count = outputs[0].elements
    step.wish(count, _MOST_ELEMENTS, "makes {got} elements", (count or 0) <= _MOST_ELEMENTS)
    for output, axis, size in step.operator.declared:
        got = size_along(outputs[output].shape, axis)
        step.wish(got, size, f"declares {{needed}} along axis {axis}, not {{got}}")


def _without_axis(tensor: Tensor, axis: int) -> Tensor:
    shape = tensor.shape or ()
    kept = tuple(size for i, size in enumerate(shape) if axis not in (i, i - len(shape)))
    return Tensor(tensor.element, kept if shape else None)
