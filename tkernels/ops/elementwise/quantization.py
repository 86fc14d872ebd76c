"""The fixed-point multipliers by which onert and LiteRT put two tensors of codes on one scale."""

import math
from typing import NamedTuple

from torch.compiler import is_compiling

from tkernels.runtime.dtypes import to_float32

RULES = ("onert", "litert")


class Rescale(NamedTuple):
    """A code q becomes round(round((q - zero_point) * 256 * multiplier / 2^31) / 2^shift)."""

    zero_point: int
    multiplier: int
    shift: int


def _scale(name: str, scale: float, rule: str) -> float:
    if is_compiling():  # the multipliers come from its digits, so it cannot stay symbolic
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        scale = guard_scalar(scale)
    rounded = to_float32(scale)
    if not 0 < rounded < math.inf:
        raise ValueError(
            f"quantized_compare: {name} must be positive and finite in float32, got {scale}"
        )
    if rule == "litert" and rounded >= 1:
        raise ValueError(
            f"quantized_compare: {name} must be below 1 with rescale='litert', got {scale}"
        )
    return rounded


def _fixed_point(real: float) -> tuple[int, int]:
    fraction, exponent = math.frexp(real)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (0, 0) if exponent < -31 else (multiplier, -exponent)


def multipliers(a_scale: float, b_scale: float, rule: str) -> tuple[tuple[int, int], ...]:
    """(multiplier, shift) for each operand. Both runtimes hold scales as float32."""
    scales = _scale("a_scale", a_scale, rule), _scale("b_scale", b_scale, rule)
    unit = 2 * max(scales) if rule == "onert" else 1
    return _fixed_point(scales[0] / unit), _fixed_point(scales[1] / unit)
