"""Divides the data into rows to calibrate on and rows that are held out to measure the error."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np

from samefeed._data_mapping import Fit
from samefeed._feed import Feed
from samefeed._fields import field_at
from samefeed._sources import Random
from samefeed.calibration._padding import CalibrationBatch, real_places

# Takes a label and a total, and yields the call that counts one more done.
StageProgress = Callable[[str, int], AbstractContextManager[Callable[[], None]]]
_ONE_ASIDE_IN, _MAX_ASIDE = 10, 512
_ONE_TUNING_IN, _MAX_TUNING = 4, 64
_MAX_FEEDS = _MAX_HASHED = 64


class _Units(NamedTuple):
    units: Callable[[], Iterator[int]]
    size: int

    @classmethod
    def of(cls, units: Sequence[int]) -> "_Units":
        return cls(units.__iter__, len(units))


class RowReader:
    """Reads data by units: single rows, or whole batches if those cannot be cut.

    Where the model takes any number of rows, none is repeated to fill a batch, and rows that hold
    padding run one at a time. So no result depends on a row's neighbours.
    """

    def __init__(
        self,
        fit: Fit,
        seed: int,
        masks: Mapping[str, bool],
        accepts: Callable[[CalibrationBatch], bool],
        progress: StageProgress,
    ) -> None:
        """`masks` are those of `token_masks`, and `accepts` tries a batch on the model."""
        self.fit, self.progress, self._seed = fit, progress, seed
        self.masks = {name: marks for name, marks in masks.items() if name in fit.fitted}
        self._generated = lru_cache(_MAX_FEEDS)(self._generated_at)
        size = fit.description.batch_size
        # A model may declare an open batch axis, and still reshape to one size.
        self._any_size = bool(fit.batch_axes and fit.fitted) and (
            size == 1 or accepts(self._read([0], 1))
        )
        whole = (
            not fit.fitted
            or any(each.axis is None for each in fit.fitted.values())
            or (fit.shapes_vary and not self._any_size)
        )
        self.unit_rows = size if whole and fit.samples % size == 0 else 1
        self.batch_units = size // self.unit_rows
        self.units = fit.samples // self.unit_rows
        self.outliers: set[int] = set()  # never repeated, since they would no longer be rare

    def runs(self, part: _Units, singly: bool = False) -> Iterator[list[CalibrationBatch]]:
        """For each step through `part`, the runs that it takes."""
        remaining, singly = part.units(), self._any_size and (singly or self.fit.shapes_vary)
        while chosen := list(islice(remaining, self.batch_units)):
            if not singly:
                batch = self._filled(chosen, part)
                if not (self._any_size and len(chosen) > 1 and batch.has_padding):
                    yield [batch]
                    continue
            yield [self._read([unit], 1, self.unit_rows) for unit in chosen]

    def batches(self, label: str, part: _Units, singly: bool = False) -> Iterator[CalibrationBatch]:
        with self.progress(label, self.steps(part)) as advance:
            for runs in self.runs(part, singly):
                yield from runs
                advance()

    def steps(self, part: _Units) -> int:
        return -(-part.size // self.batch_units)

    def full_batch(self, part: _Units) -> CalibrationBatch:
        """As the model would be used: of the batch size, and padded if need be."""
        chosen = list(islice(part.units(), 1 if self.fit.shapes_vary else self.batch_units))
        return self._read(list(islice(cycle(chosen), self.batch_units)), 1, self.unit_rows)

    def hashes(self, batch: CalibrationBatch) -> Iterator[int]:
        """Of each row's data."""
        tensors = [(batch.inputs[n], each.axis) for n, each in sorted(self.fit.fitted.items())]
        for at in range(batch.unpadded):
            parts = (array if axis is None else array.take([at], axis) for array, axis in tensors)
            yield hash(tuple(tuple(p.flat) if p.dtype.hasobject else p.tobytes() for p in parts))

    def sample_of_hashes(self) -> list[int]:
        part = _Units.of(range(0, self.units, -(-self.units // _MAX_HASHED)))
        batches = chain.from_iterable(self.runs(part, singly=True))
        return [each for batch in batches for each in self.hashes(batch)]

    def _filled(self, chosen: list[int], part: _Units) -> CalibrationBatch:
        units = list(chosen)
        if not self._any_size and (lacking := self.batch_units - len(chosen)):
            ordinary = (unit for unit in part.units() if unit not in self.outliers)
            units += islice(cycle(list(islice(ordinary, lacking)) or chosen), lacking)
        return self._read(units, len(chosen), self.unit_rows)

    def _read(self, units: list[int], unpadded: int, unit_rows: int = 1) -> CalibrationBatch:
        rows = [unit * unit_rows + at for unit in units for at in range(unit_rows)]
        numbers, padding = np.array(rows, np.uint64), self.fit.padding
        inputs = self._generated(**padding.sizes(numbers) if padding else {})[units[0]]
        for name, axis in (self.fit.batch_axes or {}).items():
            if name in inputs and axis is not None:
                inputs[name] = inputs[name].take(range(len(rows)), axis)
        inputs |= self.fit.read(numbers)
        real = real_places(self.masks, inputs, len(rows))
        real = real or (padding.real_places(numbers) if padding else [])
        return CalibrationBatch(inputs, rows, unpadded * unit_rows, real)

    def _generated_at(self, **widths: int) -> Feed:
        """The inputs that the data lacks, for a batch that is padded to these widths."""
        fit, fields = self.fit, {}
        for name, field in fit.description.fields.items():
            if name not in (*fit.fitted, *(fit.padding.derived if fit.padding else ())):
                shape, values = field_at(field, widths) if widths else (field.shape, field.values)
                fields[name] = replace(field, shape=shape, values=values)
        return Feed(Random(fields), fit.description.batch_size, seed=self._seed)


class RowSplit:
    """The rows to calibrate on, and those to measure on: of `others`, or else some held out.

    Some of the calibration rows are for *tuning*: choices are tried on them. `seen_share` is that
    of `others` which are among the calibration rows, from a sample.
    """

    def __init__(
        self, rows: RowReader, others: RowReader | None, steps: int | None, seed: int
    ) -> None:
        self._rows, self._measured, self.progress = rows, others or rows, rows.progress
        self._taken = rows.units if steps is None else min(rows.units, steps * rows.batch_units)
        self.seen_share = 0.0
        if rows.fit.fitted:
            self._read_all(others)

        wanted = max(min(self._taken // _ONE_ASIDE_IN, _MAX_ASIDE // rows.unit_rows), 1)
        drawn = self._drawn(wanted + _MAX_TUNING + len(rows.outliers), seed)
        # Never an extreme: min-max has to see an outlier wherever it lies.
        ordinary = [unit for unit in drawn if unit not in rows.outliers]
        aside = [] if others else (ordinary or drawn)[: min(wanted, self._taken - 1)]
        left = self._taken - len(aside)
        most = max(min(left // _ONE_TUNING_IN, _MAX_TUNING // rows.unit_rows), min(left - 1, 1))
        tuning = ordinary[len(aside) :][:most]

        apart = {*aside, *tuning}
        self._rest = _Units(
            lambda: (unit for unit in self._all() if unit not in apart), left - len(tuning)
        )
        self._tuning = _Units.of(sorted(tuning))
        self._aside = _Units.of(range(others.units) if others else sorted(aside))
        self.calibrated = left * rows.unit_rows
        self.aside = self._aside.size * self._measured.unit_rows
        self.tuning = self._tuning_part.size * rows.unit_rows

    @property
    def _tuning_part(self) -> _Units:
        return self._tuning if self._tuning.size else self._rest

    @property
    def _validation(self) -> _Units:
        """The calibration rows, if there were too few to split."""
        return self._aside if self.aside else self._rest

    def for_calibration(
        self, label: str, with_tuning: bool = True
    ) -> Iterator[tuple[CalibrationBatch, bool]]:
        """Each batch, and whether its rows are tuning rows."""
        parts = [self._rest, self._tuning][: 1 + with_tuning]
        with self.progress(label, sum(map(self._rows.steps, parts))) as advance:
            for part in parts:
                for runs in self._rows.runs(part):
                    yield from ((batch, part is self._tuning) for batch in runs)
                    advance()

    def for_tuning(self, label: str | None = None) -> Iterator[CalibrationBatch]:
        if label is None:
            return chain.from_iterable(self._rows.runs(self._tuning_part, singly=True))
        return self._rows.batches(label, self._tuning_part, singly=True)

    def for_validation(self, label: str) -> Iterator[CalibrationBatch]:
        return self._measured.batches(label, self._validation, singly=True)

    def for_timing(self) -> CalibrationBatch:
        return self._measured.full_batch(self._validation)

    def _all(self) -> Iterator[int]:
        return map(self._spread, range(self._taken))

    def _spread(self, index: int) -> int:
        """A subset is spaced evenly over the data, which may be sorted by class."""
        return index * self._rows.units // self._taken

    def _drawn(self, count: int, seed: int) -> list[int]:
        feed = Feed(Random({}, self._taken), min(count, self._taken), order="shuffle", seed=seed)
        return [self._spread(index) for index in feed.rows(0).tolist()]

    def _read_all(self, others: RowReader | None) -> None:
        """Finds the first unit with each input's largest magnitude, or one that is not finite."""
        largest: dict[str, tuple[float, int]] = {}
        sample = others.sample_of_hashes() if others else []
        unseen = set(sample)
        for batch in self._rows.batches("Reading", _Units(self._all, self._taken)):
            if unseen:
                unseen.difference_update(self._rows.hashes(batch))
            for name, fitted in self._rows.fit.fitted.items():
                array = batch.inputs[name]
                if array.size == 0 or array.dtype.kind in "OSU" or name in self._rows.masks:
                    continue
                array = array[None] if fitted.axis is None else np.moveaxis(array, fitted.axis, 0)
                magnitudes = np.abs(array if array.dtype.kind == "f" else array.astype(np.float64))
                at = int(magnitudes.argmax())  # which prefers NaN
                value = float(magnitudes.flat[at])
                value = np.inf if np.isnan(value) else value
                if name not in largest or value > largest[name][0]:
                    row = batch.rows[np.unravel_index(at, array.shape)[0]]
                    largest[name] = value, row // self._rows.unit_rows
        self._rows.outliers = {unit for _, unit in largest.values()}
        self.seen_share = sum(each not in unseen for each in sample) / max(len(sample), 1)
