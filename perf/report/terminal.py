"""Tables and progress in a terminal. Text from files is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .tables import Row

_T = TypeVar("_T")


def show(rows: Iterable[Row], title: str) -> None:
    if not (rows := list(rows)):
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    console = Console()
    if not console.is_terminal:
        console.width = 300  # a log is better searched than wrapped
    print(title)
    console.print(table)


def track(items: Iterable[_T], labels: Sequence[str]) -> Iterator[_T]:
    """Shows `labels[i]` while item i is made and used. A log gets a line for each."""
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # No thread redraws the bar, which would take the interpreter's lock during a timing.
    bar = progress.Progress(
        *columns, console=console, auto_refresh=False, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("", total=len(labels))

        def announced() -> Iterator[int]:
            for done, label in enumerate(labels):
                bar.update(task, completed=done, description=label, refresh=True)
                if bar.disable:
                    console.out(f"{done + 1}/{len(labels)} {label}")
                yield done
            bar.update(task, completed=len(labels), description="", refresh=True)

        for _, item in zip(announced(), items, strict=False):
            yield item
