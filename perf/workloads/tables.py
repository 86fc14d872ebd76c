"""Users' text files of boxes and edges: MOT files, edge lists, CSV and Matrix Market."""

import contextlib
import decimal
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import scipy.io
import scipy.sparse

from tkernels.inputs import coco
from tkernels.tuning.files import read_text

from .. import PerfError
from . import delimited
from .delimited import Row, Table, TableError

Box = tuple[str, list[float] | None]  # an image, and corners if the box has any area
Edge = tuple[int, int]  # the receiver and the sender

_FRAME = ("frame", "image")
_XYWH = (
    ("x", "left", "bbleft"),
    ("y", "top", "bbtop"),
    ("w", "width", "bbwidth"),
    ("h", "height", "bbheight"),
)
_XYXY = (("xmin", "x1"), ("ymin", "y1"), ("xmax", "x2"), ("ymax", "y2"))
_RECEIVER = ("target", "dst", "destination", "to", "receiver", "cited")
_SENDER = ("source", "src", "from", "sender", "citing")

_MOT_COLUMNS, _MOT_WIDTH = [0, 2, 3, 4, 5], 10
_MATRIX_MARKET = re.compile(r"\s*%+\s*MatrixMarket", re.IGNORECASE)


def boxes(path: Path) -> list[Box]:
    with _naming(path):
        table = delimited.parse(read_text(path))
        if not table.rows:
            return []
        header = _header(table, _FRAME, *_XYWH, *_XYXY)
        as_corners = _columns(header, _FRAME, *_XYXY)
        columns = as_corners or _columns(header, _FRAME, *_XYWH) if header else _MOT_COLUMNS
        if header and not columns:
            raise TableError(
                f"line {header.line}: the header must name frame, and either x, y, w and h or "
                f"xmin, ymin, xmax and ymax, got {header.fields}"
            )
        found = [_box(row, columns, bool(as_corners), header) for row in table.rows]
        table.require_equal_widths(header)
        return found


def edges(path: Path) -> list[Edge]:
    """The receiver comes first in a line, unless a header names the two."""
    with _naming(path):
        text = read_text(path)
        if banner := _MATRIX_MARKET.match(text):
            return _matrix_entries("%%MatrixMarket" + text[banner.end() :])
        table = delimited.parse(text)
        if not table.rows:
            return []
        header = _header(table, _RECEIVER, _SENDER)
        columns = _edge_columns(header)
        found = [_edge(row, columns) for row in table.rows]
        table.require_equal_widths(header)
        if header is None:
            _require_an_edge_a_line(table.rows)
        return found


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise PerfError(f"{path} is not text in UTF-8 or UTF-16 (byte {error.start})") from None
    except TableError as error:
        raise PerfError(f"{path}, {error}") from None


def _names(row: Row) -> list[str]:
    """`Source_ID` and `FromNodeId` are "source" and "from"."""
    return [re.sub(r"(?<=.)(node)?(id)?$", "", re.sub(r"[\W_]", "", x.lower())) for x in row.fields]


def _header(table: Table, *columns: Sequence[str]) -> Row | None:
    """The last line above the rows that names two of `columns`, or else the last title.

    NumPy and SNAP write their header as a comment. Only one as wide as the rows is taken for that.
    """
    known, width = {*itertools.chain(*columns)}, len(table.rows[0].fields)
    comments = [row for row in table.comments if len(row.fields) == width]
    naming = [row for row in (*comments, *table.titles) if len(known.intersection(_names(row))) > 1]
    titles = [row for row in table.titles if sum(map(bool, row.fields)) > 1]
    return next(reversed(naming or titles), None)


def _columns(header: Row | None, *columns: Sequence[str]) -> list[int]:
    """The place of each, by any of its names; [] if one is missing."""
    if header is None:
        return []
    places = [[n for n, name in enumerate(_names(header)) if name in each] for each in columns]
    if not all(places):
        return []
    for first, *others in places:
        if others:
            both = f"{header.fields[first]!r} and {header.fields[others[0]]!r}"
            raise TableError(f"line {header.line}: {both} name the same thing; rename one")
    return [place for (place,) in places]


def _box(row: Row, columns: Sequence[int], as_corners: bool, header: Row | None) -> Box:
    try:
        if header is None and any(row.fields[_MOT_WIDTH:]):  # commas may be decimal marks too
            raise ValueError
        frame, x, y, u, v = (float(row.fields[place]) for place in columns)
        return str(frame), coco.corners("", [x, y, u - x, v - y] if as_corners else [x, y, u, v])
    except (ValueError, IndexError):
        if header is None:
            raise row.refusal("frame, id, x, y, width, height and up to 4 more fields") from None
        raise row.refusal(f"numbers for {', '.join(header.fields[n] for n in columns)}") from None


def _edge_columns(header: Row | None) -> list[int]:
    if header is None:
        return [0, 1]
    if named := _columns(header, _RECEIVER, _SENDER):
        return named
    if {*_RECEIVER, *_SENDER}.intersection(_names(header)):
        raise TableError(
            f"line {header.line}: the header names one end of an edge. "
            f"Name both, as source and target; got {header.fields}"
        )
    return [1, 2] if header.fields[0] == "" else [0, 1]  # pandas' index has no name


def _edge(row: Row, columns: Sequence[int]) -> Edge:
    try:
        return _node(row.fields[columns[0]]), _node(row.fields[columns[1]])
    except (ValueError, IndexError, ArithmeticError):
        raise row.refusal("two integer node ids") from None


def _node(field: str) -> int:
    """Written as an integer, or as a float that is one."""
    value = decimal.Decimal(field)
    if abs(value) >= 2**63 or value != value.to_integral_value():
        raise ValueError
    return int(value)


def _require_an_edge_a_line(rows: Sequence[Row]) -> None:
    """Further columns are ignored, but those of a wide table may well be the edges."""
    width = sum(map(bool, rows[0].fields))
    if width > 3 and width >= len(rows):
        raise TableError(
            f"line {rows[0].line}: {len(rows)} lines of {width} numbers look like an edge_index "
            "or an adjacency matrix. Write an edge a line, as np.savetxt(file, edge_index.T) does"
        )


def _matrix_entries(text: str) -> list[Edge]:
    """A row receives from its columns. A symmetric matrix has each edge both ways."""
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.StringIO(text)))
    except (ValueError, OverflowError, MemoryError) as error:
        raise TableError(f"as Matrix Market: {error}") from None
    return [*zip(matrix.row.tolist(), matrix.col.tolist(), strict=True)]
