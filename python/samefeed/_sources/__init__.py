"""What row `r` holds: generated, resident, or in a `file`, which is loaded on first use."""

from samefeed._sources.arrays import Arrays
from samefeed._sources.base import Source
from samefeed._sources.random import Random

__all__ = ["Arrays", "Random", "Source"]
