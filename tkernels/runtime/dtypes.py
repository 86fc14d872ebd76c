"""The dtype groups that operators accept, and the dtype each is computed in."""

import math

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
INDICES = (torch.int32, torch.int64)


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def working_float(*dtypes: torch.dtype) -> torch.dtype:
    """float64 if any of `dtypes` is, else float32."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def to_float32(x: float) -> float:
    """The nearest float32, in arithmetic that `torch.compile` can fold."""
    if not math.isfinite(x):
        return x
    if abs(x) >= 2.0**128 - 2.0**103:
        return math.copysign(math.inf, x)
    fraction, exponent = math.frexp(x)
    bits = min(24, exponent + 149)  # fewer for a subnormal
    return math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits)
