"""Figures as people read them. None is a dash."""

import math

ABSENT = "-"


def _three_digits(value: float) -> str:
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0)}f}" if value else "0"


def _scaled(value: float | None, units: dict[str, float]) -> str:
    if value is None:
        return ABSENT
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    return f"{_three_digits(value / units[unit])} {unit}"


def seconds(value: float | None) -> str:
    return _scaled(value, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def size(value: float | None) -> str:
    if value is not None and value < 1000:
        return f"{value:.0f} B"
    return _scaled(value, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def rate(value: float | None) -> str:
    return _scaled(value, {"GB/s": 1e9})


def percent(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.0%}"


def times(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{_three_digits(value)}x" if 0 < value < 0.1 else f"{value:.2f}x"


def count(value: int | None) -> str:
    return ABSENT if value is None else f"{value:,}"


def plain(value: object) -> str:
    return ABSENT if value is None else str(value)
