"""`out=` and `fill` take a shortcut for ordinary tensors. It must write and refuse as they do."""

import copy
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import samefeed as sf

FIELDS = {
    "x": sf.Field((2, 3), "float32"),
    "ids": sf.Field((), "int64", sf.Integers(0, 999)),
    "size": sf.Field((2,), "int16", sf.Integers(1, 99), batched=False),
}
ARRAYS = {"x": np.arange(60, dtype="f4").reshape(10, 2, 3), "ids": np.arange(10)}
FRAMEWORKS = {"numpy": np.asarray, "torch": torch.from_numpy}


@pytest.fixture(params=FRAMEWORKS)
def wrap(request):
    return FRAMEWORKS[request.param]


@pytest.fixture
def no_views(monkeypatch):
    """Shows that the shortcut is taken."""
    monkeypatch.setattr("samefeed._feed.outputs.view_of", None)


def zeros_like(batch, wrap):
    return {name: wrap(np.zeros_like(array)) for name, array in batch.items()}


def listed(batch):
    return {name: tensor.tolist() for name, tensor in batch.items()}


@pytest.mark.parametrize("source", [sf.Random(FIELDS, 10), sf.Arrays(ARRAYS)])
@pytest.mark.parametrize("to", FRAMEWORKS)
def test_every_step_lands_in_the_callers_tensors(source, to, wrap, no_views):
    feed, plain = sf.Feed(source, 4, order="shuffle", to=to), sf.Feed(source, 4, order="shuffle")
    for step in range(3):
        expected = plain.batch(step, 5)
        out = dict(reversed(zeros_like(expected, wrap).items()))
        batch = feed.batch(step, 5, out=out)
        assert list(batch) == list(expected) and all(batch[name] is out[name] for name in out)
        assert listed(out) == listed(expected)


def test_structure_and_a_seeded_transform_follow():
    transform = sf.seeded(lambda batch, context: (batch, context.step))
    feed = sf.Feed(sf.Arrays(ARRAYS), 4, structure=("ids", "x"), transform=transform)
    out = {"x": np.zeros((4, 2, 3), "f4"), "ids": np.zeros(4, "i8")}
    (ids, x), step = feed.batch(1, out=out)
    assert (ids is out["ids"], x is out["x"], step, ids.tolist()) == (True, True, 1, [4, 5, 6, 7])


def spoilt(kind, wrap):
    ids = np.zeros(4, "i8")
    x = {
        "shape": np.zeros((4, 3, 2), "f4"),
        "rank": np.zeros((4, 2, 3, 1), "f4"),
        "rows": np.zeros((5, 2, 3), "f4"),
        "dtype": np.zeros((4, 2, 3), "i4"),
        "strided": np.zeros((4, 2, 3), "f4", order="F"),
        "source": ARRAYS["x"][6:],
    }.get(kind)
    if kind == "overlap":
        memory = np.zeros(15, "i8")
        x, ids = memory[3:].view("f4").reshape(4, 2, 3), memory[:4]
    return {"ids": wrap(ids), "x": wrap(x)}


@pytest.mark.parametrize("kind", ["shape", "rank", "rows", "dtype", "strided", "source", "overlap"])
def test_what_does_not_fit_is_refused_after_a_call_that_did(kind, wrap):
    feed, out = sf.Feed(sf.Arrays(ARRAYS), 4), spoilt(kind, wrap)
    feed.batch(0, out=zeros_like(feed[0], wrap))
    before, message = listed(out), "has shape" if kind in ("rank", "rows") else kind
    with pytest.raises((TypeError, ValueError), match=message):
        feed.batch(1, out=out)
    assert listed(out) == before


def test_a_full_tensor_is_refused_for_the_short_last_batch(wrap):
    feed = sf.Feed(sf.Arrays(ARRAYS), 4)
    out = feed.batch(0, out=zeros_like(feed[0], wrap))
    with pytest.raises(ValueError, match=r"this batch needs \(2, 2, 3\)"):
        feed.batch(2, out=out)


