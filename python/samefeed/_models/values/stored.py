"""What a model's file states outright: small constants, declared shapes, and subgraphs' links."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from samefeed._dtypes import Array
from samefeed._extras import require
from samefeed._models.flow import Shape
from samefeed._models.graph import Graph, bodies, int_attribute
from samefeed._models.signature import declared_dims

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

_LARGEST_VALUE = 4096
_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling")  # Their subgraphs take the prompt first.


class Link(NamedTuple):
    """A tensor's other name across the edge of a subgraph.

    `exact` is false for the first value of something that a loop goes on to change.
    """

    tensor: str
    exact: bool


class Stored:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.links: dict[str, list[Link]] = defaultdict(list)
        graphs = [graph.model.graph]
        for node in graph.nodes:
            for body in bodies(node):
                graphs.append(body)
                for name, link in self._links(node, body):
                    self.links[name].append(link)
        values = [value for each in graphs for value in (*each.value_info, *each.output)]
        self.declared = {value.name: declared_dims(value.type) for value in values}
        self._types = {
            value.name: value.type.tensor_type.elem_type for each in graphs for value in each.input
        }
        self._tensors = {tensor.name: tensor for each in graphs for tensor in each.initializer}

    def value(self, tensor: str) -> Array | None:
        """Return a constant's values, unless it is large or its data is elsewhere."""
        return self.small(self._constant(tensor))

    @staticmethod
    def small(found: object) -> Array | None:
        onnx = require("onnx")
        if not isinstance(found, onnx.TensorProto):
            return np.asarray(found) if isinstance(found, (int, float, list)) else None
        if math.prod(found.dims) > _LARGEST_VALUE or found.data_location == found.EXTERNAL:
            return None
        try:
            return np.asarray(onnx.numpy_helper.to_array(found))
        except (TypeError, ValueError):  # Its data does not match its shape or type.
            return None

    def element_type(self, tensor: str) -> int:
        return int(getattr(self._constant(tensor), "data_type", self._types.get(tensor, 0)))

    @staticmethod
    def sized(dims: Sequence[int | str] | None, sizes: Mapping[str, int]) -> Shape | None:
        if dims is None:
            return None
        return tuple(sizes.get(d) if isinstance(d, str) else d if d >= 0 else None for d in dims)

    def _constant(self, tensor: str) -> object:
        node = self.graph.producer(tensor)
        if node is not None and node.op_type == "Constant" and node.attribute:
            stated = node.attribute[0]
            if not stated.ref_attr_name:
                return require("onnx").helper.get_attribute_value(stated)
        return self._tensors.get(tensor)

    def _links(self, node: NodeProto, body: GraphProto) -> Iterator[tuple[str, Link]]:
        formals = [value.name for value in body.input]
        results = [value.name for value in body.output]
        given = list(node.input)
        carried = 0
        if node.op_type == "Loop":
            formals, results, given = formals[2:], results[1:], given[2:]
            carried = len(given)
        elif node.op_type == "Scan":
            given = given[len(given) - len(formals) :]  # Version 8 has the lengths first.
            carried = len(given) - int_attribute(node, "num_scan_inputs", 0)
        elif node.op_type in _SEARCHES:
            given, results = given[:1], []
        elif node.op_type not in ("If", "SequenceMap"):
            return
        for place, (name, formal) in enumerate(zip(given, formals, strict=False)):
            changes = place < min(carried, len(results)) and not self._is_copy(
                results[place], formal
            )
            yield name, Link(formal, exact=not changes)
        for name, outer in zip(results, node.output, strict=False):
            yield name, Link(outer, exact=True)

    def _is_copy(self, tensor: str, source: str) -> bool:
        node = self.graph.producer(tensor)
        is_identity = node is not None and node.op_type == "Identity" and source in node.input
        return tensor == source or is_identity
