"""What row `r` holds: generated, or resident."""

from samefeed._sources.arrays import Arrays
from samefeed._sources.base import Source
from samefeed._sources.random import Random

__all__ = ["Arrays", "Random", "Source"]
