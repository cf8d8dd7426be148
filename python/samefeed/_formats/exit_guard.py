"""Lets a process end cleanly while a daemon thread is decoding."""

import atexit
import threading
from functools import cache


class _ExitGuard:
    """Keeps daemon threads out of a library once the interpreter is exiting.

    One that was stopped in there would keep h5py's lock, for which closing the file waits forever.
    In pyarrow, it would abort the process.

    A caller holds `lock`, calls `check`, and yields nothing meanwhile. This is no context manager,
    since one that is written in Python keeps its lock if Ctrl-C arrives as it ends.
    """

    def __init__(self) -> None:
        self.lock, self._shut = threading.RLock(), False
        atexit.register(self._close)

    def _close(self) -> None:
        self._shut = True
        with self.lock:
            pass

    def check(self) -> None:
        if self._shut and threading.current_thread().daemon:
            raise SystemExit  # which ends a thread quietly


@cache
def exit_guard(library: str) -> _ExitGuard:
    """Call it once the library is loaded, so that it shuts before the library's own hooks run."""
    return _ExitGuard()
