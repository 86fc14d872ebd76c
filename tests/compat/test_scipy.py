import numpy as np
import pytest
import scipy.optimize
import torch

from tests.support import INF, NAN, assert_equal
from tkernels.compat.scipy import linear_sum_assignment


@pytest.mark.parametrize("shape", [(5, 8), (8, 5), (0, 3)])
@pytest.mark.parametrize("maximize", [False, True])
def test_equals_scipy(backend, shape, maximize):
    cost = torch.randn(shape)
    cost[:2, :2] = -INF if maximize else INF
    expected = scipy.optimize.linear_sum_assignment(cost.numpy(), maximize)
    assert_equal(backend(linear_sum_assignment, cost, maximize), tuple(map(torch.tensor, expected)))


def test_integers_are_not_rounded_to_float32(backend):
    cost = 2**40 + torch.tensor([[1, 0], [0, 1]])
    assert backend(linear_sum_assignment, cost)[1].tolist() == [1, 0]


@pytest.mark.parametrize(
    "cost",
    [
        [[4, 1, 3], [2, 0, 5], [3, 2, 2]],
        np.array([[1.0, 5], [2, 9], [7, 4]])[::-1],
        ~np.eye(3, dtype=bool),
    ],
    ids=["lists", "reversed", "bool"],
)
def test_arrays_give_arrays(cost):
    for ours, theirs in zip(
        linear_sum_assignment(cost), scipy.optimize.linear_sum_assignment(cost), strict=True
    ):
        assert isinstance(ours, np.ndarray)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("cost", "maximize", "error", "message"),
    [
        ([[NAN, 1.0]], False, ValueError, "invalid numeric entries"),
        ([[-INF, 1.0]], False, ValueError, "invalid numeric entries"),
        ([[INF, 1.0]], True, ValueError, "invalid numeric entries"),
        ([[1.0, INF], [2.0, INF]], False, ValueError, "cost matrix is infeasible"),
        ([1.0, 2.0], False, ValueError, "must have shape"),
        (np.array([[1j]]), False, TypeError, "real numbers"),
    ],
)
def test_refuses_what_scipy_refuses(cost, maximize, error, message):
    with pytest.raises(error):
        scipy.optimize.linear_sum_assignment(cost, maximize)
    with pytest.raises(error, match=message):
        linear_sum_assignment(cost, maximize)


def test_a_matrix_beyond_the_size_limit():
    cost = np.random.default_rng(0).random((3, 5000))
    expected = scipy.optimize.linear_sum_assignment(cost)
    np.testing.assert_array_equal(linear_sum_assignment(cost), expected)
