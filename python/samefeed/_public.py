"""Marks what is exported from the top of the package."""

from typing import TypeVar

_T = TypeVar("_T")


def public(exported: _T) -> _T:
    """Pickles then name `samefeed.X`, and keep loading when a private module moves."""
    exported.__module__ = "samefeed"
    return exported
