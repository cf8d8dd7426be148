"""A graph made ready to be walked many times."""

from __future__ import annotations

import contextlib
import itertools
from typing import TYPE_CHECKING

import numpy as np

from samefeed._extras import require
from samefeed._models.flow.folding import is_small
from samefeed._models.flow.outputs import domain_of
from samefeed._models.flow.step import MALFORMED, UNKNOWN, Body, Operator, Tensor
from samefeed._models.graph import operand
from samefeed._models.signature import declared_dims

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}


class Program:
    """`constants` has those of subgraphs too, whose names are only sure within each `Body`."""

    def __init__(self, model: ModelProto) -> None:
        self._opsets = {domain_of(each.domain): each.version for each in model.opset_import}
        self._places = itertools.count()
        self.constants: dict[str, Tensor] = {}
        self.main = self._body(model.graph)
        self.constants |= self.main.constants

    def _body(self, graph: GraphProto) -> Body:
        constants = {tensor.name: _stored(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            constants[sparse.values.name] = Tensor(sparse.values.data_type, tuple(sparse.dims))
        nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.output and node.attribute:
                constants[node.output[0]] = _constant(node)
            else:
                nodes.append(node)
        self.constants |= constants
        parameters, results = ([each.name for each in side] for side in (graph.input, graph.output))
        operators = [self._operator(node) for node in nodes]
        _annotate(operators, graph)
        return Body(operators, constants, parameters, results)

    def _operator(self, node: NodeProto) -> Operator:
        opset = self._opsets.get(domain_of(node.domain), 1)
        operator = Operator(node, opset, next(self._places), operand(node, 1) in self.constants)
        names = _BODIES.get(node.op_type, ())
        graphs = {each.name: each.g for each in node.attribute if each.HasField("g")}
        # The first Scan had a batch axis, and operands in another order.
        if graphs.keys() == set(names) and (node.op_type != "Scan" or opset > 8):
            operator.bodies = [self._body(graphs[name]) for name in names]
        return operator


def _annotate(operators: list[Operator], graph: GraphProto) -> None:
    declared = {each.name: declared_dims(each.type) for each in (*graph.value_info, *graph.output)}
    used = {name for each in operators if each.type != "Concat" for name in each.inputs}
    used.update(each.name for each in graph.output)
    for operator in operators:
        operator.is_only_joined = used.isdisjoint(operator.outputs)
        for output, name in enumerate(operator.outputs):
            _declare(operator, output, declared.get(name) or [])


def _declare(operator: Operator, output: int, dims: list[int | str]) -> None:
    """What is declared of an If's result holds for each branch's."""
    static = ((axis, size) for axis, size in enumerate(dims) if isinstance(size, int) and size > 0)
    operator.declared += (
        (output, axis, size)
        for axis, size in static
        if (output, axis, size) not in operator.declared
    )
    for body in operator.bodies if operator.type == "If" and dims else ():
        for name, inner in itertools.product(body.results[output : output + 1], body.operators):
            if name in inner.outputs:
                _declare(inner, inner.outputs.index(name), dims)


def _stored(stored: TensorProto) -> Tensor:
    tensor = Tensor(stored.data_type, tuple(stored.dims))
    if is_small(tensor) and stored.data_location != stored.EXTERNAL:
        with contextlib.suppress(*MALFORMED):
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
