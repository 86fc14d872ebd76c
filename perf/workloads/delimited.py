"""Reads a text table with `csv`. A file has one separator, and every row has the same fields."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", " ": "spaces"}
_SAMPLE = 2**16  # characters of a long line, to find a separator or a header in
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SPREADSHEET_ERROR = r"N/A|[A-Z/0]+[!?]"  # such as #REF!, which is a field and no comment
_COMMENT_LINE = re.compile(rf"\s*(?:%+|#+(?!{_SPREADSHEET_ERROR}))")
# A comment after the fields, or the dict with which networkx ends a line. Quoted text is skipped.
_TAIL = re.compile(rf"""("[^"]*")|(?:^|(?<=[\s,;]))(?:#(?!{_SPREADSHEET_ERROR})|{{(?=['"}}])).*""")


class TableError(ValueError):
    """The message starts with the line."""


class Row(NamedTuple):
    line: int
    fields: list[str]

    def refusal(self, wanted: str) -> TableError:
        has_comma = any(_NUMBER.fullmatch(x.replace(",", "")) for x in self.fields if "," in x)
        advice = ": write decimals with a point, and thousands with no separator" * has_comma
        return TableError(f"line {self.line}: expected {wanted}, got {self.fields!r:.70}{advice}")


class Table(NamedTuple):
    """Any of the `titles` and `comments` above the rows may be a header."""

    comments: list[Row]
    titles: list[Row]
    rows: list[Row]
    separator: str

    def require_equal_widths(self, header: Row | None) -> None:
        """A stray separator, or a missing one, would shift a row's fields into other columns."""
        first = header or self.rows[0]
        for row in self.rows:
            # Empty fields at the end of a line count or not, as suits.
            if _used(row) > len(first.fields) or len(row.fields) < _used(first):
                raise TableError(
                    f"line {row.line}: has {_used(row)} fields between "
                    f"{_SEPARATORS[self.separator]}, where line {first.line} has {_used(first)}. "
                    "Quote text that holds a separator, and write decimals with a point"
                )


def parse(text: str) -> Table:
    """The rows start at the first line with a number in it, which also sets the separator."""
    lines = io.StringIO(text, newline=None).readlines()
    separator = _separator(x[:_SAMPLE] for x in lines if not _COMMENT_LINE.match(x))
    rows = [*_rows(["" if _COMMENT_LINE.match(x) else x for x in lines], separator)]
    start = next((n for n, row in enumerate(rows) if _count_numbers(row.fields)), len(rows))
    comments = [
        Row(number, _fields(line[mark.end() : _SAMPLE], separator))
        for number, line in enumerate(lines[: rows[start].line if rows[start:] else 0], 1)
        if (mark := _COMMENT_LINE.match(line))
    ]
    return Table(comments, rows[:start], rows[start:], separator)


def _separator(lines: Iterator[str]) -> str:
    """The one that finds the most numbers in the first line that has two."""
    for line in lines:
        counts = {each: _count_numbers(_fields(line, each)) for each in _SEPARATORS}
        if counts[best := max(counts, key=counts.__getitem__)] >= 2:
            return best
    return ","


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    cleaned = (_cleaned(line, separator) for line in lines)
    reader = csv.reader(cleaned, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for fields in reader:
            if any(fields := [field.strip() for field in fields]):
                yield Row(line, fields)
            line = reader.line_num + 1
    except csv.Error as error:
        raise TableError(
            f"line {line}: a field does not end, as after a stray quote: {error}"
        ) from None


def _fields(line: str, separator: str) -> list[str]:
    reader = csv.reader([_cleaned(line, separator)], delimiter=separator, skipinitialspace=True)
    return [field.strip() for field in next(reader)]


def _cleaned(line: str, separator: str) -> str:
    line = _TAIL.sub(lambda match: match[1] or "", line.rstrip("\n"))
    return " ".join(line.split()) if separator == " " else line


def _count_numbers(fields: list[str]) -> int:
    return sum(_NUMBER.fullmatch(field) is not None for field in fields)


def _used(row: Row) -> int:
    return max(place for place, field in enumerate(row.fields, 1) if field)
