"""An index of a model's graph: who makes each tensor, who uses it, and what shape it has."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from samefeed._dtypes import from_onnx
from samefeed._extras import require
from samefeed._models.signature import declared_dims

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto


class Use(NamedTuple):
    """A tensor arriving at `node` as its input number `slot`."""

    node: NodeProto
    slot: int


class Graph:
    """A model's nodes, with those of its subgraphs, which may use any outer tensor by name."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.nodes = [node for graph in _graphs(model.graph) for node in graph.node]
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.input):
                if name:
                    self._uses[name].append(Use(node, slot))
        self._owners = {
            parameter.name: node
            for node in self.nodes
            for body in bodies(node)
            for parameter in body.input
        }
        self._constants = dict(_constant_shapes(model.graph))

    def uses(self, tensor: str) -> list[Use]:
        return self._uses.get(tensor, [])

    def producer(self, tensor: str) -> NodeProto | None:
        return self._producers.get(tensor)

    def owner(self, tensor: str) -> NodeProto | None:
        """Return the node whose subgraph takes a tensor as an input."""
        return self._owners.get(tensor)

    def is_constant(self, tensor: str) -> bool:
        return tensor in self._constants

    def inputs_reaching(self, node: NodeProto) -> set[str]:
        """Return the tensors with no producer from which a node's operands are computed."""
        seen: set[str] = set()
        pending = [node]
        while pending:
            current = pending.pop()
            results = (output.name for body in bodies(current) for output in body.output)
            for name in {*current.input, *results} - seen:
                seen.add(name)
                maker = self._producers.get(name, self._owners.get(name))
                pending += [] if maker is None else [maker]
        return seen - self._producers.keys()

    def stored_bytes(self) -> int:
        """Return about how large the whole model is, with the weights that were left behind."""
        return int(self.model.ByteSize()) + sum(
            math.prod(tensor.dims) * getattr(from_onnx(tensor.data_type), "itemsize", 1)
            for graph in _graphs(self.model.graph)
            for tensor in graph.initializer
            if tensor.data_location == tensor.EXTERNAL
        )

    def shape(self, tensor: str) -> list[int | str] | None:
        """Return a tensor's dimensions as `declared_dims` does, inferring them if need be."""
        if tensor in self._constants:
            return list(self._constants[tensor])
        return self._inferred.get(tensor)

    @cached_property
    def _inferred(self) -> dict[str, list[int | str] | None]:
        onnx = require("onnx")
        try:
            model = onnx.shape_inference.infer_shapes(self.model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = self.model  # Runtimes accept more than ONNX does. Declared shapes remain.
        return {
            value.name: declared_dims(value.type)
            for graph in _graphs(model.graph)
            for value in (*graph.input, *graph.value_info, *graph.output)
        }


def operand(node: NodeProto, slot: int) -> str:
    """Return the name of a node's input, which is empty for one left out."""
    return node.input[slot] if slot < len(node.input) else ""


def int_attribute(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from _graphs(body)


def _constant_shapes(root: GraphProto) -> Iterator[tuple[str, tuple[int, ...]]]:
    for graph in _graphs(root):
        for tensor in graph.initializer:
            yield tensor.name, tuple(tensor.dims)
        for sparse in graph.sparse_initializer:
            yield sparse.values.name, tuple(sparse.dims)
        for node in graph.node:
            if node.op_type == "Constant":
                for name, attribute in zip(node.output, node.attribute, strict=False):
                    listed = len(attribute.ints) + len(attribute.floats) + len(attribute.strings)
                    dims = attribute.t.dims or attribute.sparse_tensor.dims
                    yield name, (listed,) if listed else tuple(dims)
