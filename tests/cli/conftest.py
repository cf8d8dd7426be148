import onnxruntime
import pytest


@pytest.fixture
def seen(monkeypatch):
    """The first output of every run."""
    outputs, run = [], onnxruntime.InferenceSession.run_with_iobinding

    def recording(session, binding, options):
        run(session, binding, options)
        outputs.extend(binding.copy_outputs_to_cpu()[:1])

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", recording)
    return outputs
