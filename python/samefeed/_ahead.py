"""Runs slow loading in the background, a little ahead of its use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_DEPTH = 2


def map_ahead(load: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
    """Like `map`. An error arrives with its own item, and the thread ends with the iterator."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(1, "samefeed")
    pending: deque[Future[_Out]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > _DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
