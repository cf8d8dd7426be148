"""A table with a column for each feature, against pandas and ONNX Runtime."""

import json
import re
import shlex
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samefeed as sf
from samefeed._cli import main
from samefeed._data_mapping.files import fit_file
from support.forests import from_sklearn
from support.onnx_models import build, relu

FEATURES = ["age", "mass (kg)", "member", "visits"]


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    columns = (
        random.integers(18, 90, 60),
        random.normal(70, 9, 60).round(2),
        random.random(60) < 0.5,
        random.integers(0, 9, 60, np.int8),
    )
    features = pd.DataFrame(dict(zip(FEATURES, columns, strict=True)))
    return features.assign(label=features @ np.array([0.1, -0.2, 3, 1]))


@pytest.fixture(scope="module")
def regressor(frame):
    from sklearn.neural_network import MLPRegressor

    x = frame[FEATURES].to_numpy("float32")
    network = MLPRegressor(hidden_layer_sizes=(16,), random_state=0)
    return from_sklearn(network.partial_fit(x, frame["label"].to_numpy("float32")), x)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, regressor):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(regressor)


def predicted(table):
    session = onnxruntime.InferenceSession("model.onnx")
    return session.run(None, {"x": table.to_numpy("float32")})[0]


def first_batch(model, path, field=None, rows=7, **options):
    with fit_file(model, path, field and {"x": field}, batch_size=rows) as fit:
        return sf.Feed(fit.source, rows, **options)[0]


def numbered(*names):
    return pd.DataFrame(np.arange(7.0 * len(names)).reshape(7, -1), columns=list(names))


@pytest.mark.parametrize("path", ["t.csv", "t.parquet"])
def test_bench_joins_unasked_and_says_so(frame, seen, capfd, path):
    table = frame[FEATURES].assign(name="someone", kind=pd.Categorical(["a", "b"] * 30))
    table.to_csv(path, index=False) if path == "t.csv" else table.to_parquet(path, row_group_size=9)
    flags = ["--batch-size=25", "--warmup=0", "--steps=3", "--json"]
    assert main(["bench", "model.onnx", "--data", path, *flags]) == 0
    report = json.loads(capfd.readouterr().out)
    wanted = predicted(frame[FEATURES])[np.arange(75) % 60]
    np.testing.assert_allclose(np.concatenate(seen), wanted, rtol=1e-5)
    assert report["inputs"]["x"]["columns"] == FEATURES
    assert report["data"]["ignored"] == ["name", "kind"]
    assert any("order: age..visits, without 'name', 'kind'" in note for note in report["notes"])


def test_a_list_in_python_keeps_its_order_and_replays(frame, seen):
    table = frame.rename(columns={"age": "age, years"})
    table.to_parquet("t.parquet")
    order = table.columns[[3, 0, 2, 1]]
    options = {"batch_size": 60, "warmup": 0, "steps": 1}
    result = sf.bench("model.onnx", data="t.parquet", fields={"x": order}, **options).to_dict()
    assert main(shlex.split(result["slowest"]["replay"])[1:]) == 0
    assert len(seen) == 2
    for output in seen:
        assert np.array_equal(output, predicted(table[order]))
    with pytest.raises(TypeError, match="give a list, not a set"):
        sf.bench("model.onnx", data="t.parquet", fields={"x": set(order)})


