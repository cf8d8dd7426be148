"""Writes to the terminal. Names come from models and users, so no text is ever interpreted."""

from __future__ import annotations

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_UNWRAPPED = 10_000
_REDRAW_SECONDS = 0.1


def plain(text: str) -> str:
    """Spell out control characters, so that text cannot move the cursor or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shell_command(words: Iterable[str]) -> str:
    """Join words into one printable line that a shell splits into the same words."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def complain(kind: str, message: str, hint: str = "") -> None:
    """Write an error or a warning to stderr, with its hint on a line that is never wrapped."""
    print(f"samefeed: {kind}: {plain(message)}", file=sys.stderr)
    if hint:
        print(plain(hint), file=sys.stderr)


def table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> Table:
    """Lay out plain text. Without headings, rows are pairs of a label and a value."""
    grid = Table(
        box=box.SIMPLE_HEAD if headings else None,
        show_header=bool(headings),
        show_edge=False,
        pad_edge=False,
    )
    for index, heading in enumerate(headings or ("", "")):
        grid.add_column(heading, overflow="fold", style="" if index else "bold")
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    return grid


def show(*parts: RenderableType) -> None:
    """Write to stdout, with a blank line between parts. Only a terminal gets wrapped lines."""
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    blocks = []
    for part in parts:
        with console.capture() as capture:
            console.print(part)
        blocks.append("\n".join(line.rstrip() for line in capture.get().splitlines()))
    print("\n\n".join(blocks))


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar while stderr is a terminal, and yield the call that advances it.

    That call also draws it: a drawing thread would take the GIL in the middle of a timed step.
    """
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    if not console.is_interactive:
        yield lambda: None
        return
    task = bar.add_task(label, total=total)
    drawn = 0.0

    def advance() -> None:
        nonlocal drawn
        bar.advance(task)
        if time.monotonic() - drawn >= _REDRAW_SECONDS:
            bar.refresh()
            drawn = time.monotonic()

    with bar:
        yield advance


def _escaped(word: str) -> str:
    """Quote a word as $'...', which bash, zsh and ksh read."""
    spelled = (
        char
        if char.isprintable() and char not in "\\'"
        else "".join(f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape"))
        for char in word
    )
    return f"$'{''.join(spelled)}'"
