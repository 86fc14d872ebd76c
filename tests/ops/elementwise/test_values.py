"""Every operator against torch, on each dtype's special values."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

import tkernels
from tests.rules.cases import DEVICES
from tests.sampling import partly_compiled, sampled
from tests.support import FLOATS, INF, INTEGERS, NAN, assert_equal, dtypes

ALL = [torch.bool, *INTEGERS, *FLOATS]
HALVES = (torch.float16, torch.bfloat16)
PREDICATES = ["eq", "ne", "gt", "ge", "lt", "le", "logical_and", "logical_or", "logical_xor"]
DIVISIONS = ["div:trunc", "div:floor", "floor_divide", "remainder", "fmod"]
BITWISE = [f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")]
OTHERS = ["add", "sub", "mul", "div", "pow", "atan2", "minimum", "maximum", "squared_difference"]
OPERATORS = [*OTHERS, *DIVISIONS, *BITWISE, *PREDICATES]


def function(module, name):
    name, _, rounding = name.partition(":")
    if name == "squared_difference" and module is torch:
        return lambda a, b: (a - b) * (a - b) if torch.result_type(a, b) != torch.bool else a - b
    options = {"rounding_mode": rounding} if rounding else {}
    return lambda a, b: getattr(module, name)(a, b, **options)


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        extremes = [info.max, info.min, info.tiny, info.tiny / 4, 1 + info.eps]
        return torch.tensor(
            [NAN, INF, -INF, 0.0, -0.0, 1, -1, 2, -7, 0.1, -2.5, 2**24, *extremes], dtype=dtype
        )
    info = torch.iinfo(dtype)
    values = [
        0,
        1,
        -1,
        2,
        -2,
        3,
        -7,
        info.bits - 1,
        info.bits,
        2049,
        2**24 + 1,
        2**53 + 1,
        info.min,
        info.min + 1,
        info.max,
    ]
    return torch.tensor([value for value in values if info.min <= value <= info.max], dtype=dtype)


def by_torch(name, a, b):
    """torch's result, with halves rounded once, or None if torch refuses these dtypes."""
    theirs, ones = function(torch, name), (torch.ones_like(x) for x in (a, b))
    common = torch.result_type(a, b)
    if name == "squared_difference":
        ones = (x.to(common) for x in ones)
    try:
        dtype = theirs(*ones).dtype
    except (RuntimeError, TypeError):
        return None
    if "shift" in name and common.is_floating_point:
        return None
    a, b = (x.to(common) for x in torch.broadcast_tensors(a, b))
    if name in DIVISIONS and not common.is_floating_point:  # torch raises or traps on these two
        by_zero, by_minus_one = b == 0, b.long() == -1
        wrapped = -a if "div" in name else torch.zeros_like(a)
        return (
            theirs(a, b.masked_fill(by_zero | by_minus_one, 1))
            .where(~by_minus_one, wrapped)
            .masked_fill(by_zero, 0)
        )
    if common in HALVES:
        a, b = a.float(), b.float()
    # One element at a time: torch's vectorised fmod gives NaN where the quotient overflows.
    spread = (torch.stack([x, x], -1)[..., 0] for x in (a, b))
    return theirs(*spread).to(dtype)


def check(backend, name, a, b):
    if name == "pow" and backend.name == "execute" and torch.result_type(a, b) == torch.float32:
        kept = a.double() ** b.double() != 2.0**128  # see test_a_power_that_just_overflows
        a, b = (x.expand_as(kept)[kept] for x in (a, b))
    expected, ours = by_torch(name, a, b), function(tkernels, name)
    if expected is None:
        with pytest.raises(TypeError, match=name.partition(":")[0]):
            backend(ours, a, b)
        return
    actual = backend(ours, a, b)
    if name in ("pow", "atan2") and expected.is_floating_point():  # libraries differ by a few ulp
        info = torch.finfo(expected.dtype)
        ulps = 1 if expected.dtype in HALVES else 4
        torch.testing.assert_close(
            actual, expected, rtol=ulps * info.eps, atol=info.tiny * info.eps, equal_nan=True
        )
    else:
        assert_equal(actual, expected)
    if name not in ("minimum", "maximum"):  # of the two zeros, either may be returned
        assert_equal(actual.signbit()[actual == 0], expected.signbit()[actual == 0])


