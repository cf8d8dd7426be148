"""Input batches for neural networks, made where they are used.

A batch is a pure function of (seed, step), with the same bytes on every CPU and GPU.
"""

from samefeed import _machine
from samefeed._feed import Feed
from samefeed._field import Field
from samefeed._fill import fill
from samefeed._machine import build_info, set_num_threads
from samefeed._models import inspect
from samefeed._sources import Arrays, Random
from samefeed._values import Bernoulli, Constant, Integers, Normal, Prefix, Uniform
from samefeed.compat.onnxcustom import OrtDataLoader

__all__ = [
    "Arrays",
    "Bernoulli",
    "Constant",
    "Feed",
    "Field",
    "Integers",
    "Normal",
    "OrtDataLoader",
    "Prefix",
    "Random",
    "Uniform",
    "build_info",
    "fill",
    "inspect",
    "set_num_threads",
]
__version__ = "0.1.0"

_machine.configure()
