"""What users may have stored. Run it to add new cases to pinned/v1; it never rewrites an old one.

Paths are relative to that folder, which is the working directory for all that is here.
"""

import json
import os
import pickle
import struct
import tempfile
from hashlib import sha256
from itertools import islice
from pathlib import Path

import ml_dtypes
import numpy as np

import samefeed as sf
from samefeed._fields import DimValues
from samefeed.compat import neural_compressor

FOLDER = Path(__file__).resolve().parent / "pinned" / "v1"
FIELDS = {
    "uniform": sf.Field((2,), "float16", sf.Uniform(-1, 2)),
    "normal": sf.Field((3,), "bfloat16", sf.Normal(1, 2)),
    "integers": sf.Field((), "int32", sf.Integers(-5, 999)),
    "coins": sf.Field((2,), "bool", sf.Bernoulli(0.3), batched=False, host=True),
    "mask": sf.Field((4,), "int8", sf.Prefix(1, 4)),
    "fixed": sf.Field((2,), "int64", sf.Constant([3, 4])),
    "words": sf.Field((2,), "string"),
    "texts": sf.Field((2,), "string", sf.Constant(["größe", "b"])),
}
X, Y = np.arange(69, dtype=np.float32).reshape(23, 3), np.arange(23)
EXPORTS = {
    "polygraphy": "inputs.json",
    "npz": "batches.npz",
    "onnx-test": "onnx-test",
    "trtexec": "trtexec",
}


def exported_feed():
    return sf.Feed(sf.Random({name: FIELDS[name] for name in ("uniform", "integers")}), 2, steps=3)


def mixed_arrays():
    arrays = (X[:, ::2].astype(">f4"), X.astype(ml_dtypes.bfloat16), Y.astype("U2"))
    return sf.Arrays(arrays).split(0.8, seed=3)[0][1:]


