"""A run as CSV: one contender a row, in seconds and bytes."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from ..results import Clock, Run


def _inert(cell: Any) -> Any:
    """A spreadsheet would run such text as a formula, and an apostrophe keeps it text."""
    risky = isinstance(cell, str) and (
        cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if risky else cell


def _rows(run: Run) -> Iterator[dict[str, Any]]:
    environment = run.environment
    for measurement in run.measurements:
        for timing in measurement.timings:
            row = {
                "hardware": environment.hardware,
                "commit": environment.commit,
                "date": environment.date,
                "family": measurement.family,
                "workload": measurement.name,
                "size": measurement.size,
                "dtype": measurement.dtype,
                "contender": timing.name,
                "status": timing.status,
                "first_call_seconds": timing.first_call,
                "peak_bytes": timing.peak_bytes,
                "bytes_per_second": measurement.rate(timing),
                "share_of_ceiling": run.share(measurement, timing),
                "device_timer": timing.timer,
            }
            for clock in get_args(Clock):
                row[f"{clock}_seconds"] = timing.median(clock)
                row[f"{clock}_spread"] = timing.spread(clock)
            yield {**row, "note": timing.note, "too_noisy": timing.is_noisy()}


def write(run: Run, path: Path) -> None:
    rows = list(_rows(run))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8-sig") as file:  # Excel needs the BOM
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(rows[0] if rows else ())
        writer.writerows(map(_inert, row.values()) for row in rows)
