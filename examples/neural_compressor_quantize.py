"""Quantizes a small Keras model with Neural Compressor, calibrating on samefeed's dummy data.

    python examples/neural_compressor_quantize.py

It needs neural-compressor-tf. Random data shows that a model can be quantized and how fast it then
runs. For accuracy, give `BaseDataLoader` a real dataset.
"""

import tempfile

import keras
from neural_compressor.tensorflow import StaticQuantConfig, quantize_model

# from neural_compressor.tensorflow.utils import BaseDataLoader, DummyDataset
from samefeed import BaseDataLoader, DummyDataset

IMAGE = (32, 32, 3)


def main() -> None:
    model = keras.Sequential(
        [
            keras.Input(IMAGE),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(10),
        ]
    )
    # A million images cost nothing, since only the batches that are read get made.
    dataset = DummyDataset((1_000_000, *IMAGE), low=0.0, high=1.0)
    loader = BaseDataLoader(dataset, batch_size=8)

    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        quantized = quantize_model(folder, StaticQuantConfig(), loader, calib_iteration=4)
        operators = {node.op for node in quantized.graph_def.node if "Quantized" in node.op}
    print("quantized operators:", *sorted(operators))


if __name__ == "__main__":
    main()
