import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import meta
from tkernels.runtime import layout

INDICES = st.integers(1, 2**31 - 1)


@given(INDICES, INDICES)
@example(2**31 - 1, 1)
@example(2**31 - 1, 7)
@example(2**31 - 2, 2**31 - 1)
@example(2**31 - 1, 2**30 + 1)
def test_division_by_multiplication(n, d):
    _, magic, shift = layout.divisor(d)
    for index in (n, n // d * d, max(n // d * d - 1, 0)):
        assert ((index * magic >> 32) + index) % 2**32 >> shift == index // d


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (meta(2, 1, 3, 4), [(None, 1)]),
        (meta(2, 3, 8)[..., :4], [(4, 1), (None, 8)]),
        (meta(4).expand(2, 3, 4), [(4, 1), (None, 0)]),
        (meta(2, 3).T, [(2, 3), (None, 1)]),
        (meta(5, 2, 3).permute(2, 1, 0), [(5, 6), (2, 3), (None, 1)]),
    ],
)
def test_axes_merge_where_they_continue(tensor, expected):
    """Innermost first. The outermost axis needs no size."""
    axes, _ = layout.composite(tensor.shape, tensor.stride(), range(tensor.dim()))
    assert [
        (None if size is layout.OUTERMOST else size.value, getattr(stride, "value", stride))
        for size, stride in axes
    ] == expected


def test_overlap():
    x = torch.empty(8)
    assert layout.may_overlap(x[:5], x[4:])
    assert not layout.may_overlap(x[:4], x[4:])
    assert not layout.may_overlap(x, x[2:2])
