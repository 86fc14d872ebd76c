import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import meta
from tkernels.runtime import layout
from tkernels.runtime.plan import Operand

INDICES = st.integers(1, 2**31 - 1)


@given(INDICES, INDICES)
@example(2**31 - 1, 1)
@example(2**31 - 1, 7)
@example(2**31 - 2, 2**31 - 1)
@example(2**31 - 1, 2**30 + 1)
def test_division_by_multiplication(n, d):
    _, magic, shift = layout.divisor(d)
    for index in (n, n // d * d, max(n // d * d - 1, 0)):
        assert ((index * magic.value >> 32) + index) % 2**32 >> shift.value == index // d


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (meta(2, 1, 3, 4), [(24, 1)]),
        (meta(2, 3, 8)[..., :4], [(4, 1), (6, 8)]),
        (meta(4).expand(2, 3, 4), [(4, 1), (6, 0)]),
        (meta(2, 3).T, [(2, 3), (3, 1)]),
    ],
)
def test_axes_merge_where_they_continue(tensor, expected):
    operand = Operand(0, tuple(tensor.shape), tensor.stride(), tensor.dtype)
    assert layout.merge(operand, range(tensor.dim())) == expected


def test_overlap():
    x = torch.empty(8)
    assert layout.may_overlap(x[:5], x[4:])
    assert not layout.may_overlap(x[:4], x[4:])
    assert not layout.may_overlap(x, x[2:2])
