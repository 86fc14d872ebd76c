"""Task-aligned assignment on the CPU, over the (box, point) pairs that are candidates.

The pairs are made a block of boxes at a time, and only those that may still win are kept.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.boxes.checks import NUMBERS
from tkernels.ops.boxes.reference import Boxes, Measure, overlap
from tkernels.ops.matching import checks
from tkernels.ops.matching.host_problems import UNMATCHED, as_array
from tkernels.runtime import dtypes

EPS = 1e-9
"""Added to a box's highest metric, where that divides."""

CIOU_EPS = 1e-7

_BLOCK = 2**17  # pairs tested at a time. Each takes about 30 numbers while it is scored

_Holds = Callable[[slice, np.ndarray], np.ndarray]  # whether each of some boxes holds each point


def mode_of(fmt: str) -> str:
    """How the overlap of boxes in this format is measured."""
    return "ciou" if NUMBERS[fmt] == 4 else "probiou"


class _Measure(Measure):
    def angle(self, boxes: Boxes) -> Tensor:
        """By NumPy.

        The last bit of torch's `atan2` depends on where in the tensor a value lies, so equal boxes
        would not tie.
        """
        width, height = self.lengths(boxes.low, boxes.high).numpy()
        return torch.from_numpy(np.arctan2(np.where(height < 0, -width, width), np.abs(height)))


class _Pairs(NamedTuple):
    box: np.ndarray
    point: np.ndarray
    iou: np.ndarray
    metric: np.ndarray

    def at(self, places: np.ndarray) -> "_Pairs":
        return _Pairs(*(field[places] for field in self))


