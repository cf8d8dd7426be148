"""Trains a Keras classifier on a compressed HDF5 file, shuffled afresh every epoch.

python examples/keras_hdf5.py
"""

import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np

import samefeed as sf

ROWS, FEATURES, CLASSES, BATCH_SIZE, EPOCHS = 2000, 16, 4, 64, 4


def write_dataset(path: Path) -> None:
    """Clusters of points, sorted by label as real files often are, so that shuffling matters."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(CLASSES), ROWS // CLASSES)
    points = rng.normal(size=(CLASSES, FEATURES))[labels] + rng.normal(size=(ROWS, FEATURES))
    with h5py.File(path, "w") as file:
        file.create_dataset("train/points", data=points, chunks=(256, FEATURES), compression="gzip")
        file.create_dataset("train/labels", data=labels)


def train(path: Path) -> None:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(CLASSES, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])

    with sf.open(path, fields={"x": "train/points", "y": "train/labels"}) as source:
        # For a file larger than memory, order="blocks" decodes each chunk only once an epoch.
        feed = sf.Feed(
            source, BATCH_SIZE, order="shuffle", dtypes={"x": "float32"}, structure=("x", "y")
        )
        run = model.fit(sf.to_tf_dataset(feed), epochs=EPOCHS, shuffle=False, verbose=0)

    steps, accuracy = int(model.optimizer.iterations), run.history["acc"][-1]
    print(f"{steps} steps in {feed.epoch} epochs, accuracy {accuracy:.3f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clusters.h5")
        write_dataset(path)
        train(path)


if __name__ == "__main__":
    main()
