"""`samefeed bench --data`, and the fitting of data to a model behind it."""

import json
import re

import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polygraphy.json import save_json

import samefeed as sf
from samefeed._cli import main
from samefeed._data_mapping import fit_data
from support.onnx_models import build, lookup, relu, renamed, save
from support.replays import replay_flags
from support.saved_files import WRITERS, field_folder

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
ENCODER = build(
    "int64[batch, sequence] ids, int64[batch, sequence] attention_mask",
    "y = Mul(ids, attention_mask)",
    "int64[batch, sequence] y",
)


@pytest.fixture
def bench(capfd, tmp_path):
    """Runs three steps on a path, or on arrays saved as an npz file."""

    def run(model, data, *flags):
        if isinstance(data, dict):
            np.savez(tmp_path / "data.npz", **data)
            data = tmp_path / "data.npz"
        words = [save(model, tmp_path), "--data", str(data), "--warmup=0", "--steps=3", *flags]
        return (main(["bench", *words]), *capfd.readouterr())

    return run


def fitted_feed(model, arrays, batch_size=None, **options):
    fit = fit_data(model, sf.Arrays(arrays), batch_size)
    return sf.Feed(fit.source, fit.description.batch_size, **options)


def test_a_lone_field_feeds_a_lone_input_and_short_data_starts_over(bench, seen, tmp_path):
    np.save(tmp_path / "images.npy", TABLE.astype(np.uint8))
    status, out, err = bench(relu(), tmp_path / "images.npy", "--batch-size=4")
    assert (status, err) == (0, "")
    assert np.array_equal(np.concatenate(seen), TABLE[np.arange(12) % 10])
    assert re.search(r"x +float32 +4x4 +field '\w+' +the only field; converted from uint8", out)
    assert re.search(r"Data +\S+images.npy, 10 samples; the steps go round them again", out)


def test_fields_match_by_name_or_by_flag_and_the_rest_may_be_anything(bench, seen, tmp_path):
    ids = np.arange(60).reshape(12, 5)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("train/tokens", data=ids.astype(">i2"), compression="gzip")
        file.update({"attention_mask": ids % 2 == 0, "ids": np.zeros(3), "about": "some text"})
    flags = ["--field", "ids=train/tokens", "--batch-size=4", "--json"]
    status, out, err = bench(ENCODER, tmp_path / "data.h5", *flags)
    assert (status, err) == (0, "")
    assert np.array_equal(np.concatenate(seen), ids * (ids % 2 == 0))
    report = json.loads(out)
    assert report["dims"] == {"batch": 4, "sequence": 5}
    assert report["inputs"]["ids"] == {
        "shape": [4, 5],
        "dtype": "int64",
        "values": None,
        "field": "train/tokens",
        "reason": "as given; converted from int16",
    }
    assert sorted(report["data"].pop("ignored")) == ["about", "ids"]
    assert report["data"] == {"path": str(tmp_path / "data.h5"), "samples": 12, "repeats": False}


def test_names_may_hold_an_equals_sign(bench, seen):
    assert bench(relu("a=b"), {"c=d": TABLE, "b": -TABLE}, "--field", "a=b=c=d")[0] == 0
    assert np.array_equal(np.concatenate(seen), TABLE[:3])


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7, 25])
def test_saved_batches_are_joined_for_any_batch_size(bench, seen, tmp_path, batch_size):
    save_json([{"x": part} for part in np.split(TABLE, 5)], str(tmp_path / "in.json"))
    status, out, _ = bench(relu(), tmp_path / "in.json", f"--batch-size={batch_size}", "--start=2")
    assert status == 0
    assert "saved in batches of 2, joined along axis 0" in out
    rows = np.arange(2 * batch_size, 5 * batch_size) % 10
    assert np.array_equal(seen, TABLE[rows].reshape(3, batch_size, 4))


@pytest.mark.parametrize(("form", "name"), [("npz", "in.npz"), ("polygraphy", "in")])
def test_an_export_replays_the_generated_run(bench, seen, tmp_path, form, name):
    model = build("float[batch, 4] x, float[4] b", "y = Add(x, b)", "float[batch, 4] y")
    feed = sf.Feed.for_model(model, 2, seed=5, steps=3)
    sf.export(feed, tmp_path / name, form)
    assert bench(model, tmp_path / name, "--batch-size=2")[0] == 0
    assert np.array_equal(seen, [batch["x"] + batch["b"] for batch in feed])


@pytest.mark.filterwarnings("default:the data has no field")
def test_an_input_that_the_data_lacks_is_generated_in_the_size_of_the_data(bench, seen):
    ids = np.arange(21).reshape(3, 7)
    status, out, err = bench(ENCODER, {"ids": ids, "mask": 0 * ids})
    assert status == 0
    assert "warning: the data has no field for 'attention_mask'" in err
    assert re.search(r"attention_mask +int64 +1x7 +Constant\(1\)", out)
    assert re.search(r"Ignored +'mask'", out)
    assert np.array_equal(np.concatenate(seen), ids)


