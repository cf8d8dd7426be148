"""The examples that need TensorFlow."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"

SAMEFEED_FIRST = """
import runpy, sys, samefeed
loader = samefeed.BaseDataLoader(samefeed.DummyDataset((4, 2)))
assert len(list(loader)) == 4 and "tensorflow" not in sys.modules
runpy.run_path(sys.argv[1], run_name="__main__")
from neural_compressor.tensorflow.utils import BaseDataLoader
assert isinstance(loader, BaseDataLoader)
"""


def test_the_quantize_example_with_samefeed_imported_first(tmp_path):
    command = [sys.executable, "-c", SAMEFEED_FIRST, EXAMPLES / "neural_compressor_quantize.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^quantized operators: .*QuantizedConv2D", done.stdout, re.MULTILINE)


def test_the_keras_example(capsys):
    runpy.run_path(str(EXAMPLES / "keras_fit.py"), run_name="__main__")
    runs = re.findall(r"(.+): (\d+) steps, loss (\S+) to (\S+)", capsys.readouterr().out)
    assert [run[:2] for run in runs] == [("torch DataLoader", "48"), ("Feed", "48")]
    assert all(float(last) < float(first) / 100 for *_, first, last in runs)
