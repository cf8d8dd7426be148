"""Holds a model's weights in a scratch folder, so that its graph is small to copy and to run."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samefeed._dtypes import Array
from samefeed._extras import require
from samefeed.calibration._graphs import all_graphs
from samefeed.calibration._rows import Step
from samefeed.calibration._spool import naming_the_disk

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

_WEIGHTS = "weights"
_LEAST_STORED = 1 << 14  # smaller tensors may be shapes, which inference has to read
_ALIGNMENT = 1 << 12
ONE_FILE_LIMIT = 2**31 - 2**26  # protobuf's, less room for the graph
_FATAL_ONLY = 4


class Workshop:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.sources: set[str] = set()  # the files that the model was read from

    def load(self, source: Any) -> ModelProto:
        """From a path, bytes or a `ModelProto`, which stays as it was."""
        onnx = require("onnx")
        model: ModelProto = onnx.ModelProto()
        home = None
        if isinstance(source, str | os.PathLike):
            model.ParseFromString(Path(source).read_bytes())
            home = os.path.dirname(os.path.abspath(source))
            self.sources.add(os.fspath(source))
        elif isinstance(source, onnx.ModelProto):
            model.CopyFrom(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            model.ParseFromString(bytes(source))
        else:
            raise TypeError(
                f"model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
            )
        for tensor in _tensors(model):
            self.store(self._from_beside(tensor, home) if _is_external(tensor) else tensor, tensor)
        return copy.deepcopy(model)  # protobuf frees nothing while the first lives

    def _from_beside(self, tensor: TensorProto, home: str | None) -> TensorProto:
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        if home is None:
            raise ValueError(f"weight {tensor.name!r} lies in {location!r}; give the model's path")
        path = os.path.join(home, location)
        if not os.path.exists(path):
            raise FileNotFoundError(f"weight {tensor.name!r} lies in {path!r}, which is missing")
        self.sources.add(path)
        if os.path.basename(location) == location and os.path.islink(path):
            # As in a download cache, where each file is a link. onnx follows none.
            home, location = os.path.split(os.path.realpath(path))
        try:
            return _loaded(tensor, home, location)
        except (require("onnx").checker.ValidationError, ValueError) as error:
            raise ValueError(f"weight {tensor.name!r} cannot be read: {error}") from None

    def store(self, tensor: TensorProto, into: TensorProto) -> None:
        """Makes `into` stand for `tensor`, which may be the same object."""
        raw = tensor.raw_data
        if len(raw) < _LEAST_STORED:
            if into is not tensor:
                into.CopyFrom(tensor)
            return
        with naming_the_disk(), (self._folder / _WEIGHTS).open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(raw)
        light = type(tensor)(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        _point(light, _WEIGHTS, offset, len(raw))
        into.CopyFrom(light)

    def whole(self, tensor: TensorProto) -> TensorProto:
        return _loaded(tensor, str(self._folder), _WEIGHTS) if _is_external(tensor) else tensor

    def session(self, model: ModelProto, what: str, optimized: bool = True) -> Session:
        path = self._folder / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return Session(str(path), what, optimized)

    def fits_one_file(self, model: ModelProto) -> bool:
        entries = (entry for tensor in _tensors(model) for entry in tensor.external_data)
        stored = sum(int(entry.value) for entry in entries if entry.key == "length")
        return bool(model.ByteSize() + stored < ONE_FILE_LIMIT)

    def save(self, model: ModelProto, path: Path) -> None:
        saved = copy.deepcopy(model)
        for tensor in filter(_is_external, _tensors(saved)):
            tensor.CopyFrom(self.whole(tensor))
        path.write_bytes(saved.SerializeToString())

    def save_apart(self, model: ModelProto, path: Path, weights: Path, location: str) -> None:
        """`location` is the name that `weights` will have, beside the model."""
        saved = copy.deepcopy(model)
        with weights.open("wb") as file:
            for tensor in filter(_is_external, _tensors(saved)):
                raw = self.whole(tensor).raw_data
                _point(tensor, location, file.tell(), len(raw))
                file.write(raw + bytes(-len(raw) % _ALIGNMENT))
        path.write_bytes(saved.SerializeToString())


class Session:
    """ONNX Runtime on the CPU, whose errors are of no built-in kind."""

    def __init__(self, path: str, what: str, optimized: bool) -> None:
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Its threads would spin while NumPy, or another session, needs the cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimized:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._what = what
        try:
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:
            reason = str(error).replace(f"from {path} ", "")
            raise ValueError(f"ONNX Runtime cannot load {what}: {reason}") from None

    def run(self, outputs: Sequence[str], step: Step | None = None) -> dict[str, Any]:
        inputs: dict[str, Array] = {} if step is None else step.inputs
        try:
            return dict(zip(outputs, self._session.run(outputs, inputs), strict=True))
        except Exception as error:
            where = "" if step is None else f" on {step.place()}"
            raise RuntimeError(f"{self._what} fails{where}: {error}") from None


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    graphs = list(all_graphs(model.graph))
    for graph in graphs:
        yield from graph.initializer
    bodies: list[Any] = [*graphs, *model.functions]
    for node in (node for body in bodies for node in body.node):
        yield from (each.t for each in node.attribute if each.HasField("t"))


def _is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == tensor.EXTERNAL)


def _point(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _loaded(tensor: TensorProto, folder: str, location: str) -> TensorProto:
    whole = copy.deepcopy(tensor)
    for entry in whole.external_data:
        if entry.key == "location":
            entry.value = location
    require("onnx.external_data_helper").load_external_data_for_tensor(whole, folder)
    whole.ClearField("data_location")
    whole.ClearField("external_data")
    return whole