def varying_fields():
    past, new = sf.Dim("past", sf.Integers(0, 5)), sf.Dim("new", sf.Integers(1, 3))
    return {
        "mask": sf.Field(((2 * past + new - 1) // 2,), "int8", sf.Prefix(1, 6)),
        "positions": sf.Field((new,), "int64", DimValues("range", (past, 1, 1))),
        "lengths": sf.Field((), "int32", DimValues("constant", (new,))),
        "indices": sf.Field((2,), "int64", DimValues("integers", (0, past))),
    }


def mixture():
    rows = sf.Arrays(Y)
    return sf.mix([sf.concat([rows[5:], rows[[1, 1]]]).windows(3, 2), rows.windows(3)], [0.7, 0.2])


def ragged():
    return sf.Arrays({"x": sf.Ragged([Y[: n % 7] for n in Y]), "y": Y})


def table_fields():
    length = sf.Dim("length", sf.Choice([1, 4], [2, 1]))
    return {
        "choice": sf.Field((length,), "float16", sf.Choice([0.5, 3, -7], [1, 0, 2])),
        "zipf": sf.Field((3,), "int64", sf.Zipf(5, 10**9, 1.2)),
        "uniform": sf.Field((2,), "float32", sf.Uniform([0, 10], [1, 20])),
        "normal": sf.Field((2,), "float32", sf.Normal([0, 10], 2)),
        "integers": sf.Field((2,), "int16", sf.Integers(0, [3, 999])),
    }


def arrow_table():
    import pyarrow as pa

    columns = {"x": pa.FixedSizeListArray.from_arrays(X.ravel(), 3), "y": Y}
    columns["ids"] = [Y[: 1 + n % 7].tolist() for n in Y]
    columns["kind"] = pa.array(["cab"[n % 3] for n in Y]).dictionary_encode()
    return pa.table(columns | {"word": [f"größe {n}" for n in Y]})


def with_context(batch, context):
    """feed-seeded.pickle names it."""
    return [batch, context.epoch, context.step, context.rows.tolist(), context.seed]


def loader():
    return sf.Feed(sf.Arrays(Y), 4, order="shuffle", seed=7, shard=(1, 2)).loader()


SEEDED = sf.seeded(with_context)
FEEDS = {
    "dims": lambda: sf.Feed(sf.Random(varying_fields()), 2, seed=9, steps=6),
    "endless": lambda: sf.Feed(sf.Random(FIELDS), 3, seed=2**63 + 1, steps=4),
    "shuffle": lambda: sf.Feed(
        sf.Random(FIELDS, 29), 3, order="shuffle", shard=(1, 2), dtypes={"integers": "float32"}
    ),
    "split": lambda: sf.Feed(mixed_arrays(), 4, order="shuffle", last="wrap", seed=5),
    "windows": lambda: sf.Feed(
        sf.Arrays({"x": X, "y": Y}), 5, order="windows", structure=("y", "x")
    ),
    "blocks": lambda: sf.Feed(sf.Arrays(Y), 4, order=sf.Blocks(3, 2), last="drop"),
    "plain-blocks": lambda: sf.Feed(sf.Random({"y": FIELDS["integers"]}, 10**6), 4, order="blocks"),
    "memory-map": lambda: sf.Feed(sf.Arrays(np.load("x.npy", mmap_mode="r")[2:]), 4),
    "npy": lambda: sf.Feed(sf.open("x.npy", memory=200), 4, order="blocks"),
    "hdf5": lambda: sf.Feed(sf.open("table.h5", {"a": "x"}, memory=200)[3:], 4, order="blocks"),
    "exported-npz": lambda: sf.Feed(sf.open("batches.npz"), order="shuffle"),
    "weighted": lambda: sf.Feed(sf.Arrays(Y)[Y % 4 > 0], 4, order=sf.Weighted(Y[:17] % 3), seed=1),
    "mix": lambda: sf.Feed(mixture(), 4, steps=5, seed=3),
    "chunks": lambda: sf.Feed(
        sf.open("table.h5", memory=200)[[9, 2, 2, 20, 7, 8, 0]],
        2,
        order="chunks",
        shard=(1, 2),
        last="wrap",
    ),
    "padded": lambda: sf.Feed(
        ragged(), 4, order=sf.Buckets("x", 2), ops={"x": sf.Pad(9, multiple=2, mask="mask")}
    ),
    "packed": lambda: sf.Feed(ragged(), 4, order="shuffle", ops={"x": sf.Pack("offsets")}),
    # Lossless and not scaled, so the same under any Pillow.
    "photos": lambda: sf.Feed(sf.open_images("photos", (2, 3), resize=4)[1:], 2, order="shuffle"),
    "pictures": lambda: sf.Feed(
        sf.Arrays({"x": np.arange(Y.size * 60).astype(np.uint8).reshape(-1, 4, 5, 3), "y": Y}),
        4,
        order="shuffle",
        ops={"x": sf.Image((3, 4), crop="random", padding=1, flip=0.5, mean=(0.1, 0.2, 0.3))},
    ),
    "exported-json": lambda: sf.Feed(sf.open("inputs.json")),
    "tables": lambda: sf.Feed(sf.Random(table_fields(), 11), 3, order="shuffle", seed=8),
    "seeded": lambda: sf.Feed(sf.Arrays(Y), 4, order="shuffle", shard=(1, 2), transform=SEEDED),
    "split-workers": lambda: sf.Feed(sf.Arrays(Y), 4, split_workers=False),
    "parquet-shards": lambda: sf.Feed(
        sf.open("shards", {"a": "x", "y": "y"}, memory=300), 4, order="chunks"
    ),
    "parquet-blocks": lambda: sf.Feed(
        sf.open("shards/part-1.parquet", ["x"], memory=150), 4, order="blocks"
    ),
    "parquet-ragged": lambda: sf.Feed(
        sf.open("shards/*.parquet"),
        4,
        order=sf.Buckets("ids", 3),
        ops={"ids": sf.Pad(-1, length=5, side="left", lengths="n")},
    ),
    "arrow-file": lambda: sf.Feed(
        sf.open("table.arrow")[Y % 3 > 0], 4, order="blocks", ops={"ids": sf.Pack("at", "places")}
    ),
    "arrow-table": lambda: sf.Feed(
        sf.Arrays(arrow_table()).split(0.8, 2)[0], 4, order="chunks", ops={"ids": sf.Pad()}
    ),
    "csv": lambda: sf.Feed(sf.open("table.csv"), 4, order="shuffle"),
    "json-lines": lambda: sf.Feed(
        sf.open("table.jsonl"), 4, order="shuffle", ops={"ids": sf.Pad()}
    ),
    "pictures-centred": lambda: sf.Feed(
        sf.open_images("photos", 4),
        2,
        ops={"image": sf.Image(2, scale=1, std=(1, 2, 4), layout="HWC")},
        dtypes={"image": "float16"},
    ),
}


def midway(feed):
    feed.set_epoch(2)
    next(iter(feed))
    return feed


def two_steps_in(loader):
    """After only one, a loader takes the pass for a peek."""
    loader.set_epoch(2)
    list(islice(loader, 2))
    return loader


def resumed(feed):
    feed.load_state_dict(midway(feed).state_dict())
    return feed


def after_a_pass(loader):
    continued(loader)
    return loader


def dummy():
    return sf.DummyDataset([(7, 2), (7, 3)], dtype=["float32", "int8"], seed=4)


PICKLES = {
    **{f"feed-{name}": lambda make=make: resumed(make()) for name, make in FEEDS.items()},
    "feed-in-a-loop": lambda: midway(FEEDS["shuffle"]()),
    "DataLoader": lambda: after_a_pass(sf.DataLoader(3, 2, {"x": ("float32", (2,))}, (1, 5))),
    "StreamingDataLoader": lambda: sf.StreamingDataLoader(["inputs.json"]),
    "OrtDataLoader": lambda: after_a_pass(sf.OrtDataLoader(X, Y, batch_size=5, seed=2)),
    "DummyDataset": dummy,
    "torch-loader": lambda: two_steps_in(loader()),
    "DummyDatasetV2": lambda: after_a_pass(sf.DummyDatasetV2((2,), (1,), seed=4)),
    "BaseDataLoader": lambda: after_a_pass(sf.BaseDataLoader(dummy(), 2, shuffle=True, seed=6)),
    "CalibrationReader-feed": lambda: after_a_pass(
        sf.CalibrationReader(midway(FEEDS["endless"]()))
    ),
    "CalibrationReader-spool": lambda: after_a_pass(sf.CalibrationReader(iter(FEEDS["endless"]()))),
    "BatchSampler": lambda: neural_compressor.BatchSampler(
        neural_compressor.SequentialSampler(dummy(), False), 2
    ),
}
PICKLES["others"] = lambda: [
    neural_compressor.IterableSampler([1]),
    neural_compressor.IndexFetcher([1], neural_compressor.default_collate, False, False),
]


def _plain(value):
    if isinstance(value, dict):
        return [[name, _plain(each)] for name, each in value.items()]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_plain, value)]
    if hasattr(value, "numpy"):  # a torch tensor
        return _plain(value.numpy())
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype.hasobject else value.tobytes().hex()
        return [value.dtype.name, value.shape, content]
    return value


