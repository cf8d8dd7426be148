"""Device tests run on a GPU, and with --standin on the host stand-in."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def second_device():
    import samefeed

    if len(samefeed.build_info()["devices"]) < 2:
        pytest.skip("needs a second GPU")
    return 1


@pytest.fixture
def in_new_process(request):
    """Runs a script on the same build, before CUDA has started there. Gives its output."""
    from samefeed import _core

    here = Path(__file__).parent
    preamble = f"import sys; sys.path[:0] = {[str(here), str(here.parent)]!r}\n"
    if request.config.getoption("--standin"):
        preamble += f"import native.builds; native.builds.load_standin({_core.__file__!r})\n"

    def run(script):
        command = [sys.executable, "-c", preamble + textwrap.dedent(script)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def framework(monkeypatch):
    import mock_cupy

    return mock_cupy.install(monkeypatch)
