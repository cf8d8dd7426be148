"""CSV, TSV and JSON Lines. DuckDB decodes a file when it is opened, and the result is mapped.

What is ours is to refuse where DuckDB would guess: about rows above the header, rows with too
many cells, and numbers that it leaves as text.
"""

import csv
import re
import shutil
import tempfile
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from samefeed._extras import require
from samefeed._formats.arrow import BatchTable, arrow_errors, null_error, pa
from samefeed._formats.arrow_ipc import spooled
from samefeed._formats.table import OpenOptions, Pieces, open_regular
from samefeed._formats.tabular import SEPARATORS

pc = require("pyarrow.compute")

_BATCH_ROWS = 1 << 16
_MAX_LINE_BYTES = 16 << 20
_MAX_TITLE_ROWS = 20
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",  # else it spills into the working folder
}
_CSV = {"comment": "", "max_line_size": _MAX_LINE_BYTES}
# Types come from the whole file. Dates stay text, since 01/02/2024 has two meanings.
_CSV_TYPES = {"sample_size": -1, "auto_type_candidates": ["BOOLEAN", "BIGINT", "DOUBLE", "VARCHAR"]}
_DIALECT = "Delimiter, Quote, Escape, SkipRows, HasHeader, Columns"
_JSON = {"format": "newline_delimited", "records": "true"}
_JSON_TYPES = {"sample_size": -1, "map_inference_threshold": -1, "field_appearance_threshold": 0}
_GUESSED_FROM_TEXT = re.compile(r"^(DATE|TIME[A-Z_ ]*|UUID)\b")

_NUMBER = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_MISSING = r"(?i)^\s*(|na|n/a|n\.a\.|nan|null|none|nil|\\N|<na>|#[a-z/0]+[!?]?|-+|\?|\.)\s*$"
_BOOLEAN = r"(?i)^\s*(true|false)\s*$"
_NOT_FINITE = r"(?i)^\s*[-+]?inf(inity)?\s*$"
_DECIMAL_COMMA = re.compile(r"\s*[-+]?[\d. ]+,\d+([eE][-+]?\d+)?\s*")
_THOUSANDS = re.compile(r"-?(0|[1-9]\d{0,2}(\.\d{3})?)")
_DOTTED = r"^\d+\.\d\d?\.\d+$|^\d+(\.\d+){3}$"  # a date, a version or an address
# As a locale or a spreadsheet writes one: 1,5 or 1 234.5 or $12 or (3) or 45%.
_SPELLED_NUMBER = (
    r"^[\s\x{a0}'(+\x{2212}\p{Sc}-]*\d+([.,'\x{2019} \x{a0}\x{202f}]\d+)*([eE][-+]?\d+)?"
    r"[\s\x{a0})%\p{Sc}-]*$"
)


@contextmanager
def _without_mark(options: OpenOptions) -> Iterator[BinaryIO]:
    """Before 2.0.1, which Python 3.10 cannot have, DuckDB refuses JSON with a byte-order mark."""
    with open_regular(options.path) as file:
        if not options.head.startswith(BOM_UTF8):
            yield file
            return
        with tempfile.TemporaryFile(prefix="samefeed-") as copy:
            file.seek(len(BOM_UTF8))
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


@contextmanager
def _scanning(path: Path, opened: AbstractContextManager[BinaryIO]) -> Iterator[Callable[..., Any]]:
    """Calls DuckDB's functions on the file, by a name in which it finds no pattern or address."""
    duckdb = require("duckdb")
    with opened as file, closing(duckdb.connect(config=_SETTINGS)) as connection:
        alias = f"/dev/fd/{file.fileno()}"

        def scan(function: str, **options: Any) -> Any:
            listed = "".join(f", {name} = {_literal(value)}" for name, value in options.items())
            return connection.sql(f"FROM {function}('{alias}'{listed})")

        try:
            connection.execute("SET enable_progress_bar = false")
            yield scan
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError, csv.Error) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{path} cannot be read: {_reason(error, alias)}") from None
        except RuntimeError as error:
            if str(error) != "Query interrupted":  # what DuckDB makes of a signal handler's error
                raise
            raise error.__cause__ or KeyboardInterrupt() from None


def _literal(value: Any) -> str:
    """In SQL. A query with parameters would be run whole, not as a stream."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def _reason(error: Exception, alias: str) -> str:
    """Without DuckDB's advice, which is about options that our caller cannot pass."""
    text = re.split(r"Possible |The search space|Try |\n\n", str(error))[0]
    text = " ".join(text.replace(f' in file "{alias}"', "").replace(f' "{alias}"', "").split())
    if re.search("(?i)unicode|utf-8", text):
        return f"{text:.300} Save it as UTF-8."
    if "dialect" in text:
        return (
            "its rows follow no one dialect of CSV. Look for a quote that is not closed, mixed "
            "line ends or an encoding other than UTF-8."
        )
    return text[:400]


