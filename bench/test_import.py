"""What `import samefeed` adds to NumPy, in new processes."""

import os
import statistics
import subprocess
import sys

from figures import ROUNDS, Figure

SCRIPT = """
from time import perf_counter
started = perf_counter()
import numpy
between = perf_counter()
import samefeed
print(between - started, perf_counter() - between)
"""


def test_the_import(benchmark, record, tmp_path):
    # With byte code, as an installed package has, whatever the caller's settings.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def seconds():
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
        return [float(word) for word in printed.split()]

    benchmark.pedantic(seconds, rounds=1, warmup_rounds=1)
    theirs, ours = map(statistics.median, zip(*(seconds() for _ in range(ROUNDS)), strict=True))
    record(Figure("`import samefeed`", ours, {"NumPy": theirs}, budget=0.05))
