"""ProbIoU (arXiv 2106.06072): one minus the Hellinger distance between two boxes' Gaussians.

A box's Gaussian has its centre, and variances w^2 / 12 and h^2 / 12 along its axes. The paper's
formula subtracts nearly equal determinants, and a square root then magnifies the error. Here every
sum is of squares, so boxes that are alike keep all their digits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.boxes.kernels.ratios import ratio, share
from tkernels.ops.boxes.kernels.rectangles import Rotated, placed


class Gaussians(NamedTuple):
    """`product + excess` is the determinant of the sum of the covariances, times 144."""

    at: Any  # the Placement of b, seen from a
    in_b: Any  # its x and y again, along the axes of b
    unlike: Any  # how the boxes differ in area, in shape, and in shape if one is turned
    product: Any
    excess: Any  # 0 if the covariances are equal
    distance: Any  # the part of the Bhattacharyya distance that is due to the centres
    affinity: Any  # the Bhattacharyya coefficient
    hellinger: Any  # sqrt(1 - affinity)


@triton.jit
def _squared(x: tl.tensor) -> tl.tensor:
    return x * x


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return root


@triton.jit
def gaussians(a: Rotated, b: Rotated, FMT: tl.constexpr) -> Gaussians:
    at = placed(a.outline, b.outline, FMT)
    w1, h1 = 2 * a.outline.half_w, 2 * a.outline.half_h
    w2, h2 = 2 * b.outline.half_w, 2 * b.outline.half_h
    u, v = at.cos * at.x + at.sin * at.y, at.cos * at.y - at.sin * at.x
    size, shape, crossed = a.area - b.area, w1 * h2 - w2 * h1, w1 * w2 - h1 * h2
    product = 4 * (a.area * b.area)
    excess = _squared(size) + _squared(at.cos * shape) + _squared(at.sin * crossed)
    whole = product + excess
    squares = (_squared(h1 * at.x) + _squared(w1 * at.y)) + (_squared(h2 * u) + _squared(w2 * v))
    distance, alike = ratio(3 * squares, whole), ratio(product, whole)
    affinity = libdevice.exp(-distance) * _root(alike)
    shortfall = ratio(excess, whole) - alike * libdevice.expm1(-2 * distance)  # 1 - affinity^2
    hellinger = _root(share(shortfall, 1 + affinity))
    unlike = size, shape, crossed
    return Gaussians(at, (u, v), unlike, product, excess, distance, affinity, hellinger)


@triton.jit
def probiou(a: Rotated, b: Rotated, FMT: tl.constexpr) -> tl.tensor:
    """1 - hellinger, in a form that keeps the digits of small values."""
    parts = gaussians(a, b, FMT)
    return share(parts.affinity, 1 + parts.hellinger)
