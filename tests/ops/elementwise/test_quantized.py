import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import tkernels
from tests.support import INF, NAN, assert_equal
from tkernels.runtime.dtypes import to_float32

CODES = torch.arange(256).byte()


def rescaled(code, zero_point, real):
    """The runtimes' rule in exact arithmetic."""
    fraction, exponent = math.frexp(real)
    multiplier = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2))
    high = math.floor(Fraction((code - zero_point) * 256 * multiplier, 2**31) + Fraction(1, 2))
    return math.copysign(math.floor(abs(high) * Fraction(2) ** exponent + Fraction(1, 2)), high)


@pytest.mark.parametrize("scales", [(0.1, 0.3), (1e-4, 0.9), (1e-12, 0.5), (0.999, 2**-9)])
@pytest.mark.parametrize("rule", ["onert", "litert"])
def test_every_pair_of_codes(backend, scales, rule):
    a, b = CODES[:, None], CODES.char()
    first, second = (float(np.float32(scale)) for scale in scales)
    unit = 2 * max(first, second) if rule == "onert" else 1
    x = torch.tensor([rescaled(code, 131, first / unit) for code in a.flatten().tolist()])
    y = torch.tensor([rescaled(code, -3, second / unit) for code in b.tolist()])
    for op in ("lt", "eq"):
        actual = backend(
            tkernels.quantized_compare, a, b, op, scales[0], 131, scales[1], -3, rescale=rule
        )
        assert_equal(actual, getattr(torch, op)(x[:, None], y))


def test_scale_and_zero_point_count(backend):
    a, b = torch.tensor([[10, 20], [30, 20]], dtype=torch.uint8)
    assert_equal(
        backend(tkernels.quantized_compare, a, b, "eq", 0.5, 0, 0.25, 10, out_dtype=torch.int8),
        torch.tensor([1, 0]).char(),
    )


@pytest.mark.parametrize(
    "x", [0.1, -1 / 3, 1 + 2**-24, 1 + 3 * 2**-24, 1e-45, 6e-46, 3.4028235e38, 3.5e38, 0.0, -INF]
)
def test_rounding_to_float32(x):
    assert to_float32(x) == torch.tensor(x, dtype=torch.float64).float().item()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": CODES.int()}, TypeError, "a must have one of the dtypes uint8, int8"),
        ({"op": "add"}, ValueError, "op must be one of 'eq'"),
        ({"rescale": "exact"}, ValueError, "rescale must be one of"),
        *[
            ({"b_scale": bad}, ValueError, "b_scale must be positive and finite")
            for bad in (0, -1, NAN, INF, 1e-60)
        ],
        ({"a_scale": 1 - 1e-9, "rescale": "litert"}, ValueError, "a_scale must be below 1"),
        ({"a_zero_point": 256}, ValueError, "a_zero_point must be from 0 to 255, got 256"),
        ({"b_zero_point": 0.5}, TypeError, "b_zero_point must be an integer"),
    ],
)
def test_errors(changes, error, message):
    good = {
        "a": CODES,
        "b": CODES,
        "op": "eq",
        "a_scale": 0.5,
        "a_zero_point": 0,
        "b_scale": 0.5,
        "b_zero_point": 0,
    }
    with pytest.raises(error, match=f"^quantized_compare: {message}"):
        tkernels.quantized_compare(**good | changes)
