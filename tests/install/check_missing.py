"""Checks that each feature names its extra, in an install that has none. It writes files here."""

import contextlib
import io
from pathlib import Path

import numpy as np

import samefeed as sf
from samefeed._cli import main

STORED = Path(__file__).resolve().parents[1] / "pinned/v1"
SOURCE = sf.Arrays(np.zeros((4, 2), "float32"))


def opened(name, text):
    Path(name).write_text(text)
    return sf.open(name)


def command(line):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main(line.split()) == 1
    raise ImportError(errors.getvalue())


USES = [
    ("onnx", lambda: command("bench")),
    ("onnx", lambda: sf.Feed(SOURCE, to="ort")),
    ("torch", lambda: sf.Feed(SOURCE, to="torch")),
    ("torch", lambda: sf.Feed(SOURCE).loader()),
    ("jax", lambda: sf.Feed(SOURCE, to="jax")),
    ("hdf5", lambda: sf.open(STORED / "table.h5")),
    ("arrow", lambda: sf.open(STORED / "shards")),
    ("arrow", lambda: sf.open(STORED / "table.arrow")),
    ("csv", lambda: opened("rows.csv", "a,b\n1,2\n")),
    ("csv", lambda: opened("rows.jsonl", '{"a": 1}\n')),
    ("images", lambda: sf.open_images(STORED / "photos", 2)),
    ("plot", lambda: sf.bench(len, sf.Feed(SOURCE), plot="chart.svg")),
    ("tensorflow", lambda: sf.to_tf_dataset(sf.Feed(SOURCE))),
]

if __name__ == "__main__":
    for number, (extra, use) in enumerate(USES):
        try:
            use()
        except ImportError as error:
            assert f"samefeed[{extra}]" in " ".join(str(error).split()), (number, error)
        else:
            raise AssertionError(f"use {number} works without {extra}")
    print("named")
