"""A small feed of every kind of source, order and op, for the tests that all of them must pass.

A file's `memory` is less than it decodes to, so that its cache keeps evicting.
"""

import json
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import samefeed as sf
from samefeed._feed.pipeline import pipeline_of
from support.photos import noise, photos
from support.saved_files import DATA, WRITERS, chunked, field_folder
from support.tables import ipc

SHORT = {name: array[:60] for name, array in DATA.items()}
IDS = [list(range(100 * row, 100 * row + row * 7 % 23)) for row in range(60)]
TEXT = pa.table({"ids": IDS, "y": SHORT["y"], "word": [f"é{row}" for row in range(60)]})
FIELDS = {"x": sf.Field((40_000,)), "word": sf.Field((), "string")}  # x is made without the GIL
MEMORY = 8400
# For `filterwarnings`: what some of them rightly warn of.
EXPECTED_WARNINGS = "ignore:.*(will decode each chunk|is one sample|use of fork)"


def table_of(data):
    def column(array):
        values = pa.array(array.ravel())
        for size in array.shape[:0:-1]:
            values = pa.FixedSizeListArray.from_arrays(values, size)
        return values

    return pa.table({name: column(array) for name, array in data.items()})


def parquet(path, data=DATA):
    pq.write_table(data if isinstance(data, pa.Table) else table_of(data), path, row_group_size=8)
    return path


def arrow(path, data=DATA, **options):
    ipc(path, data if isinstance(data, pa.Table) else table_of(data), rows=8, **options)
    return path


def shards(write, suffix, path, data=DATA):
    """Ten, which is more than stay open."""
    path.mkdir()
    for number in range(10):
        part = {name: np.array_split(array, 10)[number] for name, array in data.items()}
        write(path / f"part-{number}.{suffix}", part)
    return path


# As `WRITERS`, but `open` gives them back only with the `arrow` extra, or as many files.
ALL_WRITERS = WRITERS | {
    "Parquet": parquet,
    "Arrow": arrow,
    "compressed Arrow": partial(arrow, compression="zstd"),
    "Parquet shards": partial(shards, parquet, "parquet"),
    "Arrow shards": partial(shards, arrow, "arrow"),
    "HDF5 shards": partial(shards, partial(chunked, rows=4), "h5"),
}


def _csv(path):
    path.write_text("x,y,word\n" + "".join(f"{n / 8},{n},w{n}\n" for n in range(60)))


def _json_lines(path):
    path.write_text("".join(json.dumps(row) + "\n" for row in TEXT.to_pylist()))


def _samples(path):
    field_folder(path, {str(number): row for number, row in enumerate(SHORT["x"])})


def _opener(write, memory=MEMORY, open=sf.open):
    def written(path):
        write(path)
        return partial(open, path, memory=memory)

    return written


# Each writes to a path, and gives the call that opens it.
FILES = {
    **{form: _opener(partial(write, data=SHORT)) for form, write in ALL_WRITERS.items()},
    "samples": _opener(_samples, 5000),
    "Parquet that fits": _opener(partial(parquet, data=SHORT), None),
    "CSV": _opener(_csv),
    "JSON Lines": _opener(_json_lines),
    "ragged Parquet": _opener(partial(parquet, data=TEXT), 4000),
    "ragged Arrow": _opener(partial(arrow, data=TEXT)),
    "pictures": _opener(partial(photos, count=60), 5000, partial(sf.open_images, size=8)),
}


def feed_of(source, order="shuffle", **options):
    """Of four steps, with the ops that its fields need."""
    ops = {"ids": sf.Pad(mask="mask"), "image": sf.Image(6, crop="random", padding=1, flip=0.5)}
    options.setdefault("ops", {name: ops[name] for name in source.schema if name in ops})
    return sf.Feed(source, 16, order=order, **options)


def _ragged():
    return sf.Arrays({"ids": sf.Ragged([np.array(row, "int32") for row in IDS]), "y": SHORT["y"]})


def _ragged_samples(path):
    path.mkdir()
    field_folder(path / "ids", {str(n): np.int32(ids) for n, ids in enumerate(IDS)})
    return feed_of(sf.open(path / "ids"), sf.Buckets("ids", 2))


def _varying(_):
    length = sf.Dim("length", sf.Choice([3, 50, 4000]))
    fields = {"x": sf.Field((length,), "int32", sf.Zipf(0, 10**6))}
    return feed_of(sf.Random(fields | {"y": sf.Field((2,), "f4", sf.Normal([0, 5], 1))}, 60))


def _jitter(batch, context):
    return batch["x"] + context.rng.random()


def _file(form, path):
    return FILES[form](path)()


def _parts(path):
    return [_file("Parquet", path)[:45], sf.Arrays(SHORT)[45:]]


_SCATTERED = np.arange(60) * 7 % 59
# Each takes a path that it may write to.
KINDS = {
    "Random": lambda _: feed_of(sf.Random(FIELDS, 60)),
    "Arrays": lambda _: feed_of(sf.Arrays(SHORT)),
    **{form: lambda path, form=form: feed_of(_file(form, path)) for form in FILES},
    "Dim": _varying,
    "seeded": lambda _: feed_of(sf.Arrays(SHORT), transform=sf.seeded(_jitter)),
    "Arrow table": lambda _: feed_of(sf.Arrays(TEXT)),
    "indices": lambda _: feed_of(sf.Arrays(SHORT)[_SCATTERED], sf.Weighted(_SCATTERED)),
    "chunks": lambda path: feed_of(_file("Parquet shards", path)[_SCATTERED], "chunks"),
    "windows": lambda _: feed_of(sf.Arrays(SHORT).windows(5)),
    "windows of a file": lambda path: feed_of(_file("chunked", path).windows(5)),
    "concat": lambda path: feed_of(sf.concat(_parts(path))),
    "mix": lambda path: feed_of(sf.mix(_parts(path), [3, 1])[:60], "sequential"),
    "Buckets": lambda _: feed_of(_ragged(), sf.Buckets("ids", 2)),
    "Pack": lambda _: feed_of(sf.concat([_ragged()[:9], _ragged()[9:]]), ops={"ids": sf.Pack("a")}),
    "ragged samples": _ragged_samples,
    "Image": lambda _: feed_of(sf.Arrays({"image": noise(60, 8, 8, 3), "y": SHORT["y"]})),
}


def like(feed, source):
    """A new feed with the options of this one."""
    return sf.Feed(source, **pipeline_of(feed).options())


def plain(batch):
    if isinstance(batch, dict | list | tuple):
        return [plain(each) for each in (batch.values() if isinstance(batch, dict) else batch)]
    array = np.asarray(batch)
    return array.tolist() if array.dtype == object else array.tobytes()


def every_step(feed):
    return [plain(feed[step]) for step in range(len(feed))]
