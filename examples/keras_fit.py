"""Trains a Keras model through tf.data, from a torch DataLoader and then from a Feed.

    python examples/keras_fit.py

It needs the `tensorflow` and `torch` extras.
"""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import samefeed as sf

ROWS, FEATURES, BATCH_SIZE, EPOCHS = 1000, 8, 64, 3


def fit(name: str, loader: Iterable[Any]) -> None:
    # The loader batches and shuffles, so the dataset needs neither .batch() nor .shuffle().
    dataset = sf.to_tf_dataset(loader).prefetch(2)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    losses = model.fit(dataset, epochs=EPOCHS, shuffle=False, verbose=0).history["loss"]
    steps = int(model.optimizer.iterations)
    print(f"{name}: {steps} steps, loss {losses[0]:.4f} to {losses[-1]:.4f}")


def main() -> None:
    x = sf.fill(np.empty((ROWS, FEATURES), np.float32), sf.Normal(0.0, 1.0))
    y = x.sum(axis=1, keepdims=True)

    rows = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    fit("torch DataLoader", DataLoader(rows, BATCH_SIZE, shuffle=True))
    fit("Feed", sf.Feed(sf.Arrays((x, y)), BATCH_SIZE, order="shuffle"))


if __name__ == "__main__":
    main()