def table(first, second):
    return torch.cartesian_prod(*(torch.arange(len(special_values(x))) for x in (first, second))).T


def check_table(backend, name, first, second):
    rows, cols = table(first, second)
    check(backend, name, special_values(first)[rows], special_values(second)[cols])


@pytest.mark.parametrize("name", OPERATORS)
def test_common_dtypes(backend, name):
    for dtype in (torch.float32, torch.int64):
        check_table(backend, name, dtype, dtype)


@pytest.mark.sweep
@partly_compiled(3, name=OPERATORS, part=range(3))
def test_each_dtype(backend, name, part):
    for dtype in ALL[part::3]:
        check_table(backend, name, dtype, dtype)


@pytest.mark.interpreted
@sampled(3, name=OPERATORS, part=range(3))
def test_pairs_of_dtypes(backend, name, part):
    """Conversion does not depend on the operator, so the next test compiles it for one only."""
    for first, second in [*itertools.permutations(ALL, 2)][part::3]:
        check_table(backend, name, first, second)


@pytest.mark.sweep
def test_conversions(backend):
    for first, second in itertools.combinations(ALL, 2):
        check_table(backend, "maximum", first, second)


@pytest.mark.sweep
@partly_compiled(
    3,
    name=["add", "mul", "lt", "eq"],
    dtype=[torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64],
)
def test_python_numbers_on_either_side(backend, name, dtype):
    x, ours = special_values(dtype), getattr(tkernels, name)
    for number in (True, 300, -1, 2**53 + 1, 0.1, -1e300, NAN, np.float32(2.5), np.int8(3)):
        python = number.item() if isinstance(number, np.generic) else number
        assert_equal(backend(ours, x, number), getattr(operator, name)(x, python))
        assert_equal(backend(ours, number, x), getattr(operator, name)(python, x))


@dtypes(HALVES)
def test_scalars_are_not_rounded_to_half_in_arithmetic_but_are_in_comparisons(backend, dtype):
    x = torch.cat([torch.rand(200), torch.tensor([0.1])]).to(dtype)
    for scalar in (0.1, torch.tensor(0.1)):
        assert_equal(backend(tkernels.add, x, scalar), (x.float() + 0.1).to(dtype))
        assert_equal(backend(tkernels.eq, x, scalar), x == 0.1)


def test_a_zero_dimensional_cpu_tensor_goes_with_any_device(backend):
    x = backend.put(torch.tensor([1, 2], dtype=torch.int8))
    assert_equal(tkernels.sub(torch.tensor(5), x).cpu(), torch.tensor([4, 3], dtype=torch.int8))
    assert_equal(backend(tkernels.add, 1, 2.5), torch.add(1, 2.5))


@pytest.mark.sweep
@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1, -2, 0, 2.0, 1.5])
@dtypes([torch.float32, torch.float64])
def test_scalar_exponents(backend, exponent, dtype):
    x = special_values(dtype)
    torch.testing.assert_close(backend(tkernels.pow, x, exponent), x**exponent, equal_nan=True)
    assert backend(tkernels.pow, torch.tensor([-1, 3]), exponent).dtype == torch.result_type(
        torch.tensor([1]), exponent
    )


