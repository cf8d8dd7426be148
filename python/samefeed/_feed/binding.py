"""Hands batches to an ONNX Runtime session through I/O binding."""

import ctypes
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from samefeed._device import CPU, Device, StreamRef
from samefeed._dtypes import STRING, Shape
from samefeed._errors import unknown_name
from samefeed._extras import require
from samefeed._feed.batcher import Batch, Batcher
from samefeed._feed.capture import full_slot
from samefeed._feed.outputs import shared_stream
from samefeed._feed.pipeline import Pipeline
from samefeed._sources import Name, Slot, Spec
from samefeed._sources.reader import require_fixed_shapes
from samefeed._targets import view_of
from samefeed._targets.ort import C_MODULE, OrtCTarget, OrtTarget

# A GPU provider, and its option that replays a CUDA graph.
GRAPH_OPTIONS = {
    "CUDAExecutionProvider": "enable_cuda_graph",
    "TensorrtExecutionProvider": "trt_cuda_graph_enable",
}
_ONNX_NAMES = {"float": "float32", "double": "float64"}
HOST_MEMORY = ("Cpu", "CudaPinned")


def binder(session: Any, pipeline: Pipeline) -> Callable[[Iterable[Slot]], Iterator[Any]]:
    """What turns the pipeline's slots into the session's bindings."""
    if pipeline.transform is not None:
        raise ValueError("bind cannot apply a transform; loop over the feed and call run()")
    device, order = pipeline.device, pipeline.schedule.native
    taken = session_inputs(session, pipeline.all_specs, device)
    if device == CPU:
        batcher = Batcher(pipeline.storage, taken, order, OrtCTarget(CPU), pipeline.copy)
        return partial(_host_bindings, session, batcher)
    fixed = replays_graph(session)
    target = _target(session, taken, device, pipeline.target.given_stream, fixed)
    batcher = Batcher(pipeline.storage, taken, order, target, copy=fixed or pipeline.copy)
    if fixed:
        require_fixed_shapes(taken, "the session's CUDA graph", "turn the graph off")
        full_slot(pipeline)
    return partial(fixed_bindings if fixed else fresh_bindings, session, batcher)


def _target(
    session: Any, specs: Mapping[Name, Spec], device: Device, stream: StreamRef | None, fixed: bool
) -> OrtTarget:
    """One that does not wait, if the session reads every input on the stream that makes it."""
    theirs = session_stream(session)
    if stream is None and theirs is not None:
        stream = StreamRef(theirs, session)
    if stream is not None and stream.handle == theirs:
        target = OrtTarget(device, stream)
        target.waits = _copies_when_binding(session, specs)
        return target
    # A refill must follow the session's last run, on whatever stream that was.
    return OrtTarget(device, None if fixed else stream)


def session_stream(session: Any) -> int | None:
    """The `user_compute_stream`, if all of the session's device providers have the same one."""
    options = session.get_provider_options()
    return shared_stream(  # each reports it in decimal, and 0 for none
        int(options.get(provider, {}).get("user_compute_stream") or 0) or None
        for provider in session.get_providers()
        if provider != "CPUExecutionProvider"
    )


def _copies_when_binding(session: Any, specs: Mapping[Name, Spec]) -> bool:
    """ONNX Runtime copies an input that a CPU operator reads as it is bound, on no stream."""
    if not hasattr(session, "get_input_memory_infos"):  # an old version, which does not tell
        return True
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    on_device = {node.name for node, place in places if place.name not in HOST_MEMORY}
    return any(not spec.host and name not in on_device for name, spec in specs.items())


def session_inputs(session: Any, specs: Mapping[Name, Spec], device: Device) -> dict[Name, Spec]:
    """The fields that the session takes. Others, such as labels, are not made."""
    if not hasattr(session, "io_binding"):
        raise TypeError(f"bind takes an onnxruntime.InferenceSession, not {session!r:.80}")
    if device != CPU:
        _check_provider(session, device)
    elif replays_graph(session):
        raise ValueError(
            "the session replays a CUDA graph, which would never see a later batch from the host; "
            "build the feed with device='cuda'"
        )
    taken = {}
    optional = [node for node in session.get_overridable_initializers() if node.name in specs]
    for node in (*session.get_inputs(), *optional):
        if "seq(" in node.type:
            raise TypeError(
                f"the model's input {node.name!r} is a sequence, which ONNX Runtime cannot bind; "
                "loop over the feed and call session.run()"
            )
        if node.name not in specs:
            raise ValueError(
                f"the model has an input {node.name!r}, but "
                f"{unknown_name('field', node.name, specs)}"
            )
        taken[node.name] = spec = specs[node.name]
        wanted = dtype_name(node)
        if STRING.name in (wanted, spec.dtype.name):
            raise TypeError(
                f"the model's input {node.name!r} is {wanted} and the field is {spec.dtype.name}, "
                "but ONNX Runtime binds no strings; loop over the feed and call session.run()"
            )
        if wanted != spec.dtype.name:
            raise TypeError(
                f"the model's input {node.name!r} is {wanted}, but the field is {spec.dtype.name}; "
                f"convert it with dtypes={{{node.name!r}: {wanted!r}}}"
            )
    return taken


