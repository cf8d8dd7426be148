"""`feed.bind` with a real ONNX Runtime session on the CPU."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import samefeed as sf

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
doubled (float[n, 3] x, bool[n] keep) => (float[n, 3] y, bool[n] dropped) {
    y = Add(x, x)
    dropped = Not(keep)
}
"""
DATA = {"x": np.arange(30, dtype="f4").reshape(10, 3), "keep": np.arange(10) < 5, "label": [0] * 10}


@pytest.fixture(scope="module")
def session():
    return onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())


@pytest.mark.parametrize("copy", [True, False])
def test_each_step_keeps_its_own_outputs(session, copy):
    feed, outputs = sf.Feed(sf.Arrays(DATA), 4, copy=copy, to="torch"), []
    for binding in list(feed.bind(session)):
        session.run_with_iobinding(binding)
        outputs.append(binding.get_outputs())
    y, dropped = (np.concatenate([step[i].numpy() for step in outputs]) for i in range(2))
    np.testing.assert_array_equal(y, 2 * DATA["x"])
    np.testing.assert_array_equal(dropped, ~DATA["keep"])
    assert feed.epoch == 1


@pytest.mark.parametrize(
    ("dtype", "onnx_name"),
    [("uint16", "uint16"), ("float16", "float16"), ("bfloat16", "bfloat16"), ("int64", "int64")],
)
@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (0,)])
def test_a_binding_keeps_its_batch_after_the_feed(dtype, onnx_name, shape):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({onnx_name}[] x) => (float[] y) '
    model = onnx.parser.parse_model(text + "{y = Cast<to = 1>(x)}")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    source = sf.Random({"x": sf.Field(shape, dtype, sf.Integers(0, 99))}, 9)
    bindings = list(sf.Feed(source, 4).bind(session))
    for binding, batch in zip(bindings, sf.Feed(source, 4), strict=True):
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == batch["x"].astype("f4").tolist()


def test_a_feed_that_does_not_fit_is_refused(session):
    with pytest.raises(ValueError, match=r"input 'keep'.*did you mean 'kept'"):
        sf.Feed(sf.Arrays({"x": DATA["x"], "kept": DATA["keep"]})).bind(session)
    with pytest.raises(TypeError, match=r"dtypes=\{'x': 'float32'\}"):
        sf.Feed(sf.Arrays(DATA), dtypes={"x": "float64"}).bind(session)
    with pytest.raises(ValueError, match="transform"):
        sf.Feed(sf.Arrays(DATA), transform=dict).bind(session)
