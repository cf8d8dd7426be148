"""Arrays in pickles. NumPy's own pickles name private modules, which NumPy 1.24 lacks."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np


class _Portable(np.ndarray[Any, Any]):
    owner: object

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return np.ndarray, (0,), np.asarray(self).__reduce__()[2]


# By their owners' ids. A pickle stores a shared array once only if it meets the same object again.
_views: WeakValueDictionary[int, _Portable] = WeakValueDictionary()


def portable(value: Any, owner: object = None) -> Any:
    """A view of an array that loads as a plain one under any NumPy. Anything else is kept.

    `owner` is the tensor of which the array is itself a view, if any.
    """
    if not isinstance(value, np.ndarray):
        return value
    view = np.asarray(value).view(_Portable)
    view.owner = value if owner is None else owner
    return _views.setdefault(id(view.owner), view)