def dtype_name(node: Any) -> str:
    """Our name for the elements of a tensor, optional or not. Other types stay as they are."""
    found = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)+", node.type)
    name: str = found[1] if found else node.type
    return _ONNX_NAMES.get(name, name.replace("float8", "float8_"))


def _check_provider(session: Any, device: Device) -> None:
    providers = session.get_providers()
    if providers == ["CPUExecutionProvider"]:
        raise RuntimeError(
            f"the feed is on {device}, but the session runs on the CPU alone; install "
            "onnxruntime-gpu and ask for CUDAExecutionProvider (`samefeed doctor` shows what is "
            "missing), or use device='cpu'"
        )
    index = session.get_provider_options().get(providers[0], {}).get("device_id", device.index)
    if int(index) != device.index:
        raise ValueError(
            f"the feed is on {device}, but the session is on cuda:{index}; give both one device"
        )


def replays_graph(session: Any) -> bool:
    options = session.get_provider_options()
    return any(
        str(options.get(provider, {}).get(option)).lower() in ("1", "true")
        for provider, option in GRAPH_OPTIONS.items()
    )


def is_numeric(node: Any) -> bool:
    """Whether an input or output can lie on a device: strings, sequences and maps cannot."""
    kind: str = node.type
    return kind.startswith("tensor(") and kind != "tensor(string)"


def bound(session: Any, batch: Batch, device: Device) -> Any:
    binding = session.io_binding()
    for name, value in batch.items():
        binding.bind_ortvalue_input(name, value)
    for node in session.get_outputs():
        place = device if is_numeric(node) else CPU
        binding.bind_output(node.name, place.kind, place.index)
    return binding


def _host_bindings(session: Any, batcher: Batcher, slots: Iterable[Slot]) -> Iterator[Any]:
    """`fresh_bindings` through the C classes, whose wrappers take as long as a small model runs."""
    outputs, device = [node.name for node in session.get_outputs()], require(C_MODULE).OrtDevice
    host = device(device.cpu(), device.default_memory(), 0)

    def bind(batch: Batch) -> Any:
        binding = session.io_binding()
        native = binding._iobinding
        for name, value in batch.items():
            native.bind_ortvalue_input(name, value)
        for name in outputs:
            native.bind_output(name, host)
        return binding

    return map(bind, batcher.make_all(slots))


def fresh_bindings(session: Any, batcher: Batcher, slots: Iterable[Slot]) -> Iterator[Any]:
    """One each step: a binding used again would overwrite outputs that the caller still holds."""
    return (bound(session, batch, batcher.device) for batch in batcher.make_all(slots))


class _FixedBinding:
    """The tensors whose addresses a session's CUDA graph has built in."""

    def __init__(self, session: Any, batcher: Batcher, slot: Slot) -> None:
        self.native_session = _native(session)
        self._layout = _layout(batcher, slot)
        self._batch = batcher.make(slot)
        self._hosted = [name for name, spec in batcher.specs.items() if spec.host]
        self._captured = self._host_bytes()
        self.binding = bound(session, self._batch, batcher.device)

    def _host_bytes(self) -> dict[Name, bytes]:
        views = {name: view_of(self._batch[name], repr(name)) for name in self._hosted}
        return {name: ctypes.string_at(view.pointer, view.nbytes) for name, view in views.items()}

    def refill(self, batcher: Batcher, slot: Slot) -> None:
        if (layout := _layout(batcher, slot)) != self._layout:
            raise ValueError(
                f"the session's CUDA graph has the inputs {self._layout}, but this feed gives "
                f"{layout}; use a new session"
            )
        batcher.make_into(slot, self._batch)
        if changed := [n for n, data in self._host_bytes().items() if data != self._captured[n]]:
            raise ValueError(
                f"field {changed[0]!r} is on the host and changes, but a CUDA graph reads the host "
                "only once; give it Constant values, or turn the session's graph off"
            )


def _native(session: Any) -> object:
    """What a binding belongs to. `set_providers` replaces it, and the graph with it."""
    return getattr(session, "_sess", None)


def _layout(batcher: Batcher, slot: Slot) -> dict[Name, tuple[Shape, str]]:
    return {
        name: (shape, str(CPU if batcher.specs[name].host else batcher.device))
        for name, shape in batcher.shapes(slot).items()
    }


def fixed_bindings(session: Any, batcher: Batcher, slots: Iterable[Slot]) -> Iterator[Any]:
    """The same one each step, refilled: the session's graph has its addresses built in.

    The session keeps it, since its graph outlasts this loop and this feed.
    """
    for slot in slots:
        kept = vars(session).get("_samefeed_binding")
        if kept is None or kept.native_session is not _native(session):
            kept = session._samefeed_binding = _FixedBinding(session, batcher, slot)
        else:
            kept.refill(batcher, slot)
        yield kept.binding
