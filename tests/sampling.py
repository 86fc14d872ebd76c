"""Samples of test matrices. A sample holds every value of every axis, but not every combination."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pytest


def _combinations(one_in: int, axes: dict[str, Sequence[Any]]) -> Iterator[tuple[Any, bool]]:
    """Each combination, and whether it lies on one of the diagonals that make up the sample."""
    lengths = [len(values) for values in axes.values()]
    assert sum(lengths) - len(lengths) - (max(lengths) - 1) >= one_in - 1, "a value would be missed"
    for places in itertools.product(*map(range, lengths)):
        values = [axis[place] for axis, place in zip(axes.values(), places, strict=True)]
        name = "-".join(str(getattr(x, "name", x)).removeprefix("torch.") for x in values)
        yield pytest.param(*values, id=name), sum(places) % one_in == 0


def sampled(one_in: int, **axes: Sequence[Any]) -> pytest.MarkDecorator:
    """Parametrises a test over a sample of the combinations."""
    chosen = [each for each, is_chosen in _combinations(one_in, axes) if is_chosen]
    return pytest.mark.parametrize(list(axes), chosen)


def partly_compiled(one_in: int, **axes: Sequence[Any]) -> pytest.MarkDecorator:
    """Parametrises a test over all combinations. Those outside the sample are `interpreted`."""
    marked = [
        each if is_chosen else pytest.param(*each.values, id=each.id, marks=pytest.mark.interpreted)
        for each, is_chosen in _combinations(one_in, axes)
    ]
    return pytest.mark.parametrize(list(axes), marked)
