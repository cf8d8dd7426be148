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
from samefeed._models.flow.checks import CHECKS
from samefeed._models.flow.folding import is_small, with_value
from samefeed._models.flow.outputs import Inference, domain_of
from samefeed._models.flow.step import UNKNOWN, Misfit, Operator, Shape, Step, Tensor
from samefeed._models.graph import Graph, operand
from samefeed._models.signature import tensor_type

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto

# What a node that breaks its own specification can raise. The runtime will say what is wrong.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# These take any shape, so nothing is missed if theirs is not known.
_UNDEMANDING = {"Cast", "Identity", "Relu", "Shape", "Sigmoid", "Softmax", "Tanh", "Unsqueeze"}
_WALKERS: WeakKeyDictionary[Graph, _Walker] = WeakKeyDictionary()


@dataclass
class Walk:
    """What a walk found.

    Attributes:
        misfits: The demands that were not met, in order. Later ones may follow from the first.
        unchecked: The first operator that could not be checked, if there is one.
        steps: The nodes visited, a measure of work that no machine's load changes.
    """

    tensors: dict[str, Tensor]
    misfits: list[Misfit] = field(default_factory=list)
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
    watch: Callable[[Step], None] | None = None,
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
        self._opsets = {domain_of(each.domain): each.version for each in model.opset_import}
        self._constants: dict[str, Tensor] = {}
        self._places = itertools.count()
        self._operators = self._prepare(model.graph)

    def walk(
        self,
        shapes: Mapping[str, Shape | None],
        values: Mapping[str, Any],
        until: Operator | None,
        watch: Callable[[Step], None] | None,
    ) -> Walk:
        walk = Walk(dict(self._constants))
        to_numpy = require("onnx").helper.tensor_dtype_to_np_dtype
        with np.errstate(all="ignore"):
            for name, element in self._elements.items():
                if name in self._constants:
                    continue
                shape = shapes.get(name)
                tensor = walk.tensors[name] = Tensor(element, shape)
                if name in values and is_small(tensor):
                    with contextlib.suppress(*_MALFORMED):
                        array = np.asarray(values[name]).astype(to_numpy(tensor.element))
                        whole = tuple(size or 0 for size in shape or ())
                        walk.tensors[name] = tensor._replace(value=np.broadcast_to(array, whole))
            self._visit(self._operators, walk, until, watch)
        return walk

    def _visit(
        self,
        operators: list[Operator],
        walk: Walk,
        until: Operator | None,
        watch: Callable[[Step], None] | None,
    ) -> None:
        for operator in operators:
            if until is not None and operator.place > until.place:
                return
            walk.steps += 1
            step = Step(operator, [walk.tensors.get(name, UNKNOWN) for name in operator.inputs])
            if operator.branches:
                outputs = self._branch(step, walk, until, watch)
            else:
                outputs = self._apply(step, walk)
                if watch is not None:
                    watch(step)
            for name, tensor in itertools.zip_longest(operator.outputs, outputs):
                if name:
                    walk.tensors[name] = tensor or UNKNOWN

    def _apply(self, step: Step, walk: Walk) -> list[Tensor]:
        operator, outputs = step.operator, []
        with contextlib.suppress(*_MALFORMED):
            if check := CHECKS.get(operator.type):
                check(step)
            outputs = self._infer(step)
            outputs = [with_value(step, outputs[0]), *outputs[1:]]
        walk.misfits += step.misfits
        if walk.unchecked is None and operator.type not in _UNDEMANDING:
            given = [each for slot, each in enumerate(step.inputs) if step.has(slot)]
            if not outputs or any(each.elements is None for each in (*given, outputs[0])):
                walk.unchecked = operator
        return outputs

    def _branch(
        self, step: Step, walk: Walk, until: Operator | None, watch: Callable[[Step], None] | None
    ) -> list[Tensor]:
        condition, branches = step.tensor(0).value, step.operator.branches
        if condition is not None and condition.size == 1:
            operators, names = branches[0 if condition.item() else 1]
            self._visit(operators, walk, until, watch)
            return [walk.tensors.get(name, UNKNOWN) for name in names]
        results = []
        for operators, names in branches:
            doubtful = Walk(walk.tensors)
            self._visit(operators, doubtful, until, watch)
            walk.steps += doubtful.steps
            results.append([walk.tensors.get(name, UNKNOWN) for name in names])
            if doubtful.misfits or doubtful.unchecked:
                walk.unchecked = walk.unchecked or step.operator
        return [
            Tensor(a.element, a.shape if a.shape == b.shape else None)
            for a, b in zip(*results, strict=False)
        ]

    def _prepare(self, graph: GraphProto) -> list[Operator]:
        for tensor in graph.initializer:
            self._constants[tensor.name] = _stored(tensor)
        for sparse in graph.sparse_initializer:
            self._constants[sparse.values.name] = Tensor(sparse.values.data_type, (*sparse.dims,))
        operators = []
        for node in graph.node:
            if node.op_type == "Constant" and node.output and node.attribute:
                self._constants[node.output[0]] = _constant(node)
                continue
            fixed = operand(node, 1) in self._constants
            opset = self._opsets.get(domain_of(node.domain), 1)
            operators.append(operator := Operator(node, opset, next(self._places), fixed))
            bodies = {each.name: each.g for each in node.attribute if each.name.endswith("_branch")}
            if node.op_type == "If" and bodies.keys() == {"then_branch", "else_branch"}:
                operator.branches = [
                    (self._prepare(body), [output.name for output in body.output])
                    for body in (bodies["then_branch"], bodies["else_branch"])
                ]
        return operators


def _stored(stored: TensorProto) -> Tensor:
    tensor = Tensor(stored.data_type, tuple(stored.dims))
    if is_small(tensor) and stored.data_location != stored.EXTERNAL:
        with contextlib.suppress(*_MALFORMED):
            return tensor._replace(value=require("onnx").numpy_helper.to_array(stored))
    return tensor


def _constant(node: NodeProto) -> Tensor:
    onnx, attribute = require("onnx"), node.attribute[0]
    if attribute.name == "value":
        return _stored(attribute.t)
    if attribute.name.startswith(("value_int", "value_float")):
        dtype = np.int64 if "int" in attribute.name else np.float32
        array = np.array(onnx.helper.get_attribute_value(attribute), dtype)
        return _stored(onnx.numpy_helper.from_array(array))
    return UNKNOWN
