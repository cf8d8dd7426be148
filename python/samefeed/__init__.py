"""Input batches for neural networks, made where they are used.

A batch is a pure function of (seed, step), with the same bytes on every CPU and GPU.
"""

from samefeed import _machine
from samefeed._blocks import Blocks
from samefeed._export import export
from samefeed._feed import Feed
from samefeed._field import Field
from samefeed._fill import fill
from samefeed._machine import build_info, set_num_threads
from samefeed._models import inspect
from samefeed._sources import Arrays, Random, open
from samefeed._tf_data import to_tf_dataset
from samefeed._values import Bernoulli, Constant, Integers, Normal, Prefix, Uniform
from samefeed.calibration import CalibrationReader, calibrate
from samefeed.compat.neural_compressor import BaseDataLoader, DummyDataset, DummyDatasetV2
from samefeed.compat.onnxcustom import OrtDataLoader
from samefeed.compat.polygraphy import DataLoader, StreamingDataLoader

__all__ = [
    "Arrays",
    "BaseDataLoader",
    "Bernoulli",
    "Blocks",
    "CalibrationReader",
    "Constant",
    "DataLoader",
    "DummyDataset",
    "DummyDatasetV2",
    "Feed",
    "Field",
    "Integers",
    "Normal",
    "OrtDataLoader",
    "Prefix",
    "Random",
    "StreamingDataLoader",
    "Uniform",
    "build_info",
    "calibrate",
    "export",
    "fill",
    "inspect",
    "open",
    "set_num_threads",
    "to_tf_dataset",
]
__version__ = "0.1.0"

_machine.configure()
