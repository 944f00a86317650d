"""Rows with named columns, from CSV, TSV or JSON Lines, one at a time and each with its line number."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from onward.errors import OnwardError

MAX_CHARACTERS = 2**22  # in a line, or in a cell
MAX_TITLE_LINES = 50

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # for a file of one column, whose texts may hold any of the others


def key(name: str) -> str:
    """A column's name as it is compared: without letter case, and with spaces and hyphens as underscores."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def lines(path: Path, content: bytes | IO[bytes] | None = None) -> Iterator[str]:
    """The lines of a UTF-8 file, with their endings. One inside an archive comes with its `content`."""
    try:
        raw = path.open("rb") if content is None else io.BytesIO(content) if isinstance(content, bytes) else content
        with io.TextIOWrapper(raw, "utf-8-sig", errors="surrogateescape", newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
                if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                    raise OnwardError(
                        f"{path}, line {number}: this is not UTF-8 text, or holds a NUL. Unpack the file, or save it "
                        'as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
                    )
                if len(line) > MAX_CHARACTERS:
                    raise OnwardError(f"{path}, line {number}: over {MAX_CHARACTERS:,} characters. Shorten it.")
                yield line
    except OSError as error:
        raise OnwardError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def json_lines(text: Iterable[str], origin: object, first: int = 1) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with its keys as `key` makes them."""
    for number, line in enumerate(text, first):
        if line.strip():
            try:
                value = json.loads(line, strict=False)
            except (ValueError, RecursionError):
                value = None
            if not isinstance(value, dict):
                raise OnwardError(f"{origin}, line {number}: not a JSON object. Write one whole object on each line.")
            yield number, {key(name): item for name, item in value.items()}


def json_value(content: bytes, origin: object) -> Any:
    try:
        return json.loads(content, strict=False)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise OnwardError(f"{origin}{line}: this is not JSON in UTF-8, or is cut short. Mend or remove it.") from None


class Table:
    """A file's rows, as dicts of text by `key`. Empty rows are passed over.

    The header is the first line that has one of the `wanted` names, which also tells the separator. Without such a
    line, `columns` is empty, unless `wanted` are numbers: then there is no header, and columns count from "0".
    """

    def __init__(self, path: Path, wanted: Collection[str], content: bytes | None = None) -> None:
        self.path, self.content, self.wanted = path, content, {key(name) for name in wanted}
        self.columns: list[str] = []
        self.separator, self.skipped = _NO_SEPARATOR, 0
        head = list(itertools.islice(lines(path, content), MAX_TITLE_LINES))
        self.first_line = next(filter(None, map(str.strip, head)), "")
        self.is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or self.first_line.startswith('{"')
        if self.is_json:  # an object may leave keys out, so any line may bring a new one
            self.columns = list({name: None for _, row in json_lines(lines(path, content), path) for name in row})
        elif all(name.isdecimal() for name in self.wanted):
            self.separator = next((s for s in _SEPARATORS if s in self.first_line), _NO_SEPARATOR)
            self.columns = [str(number) for number, _ in enumerate(_split(self.first_line, self.separator))]
        else:
            self._find_header(head)

    def _find_header(self, head: list[str]) -> None:
        for number, line in enumerate(head, 1):
            splits = {s: [key(cell) for cell in _split(line, s)] for s in (_NO_SEPARATOR, *_SEPARATORS)}
            headers = {s: names for s, names in splits.items() if self.wanted & set(names)}
            # A .txt file may well be plain lines, one of which happens to hold a column's name.
            is_prose = self.path.suffix.lower() == ".txt" and line.strip() != self.first_line and "\t" not in line
            if headers and not is_prose:
                self.separator = max(headers, key=lambda s: len(headers[s]))
                self.columns, self.skipped = headers[self.separator], number
                return

    def column(self, names: Iterable[str]) -> str | None:
        """The first of these names that the file has."""
        found = next((key(name) for name in names if key(name) in self.columns), None)
        if self.columns.count(found or "\0") > 1:
            raise OnwardError(f"{self.path}, line {self.skipped}: two columns are called {found!r}. Rename one.")
        return found

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        if self.is_json:
            for number, row in json_lines(lines(self.path, self.content), self.path):
                yield number, {name: _as_text(row.get(name)) for name in self.columns}
            return
        named = max((place for place, name in enumerate(self.columns, 1) if name), default=0)
        for number, cells in self._records(csv.QUOTE_MINIMAL if self._is_quoted() else csv.QUOTE_NONE):
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < named or any(map(str.strip, cells[len(self.columns) :])):
                raise OnwardError(
                    f"{self.path}, line {number}: {len(cells)} cells, where the first row has {named}. Keep the "
                    f"separator before an empty cell, and put quotes around a text that holds {self.separator!r}."
                )
            yield number, dict(zip(self.columns, cells, strict=False))

    def _is_quoted(self) -> bool:
        """Tabs and line breaks are rare in cells, so many TSV files quote nothing, and a quote is just text."""
        if self.separator not in ("\t", _NO_SEPARATOR):
            return True
        rows = (line for line in itertools.islice(lines(self.path, self.content), self.skipped, None) if line.strip())
        row_a_line = len(self.columns) > 1 and all(line.count("\t") == len(self.columns) - 1 for line in rows)
        try:
            for _, cells in self._records(csv.QUOTE_MINIMAL):
                if row_a_line and any("\n" in cell or "\r" in cell for cell in cells):
                    return False  # a quote at the start of one text met one at the end of a later text
        except _BadQuote:
            return False
        return True

    def _records(self, quoting: Any) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
        body = itertools.islice(lines(self.path, self.content), self.skipped, None)
        spaced = self.separator != "\t"
        reader = csv.reader(body, delimiter=self.separator, quoting=quoting, skipinitialspace=spaced, strict=True)
        number = self.skipped + 1
        try:
            for cells in reader:
                yield number, cells
                number = self.skipped + reader.line_num + 1
        except csv.Error:
            raise _BadQuote(
                f"{self.path}, line {number}: a quote opens a cell but does not close it. Put quotes around the whole "
                'text, and write each quote inside it twice ("").'
            ) from None


class Nested(str):
    """A JSON list or object, as text."""


class _BadQuote(OnwardError):
    pass


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"), [])
    except csv.Error:
        return []


def _as_text(value: Any) -> str:
    if value is None or value != value:  # pandas and Python write a missing number as NaN
        return ""
    if isinstance(value, list | dict):
        return Nested(json.dumps(value))
    # JSON can spell half of a character, as in a tweet that was cut short.
    text = value if isinstance(value, str) else json.dumps(value)
    return text if text.isascii() else text.encode(errors="replace").decode()


def whole_number(text: str) -> int | None:
    """Also as pandas and spreadsheets write one back: 1.0, 1,00 or 1e+00."""
    if re.fullmatch(r"-?\d{1,15}([.,]0+|([.,]\d{1,18})?[eE]\+0?\d)?", text := text.strip()):
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else None
    return None


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-](\d+(\.\d+)?%?)?", text)
    return f"'{text}" if is_formula else text
