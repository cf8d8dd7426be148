"""The calls that only a GPU makes, checked against the installed torch and ONNX Runtime."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

import samefeed as sf
from samefeed._device import CPU, Device
from samefeed._dtypes import DTYPES
from samefeed._targets import view_of
from samefeed._targets.buffer import Buffer
from samefeed._targets.cupy import CupyTarget
from samefeed._targets.ort import OrtTarget
from samefeed._targets.torch import TorchTarget, _current_stream

ROOT = Path(__file__).parents[2]
USERS_OF_TORCH = [
    "python/samefeed/_targets/torch.py",
    "python/samefeed/_runtimes/torch.py",
    "python/samefeed/_bench/cuda_graph.py",
    "examples/cuda_graph.py",
    "examples/tensorrt_engine.py",
    "bench/test_gpu.py",
    "tests/device/test_bench_frameworks.py",
    "tests/device/test_frameworks.py",
]


@pytest.mark.parametrize("path", USERS_OF_TORCH)
def test_calls_into_torch_cuda_fit_its_signatures(path):
    calls = [
        node
        for node in ast.walk(ast.parse((ROOT / path).read_text()))
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and ast.unparse(node.func.value).endswith("torch.cuda")
    ]
    assert calls
    for call in calls:
        signature = inspect.signature(getattr(torch.cuda, call.func.attr))
        signature.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})


def test_torchs_stubs_declare_the_stream_handles():
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs
    assert "    cuda_stream: _int" in stubs.partition("class _CudaStreamBase")[2][:500]


def test_the_stream_comes_from_the_public_call_if_the_quick_one_goes():
    cuda = SimpleNamespace(current_stream=lambda index: SimpleNamespace(cuda_stream=100 + index))
    quick = SimpleNamespace(_cuda_getCurrentRawStream=lambda index: 200 + index)
    assert _current_stream(SimpleNamespace(cuda=cuda, _C=quick), 1) == 201
    assert _current_stream(SimpleNamespace(cuda=cuda, _C=None), 1) == 101


def test_a_cuda_tensors_output_view_has_its_device_and_current_stream(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cpu, is_cuda, get_device = False, True, lambda self: 1

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: 200 + i, raising=False)
    tensor = torch.zeros(2, 3).as_subclass(OnGpu)
    found = TorchTarget.shortcut(torch.Tensor).output_of(tensor)
    assert found == (tensor.data_ptr(), (2, 3), DTYPES["float32"], Device("cuda", 1), 201)


def test_a_torch_tensor_with_no_memory_is_refused():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *arguments: NotImplemented)

    with pytest.raises(TypeError, match="no memory of its own"):
        sf.fill(torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), sf.Uniform(0, 1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_onnx_runtime_keeps_a_cuda_capsules_address_and_device(dtype):
    buffer = Buffer(np.empty(0), 4096, (2, 3), DTYPES[dtype], Device("cuda", 1))  # never read
    view = view_of(OrtTarget(CPU).from_buffer(buffer), "the value")
    assert (view.pointer, view.shape, view.dtype.name) == (4096, (2, 3), dtype)
    assert view.device == Device("cuda", 1)


def test_the_calls_that_open_and_bind_a_gpu_session_fit_its_signatures():
    inspect.signature(onnxruntime.preload_dlls).bind()
    bound = inspect.signature(onnxruntime.IOBinding.bind_output).bind(None, "y", "cuda", 1)
    assert list(bound.arguments)[1:] == ["name", "device_type", "device_id"]


@pytest.mark.parametrize(
    ("cupy", "numpy", "held"),
    [("14.2.0", "2.1.2", True), ("14.2.0", "2.1.1", False), ("13.6.0", "2.4.0", False)],
)
def test_cupy_holds_bfloat16_only_with_a_recent_numpy(monkeypatch, cupy, numpy, held):
    monkeypatch.setattr(np, "__version__", numpy)
    monkeypatch.setattr(
        "samefeed._targets.cupy.require", lambda _: SimpleNamespace(__version__=cupy)
    )
    assert CupyTarget(Device("cuda")).supports(DTYPES["bfloat16"]) == held


@pytest.mark.parametrize("deterministic", [False, True])
def test_torch_does_not_write_a_batch_before_the_kernel_does(deterministic):
    target = TorchTarget(CPU)
    target._place = torch.device("cpu")  # the same calls allocate on a GPU
    layouts = [((2, 3, 5), DTYPES["bfloat16"]), ((), DTYPES["int64"]), ((0, 4), DTYPES["bool"])]
    torch.use_deterministic_algorithms(deterministic)
    try:
        with torch.profiler.profile(record_shapes=True) as profile:
            made = target.allocate(layouts)
    finally:
        torch.use_deterministic_algorithms(False)
    fills = [event.input_shapes[0] for event in profile.events() if event.name == "aten::fill_"]
    assert [shape for shape in fills if 0 not in shape] == []
    for (tensor, pointer), (shape, dtype) in zip(made, layouts, strict=True):
        assert (tensor.shape, str(tensor.dtype)) == (shape, f"torch.{dtype.name}")
        assert tensor.is_contiguous() and pointer == tensor.data_ptr()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
