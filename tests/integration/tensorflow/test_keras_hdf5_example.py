"""Shuffled HDF5, through `to_tf_dataset`, into Keras."""

import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "keras_hdf5.py"


def test_it_runs_every_epoch_whole_and_learns(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    found = re.search(r"(\d+) steps in (\d+) epochs, accuracy (\S+)", capsys.readouterr().out)
    assert found.group(1, 2) == ("128", "4")
    assert float(found[3]) > 0.9  # chance is a quarter
