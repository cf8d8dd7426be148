"""Checks the installed samefeed against the pinned bytes. It needs no other package.

Usage: check_batches.py --cuda | --no-cuda, as the build should be.
"""

import json
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np

import samefeed as sf

PINNED = json.loads((Path(__file__).parents[1] / "pinned/stream_v1.json").read_text())


def digest(values, dtype):
    """The pinned starts, in order: the first as a feed's batch, the rest as fills."""
    rows, *shape = PINNED["shape"]
    name, seed = PINNED["name"], PINNED["seed"]
    batch = sf.Feed(sf.Random({name: sf.Field(shape, dtype, values)}), rows, seed=seed)[0][name]
    total, out = sha256(batch.tobytes()), np.empty_like(batch)
    for start in PINNED["starts"][1:]:
        sf.fill(out, values, seed=seed, name=name, start=start)
        total.update(out.tobytes())
    return total.hexdigest()


def main(flag):
    assert Path(sf.__file__).is_relative_to(sys.prefix), sf.__file__
    assert sf.build_info()["cuda"] == {"--cuda": True, "--no-cuda": False}[flag], sf.build_info()
    for pin in PINNED["fills"]:
        values = getattr(sf, pin["values"])(*pin["arguments"])
        assert {dtype: digest(values, dtype) for dtype in pin["sha256"]} == pin["sha256"], values
    print(len(PINNED["fills"]), "distributions have the pinned bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
