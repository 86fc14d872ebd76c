"""Users' text tables of boxes and edges: MOT files, edge lists and CSV."""

import csv
import decimal
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tkernels.inputs import coco
from tkernels.tuning.files import read_text

from .. import PerfError

Box = tuple[str, list[float] | None]  # an image, and corners if the box has any area

_T = TypeVar("_T")
_Row = list[str]
_SEPARATORS = ("\t", ";", ",")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_COMMENT = re.compile(r"^%.*|#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's error, like #REF!

_FRAME = ("frame", "frameid", "image", "imageid")
_XYWH = (("x", "left", "bbleft"), ("y", "top", "bbtop"), ("w", "width", "bbwidth"),
         ("h", "height", "bbheight"))  # fmt: skip
_XYXY = (("xmin", "x1"), ("ymin", "y1"), ("xmax", "x2"), ("ymax", "y2"))
_RECEIVER = ("target", "dst", "destination", "to", "receiver", "cited")
_SENDER = ("source", "src", "from", "sender", "citing")
_KNOWN = {*itertools.chain(_FRAME, *_XYWH, *_XYXY, _RECEIVER, _SENDER)}


def _fields(line: str) -> _Row:
    """Split on one separator only, so that a decimal comma is refused rather than misread."""
    line = _COMMENT.sub("", line).partition("{")[0].rstrip()  # networkx ends a line with a dict
    separator = next((each for each in _SEPARATORS if each in line.strip()), None)
    fields = line.split()
    if separator:
        fields = next(
            csv.reader([line.rstrip(separator)], delimiter=separator, skipinitialspace=True)
        )
    return [field.strip().strip('"') for field in fields]


def _read(path: Path, reader: Callable[[_Row], tuple[str, Callable[[_Row], _T]]]) -> list[_T]:
    """`reader` takes the header, or [], and returns what a row should hold and how to parse it."""
    try:
        lines = read_text(path).splitlines()
        rows = [(number, row) for number, row in enumerate(map(_fields, lines), 1) if any(row)]
    except UnicodeDecodeError as error:
        raise PerfError(f"{path} is not text in UTF-8 or UTF-16 (byte {error.start})") from None
    except csv.Error as error:
        raise PerfError(f"{path} is not a table: {error}") from None
    if rows and lines[0].startswith("%%MatrixMarket"):
        del rows[0]  # the sizes
    header: _Row = []
    while rows and not any(map(_NUMBER.fullmatch, rows[0][1])):
        # A title may come before the header, and units after it.
        names = [re.sub(r"[\W_]", "", name.lower()) for name in rows.pop(0)[1]]
        if any(names) and (len(_KNOWN & {*names}) > 1 or len(_KNOWN & {*header}) < 2):
            header = names
    try:
        wanted, parse = reader(header)
    except LookupError as error:
        raise PerfError(f"{path}: the header must name {error.args[0]}, got {header}") from None
    parsed = []
    for number, row in rows:
        try:
            parsed.append(parse(row))
        except (ValueError, IndexError, ArithmeticError):
            advice = ": write decimals with a point, and thousands with no separator"
            cause = advice if "," in "".join(row) else ""
            got = f"{lines[number - 1]!r:.60}{cause}"
            raise PerfError(f"{path}, line {number}: expected {wanted}, got {got}") from None
    return parsed


def _columns(header: _Row, *names: Sequence[str]) -> list[int]:
    """The place of each, by any of its names; [] if one is missing."""
    found = [next((i for i, name in enumerate(header) if name in each), -1) for each in names]
    return [] if -1 in found else found


def boxes(path: Path) -> list[Box]:
    def reader(header: _Row) -> tuple[str, Callable[[_Row], Box]]:
        as_corners = _columns(header, _FRAME, *_XYXY)
        columns = as_corners or _columns(header, _FRAME, *_XYWH) if header else [0, 2, 3, 4, 5]
        if not columns:
            raise LookupError("frame, and either x, y, w and h or xmin, ymin, xmax and ymax")

        def parse(row: _Row) -> Box:
            if len(row) > (len(header) or 10):  # commas may be both separators and decimal marks
                raise ValueError
            frame, (x, y, u, v) = row[columns[0]], (float(row[i]) for i in columns[1:])
            box = [x, y, u - x, v - y] if as_corners else [x, y, u, v]
            return str(float(frame)), coco.corners("", box)

        return ", ".join(header) or "frame, id, x, y, width, height and up to 4 more fields", parse

    return _read(path, reader)


def _node(field: str) -> int:
    """Written as an integer, or as a float that is one."""
    value = decimal.Decimal(field)
    if abs(value) >= 2**63 or value != value.to_integral_value():
        raise ValueError
    return int(value)


def edges(path: Path) -> list[tuple[int, int]]:
    """Each edge's receiver and sender: in that order, unless a header names them."""

    def reader(header: _Row) -> tuple[str, Callable[[_Row], tuple[int, int]]]:
        first = int(header[:1] == [""])  # pandas writes its index in a column without a name
        receiver, sender = _columns(header, _RECEIVER, _SENDER) or (first, first + 1)
        return "two integer node ids", lambda row: (_node(row[receiver]), _node(row[sender]))

    return _read(path, reader)
