"""Figures as people read them. None is a dash."""

import math

ABSENT = "-"


class Quantity(str):
    """Rounded text that keeps its exact value, by which the dashboard sorts."""

    value: float | None

    def __new__(cls, text: str, value: float | None = None) -> "Quantity":
        self = super().__new__(cls, text)
        self.value = value
        return self

    def marked(self, mark: str, is_needed: bool = True) -> "Quantity":
        """As in "1.20x (wall)". A dash stays a dash."""
        is_shown = is_needed and self.value is not None
        return Quantity(f"{self} ({mark})", self.value) if is_shown else self


_NONE = Quantity(ABSENT)


def _three_digits(value: float) -> str:
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0)}f}" if value else "0"


def _scaled(value: float | None, units: dict[str, float]) -> Quantity:
    if value is None:
        return _NONE
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    return Quantity(f"{_three_digits(value / units[unit])} {unit}", value)


def seconds(value: float | None) -> Quantity:
    return _scaled(value, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def size(value: float | None) -> Quantity:
    if value is not None and value < 1000:
        return Quantity(f"{value:.0f} B", value)
    return _scaled(value, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def rate(value: float | None) -> Quantity:
    return _scaled(value, {"GB/s": 1e9})


def percent(value: float | None) -> Quantity:
    return _NONE if value is None else Quantity(f"{value:,.0%}", value)


def times(value: float | None) -> Quantity:
    if value is None:
        return _NONE
    return Quantity(f"{_three_digits(value)}x" if 0 < value < 0.1 else f"{value:.2f}x", value)


def count(value: int | None) -> Quantity:
    return _NONE if value is None else Quantity(f"{value:,}", value)


def plain(value: float | None) -> Quantity:
    return _NONE if value is None else Quantity(str(value), value)