def continued(stored):
    """A digest of where it stands, and of what its next two passes give."""
    seen = [stored.state_dict()] if isinstance(stored, sf.Feed) else []
    if isinstance(stored, list):
        sampler, fetch = stored
        seen += [len(sampler), fetch([0, 0])]
    else:
        if isinstance(stored, sf.CalibrationReader):
            seen.append(stored.get_next())
        for _ in range(2):
            loop = stored.iter_numpy() if isinstance(stored, sf.OrtDataLoader) else stored
            seen.append(list(islice(loop, 9)))
    if isinstance(stored, sf.Feed):
        seen[0] = [seen[0][key] for key in ("epoch", "row", "step")]
    return sha256(json.dumps(_plain(seen)).encode()).hexdigest()[:16]


def movable_pickle(value):
    """With relative paths. Protocol 3 has no frames, whose lengths would have to change too."""

    def spelled(path):
        return struct.pack("<I", len(os.fsencode(path))) + os.fsencode(path)

    data = pickle.dumps(value, 3)
    for path in FOLDER.rglob("*"):
        data = data.replace(spelled(path), spelled(path.relative_to(FOLDER)))
    return data


def _write_files():
    import h5py

    np.save("x.npy", X)
    with h5py.File("table.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(2, 3), compression="gzip")
    for form, name in EXPORTS.items():
        sf.export(exported_feed(), name, form)
    Path("index.json").write_text('{"pickles": {}, "states": {}}')


def _write_tables():
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = arrow_table()
    Path("shards").mkdir()
    for number, part in enumerate([table[:9], table[9:]]):
        pq.write_table(part, f"shards/part-{number}.parquet", row_group_size=4)
    with pa.ipc.new_file("table.arrow", table.schema) as file:
        file.write_table(table, 9)
    rows = table.select(["y", "ids", "word"]).to_pylist()
    Path("table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("table.csv").write_text("y;half;odd\n" + "".join(f"{n};{n / 2};{n % 2 > 0}\n" for n in Y))


def model():
    from support.onnx_models import build

    weights = np.cos(np.arange(12, dtype=np.float32)).reshape(3, 4)
    return build("float[batch, 3] x", "y = MatMul(x, w)", "float[batch, 4] y", w=weights)


def results(folder):
    """What `bench`, `compare` and `calibrate` give today. Their figures are this machine's."""
    given = model().SerializeToString()
    timed = sf.bench(given, batch_size=3, steps=8)
    loaded = sf.bench(given, batch_size=3, steps=8, concurrency=2, rate=1e4)
    return {
        "bench": timed,
        "bench-under-load": loaded,
        "compare": sf.compare(given, given, batch_size=3, steps=8),
        "calibration": sf.calibrate(given, {"x": X}, Path(folder, "int8.onnx"), target="cpu"),
    }


def _write_results():
    Path("results").mkdir()
    with tempfile.TemporaryDirectory() as folder:
        for name, result in results(folder).items():
            Path(f"results/{name}.pickle").write_bytes(pickle.dumps(result, 3))
            if name != "calibration":
                Path(f"results/{name}.json").write_text(json.dumps(result.to_dict()) + "\n")


def _add_new_cases():
    index = json.loads(Path("index.json").read_text())
    for name in PICKLES.keys() - index["pickles"].keys():
        original = PICKLES[name]()
        Path(f"{name}.pickle").write_bytes(movable_pickle(original))
        index["pickles"][name] = continued(original)
    for name in FEEDS.keys() - index["states"].keys():
        feed = resumed(FEEDS[name]())
        index["states"][name] = {"state": feed.state_dict(), "then": continued(feed)}
    if "loader" not in index:
        state = json.loads(json.dumps(two_steps_in(loader()).state_dict()))
        (resuming := loader()).load_state_dict(state)
        index["loader"] = {"state": state, "then": continued(resuming)}
    Path("index.json").write_text(json.dumps(index, indent=1, sort_keys=True) + "\n")


def main():
    FOLDER.mkdir(exist_ok=True)
    os.chdir(FOLDER)
    writers = {"index.json": _write_files, "shards": _write_tables, "results": _write_results}
    for name, write in writers.items():
        if not Path(name).exists():
            write()
    _add_new_cases()


if __name__ == "__main__":
    import stored_cases  # under the name by which the tests know `with_context`

    stored_cases.main()
