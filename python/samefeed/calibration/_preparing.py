"""Brings a model into the form that Q/DQ needs, and finds the layers that get it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from samefeed._errors import unknown_name
from samefeed._extras import require
from samefeed.calibration import _graphs as graphs
from samefeed.calibration._workshop import Workshop

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto

# What TensorRT runs in INT8 when both operands come through Q/DQ. It fuses what follows itself.
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOAT32, _FLOAT16 = 1, 10
# The first opset and IR version with per-channel Q/DQ for each type.
_VERSIONS = {_FLOAT32: (13, 7), _FLOAT16: (19, 9)}
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Layer:
    """A node that multiplies an activation by a weight. It is known by its output."""

    name: str
    output: str
    activation: str
    weight: str


def prepare(
    original: ModelProto, exclude: Sequence[str], workshop: Workshop
) -> tuple[ModelProto, list[Layer]]:
    """A model that computes the same, whose layers have their weights as initializers."""
    model = copy.deepcopy(original)
    if model.functions:
        model = require("onnx.inliner").inline_local_functions(model)
    for node in graphs.all_nodes(model.graph):
        if any(part in node.op_type for part in _QUANTIZED):
            raise ValueError(
                f"the model is already quantized: it has a {node.op_type} node; give the float "
                "model that it was made from"
            )
    graphs.sort_nodes(model.graph)
    _fold_weights(model, workshop)
    graphs.prune(model.graph)

    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    layers = _without(_layers(model.graph), exclude)
    _mind_subgraphs(model.graph, bool(layers))
    if not layers:
        raise ValueError(
            f"the model has nothing to quantize: no {', '.join(WEIGHTED[:-1])} or {WEIGHTED[-1]} "
            f"with constant float32 or float16 weights{' is left' if exclude else ''}"
        )
    model = _upgraded(model, *max(_VERSIONS[types[layer.weight]] for layer in layers))
    return model, _without(_layers(model.graph), exclude)


def _is_weighted(node: NodeProto) -> bool:
    return node.op_type in WEIGHTED and node.domain in graphs.ONNX_DOMAINS


def _layers(graph: GraphProto) -> list[Layer]:
    """A product of two activations, as in attention, stays float: masks never meet a scale."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    layers = []
    for node in filter(_is_weighted, graph.node):
        if len(node.input) < 2:
            continue  # ONNX Runtime says what is wrong with it
        activation, weight = node.input[:2]
        if activation in constants and node.op_type in ("Gemm", "MatMul"):
            activation, weight = weight, activation
        tensor = constants.get(weight)
        if activation in constants or tensor is None or tensor.data_type not in _VERSIONS:
            continue
        if len(tensor.dims) > 1 and all(tensor.dims):
            layers.append(Layer(node.name or node.output[0], node.output[0], activation, weight))
    return layers


def _without(layers: list[Layer], patterns: Sequence[str]) -> list[Layer]:
    names, excluded = [layer.name for layer in layers], set()
    for pattern in patterns:
        matched = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matched:
            raise unknown_name("layer to exclude", pattern, names)
        excluded.update(matched)
    return [layer for layer in layers if layer.name not in excluded]


def _mind_subgraphs(graph: GraphProto, others: bool) -> None:
    inner = sum(map(_is_weighted, graphs.all_nodes(graph))) - sum(map(_is_weighted, graph.node))
    fact = f"{inner} of the model's layers are inside If, Loop or Scan, where values cannot be seen"
    if inner and not others:
        raise ValueError(f"there is nothing to quantize: {fact}; export the branch that you need")
    if inner:
        warnings.warn(f"{fact}, so they stay float", stacklevel=2)


def _fold_weights(model: ModelProto, workshop: Workshop) -> None:
    """Exporters leave weights in Constant nodes, or behind an Identity, Transpose or Cast."""
    onnx, graph = require("onnx"), model.graph
    stored = {tensor.name for tensor in graph.initializer}
    constant = set(stored)
    for node in graph.node:
        varies = node.op_type.startswith(_NEVER_CONSTANT) or any(graphs.subgraphs(node))
        if not varies and constant.issuperset(filter(None, node.input)):
            constant.update(node.output)
    operands = (name for node in filter(_is_weighted, graph.node) for name in node.input[:2])
    wanted = [name for name in dict.fromkeys(operands) if name in constant and name not in stored]
    # Up to IR version 3 every weight was also an input. Quantized, none can be replaced.
    if model.ir_version < 4:
        graphs.drop(graph.input, lambda value: value.name in stored)
        model.ir_version = 4
    if not wanted:
        return

    part = copy.deepcopy(model)
    del part.graph.input[:], part.graph.output[:]
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    graphs.prune(part.graph)
    values = workshop.session(part, "the model's constants", optimized=False).run(wanted)
    fresh = graphs.namer(graph)
    for node in graph.node:  # a node's other outputs may still be needed
        node.output[:] = [fresh(name) if name in values else name for name in node.output]
    for name in wanted:
        tensor = onnx.numpy_helper.from_array(values.pop(name), name)
        workshop.store(tensor, graph.initializer.add())


def opset_of(model: ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in graphs.ONNX_DOMAINS)
    return int(max(versions, default=0))


def _upgraded(model: ModelProto, opset: int, ir_version: int) -> ModelProto:
    if opset_of(model) >= opset:
        return model
    onnx = require("onnx")
    try:
        newer: ModelProto = require("onnx.version_converter").convert_version(model, opset)
    except Exception as error:  # of several kinds, from C++
        raise ValueError(
            f"the model has opset {opset_of(model)}, and Q/DQ needs {opset}, to which onnx "
            f"{onnx.__version__} cannot convert it; export it again with opset {opset}: {error}"
        ) from None
    newer.ir_version = max(newer.ir_version, ir_version)
    # The converter also infers shapes, and names the open ones.
    known = {value.name: value for value in (*model.graph.input, *model.graph.output)}
    for value in (*newer.graph.input, *newer.graph.output):
        if value.name in known:
            value.CopyFrom(known[value.name])
    del newer.graph.value_info[:]
    # Before onnx 1.19, it also forgets where external weights lie.
    pairs = zip(graphs.all_graphs(model.graph), graphs.all_graphs(newer.graph), strict=False)
    for old, new in pairs:
        before = _weights(old)
        for name, tensor in _weights(new).items():
            if name in before and before[name].external_data and not tensor.external_data:
                tensor.CopyFrom(before[name])
    return newer


def _weights(graph: GraphProto) -> dict[str, TensorProto]:
    constants = {
        node.output[0]: each.t
        for node in graph.node
        for each in node.attribute
        if each.HasField("t")
    }
    return constants | {tensor.name: tensor for tensor in graph.initializer}
