"""Puts Q/DQ nodes in front of each layer, as TensorRT wants them.

ONNX Runtime's quantizer sees one layer at a time, without its bias. Given the whole graph, it would
also round a tensor for its other readers, give a shared weight one axis, and reset Gemm's beta.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from samefeed._extras import require
from samefeed.calibration import _graphs as graphs
from samefeed.calibration._preparing import Layer
from samefeed.calibration._workshop import Workshop

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

# In a layer on its own. The quantizer names what it adds by appending to these.
_ACTIVATION, _WEIGHT, _RESULT = "activation", "weight", "result"


def insert_qdq(
    model: ModelProto,
    layers: list[Layer],
    ranges: Mapping[str, float],
    workshop: Workshop,
    advance: Callable[[], None],
) -> None:
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    layer_at = {layer.output: layer for layer in layers}
    splicer = _Splicer(model, workshop)
    shared_weights: dict[tuple[str, bytes, bytes], str] = {}
    convolved: set[str] = set()
    before_convolution: dict[str, ModelProto] = {}

    for node in graph.node:
        if (layer := layer_at.get(next(iter(node.output), ""))) is not None:
            weight = workshop.whole(weights[layer.weight])
            alone = _quantized_alone(model, node, layer, weight, ranges[layer.activation])
            key = (layer.weight, *_weight_parameters(alone))
            if key not in shared_weights:
                shared_weights[key] = splicer.take(alone, _WEIGHT, layer.weight)
            place = list(node.input).index(layer.activation)
            node.input[place] = splicer.take(alone, _ACTIVATION, layer.activation)
            node.input[1 - place] = shared_weights[key]
            if node.op_type == "Conv":
                convolved.add(layer.output)
                graphs.drop(alone.graph.initializer, lambda each: each.name.startswith(_WEIGHT))
                # A copy, since protobuf keeps the dropped weight while the original lives.
                before_convolution[layer.activation] = copy.deepcopy(alone)
            advance()
        elif node.op_type == "BatchNormalization" and node.input[0] in convolved:
            convolved.add(node.output[0])
        elif node.op_type == "Add":
            # TensorRT fuses a skip connection into the convolution only if it is INT8 as well.
            for place, name in enumerate(node.input):
                if name in before_convolution and node.input[1 - place] in convolved:
                    node.input[place] = splicer.take(before_convolution[name], _ACTIVATION, name)
                    break
        splicer.nodes.append(node)
    graphs.set_nodes(graph, splicer.nodes)
    graphs.prune(graph)


def _weight_parameters(alone: ModelProto) -> tuple[bytes, bytes]:
    """Equal for two layers if they can share a quantized weight."""
    nodes = (each for each in alone.graph.node if each.op_type == "DequantizeLinear")
    node = next(each for each in nodes if each.input[0].startswith(_WEIGHT))
    scale = next(each for each in alone.graph.initializer if each.name == node.input[1])
    return node.SerializeToString(), scale.SerializeToString()


class _Splicer:
    """Copies Q/DQ nodes from a layer on its own into the model, under names that are free."""

    def __init__(self, model: ModelProto, workshop: Workshop) -> None:
        self._graph, self._workshop = model.graph, workshop
        self._fresh = graphs.namer(model.graph)
        self.nodes: list[NodeProto] = []

    def take(self, alone: ModelProto, stem: str, tensor: str) -> str:
        """Returns the name of `tensor` after DequantizeLinear."""
        names = {stem: tensor}

        def renamed(name: str) -> str:
            if name not in names:
                names[name] = self._fresh(tensor + name.removeprefix(stem))
            return names[name]

        for each in alone.graph.initializer:
            if each.name.startswith(stem):
                stored = self._graph.initializer.add()
                self._workshop.store(each, stored)
                stored.name = renamed(each.name)
        for kind in ("QuantizeLinear", "DequantizeLinear"):
            for node in alone.graph.node:
                if node.op_type == kind and node.input[0].startswith(stem):
                    twin = type(node)(op_type=kind, name=renamed(node.name))
                    twin.attribute.extend(node.attribute)
                    twin.input.extend(map(renamed, node.input))
                    twin.output.extend(map(renamed, node.output))
                    self.nodes.append(twin)
        return str(self.nodes[-1].output[0])


def _quantized_alone(
    model: ModelProto, node: NodeProto, layer: Layer, weight: TensorProto, largest: float
) -> ModelProto:
    onnx, quantization = require("onnx"), require("onnxruntime.quantization")
    values = onnx.numpy_helper.to_array(weight)
    if not np.isfinite(values).all():
        raise ValueError(f"weight {layer.weight!r} holds NaN or infinity, so it has no scale")
    operands = [_ACTIVATION if name == layer.activation else _WEIGHT for name in node.input[:2]]
    bare = onnx.helper.make_node(node.op_type, operands, [_RESULT], "layer")
    bare.attribute.extend(node.attribute)
    ends = [
        [onnx.helper.make_tensor_value_info(name, weight.data_type, None)]
        for name in (_ACTIVATION, _RESULT)
    ]
    graph = onnx.helper.make_graph(
        [bare], "layer", *ends, [onnx.numpy_helper.from_array(values, _WEIGHT)]
    )
    alone = onnx.helper.make_model(graph, opset_imports=model.opset_import)
    # Every type is declared, so this spares it a round trip through a file.
    require("onnxruntime.quantization.quant_utils").add_infer_metadata(alone)

    calibration = require("onnxruntime.quantization.calibrate")
    bound = np.array(largest, values.dtype)
    ranges = calibration.TensorsData(
        calibration.CalibrationMethod.MinMax, {_ACTIVATION: (-bound, bound)}
    )
    int8, kinds = quantization.QuantType.QInt8, [node.op_type]
    options = {
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": kinds,
    }
    per_channel = operands[1] == _WEIGHT and _has_output_axis(node, weight)
    quantizer = quantization.QDQQuantizer(
        alone, per_channel, False, int8, int8, ranges, [], [], kinds, options
    )
    quantized: ModelProto = quantizer.quantize_model()
    return quantized


def _has_output_axis(node: NodeProto, weight: TensorProto) -> bool:
    """Whether one axis of the weight counts the output's channels. If not, it gets one scale."""
    if node.op_type == "ConvTranspose":
        return all(each.i == 1 for each in node.attribute if each.name == "group")
    return node.op_type != "MatMul" or len(weight.dims) == 2
