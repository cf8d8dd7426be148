"""Joins samples into a batch, as Neural Compressor does."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samefeed._extras import is_instance


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks arrays, in dicts by key and in tuples and lists by position.

    Scalars, strings, TensorFlow's tensors and ragged arrays come back as they were given.
    """
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence) and not isinstance(first, str | bytes | bytearray):
        return [default_collate(column) for column in zip(*batch, strict=False)]
    if isinstance(first, np.ndarray):
        try:
            return np.stack(batch)
        except (TypeError, ValueError):
            return batch
    for framework, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if all(is_instance(each, framework, name) and each.shape == first.shape for each in batch):
            return sys.modules[framework].stack(list(batch))
    return batch
