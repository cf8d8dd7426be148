"""Input batches for neural networks, made where they are used.

A batch is a pure function of (seed, step), with the same bytes on every CPU and GPU.
"""

import importlib as _importlib
import typing as _typing

from samefeed import _machine
from samefeed._feed import Feed
from samefeed._feed.seeded import seeded
from samefeed._fields.dims import Dim
from samefeed._fields.distributions import (
    Bernoulli,
    Choice,
    Constant,
    Integers,
    Normal,
    Prefix,
    Uniform,
    Zipf,
)
from samefeed._fields.field import Field
from samefeed._fill import fill
from samefeed._machine import build_info, empty_cache, set_num_threads
from samefeed._orders.orders import Blocks, Weighted
from samefeed._sources import Arrays, Random, Source, concat, mix

# Loaded on first use, so that the import stays quick: each name, and its module.
_LAZY = {
    "BaseDataLoader": "compat.neural_compressor",
    "Buckets": "_orders.buckets",
    "CalibrationReader": "calibration",
    "DataLoader": "compat.polygraphy",
    "DummyDataset": "compat.neural_compressor",
    "DummyDatasetV2": "compat.neural_compressor",
    "Image": "_ops.image",
    "OrtDataLoader": "compat.onnxcustom",
    "Pack": "_ops.pack",
    "Pad": "_ops.pad",
    "Ragged": "_sources.ragged",
    "StreamingDataLoader": "compat.polygraphy",
    "bench": "_bench",
    "calibrate": "calibration",
    "compare": "_bench",
    "export": "_export",
    "inspect": "_models",
    "open": "_sources.file",
    "open_images": "_sources.image_folder",
    "to_tf_dataset": "compat._tf_data",
}
_PACKAGES = ("calibration", "compat")

if _typing.TYPE_CHECKING:
    from samefeed import calibration as calibration
    from samefeed import compat as compat
    from samefeed._bench import bench, compare
    from samefeed._export import export
    from samefeed._models import inspect
    from samefeed._ops.image import Image
    from samefeed._ops.pack import Pack
    from samefeed._ops.pad import Pad
    from samefeed._orders.buckets import Buckets
    from samefeed._sources.file import open
    from samefeed._sources.image_folder import open_images
    from samefeed._sources.ragged import Ragged
    from samefeed.calibration import CalibrationReader, calibrate
    from samefeed.compat._tf_data import to_tf_dataset
    from samefeed.compat.neural_compressor import BaseDataLoader, DummyDataset, DummyDatasetV2
    from samefeed.compat.onnxcustom import OrtDataLoader
    from samefeed.compat.polygraphy import DataLoader, StreamingDataLoader
else:  # hidden from type checkers, which would accept any name

    def __getattr__(name):
        if name in _PACKAGES:
            return _importlib.import_module(f"samefeed.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'samefeed' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"samefeed.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LAZY, *_PACKAGES})


__all__ = [
    "Arrays",
    "BaseDataLoader",
    "Bernoulli",
    "Blocks",
    "Buckets",
    "CalibrationReader",
    "Choice",
    "Constant",
    "DataLoader",
    "Dim",
    "DummyDataset",
    "DummyDatasetV2",
    "Feed",
    "Field",
    "Image",
    "Integers",
    "Normal",
    "OrtDataLoader",
    "Pack",
    "Pad",
    "Prefix",
    "Ragged",
    "Random",
    "Source",
    "StreamingDataLoader",
    "Uniform",
    "Weighted",
    "Zipf",
    "bench",
    "build_info",
    "calibrate",
    "compare",
    "concat",
    "empty_cache",
    "export",
    "fill",
    "inspect",
    "mix",
    "open",
    "open_images",
    "seeded",
    "set_num_threads",
    "to_tf_dataset",
]
__version__ = "0.2.0"

_machine.configure()