def test_neighbours_in_one_array_do_not_overlap(wrap, no_views):
    memory = np.arange(24)
    feed = sf.Feed(sf.Arrays({"a": memory[:8], "b": memory[:8][::-1]}), 8)
    feed.batch(0, out={"b": wrap(memory[16:]), "a": wrap(memory[8:16])})
    assert memory.tolist() == [*range(8), *range(8), *range(7, -1, -1)]


def test_a_source_that_lies_within_another_hides_none_of_it(wrap):
    memory = np.arange(40)
    feed = sf.Feed(sf.Arrays({"a": memory[::10], "b": memory[1:5]}), 4)
    with pytest.raises(ValueError, match="lies in the source's array 'a'"):
        feed.batch(0, out={"a": wrap(np.zeros(4, "i8")), "b": wrap(memory[18:22])})


def into_batch(tensor):
    sf.Feed(sf.Random({"x": sf.Field((3,))}), 2).batch(0, out={"x": tensor})


def into_fill(tensor):
    sf.fill(tensor, sf.Uniform(0, 1))


@pytest.mark.parametrize("write", [into_batch, into_fill])
class TestEachWay:
    def test_autograd_learns_of_the_write(self, write):
        tensor, weight = torch.zeros(2, 3), torch.ones(2, 3, requires_grad=True)
        loss = (tensor * weight).sum()
        write(tensor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_an_inference_tensor_is_written(self, write):
        with torch.inference_mode():
            tensor = torch.zeros(2, 3)
        write(tensor)
        assert tensor.all()

    @pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")
    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: torch.zeros(2, 3)._neg_view(), "lazily"),
            (lambda: torch.zeros(2, 3).to_sparse(), "sparse"),
            (lambda: torch.zeros(2, 3).to_sparse_csr(), "sparse"),
            (lambda: torch.zeros(2, 3, device="meta"), "on meta"),
            (lambda: torch.zeros(2, 3, requires_grad=True), "requires gradients"),
            (lambda: np.frombuffer(bytes(24), "f4").reshape(2, 3), "read-only"),
            (lambda: np.zeros((2, 3), ">f4"), "byte order"),
        ],
    )
    def test_an_unusual_tensor_is_refused(self, write, make, message):
        with pytest.raises((TypeError, ValueError), match=message):
            write(make())

    def test_it_keeps_no_hold_on_the_tensor(self, write, wrap):
        tensor = wrap(np.zeros((2, 3), "f4"))
        before = sys.getrefcount(tensor)
        write(tensor)
        assert sys.getrefcount(tensor) == before


def test_one_distribution_fills_other_dtypes_shapes_names_and_seeds(wrap, no_views):
    values = sf.Integers(0, [9, 99, 999])
    for dtype, rows, name, seed in [("i8", 2, "a", 0), ("i2", 2, "a", 1), ("i2", 5, "b", 1)] * 2:
        out = sf.fill(wrap(np.zeros((rows, 3), dtype)), values, name=name, seed=seed)
        feed = sf.Feed(sf.Random({name: sf.Field((3,), dtype, values)}), rows, seed=seed)
        assert out.tolist() == feed[0][name].tolist()
    with pytest.raises(ValueError, match="needs a last axis of 3"):
        sf.fill(wrap(np.zeros((3, 5), "i2")), values)


def test_a_distribution_that_has_filled_is_still_a_plain_value():
    values = sf.Constant([1, 2])
    stored = pickle.dumps(values)
    sf.fill(np.empty((2, 2)), values)
    assert pickle.dumps(values) == stored and copy.deepcopy(values) == values


def test_a_constant_keeps_no_copy_of_a_large_output():
    values, out = sf.Constant(np.arange(1024)[:, None]), np.empty((1024, 1024), "f4")
    tracemalloc.start()
    try:
        sf.fill(out, values)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < out.nbytes / 10 and out[-1, 0] == 1023
