"""Reads a model, in any form that callers hold one: its inputs, and its graph without weights."""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
import sys
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from samefeed._dtypes import from_onnx
from samefeed._extras import is_instance, require
from samefeed._formats.unsupported import wrapper
from samefeed._inputs import InputDim, ModelInput, Unnamed, refuse_input
from samefeed._onnx.graph import DeclaredDims, ModelGraph, declared_dims, unwrap_optional
from samefeed._onnx.transforms import inline_functions
from samefeed._text import user_path

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto
    from onnxruntime import InferenceSession

OnnxModelLike: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto | InferenceSession"
_PROTOBUF_LIMIT = 2**31
_CHUNK_BYTES = 1 << 20
# The tags of a ModelProto's fields, with one of which its bytes must begin.
_MODEL_START = re.compile(rb"[\x08\x12\x1a\x22\x28\x32\x3a\x42\x72]|[\xa2\xca\xd2]\x01")
_TEXT_FORM = re.compile(rb'\s*[<{]?\s*"?ir_?version"?\s*:', re.IGNORECASE)
# Shape inference reads small initializers (axes, target shapes), and never a larger one.
_SMALL_TENSOR = 64
_SMALL_INDICES = 4096
_SCALING = {"Add", "BatchNormalization", "Div", "MatMul", "Mul", "Sub"}
# Exporters write these for "any size". Two axes that share one need not be equal.
_PLACEHOLDERS = {"", "?", "*", "-1", "None"}


@dataclass(frozen=True)
class LoadedModel:
    """`source` is what a runtime can load it from: a path, or the model itself.

    `sequences` has the lengths of those that `inputs` and `graph` take tensor by tensor.
    """

    inputs: list[ModelInput]
    graph: ModelGraph
    source: str | ModelProto
    sequences: dict[str, int] = field(default_factory=dict)


def load(model: OnnxModelLike) -> LoadedModel:
    """Return a model's inputs and graph. External data is never opened, nor `model` changed."""
    # Whoever holds a session has imported onnxruntime, and nobody else should pay for that.
    runtime = sys.modules.get("onnxruntime")
    if runtime is not None and isinstance(model, runtime.InferenceSession):
        source = _source_of(model)
        proto = _read_again(source)
        inputs = _session_inputs(model, proto.graph)
    else:
        source = user_path(model) if isinstance(model, (str, os.PathLike)) else model
        proto = read_model(source)
        inputs = _graph_inputs(proto.graph)
    path = os.path.abspath(source) if isinstance(source, (str, os.PathLike)) else None
    return LoadedModel(inputs, ModelGraph(_without_weights(proto)), path or proto)


def read_model(model: object) -> ModelProto:
    """Return a whole model but for its external data. A `ModelProto` is returned as it is."""
    if isinstance(model, (str, os.PathLike)):
        what = repr(os.fspath(model))
        with open(model, "rb") as file:
            return _parse(_read_bounded(file, what), what)
    if isinstance(model, (bytes, bytearray, memoryview)):
        return _parse(bytes(model), "the buffer")
    if isinstance(model, require("onnx").ModelProto):
        proto: ModelProto = model
        if not proto.HasField("graph"):
            raise ValueError("the ModelProto has no graph")
        return proto
    if is_instance(model, "torch.nn", "Module"):
        raise TypeError(
            f"{type(model).__name__} is a torch module, which declares no inputs; export it first, "
            "with torch.onnx.export or, except for calibration, torch.export.export"
        )
    raise TypeError(
        "model must be a path, bytes, an onnx.ModelProto or an onnxruntime.InferenceSession, "
        f"not {type(model).__name__}"
    )


def _read_bounded(file: BinaryIO, what: str) -> bytes:
    """A pipe or a device may never end, so it is read no further than a model could go."""
    status = os.fstat(file.fileno())
    size, chunks = status.st_size, list[bytes]()
    if 0 < size < _PROTOBUF_LIMIT and stat.S_ISREG(status.st_mode):
        return file.read(size)
    while size < _PROTOBUF_LIMIT and (chunk := file.read(_CHUNK_BYTES)):
        if not chunks and not _MODEL_START.match(chunk):
            raise ValueError(f"{what} is not an ONNX model: {_why_not_a_model(chunk)}")
        chunks.append(chunk)
        size += len(chunk)
    if size >= _PROTOBUF_LIMIT:
        raise ValueError(
            f"{what} is not an ONNX model: those are under 2 GiB, "
            "with larger weights in files beside them"
        )
    if not chunks and stat.S_ISFIFO(status.st_mode):
        raise ValueError(f"{what} is a pipe, which can be read only once; save the model to a file")
    return b"".join(chunks)


def _parse(data: bytes, what: str) -> ModelProto:
    proto: ModelProto = require("onnx").ModelProto()
    try:
        proto.ParseFromString(data)
    except require("google.protobuf.message").DecodeError:
        pass
    else:
        # An empty file parses, and so do many other protobuf messages.
        if proto.ir_version > 0 and proto.HasField("graph"):
            return proto
    raise ValueError(f"{what} is not an ONNX model: {_why_not_a_model(data)}")