def _joined(*parts: _Pairs) -> _Pairs:
    return _Pairs(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class _Image:
    boxes: Tensor
    classes: np.ndarray  # of the boxes
    x_and_y: np.ndarray  # of the points
    pred_boxes: Tensor
    pred_scores: Tensor
    fmt: str
    alpha: np.floating
    beta: np.floating
    min_side: np.floating

    def candidates(self, points: np.ndarray) -> Iterator[_Pairs]:
        """Each box with each of `points` that lies inside it, a block of boxes at a time."""
        measure = _Measure(mode_of(self.fmt), None, CIOU_EPS, False)
        (boxes,) = measure.as_corners(self.fmt, self.boxes)
        if isinstance(boxes, Boxes):
            holds = _in_upright(boxes, self.min_side)
        else:
            holds = _in_rotated(boxes.outline.numpy(), self.min_side)
        for box, place in _inside(holds, len(self.boxes), self.x_and_y[:, points]):
            point = points[place]
            true, predicted = measure.as_corners(self.fmt, self.boxes[box], self.pred_boxes[point])
            iou = np.fmax(overlap(true, predicted, measure).numpy(), 0)
            score = self.pred_scores[point, self.classes[box]].to(self.boxes.dtype).numpy()
            # `score**0.5` would be a square root, which differs from a power at -inf.
            weight = np.float_power(score, self.alpha).astype(score.dtype)
            yield _Pairs(box, point, iou, np.fmax(weight * iou**self.beta, 0))

    def assigned(self, topk: int) -> _Pairs:
        """One pair for each point that some box picks."""
        blocks = self.candidates(np.arange(self.x_and_y.shape[1]))
        picks = _joined(*(_picks(block, topk) for block in blocks))
        times = np.bincount(picks.point)
        contested, settled = np.flatnonzero(times > 1), picks.at(np.arange(0))
        for block in self.candidates(contested) if contested.size else ():
            settled = _closest(_joined(settled, block))
        return _joined(picks.at(times[picks.point] == 1), settled)


def assign_task_aligned(
    gt: Tensor,
    labels: Tensor,
    points: Tensor,
    pred_boxes: Tensor,
    pred_scores: Tensor,
    gt_mask: Tensor | None,
    topk: int,
    alpha: float,
    beta: float,
    min_side: float,
    topk2: int | None,
    fmt: str,
) -> tuple[Tensor, Tensor]:
    batch = checks.task_aligned_batch(gt, pred_boxes, pred_scores)
    dtype = dtypes.working_float(gt.dtype, points.dtype, pred_boxes.dtype, pred_scores.dtype)
    gt, pred_boxes, pred_scores = (x.expand(*batch, -1, -1) for x in (gt, pred_boxes, pred_scores))
    real = np.broadcast_to(True if gt_mask is None else gt_mask.numpy(), gt.shape[:-1])
    classes = _classes(labels.expand(real.shape), real, pred_scores.shape[-1])
    x_and_y = as_array(points.to(dtype).T.contiguous())
    indices = np.full(pred_scores.shape[:-1], UNMATCHED)
    scores = np.zeros(indices.shape, x_and_y.dtype)

    with np.errstate(all="ignore"):
        rule = np.array([alpha, beta, min_side]).astype(scores.dtype)
        for n in np.ndindex(*batch):
            (rows,) = real[n].nonzero()
            truth = gt[n][rows].to(dtype), classes[n][rows]
            own = _Image(*truth, x_and_y, pred_boxes[n], pred_scores[n], fmt, *rule).assigned(topk)
            if topk2 is not None:
                own = _picks(own.at(own.point.argsort()), topk2)
            indices[n][own.point] = rows[own.box]
            scores[n][own.point] = _normalised(own, len(rows))
    return torch.from_numpy(indices), torch.from_numpy(scores)


def _classes(labels: Tensor, real: np.ndarray, n_classes: int) -> np.ndarray:
    values = labels.double().numpy(force=True)
    is_class = (values >= 0) & (values < n_classes) & (values == np.floor(values))
    if (bad := values[real & ~is_class]).size:
        raise IndexError(
            f"assign_task_aligned: gt_labels must be whole numbers below the {n_classes} classes "
            f"of pred_scores, and not negative, got {bad[0]:g}"
        )
    return np.where(real, values, 0).astype(np.int64)


def _in_upright(boxes: Boxes, min_side: np.floating) -> _Holds:
    low, high = (corner.numpy().T[..., None] for corner in (boxes.low, boxes.high))
    centre, is_short = (low + high) * 0.5, high - low < min_side
    low = np.where(is_short, centre - min_side * 0.5, low)
    high = np.where(is_short, centre + min_side * 0.5, high)

    def holds(rows: slice, x_and_y: np.ndarray) -> np.ndarray:
        within = (x_and_y > low[rows]) & (x_and_y < high[rows])
        return within[:, 0] & within[:, 1]

    return holds


def _in_rotated(outline: np.ndarray, min_side: np.floating) -> _Holds:
    def holds(rows: slice, x_and_y: np.ndarray) -> np.ndarray:
        x, y, half_w, half_h, cos, sin = outline[:6, rows, None]
        dx, dy = x_and_y[0] - x, x_and_y[1] - y
        along = np.abs(dx * cos + dy * sin) <= np.maximum(half_w, min_side / 2)
        return along & (np.abs(dy * cos - dx * sin) <= np.maximum(half_h, min_side / 2))

    return holds


def _inside(holds: _Holds, n_boxes: int, x_and_y: np.ndarray) -> Iterator[np.ndarray]:
    """Blocks of pairs as `[2, n]`, by box and then by point."""
    n_points = x_and_y.shape[1] or 1
    height = math.ceil(_BLOCK / n_points)
    for first in range(0, n_boxes or 1, height):
        flat = np.flatnonzero(holds(slice(first, first + height), x_and_y)) + first * n_points
        yield np.stack(np.divmod(flat, n_points))


def _ranked(group: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stable order by group and then by falling value, and each one's place in its group."""
    order = np.lexsort((-value, group))
    return order, np.arange(len(order)) - group[order].searchsorted(group[order])


def _picks(pairs: _Pairs, topk: int) -> _Pairs:
    order, place = _ranked(pairs.box, pairs.metric)
    return pairs.at(order[(place < topk) & (pairs.metric[order] > 0)])


def _closest(pairs: _Pairs) -> _Pairs:
    """For each point, the first pair with the highest overlap."""
    order, place = _ranked(pairs.point, pairs.iou)
    return pairs.at(order[place == 0])


def _normalised(pairs: _Pairs, n_boxes: int) -> np.ndarray:
    highest_iou, highest_metric = np.zeros((2, n_boxes), pairs.metric.dtype)
    np.maximum.at(highest_iou, pairs.box, pairs.iou)
    np.maximum.at(highest_metric, pairs.box, pairs.metric)
    return pairs.metric * highest_iou[pairs.box] / (highest_metric[pairs.box] + EPS)
