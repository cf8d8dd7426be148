"""The `samefeed` command."""

from samefeed._cli.app import main

__all__ = ["main"]
