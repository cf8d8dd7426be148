"""Where to clip an activation, from counts whose size does not depend on the rows.

Zeros are never counted: they are exact at any scale, and would hide the rest of a sparse tensor.
"""

import numpy as np

from samefeed._dtypes import Array

_DROPPED_BITS = 15  # of a float32, which leaves 256 bins for each power of two
BINS = 2048
LEVELS = 128  # of INT8, on one side of zero
_EMPTY_LEVEL = 1e-4  # stands for a count of none
_NEGLIGIBLE_DIVERGENCE = 1e-4


class Magnitudes:
    """A histogram by the leading bits of each float, so it needs no range in advance."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << (31 - _DROPPED_BITS), np.int64)

    def add(self, magnitudes: Array) -> None:
        keys = magnitudes[magnitudes > 0].view(np.int32) >> _DROPPED_BITS
        if keys.size:
            lowest = int(keys.min())
            counts = np.bincount(keys - lowest)
            self._counts[lowest : lowest + len(counts)] += counts

    def percentile(self, percent: float) -> float:
        """Rounded down to a value that was seen, then up by at most 0.4%."""
        below = np.cumsum(self._counts)
        rank = int((below[-1] - 1) * percent / 100)
        key = int(np.searchsorted(below, rank, side="right"))
        return float(np.int32(((key + 1) << _DROPPED_BITS) - 1).view(np.float32))


class Bins:
    """Equal bins from zero to `top`, and one more for all that lies above."""

    def __init__(self, top: float) -> None:
        self._top = top
        self._counts = np.zeros(BINS + 1, np.int64)

    def add(self, magnitudes: Array) -> None:
        seen = magnitudes[magnitudes > 0]
        places = (np.minimum(seen, self._top) / self._top * BINS).astype(np.intp)
        self._counts[:BINS] += np.bincount(np.minimum(places, BINS - 1), minlength=BINS)
        above = int(np.count_nonzero(seen > self._top))
        self._counts[BINS - 1 :] += (-above, above)

    def least_divergent(self) -> float:
        """The narrowest threshold that loses next to no more information than the best."""
        lost = divergences(self._counts)
        slack = _NEGLIGIBLE_DIVERGENCE + 2 / self._counts.sum()  # one value decides nothing
        return self._top * (LEVELS + int(np.argmax(lost <= lost.min() + slack))) / BINS


def divergences(counts: Array) -> Array:
    """The Kullback-Leibler divergence of quantizing the first LEVELS, LEVELS + 1, ... BINS bins.

    As in TensorRT's method, the reference has the clipped values in its last bin, and each level
    spreads what it holds over its occupied bins. The quantized side is not normalised again, or
    clipping nearly everything into one bin would seem free.
    """

    def running(values: Array) -> Array:
        return np.concatenate([[0], np.cumsum(values, dtype=np.float64)])

    def n_log_n(values: Array) -> Array:
        product: Array = values * np.log(np.maximum(values, 1))
        return product

    total, kept = counts.sum(), np.arange(LEVELS, BINS + 1)
    edges = kept[:, None] * np.arange(LEVELS + 1) // LEVELS
    quantized = np.diff(running(counts)[edges])
    occupied = np.diff(running(counts > 0)[edges])
    clipped, last = total - running(counts)[kept], counts[kept - 1]
    occupied[:, -1] += (last == 0) & (clipped > 0)
    reference = quantized.copy()
    reference[:, -1] += clipped

    own = running(n_log_n(counts))[kept - 1] + n_log_n(last + clipped)
    spread = np.maximum(quantized, _EMPTY_LEVEL) / np.maximum(occupied, 1)
    lost: Array = (own - (reference * np.log(spread)).sum(axis=1)) / total
    return lost
