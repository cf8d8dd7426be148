"""One pass of `OrtDataLoader`, beside onnxcustom's own class."""

import onnxruntime
import pytest
from onnx import parser
from onnxcustom.training.data_loader import OrtDataLoader as Original

from samefeed import OrtDataLoader
from workloads import BATCH, ROWS, drain, table

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
product (float[rows, columns] X, float[rows, 1] y) => (float[rows, columns] z) { z = Mul(X, y) }
"""


@pytest.mark.parametrize("order", ["random", "sequential"])
@pytest.mark.parametrize("method", ["iter_bind", "iter_ortvalue", "iter_numpy"])
def test_one_pass(compare, method, order):
    x, _ = table()
    y = x.sum(axis=1)
    session = onnxruntime.InferenceSession(
        parser.parse_model(MODEL).SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def one_pass(kind):
        loader = kind(x, y, batch_size=BATCH, random_iter=order == "random")
        binding = session.io_binding()._iobinding
        arguments = (binding, ["X", "y", "rate"]) if method == "iter_bind" else ()
        batches = getattr(loader, method)
        assert sum(1 for _ in batches(*arguments)) == -(-ROWS // BATCH)
        return lambda: drain(batches(*arguments))

    compare(
        f"`{method}`, {order}",
        one_pass(OrtDataLoader),
        {"onnxcustom": one_pass(Original)},
        None if method == "iter_numpy" else {"onnxcustom": 1.0},
    )
