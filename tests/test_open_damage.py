"""Damaged files get an error that names them, quickly and in little memory."""

import json
import os
import resource
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samefeed as sf
from saved_files import DATA, WRITERS, field_folder, hdf5

SMALL = {"x": DATA["x"][:9, 0], "y": DATA["y"][:9]}


def read(path, **options):
    with sf.open(path, **options) as source:
        return list(sf.Feed(source, 64, steps=4))


def with_header(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("form", [form for form in WRITERS if form != "folder"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_a_truncated_file(tmp_path, form, share):
    path = WRITERS[form](tmp_path / "cut")
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises((ValueError, OSError), match="/cut"):
        sf.open(path)


def test_what_is_no_table(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        sf.open(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"holds no \.npy or \.json files"):
        sf.open(tmp_path)
    (tmp_path / "table.h5").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match=r"table.h5 begins with b'a,b.*HDF5"):
        sf.open(tmp_path / "table.h5")
    with pytest.raises(ValueError, match="holds no arrays"):
        sf.open(hdf5(tmp_path / "bare", {}))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        sf.open(tmp_path / "pipe")


@pytest.mark.parametrize("form", ["contiguous", "npz", "compressed npz", "folder"])
def test_objects_are_refused_unless_left_out(tmp_path, form):
    path = WRITERS[form](tmp_path / "data", {**SMALL, "words": np.array(["a"] * 9, object)})
    with pytest.raises(ValueError, match=r"data.*words.*objects"):
        sf.open(path)
    assert read(path, fields=["y"])[0]["y"].tolist() == list(range(9))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}, "unknown dtype 'F4'"),
        ({"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}, "but the file has"),
        ({"dtype": "U8", "shape": [4], "data_offsets": [0, 8]}, "is given 8 bytes"),
        ({"dtype": "U8", "shape": [4], "data_offsets": [-4, 0]}, "damaged header"),
        ({"dtype": "U8", "shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}, "impossible shape"),
    ],
)
def test_a_bad_tensor(tmp_path, entry, message):
    with pytest.raises(ValueError, match=f"bad, tensor 'x'.*{message}"):
        sf.open(with_header(tmp_path / "bad", {"x": entry}, bytes(8)))


@pytest.mark.parametrize(
    ("header", "message"),
    [(b'{"x":' + b"[" * 100_000, "damaged header"), (b"{}".ljust(17 << 20), "the limit is")],
    ids=["deep", "long"],
)
def test_the_limits_of_a_safetensors_header(tmp_path, header, message):
    with pytest.raises(ValueError, match=message):
        sf.open(with_header(tmp_path / "bad", header))


def test_a_wrong_checksum_in_a_compressed_member(tmp_path):
    data = {"x": np.random.default_rng(0).integers(0, 256, (200, 500), np.uint8)}
    path = WRITERS["compressed npz"](tmp_path / "bad", data)
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(data["x"][100].tobytes()[:20])] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"bad, array 'x'.*checksum"):
        read(path)


def test_a_member_that_claims_too_much_or_is_oddly_packed(tmp_path):
    array = (field_folder(tmp_path / "fields") / "y.npy").read_bytes()
    with zipfile.ZipFile(tmp_path / "bad", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", array)
        archive.getinfo("x.npy").file_size = 2**40
        archive.writestr("y.npy", array, zipfile.ZIP_BZIP2)
    with pytest.raises(ValueError, match=f"array 'x' claims {2**40} bytes"):
        sf.open(tmp_path / "bad", ["x"])
    with pytest.raises(ValueError, match=r"array 'y' is packed with.*savez"):
        sf.open(tmp_path / "bad", ["y"])


def test_a_sample_unlike_the_first(tmp_path):
    samples = {"0": np.zeros(3), "1": np.zeros(4), "2": np.zeros(3, "f4"), "3": np.ones(3)}
    feed = sf.Feed(sf.open(field_folder(tmp_path / "s", samples)))
    with pytest.raises(ValueError, match=r"1.npy: 's' is float64\[4\].*float64\[3\]"):
        feed[1]
    with pytest.raises(ValueError, match=r"2.npy: 's' is float32\[3\]"):
        feed[2]
    assert feed[3]["s"].tolist() == [[1, 1, 1]]


def test_an_iteration_that_lacks_an_input(tmp_path):
    (tmp_path / "inputs").write_text('[{"a": [1], "b": [2]}, {"a": [3]}]')
    with pytest.raises(ValueError, match="inputs, iteration 1 lacks 'b'"):
        read(tmp_path / "inputs")


@contextmanager
def memory_cap(extra=512 << 20):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def reads_or_is_named(path):
    try:
        with memory_cap():
            read(path, memory=1 << 20)
    except ValueError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("form", ["npz", "compressed npz", "safetensors"])
def test_fuzzed_bytes(tmp_path, form):
    whole = WRITERS[form](tmp_path / "fuzzed", SMALL).read_bytes()
    patches = st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 8, b"\0" * 4, b"9"])

    @settings(max_examples=int(os.environ.get("SAMEFEED_FUZZ_EXAMPLES", "300")))
    @given(st.lists(st.tuples(st.integers(0, len(whole) - 1), patches), min_size=1, max_size=3))
    def check(edits):
        damaged = bytearray(whole)
        for at, patch in edits:
            damaged[at : at + len(patch)] = patch
        (tmp_path / "fuzzed").write_bytes(damaged)
        reads_or_is_named(tmp_path / "fuzzed")

    check()


_SIZES = st.lists(
    st.sampled_from([0, 0, 1, 2, 4, 8, -1, 2**31, 2**62, 2**64, 1.0, None]), max_size=3
)
_JUNK = st.none() | st.integers() | st.text(max_size=3) | st.lists(st.just([]), max_size=2)
_ENTRY = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "F32", "BOOL"]) | _JUNK,
        "shape": _SIZES | _JUNK,
        "data_offsets": st.tuples(st.just(0), st.sampled_from([0, 4, 8, 64])) | _SIZES,
    }
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(["x", "y", "__metadata__"]), _ENTRY | _JUNK))
def test_fuzzed_safetensors_headers(tmp_path, header):
    reads_or_is_named(with_header(tmp_path / "fuzzed", header, bytes(16)))
