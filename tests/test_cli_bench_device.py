"""`samefeed bench --device cuda`, with the CPU standing in for the GPU and for its provider."""

import json
from types import SimpleNamespace

import onnxruntime
import pytest

import samefeed as sf
from onnx_models import build, lookup, relu, save
from samefeed._cli import main
from samefeed._device import Device

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))


@pytest.fixture
def gpu(monkeypatch):
    """Record what is asked of the device. Providers listed in `broken` fail to start."""
    fake = SimpleNamespace(events=[], broken=[], available=[TENSORRT, CUDA, CPU], providers=None)
    bind_output = onnxruntime.IOBinding.bind_output

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            fake.events.append("load")
            fake.providers = providers
            super().__init__(model, options, [CPU], **rest)

        def get_providers(self):
            return [name for name, _ in fake.providers if name not in fake.broken] + [CPU]

        def run_with_iobinding(self, binding):
            fake.events.append("run")
            super().run_with_iobinding(binding)

    def feed(*arguments, device, **options):
        fake.events.append(f"feed on {device}")
        return sf.Feed(*arguments, **options)

    def preload():
        fake.events.append("preload")
        print("advice on stdout")

    def bind_on_host(binding, name, device_type="cpu", device_id=0):
        if device_type != "cpu":
            fake.events.append(f"{name} on {device_type}:{device_id}")
        bind_output(binding, name)

    def clock():
        fake.events.append("clock")
        return len(fake.events)

    monkeypatch.setattr(Device, "check", lambda device: None)
    monkeypatch.setattr(Device, "synchronize", lambda device: fake.events.append(f"wait {device}"))
    monkeypatch.setattr("samefeed._cli.measuring.Feed", feed)
    monkeypatch.setattr("samefeed._cli.timing.perf_counter", clock)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: fake.available)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload, raising=False)
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", bind_on_host)
    return fake


@pytest.fixture
def bench(gpu, capsys, tmp_path):
    def run(*flags, model=None):
        path = save(model or relu(), tmp_path)
        status = main(["bench", path, "--device=cuda:1", "--steps=1", "--warmup=0", *flags])
        return (status, *capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "providers"), [([], [CUDA]), (["--provider", "tensorrt"], [TENSORRT, CUDA])]
)
def test_the_provider_runs_on_the_feeds_device(gpu, bench, flags, providers):
    status, out, _ = bench("--json", *flags)
    result = json.loads(out)
    assert (status, result["provider"], result["device"]) == (0, providers[0], "cuda:1")
    assert gpu.providers == [(name, {"device_id": 1}) for name in providers]
    assert gpu.events[:3] == ["feed on cuda:1", "preload", "load"]


def test_the_clock_is_read_only_after_a_wait(gpu, bench):
    bench()
    reading = ["wait cuda:1", "clock"]
    assert gpu.events[3:] == [*reading, *reading, "run", *reading]


@pytest.mark.parametrize(
    ("provider", "broken", "fallback"), [("cuda", CUDA, CPU), ("tensorrt", TENSORRT, CUDA)]
)
def test_a_fallback_is_an_error(gpu, bench, provider, broken, fallback):
    gpu.broken = [broken]
    status, out, err = bench("--provider", provider)
    assert (status, out) == (1, "")
    assert f"{broken} did not start, and ONNX Runtime fell back to {fallback}" in err
    assert "run" not in gpu.events


def test_a_cpu_build_of_onnx_runtime_names_the_package_to_install(gpu, bench):
    gpu.available = [CPU]
    status, _, err = bench()
    assert status == 1
    assert "pip install onnxruntime-gpu" in err


def test_compare_host_feeds_from_the_cpu_and_leaves_outputs_on_the_device(gpu, bench):
    _, out, _ = bench("--compare-host", "--json")
    work = [event for event in gpu.events if event not in ("wait cuda:1", "clock")]
    assert work[3:] == ["run", "feed on cpu", "y on cuda:1", "run"]

    result = json.loads(out)
    gain = result["samples_per_second"] / result["host"]["samples_per_second"]
    assert gain > 1  # The clock counts events, and the host's step has one more.
    assert f"{gain:.2f}x" in bench("--compare-host")[1]


@pytest.mark.filterwarnings("ignore:.*the model accepts")
def test_the_replay_command_keeps_the_device(bench):
    _, _, err = bench("--provider", "tensorrt", "--values", "ids=constant:5", model=lookup(5))
    assert "--device cuda:1 --provider tensorrt" in err.splitlines()[-1]


def test_a_sweep_compares_each_point_and_loads_once(gpu, bench, tmp_path):
    flags = ["--compare-host", "--batch-size=1,2"]
    points = json.loads(bench(*flags, "--json")[1])["points"]
    assert (gpu.events.count("load"), gpu.events.count("run")) == (1, 4)
    gains = [each["samples_per_second"] / each["host"]["samples_per_second"] for each in points]
    rows = bench(*flags, f"--plot={tmp_path / 'a.svg'}")[1].splitlines()[-2:]
    assert [row.split()[-1] for row in rows] == [f"{gain:.2f}x" for gain in gains]
    assert "dashed from the host" in (tmp_path / "a.svg").read_text()


def test_compare_host_leaves_strings_on_the_host(gpu, bench):
    outputs = "float[N] y, string[N] text"
    bench("--compare-host", model=build("float[N] x", "y = Neg(x) text = Cast<to = 8>(x)", outputs))
    assert ("y on cuda:1" in gpu.events, "text on cuda:1" in gpu.events) == (True, False)
