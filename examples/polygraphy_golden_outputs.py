"""Checks an exported classifier against golden outputs, on scikit-learn's handwritten digits.

python examples/polygraphy_golden_outputs.py
"""

import sys

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, SimpleCompareFunc
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import samefeed as sf

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 64] pixels) => (float[batch, 10] probabilities) {
    scores = Gemm<transB = 1>(pixels, weights, bias)
    probabilities = Softmax(scores)
}
"""


def export(classifier: LinearDiscriminantAnalysis) -> bytes:
    model = onnx.parser.parse_model(MODEL)
    for name, array in (("weights", classifier.coef_), ("bias", classifier.intercept_)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model.SerializeToString()


def main() -> bool:
    pixels, labels = load_digits(return_X_y=True)
    pixels /= 16
    classifier = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(pixels, labels)
    golden = classifier.predict_proba(pixels)

    # Comparator takes any iterable of dicts, so a feed of real rows needs no adapter.
    source = sf.Arrays({"pixels": pixels})
    feed = sf.Feed(source, batch_size=256, order="shuffle", dtypes={"pixels": "float32"})
    runner = OnnxrtRunner(SessionFromOnnx(export(classifier)), name="exported")
    results = Comparator.run([runner], data_loader=feed)

    # A feed knows which rows each step took, so the golden outputs follow the shuffle.
    expected = [{"probabilities": golden[feed.rows(step)]} for step in range(len(feed))]
    results.add(expected, runner_name="golden")
    within_float32 = SimpleCompareFunc(atol=1e-4)
    return bool(Comparator.compare_accuracy(results, compare_func=within_float32))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