def test_values_take_the_place_of_a_field(bench, seen):
    ids = np.arange(21).reshape(3, 7)
    data = {"ids": ids, "attention_mask": 0 * ids}
    assert bench(ENCODER, data, "--values=attention_mask=constant:2")[::2] == (0, "")
    assert np.array_equal(np.concatenate(seen), 2 * ids)


def test_the_replay_command_runs_the_same_rows(bench, seen, capfd):
    ids = np.zeros((12, 3), np.int64)
    ids[11, 1] = 1234
    flags = ["--field=ids=-t", "--batch-size=2", "--shard=1/2"]
    status, _, err = bench(lookup(), {"-t": ids, "ids": 0 * ids}, *flags)
    assert status == 1
    assert re.search("step 2 failed.*1234", err)
    seen.clear()
    assert main(["bench", *replay_flags(err)]) == 1
    assert re.search("step 2 failed.*1234", capfd.readouterr().err)
    assert not seen


@pytest.mark.parametrize(
    ("model", "data", "flags", "message"),
    [
        (relu(), {"x": np.zeros((9, 5))}, [], r"\[9, 5\].*'x' of shape \[batch, 4\]"),
        (relu(), {"x": np.zeros((9, 1, 1, 4))}, [], r"\[9, 1, 1, 4\].*\[batch, 4\]"),
        (relu(), {"x": np.zeros(4)}, [], r"\[4\].*\[batch, 4\]"),
        (relu(), {"x": TABLE[:0]}, [], "no samples"),
        (relu(), {"x": TABLE.astype(str)}, [], "cannot be converted to the float32"),
        (relu(), {"a": TABLE, "b": TABLE}, [], r"\['x'\].*\['a', 'b'\].*--field"),
        (relu(), dict.fromkeys("abc", TABLE[:, 0]), [], "'c'\\]; pair them with --field"),
        (relu(), {f"c{n}": TABLE[:, 0] for n in range(30)}, [], "10 more.*INPUT=FIRST..LAST"),
        (relu(), {"rows": TABLE}, ["--field=x=row"], "no field 'row'; did you mean 'rows'"),
        (relu(), {"x": TABLE}, ["--field=y=x"], "no input 'y'"),
        (relu(), {"x": TABLE}, ["--field=x=x", "--values=x=constant:1"], "choose one"),
        (lookup(), {"ids": TABLE}, ["--dim=sequence=8"], r"\[10, 4\].*sequence is 8"),
        (lookup(), {"ids": TABLE}, ["--shape=ids=2x8"], r"\[10, 4\].*\[2, 8\]"),
        (lookup(), {"ids": TABLE / 2}, [], "field 'ids', for input 'ids', holds 0.5"),
        (ENCODER, {"ids": TABLE, "attention_mask": TABLE[:, :3]}, [], r"\[10, 3\].*sequence is 4"),
        (ENCODER, {"ids": TABLE, "attention_mask": np.ones((10, 2, 4))}, [], "a row has 2 "),
    ],
)
@pytest.mark.filterwarnings("ignore:the model is likely to refuse")
def test_what_cannot_fit_is_explained(bench, model, data, flags, message):
    status, out, err = bench(model, data, *flags)
    assert (status, out) == (1, "")
    assert re.search(message, err), err


def test_field_needs_data(capfd):
    assert main(["bench", "--field", "x=y"]) == 1
    assert "--field needs --data" in capfd.readouterr().err


def test_a_fixed_batch_size_is_filled_from_the_samples():
    for data in (TABLE, TABLE.reshape(5, 2, 4)):
        assert np.array_equal(fitted_feed(relu(shape="3, 4"), {"x": data})[1]["x"], TABLE[3:6])


def test_an_input_without_a_batch_axis_takes_a_row_a_step():
    pictures = np.arange(48, dtype=np.float32).reshape(4, 3, 2, 2)
    assert np.array_equal(fitted_feed(relu(shape="3, 2, 2"), {"x": pictures})[6]["x"], pictures[2])


def test_a_batch_axis_that_is_not_the_first():
    saved = np.arange(72, dtype=np.float32).reshape(3, 6, 2, 2)
    feed = fitted_feed(relu(shape="sequence, batch, 2"), {"x": saved}, 4)
    assert np.array_equal(feed[1]["x"], np.concatenate(saved, axis=1)[:, [4, 5, 0, 1]])
    with pytest.raises(ValueError, match="short batch"):
        sf.Feed(feed.source[:6], 4)[1]


def test_an_input_of_undeclared_rank_takes_a_row_for_a_sample():
    model = renamed(relu(), "x", "any")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert np.array_equal(fitted_feed(model, {"any": TABLE}, 2)[1]["any"], TABLE[2:4])