def test_compare_gives_both_models_the_columns(frame, seen, capfd):
    frame.to_csv("t.csv")
    flags = ["--data=t.csv", "--field=x=age..visits", "--batch-size=60", "--seconds=0.05"]
    assert main(["compare", "model.onnx", "model.onnx", *flags, "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert [report[side]["inputs"]["x"]["columns"] for side in "ab"] == [FEATURES] * 2
    assert len(seen) > 1
    assert (np.array(seen) == predicted(frame[FEATURES])).all()


def test_export_reads_shards_by_name_whatever_their_order(frame, capfd):
    frame[FEATURES][:25].to_parquet("t-0.parquet", index=False)
    frame[FEATURES[::-1]][25:].to_parquet("t-1.parquet", index=False)
    flags = ["--data=t-*.parquet", "--batch-size=20", "--steps=3", "--format=npz"]
    assert main(["export", "model.onnx", *flags, "-o", "out.npz"]) == 0
    assert "age..visits" in capfd.readouterr().err
    assert np.array_equal(np.load("out.npz")["x"].reshape(60, 4), frame[FEATURES].to_numpy("f4"))


def test_calibrate_writes_the_model_that_pandas_matrix_gives(frame):
    def written(data, **options):
        sf.calibrate("model.onnx", data, "int8.onnx", target="cpu", force=True, **options)
        return onnx.load("int8.onnx").graph

    wanted = written({"x": frame[FEATURES].to_numpy("float32")})
    assert wanted != written(frame, fields={"x": FEATURES[::-1]})
    frame.to_csv("t.csv", index=False)
    flags = ["--data=t.csv", "--field=x=age..visits", "--target=cpu"]
    assert main(["calibrate", "model.onnx", *flags, "-o", "cli.onnx"]) == 0
    assert onnx.load("cli.onnx").graph == wanted
    assert written(sf.Feed(sf.open("t.csv"), 1), fields={"x": FEATURES}) == wanted
    with pytest.warns(UserWarning, match="order: age..visits, without 'name'"):
        assert written(frame[FEATURES].assign(name="someone")) == wanted
    with pytest.warns(UserWarning, match=r"order: 0\.\.3"):
        assert written(pd.DataFrame(frame[FEATURES].to_numpy("float32"))) == wanted
    with pytest.raises(ValueError, match="other columns from --eval"):
        written(frame[FEATURES], eval=frame[FEATURES[::-1]], fields={"x": "*"})


@pytest.mark.parametrize(
    ("names", "index", "wanted"),
    [
        (["a", "b", "c", "d", "label"], False, ["abcd"]),
        (["a", "b", "Target", "c", "d"], True, ["abcd"]),
        (["a", "b", "c", "d", "e"], False, ["abcd", "bcde"]),
        (["a", "b", "c", "y"], False, ["abcy"]),
        (["a", "b", "c"], True, [["column0", *"abc"]]),
        (["f0", "f1", "f10", "f2"], False, [["f0", "f1", "f10", "f2"]]),
        (["a b", "c,d", "e", "f..g", "id"], False, [["a b", "c,d", "e", "f..g"]]),
    ],
)
def test_a_doubtful_table_is_refused_with_flags_that_work(names, index, wanted):
    table = numbered(*names)
    table.to_csv("t.csv", index=index)
    with pytest.raises(ValueError, match="takes 4 features") as error:
        first_batch(relu(), "t.csv")
    flags = re.findall(r"add --field ('[^']*'|\S+)", str(error.value))
    for flag, columns in zip(flags, wanted, strict=True):
        got = first_batch(relu(), "t.csv", shlex.split(flag)[0].removeprefix("x="))["x"]
        assert np.array_equal(got, table.assign(column0=table.index)[list(columns)])


@pytest.mark.parametrize(("kind", "name"), [("parquet", "__index_level_0__"), ("csv", "column00")])
def test_pandas_index_is_no_feature(kind, name):
    table = numbered(*"abcdefghijk").set_axis([3, 1, 4, 15, 9, 2, 6])
    getattr(table, f"to_{kind}")(f"t.{kind}")
    with pytest.raises(ValueError, match=f"'{name}' looks like a label or an index"):
        first_batch(build("float[batch, 12] x"), f"t.{kind}")


def test_a_column_with_the_inputs_name_is_one_feature_among_others():
    table = numbered(*"xyzw")
    table.to_parquet("t.parquet")
    assert np.array_equal(first_batch(relu(), "t.parquet")["x"], table)


@pytest.mark.parametrize("metadata", ["{cut off", "[1]", '{"index_columns": [0]}'])
def test_damaged_pandas_metadata_hides_no_column(metadata):
    table = numbered(*"abcd")
    stored = pa.Table.from_pandas(table).replace_schema_metadata({"pandas": metadata})
    for number in range(2):
        pq.write_table(stored, f"part-{number}.parquet")
    assert len(sf.open("part-*.parquet")) == 2 * len(table)
    assert np.array_equal(first_batch(relu(), "part-0.parquet")["x"], table)


def test_an_index_with_a_name_is_no_feature_either():
    table = numbered(*"abcd").set_axis(pd.Index([3, 1, 4, 15, 9, 2, 6], name="customer"))
    table.to_parquet("t.parquet")
    assert np.array_equal(first_batch(relu(), "t.parquet")["x"], table)
    with pytest.raises(ValueError, match=r"takes 5 features.*pandas' index.*: 'customer'"):
        first_batch(build("float[batch, 5] x"), "t.parquet")


@pytest.mark.parametrize(
    ("field", "wanted"),
    [
        ("f*", ["f2", "f1", "f3"]),
        ("f3, f2..f1", ["f3", "f2", "f1"]),
        ("f[13],a..b", ["f1", "f3", "a..b"]),
        ("t[0],t*", ["t[0]", "t*"]),
        ("a,b", ["a,b"]),
        (r"a\,b,b,a", ["a,b", "b", "a"]),
    ],
)
def test_spellings_and_names_that_look_like_them(field, wanted):
    table = numbered("f2", "f1", "a", "b", "f3", "a,b", "a..b", "t[0]", "t0", "t*")
    table.to_parquet("t.parquet")
    got = first_batch(build(f"float[batch, {len(wanted)}] x"), "t.parquet", field)["x"]
    assert np.array_equal(got, table[wanted])


@pytest.mark.parametrize(
    ("declared", "field", "message"),
    [
        ("float[batch, 4]", "a..c", r"'a..c' is 3 columns.*input 'x' is \[batch, 4\]"),
        ("float[batch]", "a..c", r"'a..c' is 3 columns.*input 'x' is \[batch\]"),
        ("float[batch, 3]", "c..a", "'a' comes before 'c'"),
        ("float[batch, 3]", "a..cc", "no field 'cc'; did you mean 'c'"),
        ("float[batch, 3]", "a,b,a", "names column 'a' twice"),
        ("float[batch, 2]", "a,text", "'text' is string, which cannot be converted"),
        ("float[batch, 3]", "a,pair", "'pair' is .* a row, but only columns of single values"),
        ("int64[batch, 2]", "a,half", "field 'half', for input 'x', holds 0.5"),
        ("float[batch, 2]", "a,gap", "'gap'.* null"),
        ("float[batch, 9]", None, "takes 9 features, and the data has 5 .*numbers: 'text', 'pair'"),
    ],
)
def test_what_cannot_be_joined_is_explained(declared, field, message):
    table = numbered(*"abc").assign(text="t", pair=[[1, 2]] * 7, half=0.5, gap=np.nan)
    table.to_parquet("t.parquet")
    with pytest.raises((TypeError, ValueError), match=message):
        first_batch(build(f"{declared} x"), "t.parquet", field)


def test_columns_are_not_rounded_to_a_common_dtype_first():
    pd.DataFrame({"big": [2**53 + 1] * 7, "whole": 2.0}).to_parquet("t.parquet")
    got = first_batch(build("int64[batch, 2] x"), "t.parquet")["x"]
    assert got.tolist() == [[2**53 + 1, 2]] * 7


def test_inputs_one_column_wide_take_theirs_and_the_rest_is_joined():
    table = numbered("a", "age", "b").assign(town=list("abcdefg"))
    table.to_csv("t.csv", index=False)
    model = build("float[batch, 2] x, int64[batch, 1] age, string[batch, 1] town")
    batch = first_batch(model, "t.csv")
    for name, columns in {"x": ["a", "b"], "age": ["age"], "town": ["town"]}.items():
        assert batch[name].tolist() == table[columns].to_numpy().tolist()


def test_a_file_that_sorts_its_names_is_joined_only_if_asked_and_by_their_numbers():
    table = numbered("f1", "f2", "f10", "f11")
    with h5py.File("t.h5", "w") as file:
        file.update({name: column.to_numpy() for name, column in table.items()})
    with pytest.raises(ValueError, match="join columns with --field"):
        first_batch(relu(), "t.h5")
    assert np.array_equal(first_batch(relu(), "t.h5", "f*")["x"], table)


def test_an_export_does_not_keep_the_rows_in_memory():
    rows = 1 << 20  # 16 MiB as the model takes them
    table = pd.DataFrame({name: np.arange(rows, dtype="float32") for name in "abcd"})
    table.to_parquet("t.parquet", row_group_size=1 << 14)
    tracemalloc.start()
    try:
        flags = ["--data=t.parquet", "--batch-size=8192", "--steps=128", "--format=npz"]
        assert main(["export", "model.onnx", *flags, "-o", "out.npz"]) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(np.load("out.npz")["x"], table)
    assert peak < 8 << 20


@pytest.mark.gpu
def test_a_device_gets_the_columns(frame):
    frame.to_parquet("t.parquet")
    batch = first_batch("model.onnx", "t.parquet", "age..visits", 60, device="cuda", to="dlpack")
    assert np.array_equal(batch["x"].numpy(), frame[FEATURES].to_numpy("float32"))
