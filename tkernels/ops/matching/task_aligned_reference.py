"""Task-aligned assignment on the CPU, over a list of the (box, point) pairs that are candidates."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.boxes.reference import Boxes, Measure, overlap
from tkernels.ops.matching import checks
from tkernels.ops.matching.host_problems import UNMATCHED, as_array
from tkernels.runtime import dtypes

EPS = 1e-9
"""Added to a box's highest metric, where that divides."""

CIOU_EPS = 1e-7

_BLOCK = 2**20  # pairs tested at a time


class _CIoU(Measure):
    def angle(self, boxes: Boxes) -> Tensor:
        """By NumPy: torch's last bit depends on a value's place, so equal boxes would not tie."""
        width, height = self.lengths(boxes.low, boxes.high).numpy()
        return torch.from_numpy(np.arctan2(np.where(height < 0, -width, width), np.abs(height)))


def assign_task_aligned(
    gt: Tensor, labels: Tensor, points: Tensor, pred_boxes: Tensor, pred_scores: Tensor,
    gt_mask: Tensor | None, topk: int, alpha: float, beta: float, min_side: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch = checks.task_aligned_batch(gt, pred_boxes, pred_scores)
    dtype = dtypes.working_float(gt.dtype, points.dtype, pred_boxes.dtype, pred_scores.dtype)
    gt, pred_boxes, pred_scores = (x.expand(*batch, -1, -1) for x in (gt, pred_boxes, pred_scores))
    real = np.broadcast_to(True if gt_mask is None else gt_mask.numpy(), gt.shape[:-1])
    classes = _classes(labels.expand(real.shape), real, pred_scores.shape[-1])
    x_and_y = as_array(points.to(dtype).T.contiguous())
    indices = np.full(pred_scores.shape[:-1], UNMATCHED)
    scores = np.zeros(indices.shape, x_and_y.dtype)

    with np.errstate(all="ignore"):
        alpha_, beta_, side = np.array([alpha, beta, min_side]).astype(scores.dtype)
        for image in np.ndindex(*batch):
            (rows,) = real[image].nonzero()
            boxes = gt[image][rows].to(dtype)
            box, point = np.hstack([*_candidates(boxes.numpy(), x_and_y, side)])
            measure = _CIoU("ciou", None, CIOU_EPS, False)
            true, predicted = measure.as_corners("xyxy", boxes[box], pred_boxes[image][point])
            ciou = np.fmax(overlap(true, predicted, measure).numpy(), 0)
            score = pred_scores[image][point, classes[image][rows[box]]].to(dtype).numpy()
            metric = np.fmax(score**alpha_ * ciou**beta_, 0)
            own = _settled(point, ciou, _picks(box, metric, topk))
            indices[image][point[own]] = rows[box[own]]
            scores[image][point[own]] = _normalised(box[own], ciou[own], metric[own], len(rows))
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


def _candidates(boxes: np.ndarray, x_and_y: np.ndarray, min_side: float) -> Iterator[np.ndarray]:
    """Blocks of pairs as `[2, n]`, by box and then by point."""
    low, high = boxes[:, :2, None], boxes[:, 2:, None]
    centre, is_short = (low + high) * 0.5, high - low < min_side
    low = np.where(is_short, centre - min_side * 0.5, low)
    high = np.where(is_short, centre + min_side * 0.5, high)
    n_points = x_and_y.shape[1] or 1
    height = math.ceil(_BLOCK / n_points)
    for first in range(0, len(boxes) or 1, height):
        rows = slice(first, first + height)
        within = (x_and_y > low[rows]) & (x_and_y < high[rows])
        flat = np.flatnonzero(within[:, 0] & within[:, 1]) + first * n_points
        yield np.stack(np.divmod(flat, n_points))


def _ranked(group: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stable order by group and then by falling value, and each one's place in its group."""
    order = np.lexsort((-value, group))
    return order, np.arange(len(order)) - group[order].searchsorted(group[order])


def _picks(box: np.ndarray, metric: np.ndarray, topk: int) -> np.ndarray:
    order, place = _ranked(box, metric)
    return order[(place < topk) & (metric[order] > 0)]


def _settled(point: np.ndarray, ciou: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """The one pair of each point that was picked."""
    times = np.bincount(point[picks], minlength=point.max(initial=0) + 1)[point]
    (contested,) = (times > 1).nonzero()
    order, place = _ranked(point[contested], ciou[contested])
    return np.append(picks[times[picks] == 1], contested[order[place == 0]])


def _normalised(box: np.ndarray, ciou: np.ndarray, metric: np.ndarray, n_boxes: int) -> np.ndarray:
    highest_ciou, highest_metric = np.zeros((2, n_boxes), metric.dtype)
    np.maximum.at(highest_ciou, box, ciou)
    np.maximum.at(highest_metric, box, metric)
    return metric * highest_ciou[box] / (highest_metric[box] + EPS)
