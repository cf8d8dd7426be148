"""Drop-ins for `neural_compressor.tensorflow.utils.data`. They need no TensorFlow.

docs/moving-over.md lists the differences.
"""

from samefeed.compat._neural_compressor.collate import default_collate
from samefeed.compat._neural_compressor.datasets import DummyDataset, DummyDatasetV2
from samefeed.compat._neural_compressor.loader import BaseDataLoader
from samefeed.compat._neural_compressor.sampling import (
    BatchSampler,
    IndexFetcher,
    IterableFetcher,
    IterableSampler,
    SequentialSampler,
)

__all__ = [
    "BaseDataLoader",
    "BatchSampler",
    "DummyDataset",
    "DummyDatasetV2",
    "IndexFetcher",
    "IterableFetcher",
    "IterableSampler",
    "SequentialSampler",
    "default_collate",
]

# Pickles then name this module, and keep loading when a private one moves.
for _name in __all__:
    if globals()[_name].__module__ != "samefeed":
        globals()[_name].__module__ = __name__