class _TextTable(BatchTable):
    guesses_dtypes = True

    def _keep(self, options: OpenOptions, schema: Any, batches: Iterator[Any]) -> None:
        names = list(options.wanted(dict.fromkeys(schema.names)))
        kept = pa.schema([schema.field(name) for name in names])
        self.hold(str(options.path), *spooled(kept, (b.select(names) for b in batches)), options)

    def caveat(self, name: str) -> str | None:
        if self._columns[name].dtype != np.float64:
            return None
        arrays = list(self.arrays(name, 0))
        for _ in self._columns[name].axes:
            arrays = [array.flatten() for array in arrays]
        values = pa.chunked_array([array.cast(pa.float64()) for array in arrays], pa.float64())
        largest = pc.max(pc.abs(values)).as_py() or 0
        if 2**53 < largest < 2**128 and pc.all(pc.equal(pc.floor(values), values)).as_py():
            return "has whole numbers too long for int64, which are rounded to float64"
        return None


class JsonLinesTable(_TextTable):
    def __init__(self, options: OpenOptions) -> None:
        with _scanning(options.path, _without_mark(options)) as scan:
            guess = scan("read_json", **_JSON, **_JSON_TYPES)
            found = dict(zip(guess.columns, map(str, guess.types), strict=True))
            self._mixed = {name for name, kind in found.items() if kind.startswith("JSON")}
            types = {name: _plain_type(kind) for name, kind in found.items()}
            reader = scan("read_json", **_JSON, columns=types).to_arrow_reader(_BATCH_ROWS)
            self._keep(options, reader.schema, reader)

    def caveat(self, name: str) -> str | None:
        if name in self._mixed:
            return "has values of several kinds, such as numbers and strings, so it is JSON text"
        return super().caveat(name)


def _plain_type(kind: str) -> str:
    """A string stays one, whatever it looks like."""
    kind = re.sub(r'^(HUGEINT|"NULL")', "DOUBLE", kind)
    return _GUESSED_FROM_TEXT.sub("VARCHAR", kind)