def test_one_pass_takes_any_order():
    fit = fit_data(relu(), sf.Arrays({"x": TABLE.reshape(2, 5, 4)}), 4)
    fitted, plain = (
        [batch["x"].tolist() for batch in sf.Feed(source, 4, order="shuffle")]
        for source in (fit.source[: fit.samples], sf.Arrays({"x": TABLE}))
    )
    assert fitted == plain


def convert(values, source, wanted):
    data = {"x": np.array(values, source)}
    return fitted_feed(build(f"{wanted}[batch] x"), data, len(values))[0]["x"]


@pytest.mark.parametrize(
    ("values", "source", "wanted"),
    [
        ([-128, 127], "int64", "int8"),
        ([0, 2**63 - 1], "uint64", "int64"),
        ([-(2.0**63), 3.0], "float64", "int64"),
        ([0, 1], "float16", "bool"),
        ([True, False], "bool", "float16"),
        ([np.inf, -65504.0], "float64", "float16"),
        ([0.5, -3.0], ml_dtypes.bfloat16, "float"),
        ([0, 255], "uint8", "bfloat16"),
    ],
)
def test_conversions_keep_the_values(values, source, wanted):
    got = convert(values, source, wanted)
    assert got.dtype.name == {"float": "float32"}.get(wanted, wanted)
    assert got.tolist() == values


@pytest.mark.parametrize(
    ("value", "source", "wanted"),
    [
        (128, "int64", "int8"),
        (-1, "int8", "uint64"),
        (2**63, "uint64", "int64"),
        (2.0**63, "float64", "int64"),
        (0.5, "float32", "int32"),
        (np.nan, "float32", "int32"),
        (np.inf, "float16", "int64"),
        (2, "uint8", "bool"),
        (65520.0, "float32", "float16"),
        (70000, "int32", "float16"),
        (-1e300, "float64", "float"),
    ],
)
def test_a_conversion_that_would_lose_a_value_is_refused(value, source, wanted):
    with pytest.raises(ValueError, match=re.escape(f"holds {value}, which")):
        convert([0, value], source, wanted)


@pytest.mark.gpu
def test_a_device_gets_the_same_batches():
    model = build("float[batch, 4] x, float16[2, batch] state, int64[batch] lacking")
    data = {"x": TABLE.astype(np.uint8), "state": TABLE[:, :2]}
    host = fitted_feed(model, data, 3, steps=5)
    device = fitted_feed(model, data, 3, steps=5, device="cuda", to="dlpack")
    for wanted, got in zip(host, device, strict=True):
        assert {n: t.numpy().tolist() for n, t in got.items()} == {
            n: a.tolist() for n, a in wanted.items()
        }


@pytest.mark.parametrize(("name", "flags"), [("input_2", []), ("x", ["--field=x=input_2"])])
def test_numbered_files_are_fields_if_the_model_names_them(bench, seen, tmp_path, name, flags):
    folder = field_folder(tmp_path / "data", {"input_1": TABLE + 1, "input_2": TABLE})
    assert bench(renamed(relu(), "x", name), folder, *flags)[0] == 0
    assert np.array_equal(np.concatenate(seen), TABLE[:3])


@pytest.mark.parametrize("form", ["npz", "folder"])
def test_a_field_of_objects_is_ignored(bench, seen, tmp_path, form):
    path = WRITERS[form](tmp_path / "data", {"x": TABLE, "words": np.array(["a"], object)})
    assert bench(relu(), path)[0] == 0
    assert np.array_equal(np.concatenate(seen), TABLE[:3])


@pytest.mark.parametrize("pattern", ["shards", "shards/*.parquet", "shards/*.jsonl"])
def test_tables_and_patterns(bench, seen, tmp_path, pattern):
    (folder := tmp_path / "shards").mkdir()
    for number, rows in enumerate([TABLE[:2], TABLE[2:]]):
        records = [{"x": row, "id": None, "meta": {"a": 1}} for row in rows.tolist()]
        if pattern.endswith("jsonl"):
            (folder / f"{number}.jsonl").write_text("\n".join(map(json.dumps, records)))
        else:
            pq.write_table(pa.Table.from_pylist(records), folder / f"{number}.parquet")
    assert bench(relu(), tmp_path / pattern)[0] == 0
    assert np.array_equal(np.concatenate(seen), TABLE[:3])


@pytest.mark.parametrize("batch_size", [4, 7])
def test_a_short_last_batch_is_joined(bench, seen, tmp_path, batch_size):
    save_json([{"x": TABLE[at : at + 4]} for at in (0, 4, 8)], str(tmp_path / "a.json"))
    status, out, _ = bench(relu(), tmp_path / "a.json", f"--batch-size={batch_size}")
    assert status == 0 and "10 samples" in " ".join(out.split())
    assert np.array_equal(np.concatenate(seen), TABLE[np.arange(3 * batch_size) % 10])
