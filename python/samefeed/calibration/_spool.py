"""Batches on disk, in a file that has no name and so never outlives the process."""

import os
import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from samefeed._dtypes import Array
from samefeed._errors import byte_count

MOST_BATCHES = 1_000_000
_CURE = "if they never end, say how many `steps` to take"


@contextmanager
def naming_the_disk() -> Iterator[None]:
    """For writes to temporary files, whose errors do not say which disk is full."""
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror}; point TMPDIR at a larger disk"
        raise OSError(error.errno, reason, tempfile.gettempdir()) from None


class Spool:
    """Reads move no file position, so threads, copies and forked children may share it."""

    def __init__(self, batches: Iterable[dict[str, Array]] = ()) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, prefix="samefeed-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        self._ends = array("q", [0])
        for batch in batches:
            self.append(batch)

    def append(self, batch: dict[str, Array]) -> None:
        if len(self) == MOST_BATCHES:
            raise ValueError(f"there are more than {MOST_BATCHES:,} batches; {_CURE}")
        record = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
        if self._ends[-1] + len(record) > self._room:
            raise OSError(
                f"{len(self) + 1} batches need more than {byte_count(self._room)}, half of the "
                f"free space in {tempfile.gettempdir()}; {_CURE}, and else point TMPDIR at a "
                "larger disk"
            )
        left = memoryview(record)
        with naming_the_disk():
            while left:
                left = left[self._file.write(left) :]
        self._ends.append(self._ends[-1] + len(record))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, Array]:
        start, end = self._ends[index], self._ends[index + 1]
        record = b""
        while start + len(record) < end:  # one read stops at 2 GiB
            done = len(record)
            record += os.pread(self._file.fileno(), end - start - done, start + done)
        batch: dict[str, Array] = pickle.loads(record)
        return batch