@pytest.mark.parametrize("exponent", [True, False])
def test_a_bool_to_a_bool(backend, exponent):
    x = special_values(torch.bool)
    assert_equal(backend(tkernels.pow, x, exponent), x**exponent)


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
@dtypes([torch.float32, torch.float64])
def test_inductor_keeps_the_divisions_exact(device, dtype):
    values = torch.tensor(
        [NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.1, 3, -7, 21, 1e9, 1e10], dtype=dtype
    )
    a, b = torch.cartesian_prod(values, values).T
    names = ["div", *DIVISIONS]
    run = torch.compile(lambda a, b: [function(tkernels, name)(a, b) for name in names])
    for name, actual in zip(names, run(a.to(device), b.to(device)), strict=True):
        expected = by_torch(name, a, b)
        assert_equal(actual.cpu(), expected)
        assert_equal(actual.cpu().signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("count", [2**32, 2**32 + 1, -(2**63), 64, -1])
def test_a_shift_by_more_than_the_width_leaves_only_the_sign(backend, count):
    """The hardware reads only the low 32 bits of a count."""
    a, counts = torch.tensor([1, 5, -8]), torch.full([3], count)
    for b in (counts, count):
        assert backend(tkernels.bitwise_left_shift, a, b).tolist() == [0, 0, 0]
        assert backend(tkernels.bitwise_right_shift, a, b).tolist() == [0, 0, -1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_power_that_just_overflows(device):
    """Not emulated: the result turns on the last bit of `ex2.approx`, which only a GPU has."""
    base, exponent = torch.tensor([[2.0, 2], [127, 128]], device=device)
    torch.testing.assert_close(tkernels.pow(base, exponent).cpu(), torch.tensor([2.0**127, INF]))


def test_alpha(backend):
    a, b = torch.randn(2, 100)
    exact = [
        float(Fraction(x) - Fraction(y) * Fraction(float(np.float32(0.1))))
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    assert_equal(backend(tkernels.sub, a, b, alpha=0.1), torch.tensor(exact))
    codes, flags = torch.tensor([200, 7], dtype=torch.uint8), torch.tensor([True, False])
    assert_equal(
        backend(tkernels.sub, codes, codes.flip(0), alpha=3),
        torch.sub(codes, codes.flip(0), alpha=3),
    )
    for alpha in (0, 256, True):
        assert_equal(
            backend(tkernels.add, flags, ~flags, alpha=alpha), torch.add(flags, ~flags, alpha=alpha)
        )


@dtypes([torch.int32, torch.bfloat16], "out_dtype")
def test_out_dtype(backend, out_dtype):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    result = backend(tkernels.ge, x, 2, out_dtype=out_dtype)
    assert_equal(result, torch.tensor([0, 1], dtype=out_dtype))
    assert not result.requires_grad


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tkernels.add(X, torch.ones(3)),
            ValueError,
            r"add: .* must broadcast, got \[2\] and \[3\]",
        ),
        (
            lambda: tkernels.add(X, X.cfloat()),
            TypeError,
            "add: b must have one of the dtypes .* got torch.complex64",
        ),
        (
            lambda: tkernels.mul(1j, X),
            TypeError,
            "mul: a must be a tensor or a real number, got complex",
        ),
        (
            lambda: tkernels.mul(X, [1, 2]),
            TypeError,
            "mul: b must be a tensor or a real number, got list",
        ),
        (lambda: tkernels.add(X, 2**63), ValueError, "add: b must fit in int64"),
        (
            lambda: tkernels.add(X, X.to("meta")),
            ValueError,
            "add: b must be on cpu like a, got meta",
        ),
        (
            lambda: tkernels.add(X.int(), 1, alpha=0.5),
            TypeError,
            "add: alpha must suit a result of int32",
        ),
        (lambda: tkernels.sub(X, True), TypeError, "sub: .* use logical_xor"),
        (
            lambda: tkernels.div(X, X, rounding_mode="up"),
            ValueError,
            "div: rounding_mode must be one of",
        ),
        (lambda: tkernels.eq(X, X, out_dtype=int), TypeError, "eq: out_dtype must have one of"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
