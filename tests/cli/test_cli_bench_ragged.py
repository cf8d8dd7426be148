"""`bench --data` and `export --data` on rows of different lengths."""

import json
import shlex

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polygraphy.json import load_json

import samefeed as sf
from samefeed._cli import main
from support.onnx_models import build, save

LENGTHS = [3, 5, 1, 2, 9, 0, 4, 4, 7]
ROWS = [list(range(10 * row + 1, 10 * row + 1 + length)) for row, length in enumerate(LENGTHS)]


def model(*inputs):
    """Takes these, and gives back the first."""
    kind, name = inputs[0].rsplit(" ", 1)
    return build(", ".join(inputs), f"y = Identity({name})", f"{kind} y")


def encoder(size="sequence"):
    names = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
    return model(*(f"int64[batch, {size}] {name}" for name in names), "int32[batch] lengths")


def rows_at(step):
    return [ROWS[(2 * step + at) % len(ROWS)] for at in range(2)]


def padded(rows, width):
    return [(row + [0] * width)[:width] for row in rows]


@pytest.fixture
def data(tmp_path):
    table = pa.table({"input_ids": pa.array(ROWS, pa.list_(pa.int32())), "label": range(9)})
    pq.write_table(table, tmp_path / "tokens.parquet", row_group_size=4)
    return str(tmp_path / "tokens.parquet")


@pytest.fixture
def run(tmp_path, data, monkeypatch):
    """Five steps of two rows, which go round the data: the report, and what the runtime got."""
    seen, bind = [], onnxruntime.InferenceSession.run_with_iobinding

    def recording(session, binding, options):
        bind(session, binding, options)
        names = (output.name.removeprefix("got_") for output in session.get_outputs())
        seen.append(dict(zip(names, binding.copy_outputs_to_cpu(), strict=True)))

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", recording)

    def bench(proto, data=data, **options):
        for each in list(proto.graph.input):
            proto.graph.node.add(op_type="Identity", input=[each.name], output=[f"got_{each.name}"])
            proto.graph.output.add(name=f"got_{each.name}", type=each.type)
        options = {"batch_size": 2, "warmup": 0, "steps": 5} | options
        seen.clear()
        return sf.bench(save(proto, tmp_path), data=data, **options).to_dict(), seen[:5]

    return bench


def check_encoder(steps, widths):
    for step, (got, width) in enumerate(zip(steps, widths, strict=True)):
        rows = rows_at(step)
        assert got["input_ids"].tolist() == padded(rows, width)
        assert got["attention_mask"].tolist() == padded([[1] * len(row) for row in rows], width)
        assert got["token_type_ids"].tolist() == [[0] * width] * 2
        assert got["position_ids"].tolist() == [list(range(width))] * 2
        assert got["lengths"].tolist() == [min(len(row), width) for row in rows]