def _why_not_a_model(data: bytes) -> str:
    if not data:
        return "it is empty"
    if found := wrapper(data):
        return f"it {found}"
    if _TEXT_FORM.match(data):
        return "it is in one of ONNX's text forms; convert it: onnx.save(onnx.load(PATH), 'm.onnx')"
    if data[4:8] == b"ORTM":
        return "it is in ONNX Runtime's own format; give the .onnx file that it was made from"
    if data.startswith(b"PK\x03\x04"):
        return "it is a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX"
    return "it is in another format, or cut short"


def _source_of(session: InferenceSession) -> object:
    # No public call gives a session's graph, but it keeps its source to rebuild itself from.
    return getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)


def _read_again(source: object) -> ModelProto:
    """Return the model that a session was made from, or an empty one if that is out of reach."""
    try:
        return read_model(source)
    except (OSError, TypeError, ValueError):
        warnings.warn(
            "the session's ONNX model cannot be read again, so values follow from names and "
            "dtypes alone; pass the model itself for ids that span their tables",
            stacklevel=6,
        )
        empty: ModelProto = require("onnx").ModelProto()
        return empty


def _without_weights(model: ModelProto) -> ModelProto:
    """Return a copy whose large initializers have a shape but no data, with functions inlined."""
    onnx = require("onnx")
    light: ModelProto = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    for part in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(light.graph, part).extend(getattr(model.graph, part))
    # A scaler's constants, one for each feature, tell where an input's values lie.
    scales = {name for node in model.graph.node if node.op_type in _SCALING for name in node.input}
    for tensor in model.graph.initializer:
        is_integer = tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        is_read = is_integer or tensor.name in scales
        if math.prod(tensor.dims) <= (_SMALL_INDICES if is_read else _SMALL_TENSOR):
            light.graph.initializer.append(tensor)
        else:
            light.graph.initializer.add(
                name=tensor.name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=onnx.TensorProto.EXTERNAL,
            )
    # A function that cannot be inlined stays an operator that no rule knows.
    with contextlib.suppress(RuntimeError, onnx.checker.ValidationError):
        light = inline_functions(light)
    _rename_namesakes(light.graph, {}, {})
    return light


def _rename_namesakes(graph: GraphProto, outer: dict[str, str], counts: dict[str, int]) -> None:
    """Number the tensors that an earlier scope named too, as the branches of a merged decoder do.

    A `ModelGraph` knows a tensor by its name alone.
    """
    values = (*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer))
    made = (name for node in graph.node for name in node.output)
    names = dict(outer)
    for name in dict.fromkeys(filter(None, (*(value.name for value in values), *made))):
        counts[name] = counts.get(name, 0) + 1
        if counts[name] > 1:
            names[name] = f"{name} ({counts[name]})"
    for value in (*values, *graph.value_info, *graph.output) if names else ():
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for operands in (node.input, node.output) if names else ():
            operands[:] = [names.get(name, name) for name in operands]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_namesakes(attribute.g, names, counts)


def _graph_inputs(graph: GraphProto) -> list[ModelInput]:
    """Return a graph's inputs, less those that have an initializer and so need no value."""
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [_from_value_info(value) for value in graph.input if value.name not in weights]


def _session_inputs(session: InferenceSession, graph: GraphProto) -> list[ModelInput]:
    """Return a session's inputs. Its options may have fixed dimensions that `graph` leaves open."""
    # A session reports a scalar and a tensor of unknown rank alike.
    declared = {value.name: declared_dims(_tensor_type(value)) for value in graph.input}
    element_types = dict(require("onnx").TensorProto.DataType.items())
    inputs = []
    for arg in session.get_inputs():
        given = arg.type.removeprefix("optional(")
        is_sequence = given.startswith("seq(")
        kind, _, element = given.removeprefix("seq(").rstrip(")").partition("(")
        dtype = from_onnx(element_types.get(element.upper(), 0)) if kind == "tensor" else None
        if dtype is None:
            refuse_input(arg.name, arg.type)
        dims = arg.shape or declared.get(arg.name, None if is_sequence else [])
        inputs.append(ModelInput(arg.name, dtype, _input_dims(arg.name, dims), is_sequence))
    return inputs


def _tensor_type(value: ValueInfoProto) -> TypeProto:
    """Return an input's type; for a sequence, that of its elements."""
    given = unwrap_optional(value.type)
    return given.sequence_type.elem_type if given.HasField("sequence_type") else given


def _from_value_info(value: ValueInfoProto) -> ModelInput:
    tensor, is_sequence = _tensor_type(value), unwrap_optional(value.type).HasField("sequence_type")
    if (kind := tensor.WhichOneof("value")) != "tensor_type":
        kind = (kind or "undefined").removesuffix("_type")
        refuse_input(value.name, f"sequence({kind})" if is_sequence else kind)
    element = tensor.tensor_type.elem_type
    dtype = from_onnx(element)
    if dtype is None:
        names = {number: name for name, number in require("onnx").TensorProto.DataType.items()}
        refuse_input(value.name, f"tensor({str(names.get(element, element)).lower()})")
    return ModelInput(
        value.name, dtype, _input_dims(value.name, declared_dims(tensor)), is_sequence
    )


def _input_dims(name: str, declared: DeclaredDims | None) -> tuple[InputDim, ...] | None:
    if declared is None:
        return None
    return tuple(  # A session gives None for a dimension with no name.
        Unnamed(name, axis)
        if dim is None or dim in _PLACEHOLDERS or (isinstance(dim, int) and dim < 0)
        else dim
        for axis, dim in enumerate(declared)
    )
