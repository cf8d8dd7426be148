"""Polygraphy's saved inputs: one JSON list, or a folder with a file for each step."""

import io
import json
import os
from base64 import b64encode
from pathlib import Path
from typing import BinaryIO

import numpy as np

from samefeed._export import torch_file
from samefeed._export.batches import Batch, Batches

ENTRIES = r"\d{10,}\.json"
_TAG = "polygraphy_class"


def is_folder(path: str) -> bool:
    """As `--save-inputs` decides."""
    return os.path.isdir(path) or not os.path.splitext(path)[1]


def write(batches: Batches, path: Path) -> None:
    if path.is_dir():
        for step, batch in enumerate(batches):
            with (path / f"{step:010}.json").open("wb") as file:
                _write_feed(batch, file)
        return
    with path.open("wb") as file:
        for step, batch in enumerate(batches):
            file.write(b"," if step else b"[\n")
            _write_feed(batch, file)
        file.write(b"]\n")


def _write_feed(batch: Batch, file: BinaryIO) -> None:
    if _TAG in batch:
        raise ValueError(f"Polygraphy would read the name {_TAG!r} as a type tag; rename the field")
    file.write(b"{")
    for index, (name, array) in enumerate(batch.items()):
        saved = io.BytesIO()
        if array.dtype.name in torch_file.DTYPES:
            key, kind = "tensor", "Tensor"
            torch_file.save(saved, array)
        else:
            key, kind = "array", "ndarray"
            np.save(saved, array, allow_pickle=False)
        file.write(f'{"," if index else ""}\n    {json.dumps(name)}: {{"{key}": "'.encode())
        file.write(b64encode(saved.getbuffer()))
        file.write(f'", "{_TAG}": "{kind}"}}'.encode())
    file.write(b"\n}\n")