@pytest.mark.filterwarnings("ignore:the data has no field")
class TestPadding:
    @pytest.mark.parametrize(("size", "name"), [("sequence", "sequence"), ("?", "input_ids[1]")])
    def test_each_batch_is_as_wide_as_its_longest_row(self, run, size, name):
        report, steps = run(encoder(size))
        check_encoder(steps, widths := [5, 2, 9, 4, 7])
        assert report["sizes"] == {name: widths}
        assert report["padding_share"] == pytest.approx(1 - (35 + 3) / (2 * sum(widths)))
        tokens_a_sample = report["tokens_per_second"] / report["samples_per_second"]
        assert tokens_a_sample == pytest.approx(3.8)
        assert [row["low"] for row in report["latency_by_size"][name]] == sorted(widths)
        assert "padded with 0 to each batch's longest" in report["inputs"]["input_ids"]["reason"]
        assert report["inputs"]["attention_mask"]["reason"] == "0 where 'input_ids' is padded"
        assert (report["data"]["cut"], report["data"]["ignored"]) == (0, ["label"])

    def test_a_fixed_length_is_kept_and_tokens_are_still_counted(self, run):
        report, steps = run(encoder(12))
        check_encoder(steps, [12] * 5)
        assert report["padding_share"] == pytest.approx(1 - 38 / 120)
        assert report["dim_ranges"] == {}

    @pytest.mark.parametrize(
        ("size", "options", "widths"),
        [
            (6, {}, [6] * 5),
            ("sequence", {"dims": {"sequence": 6}}, [6] * 5),
            ("?", {"shapes": {"input_ids": (2, 6)}}, [6] * 5),
            ("sequence", {"dims": {"sequence": sf.Integers(3, 6)}}, [5, 3, 6, 4, 6]),
            ("sequence", {"dims": {"sequence": sf.Choice([6, 4])}}, [6, 4, 6, 4, 6]),
        ],
    )
    def test_no_row_is_cut_in_silence(self, run, size, options, widths):
        with pytest.warns(UserWarning, match=r"2 of the 9 rows .* than 6 \(the longest has 9\)"):
            report, steps = run(encoder(size), **options)
        check_encoder(steps, widths)
        assert report["data"]["cut"] == 2
        assert any("are cut at their end" in note for note in report["notes"])

    def test_rows_beyond_a_table_of_positions_are_refused(self, run, data):
        inputs = "int64[batch, sequence] input_ids, int64[batch, sequence] position_ids"
        body = (
            "t = Constant<value = float[8] {1, 2, 3, 4, 5, 6, 7, 8}>() y = Gather(t, position_ids)"
        )
        proto = build(inputs, body, "float[batch, sequence] y")
        with pytest.raises(ValueError, match="8 would fit; bound the padded length with --dim"):
            sf.bench(proto, data=data)
        with pytest.warns(UserWarning, match="1 of the 9 rows"):
            steps = run(proto, dims={"sequence": sf.Integers(1, 8)})[1]
        assert steps[2]["position_ids"].tolist() == [list(range(8))] * 2

    def test_masks_of_each_convention(self, run):
        proto = model(
            "int64[batch, sequence] input_ids",
            "bool[batch, sequence] key_padding_mask",
            "float[batch, 1, sequence, sequence] attention_bias",
            "float[batch] wav_lens",
        )
        got = run(proto)[1][0]
        assert got["key_padding_mask"].tolist() == [[False] * 3 + [True] * 2, [False] * 5]
        assert got["attention_bias"][:, 0, 4].tolist() == [[0] * 3 + [-10000] * 2, [0] * 5]
        np.testing.assert_allclose(got["wav_lens"], [0.6, 1])

    def test_a_mask_that_covers_a_cache_begins_with_it(self, run):
        proto = model(
            "int64[batch, sequence] input_ids",
            'int64[batch, "past + sequence"] attention_mask',
            "float[batch, 2, past, 4] past_key",
        )
        got = run(proto, dims={"past": 2})[1][0]
        assert got["attention_mask"].tolist() == [[1] * 5 + [0] * 2, [1] * 7]

    def test_an_encoder_and_a_decoder_have_widths_of_their_own(self, run, tmp_path):
        targets = [[*row[:2], 1] for row in ROWS[::-1]]
        table = pa.table({"input_ids": ROWS, "decoder_input_ids": targets})
        pq.write_table(table, path := tmp_path / "pairs.parquet")
        for source, target in [("source", "target"), (9, 9)]:
            proto = model(
                f"int64[batch, {source}] input_ids",
                f"int64[batch, {target}] decoder_input_ids",
                f"int64[batch, {target}] decoder_attention_mask",
                f"int64[batch, {source}] attention_mask",
            )
            for got in run(proto, data=path)[1]:
                for side in ("", "decoder_"):
                    ids, mask = got[f"{side}input_ids"], got[f"{side}attention_mask"]
                    np.testing.assert_array_equal(mask, ids != 0)
                    assert source == 9 or mask[:, -1].any()

    def test_fields_of_one_dimension_keep_masks_and_lengths_of_their_own(self, run, tmp_path):
        table = pa.table({"query_ids": [row[:2] for row in ROWS], "doc_ids": ROWS[::-1]})
        pq.write_table(table, path := tmp_path / "pairs.parquet")
        inputs = ["int64[batch, s] {}_ids", "int64[batch, s] {}_mask", "int64[batch] {}_lengths"]
        proto = model(*(each.format(side) for side in ("query", "doc") for each in inputs))
        with pytest.warns(UserWarning, match="1 of the 9 rows of field 'doc_ids' are longer"):
            steps = run(proto, data=path, dims={"s": sf.Integers(1, 8)})[1]
        for got in steps:
            for side in ("query", "doc"):
                real = got[f"{side}_ids"] != 0
                np.testing.assert_array_equal(got[f"{side}_mask"], real)
                np.testing.assert_array_equal(got[f"{side}_lengths"], real.sum(1))

    def test_frames_of_a_folder_go_to_a_model_that_has_time_first(self, run, tmp_path):
        (folder := tmp_path / "frames").mkdir()
        for row, length in enumerate([4, 4, 2]):
            np.save(folder / f"{row}.npy", np.full((length, 3), row + 1.0))
        with pytest.warns(UserWarning, match="If they are shards"):
            report, steps = run(model("float[time, batch, 3] x"), data=folder)
        assert steps[1]["x"][..., 0].tolist() == [[3, 1], [3, 1], [0, 1], [0, 1]]
        assert "no mask or lengths were made for 'x', to hide its padding" in report["notes"]

    def test_a_replay_has_the_same_shapes(self, run, capfd):
        report, _ = run(encoder(), dims={"sequence": sf.Integers(3, 20)})
        slowest = report["slowest"]
        assert main([*shlex.split(slowest["replay"])[1:], "--json"]) == 0
        sizes = json.loads(capfd.readouterr().out)["sizes"]
        assert sizes == {"sequence": [report["sizes"]["sequence"][slowest["step"]]]}

    def test_export_writes_what_bench_runs_and_spares_the_data(self, tmp_path, data, capfd):
        words = ["export", save(encoder(), tmp_path), "--data", data, "--batch-size=2"]
        words += ["--format=polygraphy", "--steps=5", "--force", "-o"]
        assert main([*words, str(tmp_path / "out.json")]) == 0
        assert "tokens.parquet" in capfd.readouterr().out
        check_encoder(load_json(str(tmp_path / "out.json")), [5, 2, 9, 4, 7])
        assert main([*words, data]) != 0
        assert pq.read_table(data)["input_ids"].to_pylist() == ROWS