class CsvTable(_TextTable):
    def __init__(self, options: OpenOptions) -> None:
        self._path, self._header_caveat = options.path, ""
        self._doubts: dict[str, str] = {}
        with _scanning(options.path, open_regular(options.path)) as scan:
            rows = scan("read_csv", **_CSV, **self._dialect(scan), auto_detect=False)
            reader = rows.to_arrow_reader(_BATCH_ROWS)
            self._keep(options, reader.schema, _without_empty_rows(reader))
        last = reader.schema.names[-1]
        if self._ends_in_separator and not options.names and self._is_blank(last):
            del self.shapes[last]
        self._first_name = next(iter(self.shapes), None)

    def _dialect(self, scan: Callable[..., Any]) -> dict[str, Any]:
        fixed = _CSV | _CSV_TYPES

        def sniff(**more: Any) -> Any:
            fixed.update(more)
            found = scan("sniff_csv", **fixed)
            return found.select(_DIALECT).fetchall()[0]

        separator, quote, escape, skipped, has_header, columns = sniff()
        if quote == "'":  # two apostrophes would join the rows between them
            separator, quote, escape, skipped, has_header, columns = sniff(quote='"')
        is_doubtful = separator == "," and (skipped or not has_header)
        if is_doubtful and (other := self._separator_of_decimal_commas(skipped)):
            separator, quote, escape, skipped, has_header, columns = sniff(delim=other)
        if len(columns) == 1:
            self._refuse_uneven_rows()
        top = list(islice(self._cells(separator), 2 * _MAX_TITLE_ROWS))
        self._check_skipped(separator, [cells for _, cells in top[:skipped]], has_header, columns)
        if (title := _title_rows([cells for _, cells in top], len(columns))) > skipped:
            separator, quote, escape, skipped, has_header, columns = sniff(skip=title)
        first = top[skipped][1] if skipped < len(top) else []
        self._ends_in_separator = len(first) == len(columns) > 1 and not first[-1]
        if (is_header := self._is_header(first, has_header, columns)) != has_header:
            found = sniff(skip=skipped, header=is_header)
            separator, quote, escape, skipped, has_header, columns = found
        self._separator = separator
        self._all_text = all(column["type"] == "VARCHAR" for column in columns)
        self._note_doubts([cells for _, cells in top], skipped, has_header, columns)
        return {
            "delim": separator,
            "quote": quote.replace("(empty)", ""),
            "escape": escape.replace("(empty)", ""),
            "skip": skipped,
            "header": has_header,
            "columns": {column["name"]: column["type"] for column in columns},
        }

    def _separator_of_decimal_commas(self, skipped: int) -> str | None:
        """DuckDB prefers the separator that gives most cells, even if those are decimal commas."""
        for separator in SEPARATORS.replace(",", ""):
            top = islice(self._cells(separator), skipped, skipped + _MAX_TITLE_ROWS)
            rows = [cells for _, cells in top if cells]
            has_commas = any(_DECIMAL_COMMA.fullmatch(cell) for cells in rows for cell in cells)
            if has_commas and len({*map(len, rows)}) == 1 and len(rows[0]) > 1:
                return separator
        return None

    def _note_doubts(
        self, top: list[list[str]], skipped: int, has_header: bool, columns: list[Any]
    ) -> None:
        title = next((cells[0] for cells in top[:skipped] if any(cells)), None)
        if title and not title.startswith(("sep=", "#")):
            if not has_header and self._separator == ",":  # a lone column with decimal commas?
                raise self._uneven(",")
            if self._all_text and not self._header_caveat:
                self._header_caveat = f"the row above them, {title!r:.60}, is taken for a title"
        if self._separator != ";":  # which locales with a decimal comma write
            return
        rows = [cells for cells in top[skipped + has_header :] if len(cells) == len(columns)]
        for column, cells in zip(columns, zip(*filter(any, rows), strict=True), strict=False):
            dotted = [cell for cell in cells if "." in cell]
            if all(map(_THOUSANDS.fullmatch, cells)) and 0 < len(dotted) < len(cells):
                self._doubts[column["name"]] = (
                    f"has {dotted[0]!r}, which is read as a fraction; if the dot separates "
                    "thousands, remove it"
                )

    def _is_header(self, first: list[str], guess: bool, columns: list[Any]) -> bool:
        """DuckDB takes a row for the header if it has a 1.5 above integers."""
        kinds = zip(first, (column["type"] for column in columns), strict=False)
        above_numbers = {cell: kind for cell, kind in kinds if kind in ("BIGINT", "DOUBLE")}
        numbers = list(filter(_is_number, first))
        if first == ["", "0"]:  # a pandas Series
            return True
        if len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]:  # from pandas
            if not guess and "DOUBLE" not in above_numbers.values():
                self._header_caveat = f"{first!r:.80} is taken for a header, as pandas writes one"
            return True
        if guess and not (above_numbers and all(map(_is_number, above_numbers))):
            return True
        self._header_caveat = f"the first row is data, not a header: {first!r:.80}"
        return False

    def _cells(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line's number, to judge the top of the file and to word errors."""
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            reader = csv.reader(file, delimiter=separator)
            try:
                yield from ((reader.line_num, cells) for cells in reader)
            except csv.Error:  # a cell is longer than that module allows, and so is no title
                return

    def _refuse_uneven_rows(self) -> None:
        """DuckDB takes them for one column, with a separator that does not occur."""
        for separator in SEPARATORS:
            rows = (cells for _, cells in self._cells(separator) if cells)
            widths = [len(cells) for cells in islice(rows, 2 * _MAX_TITLE_ROWS)] or [1]
            commonest, count = Counter(widths).most_common(1)[0]
            if widths[0] > 1 or (commonest > 1 and count > max(len(widths) / 2, 2)):
                raise self._uneven(separator)

    def _check_skipped(
        self, separator: str, skipped: list[list[str]], has_header: bool, columns: list[Any]
    ) -> None:
        """DuckDB skips all the rows above one that has an extra cell, as it would a title."""
        rows = [cells for cells in skipped if any(cells)]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        is_sure = has_header and any(column["type"] != "VARCHAR" for column in columns)
        if (
            len(skipped) > _MAX_TITLE_ROWS
            or any(all(map(_is_number, cells)) for cells in rows)
            or max(widths.values(), default=0) > is_sure
            or (len(rows) > 1 and not has_header)
        ):
            raise self._uneven(separator)

    def _uneven(self, separator: str) -> ValueError:
        rows = ((line, len(cells)) for line, cells in self._cells(separator) if cells)
        first_line, width = next(rows)
        line, other = next(((line, n) for line, n in rows if n != width), (None, None))
        found = "a later line has not" if line is None else f"line {line} has {other}"
        return ValueError(
            f"{self._path}: line {first_line} has {width} cells separated by {separator!r}, but "
            f"{found}; give each row as many cells as the header, quote cells that hold the "
            "separator, and remove notes around the table"
        )

    def column(self, name: str) -> Pieces:
        pieces = super().column(name)
        if not pieces.dtype.hasobject:
            return pieces

        def load() -> list[Any]:
            self._refuse_numbers_in_text(name)
            return pieces.load()

        return pieces._replace(load=load)

    def _text(self, name: str) -> Any:
        return pa.chunked_array(self.arrays(name, 0), pa.string())

    def _is_blank(self, name: str) -> bool:
        return self._columns[name].dtype.hasobject and bool(_matches(self._text(name), "^$").all())

    def _refuse_numbers_in_text(self, name: str) -> None:
        text, what = self._text(name), self._columns[name].what
        with arrow_errors(what):
            plain, missing = _matches(text, _NUMBER), _matches(text, _MISSING)
            plain |= _matches(text, _NOT_FINITE)
            plain = plain if plain.any() else _matches(text, _BOOLEAN)
            spelled = _matches(text, _SPELLED_NUMBER) & ~plain & ~_matches(text, _DOTTED)
        if not (plain | missing | spelled).all() or missing.all():
            return
        if spelled.any():
            row = int(spelled.argmax())
            raise ValueError(
                f"{what} has numbers with a decimal comma, a thousands separator or a unit, such "
                f"as {text[row].as_py()!r:.40} in row {row}; write them plainly, as in -1234.5, "
                "or leave the column out"
            )
        if missing.any():
            raise null_error(what, row := int(missing.argmax()), text[row].as_py())

    def caveat(self, name: str) -> str | None:
        if self._header_caveat and name == self._first_name:
            return f"and the other columns are so named because {self._header_caveat}"
        if not self._columns[name].dtype.hasobject:
            return self._doubts.get(name) or super().caveat(name)
        text = self._text(name)
        if self._all_text and (row := pc.index(text, name).as_py()) >= 0:
            return f"has its own name in row {row}; if the first row is data, add a header"
        if self._separator == "\t" and (joined := _matches(text, r"\t.*[\r\n]|[\r\n].*\t")).any():
            return (
                f"has a tab and a line end within quotes in row {joined.argmax()}; if a stray "
                "quote has joined several rows, save the file with quoting"
            )
        plain = _matches(text, _NUMBER)
        if plain.all() and (signed := _matches(text, r"^\s*\+")).any():
            found = text[int(signed.argmax())].as_py()
            return f"comes as text because of {found!r:.40}; if these are numbers, remove the plus"
        numbers = plain | _matches(text, f"{_SPELLED_NUMBER}|{_NOT_FINITE}")
        others = ~numbers & ~_matches(text, _MISSING)
        if not 0 < others.sum() <= numbers.sum():
            return None
        row = int(others.argmax())
        return (
            f"is mostly numbers, but comes as text because of {text[row].as_py()!r:.40} in row "
            f"{row}; if that is a note, a total or a second header, remove it"
        )


def _matches(text: Any, pattern: str) -> Any:
    return np.asarray(pc.match_substring_regex(text, pattern), bool)


def _is_number(cell: str) -> bool:
    return re.match(_NUMBER, cell) is not None


def _title_rows(top: list[list[str]], width: int) -> int:
    """A spreadsheet pads a title with separators, and DuckDB then takes it for the header."""
    for count, cells in enumerate(top):
        if any(cells[1:]):
            is_header = width > 1 and not any(map(_is_number, cells))
            return count if is_header or not any(map(any, top[:count])) else 0
        if cells and _is_number(cells[0]):
            break
    return 0


def _without_empty_rows(batches: Iterator[Any]) -> Iterator[Any]:
    """In a lone column, an empty row between others may be a missing value, so it is kept."""
    waiting: list[Any] = []
    for batch in batches:
        filled = reduce(pc.or_, (column.is_valid() for column in batch.columns))
        if batch.num_columns > 1:
            yield _with_empty_text(batch.filter(filled) if filled.false_count else batch)
        elif filled.true_count:
            end = pc.indices_nonzero(filled)[-1].as_py() + 1
            yield from map(_with_empty_text, [*waiting, batch.slice(0, end)])
            waiting = [batch.slice(end)]
        else:
            waiting.append(batch)


def _with_empty_text(batch: Any) -> Any:
    """CSV has no null of its own: among text, an empty cell is an empty string."""
    columns = [c.fill_null("") if c.type == pa.string() else c for c in batch.columns]
    return pa.record_batch(columns, schema=batch.schema)
