"""What row `r` holds: generated, resident, or in a file."""

from samefeed._sources.arrays import Arrays
from samefeed._sources.base import Source
from samefeed._sources.file import open
from samefeed._sources.random import Random

__all__ = ["Arrays", "Random", "Source", "open"]