def test_a_mask_in_the_data_is_padded_with_its_ids(run, tmp_path):
    table = pa.table({"input_ids": ROWS, "attention_mask": [[1] * n for n in LENGTHS]})
    with pa.ipc.new_file(tmp_path / "both.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    proto = model("int64[batch, unk__1] input_ids", "int64[batch, unk__2] attention_mask")
    report, steps = run(proto, data=tmp_path / "both.arrow")
    for step, got in enumerate(steps):
        assert got["input_ids"].tolist() == padded(rows_at(step), report["sizes"]["unk__1"][step])
        np.testing.assert_array_equal(got["attention_mask"], got["input_ids"] != 0)


def test_a_range_of_batch_sizes_is_refused_as_it_is_without_data(run):
    with pytest.raises(ValueError, match=r"the batch size cannot vary.*--batch-size 1,8,32"):
        run(encoder(), dims={"batch": sf.Integers(1, 2)})


def test_what_cannot_be_padded_is_refused(run, data, tmp_path):
    with pytest.raises(ValueError, match=r"a row is \[None\] and input 'input_ids' is \[batch\]"):
        run(model("int64[batch] input_ids"))
    table = pa.table({"input_ids": ROWS, "attention_mask": [[1] * 9] * 9})
    pq.write_table(table, tmp_path / "mixed.parquet")
    proto = model("int64[batch, n] input_ids", "int64[batch, n] attention_mask")
    with pytest.raises(ValueError, match="where n follows the uneven rows of another field"):
        run(proto, data=tmp_path / "mixed.parquet")


@pytest.mark.filterwarnings("default")
def test_a_calibration_pads_and_cuts_uneven_rows_too(data, tmp_path, capfd):
    body = "f = Cast<to = 1>(input_ids) w = Constant<value = float[2, 1] {1, 2}>() y = MatMul(f, w)"
    proto = build("int64[batch, 2] input_ids", body, "float[batch, 1] y")
    words = ["calibrate", save(proto, tmp_path), "--data", data, "-o", str(tmp_path / "q.onnx")]
    assert main(words) == 0
    assert "are longer than 2 (the longest has 9)" in " ".join(capfd.readouterr().err.split())
