"""The overlap measures as device functions. Every kernel uses these, so all agree to the bit.

For upright boxes the operations are torchvision's, in its order. A NaN coordinate travels through
every minimum and maximum into the result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.boxes import reference
from tkernels.ops.boxes.kernels import quadrilaterals, rectangles
from tkernels.ops.boxes.kernels.gaussians import probiou
from tkernels.ops.boxes.kernels.ratios import moderate_share, ratio, share
from tkernels.ops.boxes.kernels.rectangles import Rotated
from tkernels.runtime.kernels import address, convert, maximum, minimum, step
from tkernels.runtime.layout import Strided

ASPECT_WEIGHT = tl.constexpr(reference.ASPECT_WEIGHT)


class Measure(NamedTuple):
    """What to compute. `offset` and `eps` also carry the dtype to compute in."""

    mode: Any
    fmt: Any
    has_offset: Any
    offset: Any
    eps: Any
    is_loss: Any  # 1 - the measure, with `eps` in every denominator
    is_rotated: Any


class Box(NamedTuple):
    """An upright box. Functions that take one get a `Rotated` instead if `measure.is_rotated`."""

    x1: Any
    y1: Any
    x2: Any
    y2: Any
    area: Any


@triton.jit
def length(low: tl.tensor, high: tl.tensor, measure: Measure) -> tl.tensor:
    return high - low + measure.offset if measure.has_offset else high - low


@triton.jit
def side(low: tl.tensor, high: tl.tensor, measure: Measure) -> tl.tensor:
    return maximum(length(low, high, measure), 0.0)


@triton.jit
def load_numbers(
    boxes: Strided,
    batch: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """The rows of `boxes` are the boxes, and its columns their numbers."""
    ptr, numbers = address(boxes, batch, index, 0), ()
    other: tl.constexpr = None if mask is None else 0
    for i in tl.static_range(COUNT):
        numbers += (convert(tl.load(step(ptr, boxes.cols, i), mask, other), DTYPE),)  # type: ignore[assignment]
    return numbers


@triton.jit
def load_boxes(
    boxes: Strided, batch: tl.tensor, index: tl.tensor, mask: tl.tensor, measure: Measure
) -> Box:
    DTYPE: tl.constexpr = measure.eps.dtype
    if not measure.is_rotated:
        box = as_corners(load_numbers(boxes, batch, index, mask, DTYPE, 4), measure)
    elif measure.fmt == "xyxyxyxy":
        box = quadrilaterals.from_numbers(load_numbers(boxes, batch, index, mask, DTYPE, 8))
    else:
        box = rectangles.from_numbers(
            load_numbers(boxes, batch, index, mask, DTYPE, 5), measure.fmt
        )
    return box


@triton.jit
def load_whole_boxes(
    boxes: Strided, batch: tl.tensor, index: tl.tensor, mask: tl.tensor, measure: Measure
) -> Box:
    """`load_boxes` for a block: an upright box is one vector, if it is laid out as one."""
    if measure.is_rotated:
        box = load_boxes(boxes, batch, index, mask, measure)
    else:
        ptr = address(boxes, batch, index[:, None], tl.arange(0, 4)[None, :])
        values = tl.load(ptr) if mask is None else tl.load(ptr, mask[:, None], 0)
        values = convert(values, measure.eps.dtype)
        xs, ys = tl.split(tl.reshape(values, [index.shape[0], 2, 2]))
        x1, x2 = tl.split(xs)
        y1, y2 = tl.split(ys)
        box = as_corners((x1, y1, x2, y2), measure)
    return box


@triton.jit
def as_corners(numbers: tl.tuple, measure: Measure) -> Box:
    x1, y1, x2, y2 = numbers
    if measure.fmt == "xywh":
        x2, y2 = x1 + x2, y1 + y2
    elif measure.fmt == "cxcywh":
        x1, y1, x2, y2 = x1 - 0.5 * x2, y1 - 0.5 * y2, x1 + 0.5 * x2, y1 + 0.5 * y2
    return Box(x1, y1, x2, y2, side(x1, x2, measure) * side(y1, y2, measure))


@triton.jit
def _angle(box: Box, measure: Measure) -> tl.tensor:
    """atan(width / height), signs and all: a right angle for a horizontal line, 0 for a point."""
    width, height = length(box.x1, box.x2, measure), length(box.y1, box.y2, measure)
    return libdevice.atan2(tl.where(height < 0, -width, width), tl.abs(height))


@triton.jit
def aspect_angle_gap(a: Box, b: Box, measure: Measure) -> tl.tensor:
    return _angle(a, measure) - _angle(b, measure)


@triton.jit
def centre_gap(a: Box, b: Box) -> tl.tuple:
    return (a.x1 + a.x2) * 0.5 - (b.x1 + b.x2) * 0.5, (a.y1 + a.y2) * 0.5 - (b.y1 + b.y2) * 0.5


@triton.jit
def common_sides(a: Box, b: Box, measure: Measure) -> tl.tuple:
    width = side(maximum(a.x1, b.x1), minimum(a.x2, b.x2), measure)
    return width, side(maximum(a.y1, b.y1), minimum(a.y2, b.y2), measure)


@triton.jit
def hull_sides(a: Box, b: Box, measure: Measure) -> tl.tuple:
    """The width and height of the smallest box around both."""
    width = side(minimum(a.x1, b.x1), maximum(a.x2, b.x2), measure)
    return width, side(minimum(a.y1, b.y1), maximum(a.y2, b.y2), measure)


@triton.jit
def denominator(area: tl.tensor, measure: Measure) -> tl.tensor:
    return area + measure.eps if measure.is_loss else area


@triton.jit
def _clipped(a: Rotated, b: Rotated, FMT: tl.constexpr) -> tl.tensor:
    if FMT == "xyxyxyxy":
        area = quadrilaterals.common_area(a.outline, b.outline)
    else:
        area = rectangles.common_area(a.outline, b.outline, FMT)
    return area


@triton.jit
def common_area(a: Box, b: Box, measure: Measure) -> tl.tensor:
    """The area of the intersection.

    Rotated boxes are clipped only if the upright bounds of some pair in the tile meet.
    """
    width, height = common_sides(a, b, measure)
    common = width * height
    if measure.is_rotated:
        near, common = common != 0, tl.zeros_like(common)
        if near if len(near.shape) == 0 else tl.max(near.to(tl.int32)) > 0:
            common = tl.where(near, _clipped(a, b, measure.fmt), 0.0)
        common = minimum(common, minimum(a.area, b.area))  # so that no ratio exceeds 1
    return common


@triton.jit
def overlap(a: Box, b: Box, measure: Measure, is_moderate: tl.tensor = None) -> tl.tensor:
    """The measure between boxes whose fields broadcast against each other.

    `is_moderate` is one flag for all pairs. Set it only if their coordinates pass `are_moderate`
    and `a` has a positive area. The faster `moderate_share` then does the divisions.
    """
    if measure.mode == "probiou":
        value = probiou(a, b, measure.fmt)
    else:
        value = _of_areas(a, b, measure, is_moderate)
    return 1 - value if measure.is_loss else value


@triton.jit
def _share(part: tl.tensor, whole: tl.tensor, is_moderate: tl.tensor) -> tl.tensor:
    if is_moderate is None:
        value = share(part, whole)
    elif is_moderate:
        value = moderate_share(part, whole)
    else:
        value = share(part, whole)
    return value


@triton.jit
def _of_areas(a: Box, b: Box, measure: Measure, is_moderate: tl.tensor) -> tl.tensor:
    common = common_area(a, b, measure)
    union = a.area + b.area - common
    whole = denominator(a.area if measure.mode == "iof" else union, measure)
    iou = _share(common, whole, is_moderate)
    value = iou
    if measure.mode == "giou":
        width, height = hull_sides(a, b, measure)
        value -= _share(width * height - union, denominator(width * height, measure), is_moderate)
    elif measure.mode == "diou" or measure.mode == "ciou":
        width, height = hull_sides(a, b, measure)
        dx, dy = centre_gap(a, b)
        value -= ratio(dx * dx + dy * dy, width * width + height * height + measure.eps)
    if measure.mode == "ciou":
        angle = aspect_angle_gap(a, b, measure)
        aspect = ASPECT_WEIGHT * (angle * angle)
        value -= ratio(aspect, 1 - iou + aspect + measure.eps) * aspect
    return value
