"""`stream=`: a feed or a fill works on the caller's stream."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import controls
import driver
import numpy as np
import pytest
from test_hand_over import HOST, NEW_STEPS, SOURCE, address, check_on, late
from twins import same_batch, same_bytes

import samefeed as sf

pytestmark = pytest.mark.gpu


def feed_on(stream, to="dlpack", device="cuda"):
    return sf.Feed(SOURCE, 4, device=device, to=to, stream=stream)


@pytest.mark.parametrize("form", ["handle", "numpy", "protocol", "attribute", "cupy"])
def test_a_batch_is_queued_on_the_stream_in_any_form(form, framework):
    stream = driver.Stream()
    given = {
        "handle": stream.handle,
        "numpy": np.uint64(stream.handle),
        "protocol": stream,
        "attribute": SimpleNamespace(__cuda_stream__=(0, stream.handle)),
        "cupy": framework.cuda.Stream(stream.handle),
    }[form]
    feed, step = feed_on(given), next(NEW_STEPS)
    driver.own_stream().stall()
    for name, buffer in feed[step].items():
        check_on(stream, address(buffer.__dlpack__(stream=-1)), HOST[step][name])


def test_a_buffer_is_handed_over_from_the_given_stream():
    stream, reader = driver.Stream(), driver.Stream()
    batch, expected = late(feed_on(stream), stream)
    check_on(reader, address(batch["x"].__dlpack__(stream=reader.handle)), expected["x"])
    for to in ("dlpack", "ort"):
        batch, expected = late(feed_on(stream, to), stream)
        check_on(reader, batch["x"].data_ptr(), expected["x"])
    same_batch(*late(feed_on(stream), stream))


def test_a_buffer_notes_the_stream_that_its_consumer_named():
    buffer, reader = feed_on(None)[0]["x"], driver.Stream().handle
    assert buffer._reader is None
    for named, noted in [(reader, reader), (None, 1), (-1, None), (2, 2)]:
        buffer.__dlpack__(stream=named)
        assert buffer._reader == noted


def test_a_frameworks_tensors_are_allocated_for_the_stream(framework):
    stream, current = driver.Stream(), framework.current
    for name, array in feed_on(stream, "cupy")[35].items():
        assert array.allocated_for == stream.handle
        same_bytes(array.read_on(stream), HOST[35][name])
    assert framework.current is current


@pytest.mark.parametrize("given", [False, True])
def test_a_frameworks_tensors_are_refilled_in_their_streams_order(framework, given, monkeypatch):
    stream = driver.Stream()
    feed = feed_on(stream if given else None, "cupy")
    out = feed[0]
    monkeypatch.setattr("samefeed._feed.outputs.view_of", None)  # the shortcut must serve
    for step in (33, 34):
        if not given:
            stream = framework.current = driver.Stream()
        feed.batch(step, out=out)
        for name, array in out.items():
            same_bytes(array.read_on(stream), HOST[step][name])


def test_a_feed_for_onnx_runtime_finishes_a_frameworks_tensors_too(framework):
    stream = driver.Stream()
    feed, out = feed_on(stream, "ort"), feed_on(stream, "cupy")[0]
    stream.stall()
    feed.batch(34, out=out)
    for name, array in out.items():
        same_bytes(array.read_on(driver.Stream()), HOST[34][name])


def test_the_stream_lives_as_long_as_the_feed_or_a_buffer():
    stream = driver.Stream()
    feed, alive = feed_on(stream), weakref.ref(stream)
    del stream
    buffer = feed[0]["x"]
    del feed
    gc.collect()
    assert alive() is not None
    del buffer
    assert alive() is None


def test_a_pickle_holds_no_stream():
    stored = pickle.dumps(feed_on(driver.Stream()))
    assert stored == pickle.dumps(feed_on(None))
    same_batch(pickle.loads(stored)[36], HOST[36])


@pytest.mark.standin
def test_any_tensor_is_filled_on_the_stream_with_no_wait():
    stream, expected = driver.Stream(), HOST[37]["x"]
    feed, memories = feed_on(stream), [driver.Memory(size=expected.nbytes) for _ in range(2)]
    first, second = (driver.Foreign(memory, expected.shape, np.float32) for memory in memories)
    out = feed[0] | {"x": first}
    with controls.counted() as calls:
        feed.batch(37, out=out)
        sf.fill(second, sf.Normal(0, 1), name="x", start=37 * expected.size, stream=stream)
    assert calls.work == {"cudaLaunchKernelEx": 2}
    for memory in memories:
        check_on(stream, memory.pointer, expected)


def test_a_buffer_filled_on_another_stream_is_ordered_on_both_sides():
    buffer, reader, expected = feed_on(None)[0]["x"], driver.Stream(), HOST[38]["x"]
    sf.fill(
        buffer, sf.Normal(0, 1), name="x", start=38 * expected.size, stream=driver.Stream().stall()
    )
    check_on(reader, address(buffer.__dlpack__(stream=reader.handle)), expected)
    same_bytes(buffer.numpy(), expected)


@pytest.mark.parametrize("to", ["dlpack", "ort"])
def test_a_capture_is_on_the_feeds_stream(to):
    stream = driver.Stream()
    feed = feed_on(stream, to)
    out = feed[9]
    pointer = out["x"].data_ptr()
    with driver.Graph(stream) as graph:
        feed.capture(out)
    for step in range(3):
        graph.replay()
        check_on(stream, pointer, HOST[step]["x"])


def test_what_is_no_stream_is_refused(framework):
    for wrong in ("0", 1.0, True, object()):
        with pytest.raises(TypeError, match="stream must be a CUDA stream's handle"):
            feed_on(wrong)
    with pytest.raises(ValueError, match="stream must be at least 0"):
        feed_on(-1)
    with pytest.raises(TypeError, match="has version 1"):
        feed_on(SimpleNamespace(__cuda_stream__=lambda: (1, 0)))
    with pytest.raises(ValueError, match="belongs to cuda:1, but this work is on cuda:0"):
        feed_on(framework.cuda.Stream(7, device_id=1), device="cuda:0")
    with pytest.raises(ValueError, match="this work is on the CPU"):
        feed_on(0, device="cpu")
    with pytest.raises(ValueError, match="this work is on the CPU"):
        sf.fill(np.empty(3), sf.Uniform(0, 1), stream=0)


def test_plain_cuda_is_the_streams_device(framework, second_device):
    stream = framework.cuda.Stream(driver.Stream(second_device).handle, second_device)
    batch = feed_on(stream)[39]
    assert batch["x"].device == f"cuda:{second_device}"
    same_batch(batch, HOST[39])


def test_a_producer_is_asked_for_the_stream_that_will_write():
    class Producer:
        def __init__(self, buffer):
            self.__dlpack_device__, self.buffer = buffer.__dlpack_device__, buffer

        def __dlpack__(self, stream=None, max_version=None):
            return self.buffer.__dlpack__(stream=stream, max_version=max_version)

    stream, step = driver.Stream(), next(NEW_STEPS)
    feed, expected = feed_on(stream), HOST[step]["x"]
    for write in (
        lambda out: feed.batch(step, out={"x": out}),
        lambda out: sf.fill(out, sf.Normal(0, 1), name="x", start=step * 600, stream=stream),
    ):
        buffer = late(feed_on(None))[0]["x"]
        write(Producer(buffer))
        assert buffer._reader == stream.handle
        stream.wait()
        same_bytes(buffer.numpy(), expected)


@pytest.mark.standin
def test_a_fill_with_an_array_constant_waits_for_nothing(framework):
    outs = [framework.empty((5, 3), np.int32) for _ in range(4)]
    sf.fill(outs[0], sf.Integers(0, 1))
    with controls.counted() as calls:
        for i, out in enumerate(outs):
            sf.fill(out, sf.Constant([i, 2, 3]))
    assert not calls.blocking and "cuCtxRecordEvent" not in calls
    for i, out in enumerate(outs):
        assert out.read_on(framework.current).tolist() == [[i, 2, 3]] * 5


def test_array_constants_on_several_streams_keep_their_own_values():
    streams = [driver.Stream() for _ in range(3)]
    memories = [driver.Memory(size=24) for _ in streams]
    for i, (stream, memory) in enumerate(zip(streams, memories, strict=True)):
        out = driver.Foreign(memory, (2, 3), np.int32)
        sf.fill(out, sf.Constant([i, 5, 6]), stream=stream if i else stream.stall())
    for i, (stream, memory) in reversed(list(enumerate(zip(streams, memories, strict=True)))):
        assert stream.read(memory.pointer, (2, 3), np.int32).tolist() == [[i, 5, 6]] * 2
