"""The arguments that several matching operators share, in the order of their schemas."""

from typing import NamedTuple

from torch import Tensor


class Matrices(NamedTuple):
    """The problems of a call: matrices of scores or costs, and which of their entries are real."""

    values: Tensor  # [..., R, C]
    offsets: Tensor | None  # cut [R, C] into problems of different heights
    row_mask: Tensor | None
    col_mask: Tensor | None


class BoxSets(NamedTuple):
    """What `assign_boxes` has in place of `Matrices`: the IoUs of these boxes are its scores."""

    gt: Tensor
    anchors: Tensor
    gt_mask: Tensor | None
    anchor_mask: Tensor | None
    offset: float | None  # added to each side, as in `box_iou`; None for 0


class Thresholds(NamedTuple):
    """How a column's best score decides its row. `argmax_match` describes each."""

    high: float
    low: float
    force_above: float
    force: str
