"""`Pad` and `Pack` against the reference, torch and transformers, and with all that feeds do."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samefeed as sf
from samefeed._feed import pipeline_of
from support.onnx_models import build
from support.ragged_cases import OPS, assert_batch, expected, numbered, random_rows, sources

ROWS = random_rows(50, 20)
SOURCE = numbered(ROWS)
PAD, PACK = sf.Pad(7, mask="mask", lengths="lengths"), sf.Pack("offsets", "positions")
ORDERS = ["sequential", "shuffle", "blocks", "chunks", sf.Buckets("x", 2)]


@pytest.mark.isa
@settings(max_examples=120)
@given(sources(), OPS, st.sampled_from(ORDERS), st.sampled_from([None, "int64", "float16"]))
def test_any_source_gives_the_references_bytes(each_isa, composed, op, order, dtype):
    source, rows = composed
    added = ["offsets", "positions"] if isinstance(op, sf.Pack) else ["mask", "lengths"]
    dtypes = dict.fromkeys(["x", *added], dtype) if dtype else {}
    feed = sf.Feed(source, 7, order=order, seed=5, ops={"x": op}, dtypes=dtypes)
    for _ in each_isa():
        for step in (0, -1):
            assert_batch(feed.batch(step, 3), rows, op, dtypes)


@pytest.mark.parametrize("order", [*ORDERS[:4], "windows", sf.Weighted(np.arange(50))])
def test_ops_change_no_order(order):
    plain = sf.Feed(SOURCE, 4, order=order, shard=(1, 2), last="wrap", structure="n")
    feed = sf.Feed(SOURCE, 4, order=order, shard=(1, 2), last="wrap", ops={"x": PAD})
    for numbers, batch in zip(plain, feed, strict=True):
        assert batch["n"].tolist() == numbers.tolist()
        assert_batch(batch, ROWS, PAD)


@pytest.mark.parametrize("op", [PAD, PACK])
@pytest.mark.parametrize("layout", ["dense", "gaps"])
def test_large_batches_on_several_threads(threads, op, layout):
    threads(3)
    rows = random_rows(300, 4000) + random_rows(1, 700_000, shortest=700_000) * (op == PACK)
    feed = sf.Feed(numbered(rows, layout=layout), 301, ops={"x": op}, dtypes={"x": "int64"})
    assert_batch(feed[0], rows, op, {"x": "int64"})


@pytest.mark.parametrize("side", ["right", "left"])
def test_pad_is_torchs_pad_sequence(side):
    torch = pytest.importorskip("torch")
    rows = random_rows(20, 30, "float32", (4,))
    ops = {"x": sf.Pad(-1.5, side=side)}
    for batch in sf.Feed(numbered(rows), 6, order="shuffle", ops=ops, to="torch"):
        taken = [torch.from_numpy(rows[n]) for n in batch["n"]]
        assert torch.equal(batch["x"], torch.nn.utils.rnn.pad_sequence(taken, True, -1.5, side))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"padding": True}),
        ({"multiple": 8}, {"padding": True, "pad_to_multiple_of": 8}),
        ({"length": 9}, {"padding": "max_length", "max_length": 9, "truncation": True}),
    ],
)
def test_pad_is_a_tokenizers_padding(side, ours, theirs):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(101)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w100", padding_side=side
    )
    texts = [" ".join(f"w{n}" for n in row if n != 10 and n != 1) for row in ROWS[:12]]
    source = sf.Arrays({"input_ids": sf.Ragged(tokenizer(texts)["input_ids"])})
    pad = sf.Pad(tokenizer.pad_token_id, side=side, mask="attention_mask", **ours)
    wanted = tokenizer(texts, return_tensors="np", **theirs)
    for name, array in sf.Feed(source, 12, ops={"input_ids": pad})[0].items():
        assert array.dtype == wanted[name].dtype and array.tolist() == wanted[name].tolist()


def test_pack_is_the_collator_with_flattening():
    transformers = pytest.importorskip("transformers")
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_tensors="np"
    )
    rows = random_rows(20, 30, "int64", shortest=1)
    for batch in sf.Feed(numbered(rows), 6, order="shuffle", ops={"x": PACK}):
        wanted = collate([{"input_ids": rows[n].tolist()} for n in batch["n"]])
        pairs = {
            "x": wanted["input_ids"][0],
            "positions": wanted["position_ids"][0],
            "offsets": wanted["cu_seq_lens_q"],
        }
        for name, array in pairs.items():
            assert batch[name].dtype == array.dtype and batch[name].tolist() == array.tolist()


def test_each_field_has_its_own_op_and_width():
    labels, other = [row * 2 for row in ROWS], random_rows(50, 5, seed=1)
    fields = {"x": ROWS, "labels": labels, "other": other}
    wide = np.random.default_rng(0).random((50, 3000))
    source = sf.Arrays({**{n: sf.Ragged(rows) for n, rows in fields.items()}, "wide": wide})
    ops = {"x": sf.Pad(mask="mask"), "labels": sf.Pad(-100), "other": sf.Pack()}
    feed = sf.Feed(source, 8, order="shuffle", ops=ops)
    batch, numbers = feed[2], feed.rows(2)
    assert list(batch) == ["x", "mask", "labels", "other", "wide"]
    assert batch["labels"].shape == batch["x"].shape and (batch["wide"] == wide[numbers]).all()
    for name, rows in fields.items():
        assert batch[name].tolist() == expected(rows, numbers, ops[name])["x"].tolist()


def test_structures_name_the_added_fields():
    mask, number = sf.Feed(SOURCE, 8, ops={"x": PAD}, structure=("mask", "n"))[1]
    assert mask.sum(axis=1).tolist() == [len(ROWS[n]) for n in number]
    alone = sf.Arrays(sf.Ragged([[1, 2], [3]]))
    assert sf.Feed(alone, 2, ops={0: sf.Pad()})[0].tolist() == [[1, 2], [3, 0]]
    values, mask = sf.Feed(alone, 2, ops={0: sf.Pad(mask="mask")}, dtypes={"mask": bool})[0]
    assert values.tolist() == [[1, 2], [3, 0]] and mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("op", [PAD, PACK])
def test_a_rank_with_no_rows(op):
    with pytest.warns(UserWarning, match="batch of no rows"):
        feed = sf.Feed(SOURCE[:5], 2, shard=(1, 2), order=sf.Buckets("x"), ops={"x": op})
    assert len(feed[-1]["n"]) == 0
    assert_batch(feed[-1], ROWS, op)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bfloat16", -np.inf),
        ("float16", np.nan),
        ("complex64", 2),
        ("bool", 1),
        ("uint64", 2**64 - 1),
    ],
)
def test_padding_values(dtype, value):
    pytest.importorskip("ml_dtypes")
    source = sf.Arrays(sf.Ragged(np.zeros(3, dtype), [0, 2, 3]))
    found = sf.Feed(source, 2, ops={0: sf.Pad(value)})[0]
    assert found.tobytes() == np.array([0, 0, 0, value], dtype).tobytes()


def test_out_takes_a_fixed_length():
    op = sf.Pad(length=12, mask="mask")
    out = {"x": np.full((8, 12), -1, "int32"), "mask": np.full((8, 12), -1)}
    batch = sf.Feed(SOURCE, 8, order="shuffle", ops={"x": op}, copy=False).batch(3, out=out)
    assert batch["x"] is out["x"]
    assert_batch(batch, ROWS, op)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda feed: pickle.loads(pickle.dumps(feed))])
def test_a_copy_goes_on_where_the_feed_was(clone):
    options = {"order": sf.Buckets("x", 3), "ops": {"x": PAD}, "dtypes": {"mask": "int8"}}
    feed = sf.Feed(sf.concat([SOURCE, SOURCE[::3]]), 4, **options)
    list(feed)
    for ours, theirs in zip(clone(feed), feed, strict=True):
        assert ours["n"].tolist() == theirs["n"].tolist()
        assert_batch(ours, ROWS, PAD, options["dtypes"])
    assert b"samefeed._" not in pickle.dumps(feed)


def test_a_loader_with_workers():
    pytest.importorskip("torch")
    feed = sf.Feed(SOURCE, 4, order=sf.Buckets("x", 3), ops={"x": PACK})
    batches = list(feed.loader(num_workers=2))
    assert [each["n"].tolist() for each in batches] == [feed.rows(n).tolist() for n in range(13)]
    for batch in batches:
        assert_batch(batch, ROWS, PACK)


@pytest.mark.parametrize("op", [PAD, PACK, sf.Pad(length=6)])
@pytest.mark.filterwarnings("ignore:.*each numbered .npy file is one sample")
def test_rows_that_are_decoded_for_each_batch(tmp_path, op):
    for number, row in enumerate(ROWS[:20]):
        np.save(tmp_path / f"{number:02}.npy", row)
    files = sf.open(tmp_path, {"x": next(iter(sf.open(tmp_path).schema))})
    for source in (files, sf.concat([files, sf.Arrays({"x": sf.Ragged(ROWS[20:])})])):
        feed = sf.Feed(source, 6, order=sf.Buckets("x"), ops={"x": op}, dtypes={"x": "int64"})
        for step, batch in enumerate(feed):
            assert_batch(batch | {"n": feed.rows(step)}, ROWS, op, {"x": "int64"})
        pipeline = pipeline_of(feed)
        shapes = {name: array.shape for name, array in feed[1].items()}
        assert pipeline.batcher.shapes(pipeline.slot(1)) == shapes


def test_memory_is_that_of_the_values_and_offsets():
    values, offsets = np.zeros(10**7, "uint16"), np.arange(0, 10**7 + 1, 10)
    options = {"ops": {"x": PAD}, "dtypes": {"x": "int64"}, "order": sf.Buckets("x")}
    sf.Feed(SOURCE, 32, **options)[0]  # loads the modules
    tracemalloc.start()
    sf.Feed(sf.Arrays({"x": sf.Ragged(values, offsets)}), 32, **options)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < offsets.nbytes / 4


def test_rows_beyond_2_to_the_32_values(tmp_path):
    values = np.memmap(tmp_path / "sparse", "uint8", "w+", shape=2**32 + 9)
    values[2**31 - 1 : 2**31 + 2], values[2**32 :] = [1, 2, 3], range(10, 19)
    offsets = [0, 2**31 - 1, 2**31 + 2, 2**32, 2**32 + 4, 2**32 + 9]
    source = sf.Arrays({"x": sf.Ragged(values, offsets)})
    packed = sf.Feed(source[[4, 1, 3]], 3, ops={"x": PACK})[0]
    assert packed["x"].tolist() == [14, 15, 16, 17, 18, 1, 2, 3, 10, 11, 12, 13]
    cut = sf.Feed(source, 5, ops={"x": sf.Pad(9, length=4)})[0]["x"]
    assert cut.tolist() == [[0] * 4, [1, 2, 3, 9], [0] * 4, [10, 11, 12, 13], [14, 15, 16, 17]]
    with pytest.raises(ValueError, match="counts up to 4294967305, which int32 does not hold"):
        sf.Feed(source, 5, ops={"x": sf.Pack("offsets")}, structure="offsets")[0]
    options = {"ops": {"x": PACK}, "dtypes": {"offsets": "int64"}, "structure": "offsets"}
    assert sf.Feed(source, 5, **options)[0].tolist() == offsets


@pytest.mark.stress
def test_a_batch_of_more_than_2_to_the_31_values():
    source = sf.Arrays(sf.Ragged(np.arange(1, 7, dtype="uint8"), [0, 1, 3, 6]))
    batch = sf.Feed(source, 3, ops={0: sf.Pad(length=2**30, side="left")})[0]
    assert batch[:, -3:].tolist() == [[0, 0, 1], [0, 2, 3], [4, 5, 6]]
    assert np.count_nonzero(batch) == 6


def test_offsets_that_change_later_read_nothing_outside_the_values():
    offsets = np.array([0, 2, 3])
    feed = sf.Feed(sf.Arrays(sf.Ragged(np.arange(3), offsets)), 2, ops={0: sf.Pad(9)})
    offsets[:] = [1, 10**12, -5]
    assert feed[0].tolist() == [[1, 2], [9, 9]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r"'x' has rows of different lengths.*sf\.Pad\(\)"),
        ({"ops": sf.Pad()}, TypeError, "ops must map field names"),
        ({"ops": {"x": sf.Pad}}, TypeError, r"such as sf\.Pad\(\)"),
        ({"ops": {"xx": PAD}}, ValueError, "'xx'"),
        (
            {"ops": {"n": PAD}},
            ValueError,
            r"Pad needs a ragged field, but every row of 'n' is int64",
        ),
        ({"ops": {"x": sf.Pad(mask="n")}}, ValueError, "field 'n', but that name is taken"),
        ({"ops": {"x": sf.Pad(mask="x")}}, ValueError, "field 'x', but that name is taken"),
        ({"ops": {"x": sf.Pack("a", "a")}}, ValueError, "field 'a', but that name is taken"),
        ({"ops": {"x": sf.Pad(0.5)}}, ValueError, "0.5 does not fit in field 'x', which is int32"),
        ({"ops": {"x": sf.Pad(-100)}, "dtypes": {"x": "uint16"}}, ValueError, "-100 does not fit"),
        ({"ops": {"x": sf.Pad(1e9)}, "dtypes": {"x": "float16"}}, ValueError, "does not fit"),
        ({"ops": {"x": sf.Pad(np.inf)}, "dtypes": {"x": "float8_e4m3fn"}}, ValueError, "not fit"),
        ({"ops": {"x": PAD}, "dtypes": {"lengths": bool}}, ValueError, "bool does not hold"),
        ({"ops": {"x": PAD}, "order": sf.Buckets("n")}, ValueError, "Buckets needs a ragged"),
    ],
)
def test_a_feed_that_cannot_be_right_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        sf.Feed(SOURCE, 8, **options)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "pad"}, "value must be a number"),
        ({"value": 10**400}, "too large for any dtype"),
        ({"value": -(10**5000)}, "too large for any dtype"),
        ({"length": 0}, "Pad's length"),
        ({"multiple": 0}, "Pad's multiple"),
        ({"length": 12, "multiple": 8}, "not a multiple of 8"),
        ({"side": "both"}, "Pad's side"),
        ({"mask": True}, "mask is the name of a field to add"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sf.Pad(**options)


@pytest.mark.parametrize("op", [PAD, PACK])
def test_varying_shapes_are_refused_where_shapes_are_fixed(op):
    feed = sf.Feed(SOURCE, 8, ops={"x": op})
    with pytest.raises(ValueError, match=r"fixed shapes, but field 'x' varies.*Pad's length"):
        feed.batch(0, out=feed[0])
    with pytest.raises(ValueError, match="capture needs fixed shapes"):
        feed.capture(feed[0])


def test_windows_take_no_op():
    with pytest.raises(ValueError, match="take no windows of it"):
        sf.Feed(SOURCE.windows(2), ops={"x": PAD})


def test_bind_and_export_take_the_added_fields(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = build("int64[batch, width] mask", "y = Neg(mask)", "int64[batch, width] y")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = sf.Feed(SOURCE[:9], 4, ops={"x": PAD})
    for step, binding in enumerate(feed.bind(session)):
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == (-feed[step]["mask"]).tolist()
    sf.export(feed, tmp_path / "inputs.json", "polygraphy")
    saved = list(sf.StreamingDataLoader([tmp_path / "inputs.json"]))
    assert len(saved) == 3
    for batch in saved:
        assert_batch(batch, ROWS, PAD)
