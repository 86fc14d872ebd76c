"""Values and refusals, where one template serves many shapes and numbers."""

import itertools

import pytest
import torch

import tkernels
from tests.support import INF, NAN, assert_equal
from tests.tuning.fixtures import cache, entry  # noqa: F401
from tkernels.tuning import lookup, store

SHAPES = [
    *[(1,), (3,), (16,), (17,), (64,), (40, 1), (16, 1), (5, 1), (40, 3), (0, 64), (40, 0)],
    *[(1, 64), (3, 64), (16, 64), (40, 64), (41, 64), (40, 5, 64), (40, 1, 1), (41, 1, 64)],
]


@pytest.mark.interpreted
@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.int8, torch.float16)], ids=str)
def test_every_pair_of_shapes(kernels, dtypes):
    for shapes in itertools.product(SHAPES, repeat=2):
        a, b = (torch.randint(50, x, dtype=dtype) for x, dtype in zip(shapes, dtypes, strict=True))
        try:
            expected = a - b
        except RuntimeError:
            with pytest.raises(ValueError, match="sub: the shapes of a and b must broadcast"):
                kernels(tkernels.sub, a, b)
        else:
            assert_equal(kernels(tkernels.sub, a, b), expected)


@pytest.mark.parametrize(("a", "b"), [((17,), (16,)), ((20, 4), (16, 4)), ((20, 4), (16, 1))])
def test_a_first_size_of_16_does_not_broadcast_to_a_longer_one(backend, a, b):
    for rows in (16, 18, 19):  # by now there is a template for any number of rows
        backend(tkernels.add, torch.zeros(rows, *a[1:]), torch.zeros(rows, *b[1:]))
        backend(tkernels.add, torch.zeros(rows, *a[1:]), torch.zeros(1, *b[1:]))
    with pytest.raises(ValueError, match="add: the shapes of a and b must broadcast"):
        backend(tkernels.add, torch.zeros(a), torch.zeros(b))


@pytest.mark.parametrize(
    "numbers",
    [(0.0, -0.0, 0.0), (-0.0, 0.0), (NAN, 1.0, NAN, 2.0, NAN, INF), (1, True, 1.0, False, 0, 2.5)],
    ids=str,
)
def test_numbers_that_are_equal_but_not_alike(kernels, numbers):
    for number, x in itertools.product(numbers, [torch.ones(5), torch.ones(5, dtype=torch.bool)]):
        for operands in [(x, number), (number, x)]:
            actual, expected = kernels(tkernels.mul, *operands), torch.mul(x, number)
            assert_equal(actual, expected)
            assert_equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def test_a_number_that_equals_a_size_and_then_does_not(kernels):
    for size, number, alpha in [(2, 2, 2), (3, 3, 3), (4, 2**40, 4), (5, 5, -3), (6, 7, 8)]:
        x = torch.arange(size)
        assert_equal(kernels(tkernels.add, x, number, alpha=alpha), x + number * alpha)


def test_one_tensor_twice_and_then_two(kernels):
    x, y = (kernels.put(torch.rand(40)) for _ in range(2))
    for a, b in [(x, x), (x, y), (y, y), (y, x)]:
        assert_equal(tkernels.mul(a, b), a * b)


def test_a_tuned_configuration_may_list_its_parameters_in_any_order():
    """This one has the heuristic's values, 16, 64 and 4, under other names."""
    config, sizes = {"COLS": 16, "ROWS": 64, "num_warps": 4}, {"rows": 1024, "cols": 64}
    store.save(entry(gpu="interpreter", space="elementwise_rows", sizes=sizes, config=config))
    lookup.refresh()
    with tkernels.testing.interpret() as launches:
        for rows in (48, 1024):
            a, b = torch.rand(rows, 64), torch.rand(64)
            assert_equal(tkernels.maximum(a, b), a.maximum(b))
    assert [launch.grid for launch in launches] == [(3,), (64,)]
