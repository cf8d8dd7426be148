"""Models for the stand-in that do as real ones do: they queue work on a stream, and return."""

from types import SimpleNamespace

import controls
import driver
import numpy as np
import onnxruntime
from onnxruntime import InferenceSession as HostSession

from samefeed import _core
from samefeed._device import CPU, Device, parse_device
from samefeed._dtypes import DTYPES
from samefeed._targets import view_of
from samefeed._targets.buffer import Buffer
from samefeed._targets.ort import OrtTarget

HOST, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))


class Recorder:
    """Keeps the last batches of floats that it saw. Its addresses are fixed, so a graph can too."""

    def __init__(self, floats, kept=64, device=0):
        self.floats, self.size, self.device = floats, 4 * floats, device
        self.seen, self.spare = (driver.Memory(np.zeros((kept, floats), "f"), device) for _ in "ab")
        self.latest = self.seen.pointer + self.seen.size - self.size

    def queue(self, stream, pointer, milliseconds, **fault):
        controls.work(stream.handle, milliseconds, device=self.device, **fault)
        older = self.seen.size - self.size
        stream.call("cuMemcpyAsync", self.spare.pointer, self.seen.pointer + self.size, older)
        stream.call("cuMemcpyAsync", self.seen.pointer, self.spare.pointer, older)
        stream.call("cuMemcpyAsync", self.latest, pointer, self.size)

    def last(self, count):
        return self.seen.read("float32").reshape(-1, self.floats)[-count:]


class Consumer(Recorder):
    """A callable on a stream of its own, which takes `x` through DLPack and returns a copy."""

    def __init__(self, floats, milliseconds=lambda call: 2.0, faults=None, names_stream=True):
        super().__init__(floats)
        self.stream, self.calls = driver.Stream(), 0
        self.milliseconds, self.faults, self.names_stream = milliseconds, faults or {}, names_stream

    def __call__(self, batch):
        capsule = batch["x"].__dlpack__(stream=self.stream.handle if self.names_stream else -1)
        pointer, fault = _core.read_capsule(capsule)[0], self.faults.get(self.calls, {})
        self.queue(self.stream, pointer, self.milliseconds(self.calls), **fault)
        self.calls += 1
        return {
            "y": driver.Foreign(self.seen, (self.floats,), "f", self.latest - self.seen.pointer)
        }


class Binding:
    def __init__(self):
        self.inputs, self.places, self.outputs = {}, {}, []
        self.bind_ortvalue_input = self.inputs.__setitem__
        # The C class within the real one, which a feed on the host calls.
        self._iobinding = SimpleNamespace(
            bind_ortvalue_input=self.bind_ortvalue_input, bind_output=self._bind_c_output
        )

    def _bind_c_output(self, name, device):
        place = parse_device(device)
        self.bind_output(name, place.kind, place.index)

    def bind_output(self, name, kind, index):
        self.places[name] = f"{kind}:{index}"

    def get_outputs(self):
        return self.outputs


def install_gpu_runtime(monkeypatch):
    """Stands for onnxruntime-gpu, with models whose first output copies `x` in 2 ms.

    Like the real one it uses a stream of its own unless it is given one, and waits for that stream
    after a run unless it is told not to. Providers that are listed in `broken` fail to start.
    """
    runtime = SimpleNamespace(
        available=[TENSORRT, CUDA, HOST], broken=[], sessions=[], memory="Cuda"
    )

    class Session(HostSession):
        def __init__(self, model, options=None, providers=(), **rest):
            super().__init__(model, options, [HOST], **rest)
            self.asked, self.recorder, self.bindings = dict(providers), None, []
            first = providers[0][1]
            handle = int(first.get("user_compute_stream", 0)) or None
            self.stream = driver.Stream(int(first.get("device_id", 0)), handle)
            runtime.sessions.append(self)

        def get_providers(self):
            return [name for name in self.asked if name not in runtime.broken] + [HOST]

        def get_provider_options(self):
            return self.asked

        def get_input_memory_infos(self):
            return [SimpleNamespace(name=runtime.memory)]

        io_binding = staticmethod(Binding)

        def run_with_iobinding(self, binding, options):
            x, index = view_of(binding.inputs["x"], "x"), self.stream.device
            if self.recorder is None or self.recorder.floats != x.size:
                self.recorder = Recorder(x.size, device=index)
            self.recorder.queue(self.stream, x.pointer, 2.0)
            y = Buffer(
                self, self.recorder.latest, x.shape, DTYPES["float32"], Device("cuda", index)
            )
            text = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, "int8"))
            binding.outputs = [OrtTarget(CPU).from_buffer(y), text][: len(self.get_outputs())]
            self.bindings.append((str(x.device), binding.places))
            self.graph_id = _entry(options, "gpu_graph_id")
            if _entry(options, "disable_synchronize_execution_providers") != "1":
                self.stream.wait()

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: runtime.available)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("advice"), raising=False)
    return runtime


def _entry(options, key):
    try:
        return options.get_run_config_entry(key)
    except RuntimeError:
        return None
