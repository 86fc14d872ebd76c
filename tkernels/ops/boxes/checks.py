"""What the box operators accept, and what they return."""

import enum
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Result
from tkernels.runtime.groups import grouped

NUMBERS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "cxcywhr": 5, "xywhr": 5, "cxcywha": 5, "xyxyxyxy": 8}
"""How many numbers describe a box in each format. A box with more than four is rotated."""

FORMATS = tuple(NUMBERS)
_MODES = {
    4: ("iou", "iof", "giou", "diou", "ciou"),
    5: ("iou", "iof", "probiou"),
    8: ("iou", "iof"),
}
COORDINATES = (*dtypes.FLOATS, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED)
LABELS = (*dtypes.INTEGERS, *dtypes.FLOATS)  # detectors often keep them beside the coordinates

Format = str | enum.Enum
"""A name from FORMATS in either case, or torchvision's `BoundingBoxFormat`."""

_IOU_NAMES = "box_iou", "boxes1", "boxes2", "the leading axes of boxes1 and boxes2"
_LOSS_NAMES = "box_iou_loss", "pred", "target", "the leading axes of pred and target"

NMS_EPS = 1e-7
"""The `eps` that NMS uses for DIoU and CIoU, which is the default of `box_iou`."""

MAX_NMS_BOXES = 2**20
"""The most boxes in one image.

The number of launches grows with N, and the work with its square.
"""


class OverlapOptions(NamedTuple):
    """The arguments that `box_iou` and its backward operator share, after the boxes."""

    offset: float | None  # None for 0
    eps: float
    fmt: str
    mode: str
    pairing: str  # "pairwise", "aligned", or "loss", which is aligned too

    @property
    def is_loss(self) -> bool:
        return self.pairing == "loss"


def box_format(fmt: Format) -> Any:
    """Our name for a format, however it is spelt.

    Anything else is returned as it is, for the operator's check to refuse.
    """
    if type(fmt) is str and fmt in FORMATS:
        return fmt
    name = fmt.name if isinstance(fmt, enum.Enum) else fmt
    return name.lower() if isinstance(name, str) and name.lower() in FORMATS else fmt


def numbers_of(fn: str, fmt: str, mode: str = "iou", offset: float | None = None) -> int:
    """How many numbers a box has in `fmt`. It refuses a `mode` or `offset` that `fmt` lacks."""
    checks.option(fn, "fmt", fmt, FORMATS)
    count = NUMBERS[fmt]
    if type(mode) is not str or mode not in _MODES[count]:
        name = "mode" if count == 4 else f"mode, for fmt={fmt!r},"
        if count > 4 and "loss" in fn:  # the loss's default, GIoU, is for upright boxes only
            name += " has no default and"
        checks.option(fn, name, mode, _MODES[count])
    if count > 4 and offset is not None:
        raise ValueError(f"{fn}: offset must be 0 for fmt={fmt!r}, got {offset}")
    return count


def boxes(fn: str, name: str, value: Tensor, rank: int = 2, count: int = 4) -> tuple[int, ...]:
    """Returns the shape without its last axis, which must have `count` numbers."""
    checks.tensor(fn, name, value, COORDINATES)
    shape = tuple(value.shape)
    if len(shape) < rank or shape[-1] != count:
        checks.min_rank(fn, name, value, rank, f"[..., {'N, ' if rank == 2 else ''}{count}]")
        fitting = [repr(fmt) for fmt, n in NUMBERS.items() if n == shape[-1]]
        raise ValueError(
            f"{fn}: {name} must have {count} coordinates in its last axis, got shape "
            f"{list(shape)}; if more columns follow them, pass {name}[..., :{count}]"
            + (f"; if they are all one box, pass fmt={' or '.join(fitting)}" if fitting else "")
        )
    return shape[:-1]


@grouped
def box_iou(
    boxes1: Tensor, boxes2: Tensor, options: OverlapOptions, out_dtype: torch.dtype | None
) -> list[Result]:
    fn, first, second, what = _LOSS_NAMES if options.is_loss else _IOU_NAMES
    rank = 2 if options.pairing == "pairwise" else 1
    count = numbers_of(fn, options.fmt, options.mode, options.offset)
    a, b = boxes(fn, first, boxes1, rank, count), boxes(fn, second, boxes2, rank, count)
    if out_dtype is not None:
        checks.dtype(fn, "out_dtype", out_dtype, dtypes.FLOATS)
    device = checks.same_device(fn, (first, second), boxes1, boxes2)
    batches, matrix = ((a[:-1], b[:-1]), (a[-1], b[-1])) if rank == 2 else ((a, b), ())
    shape = checks.broadcast(fn, what, *batches) + matrix
    return [Result(shape, out_dtype or dtypes.working_float(boxes1.dtype, boxes2.dtype), device)]


@grouped
def box_iou_backward(
    grad: Tensor,
    boxes1: Tensor,
    boxes2: Tensor,
    options: OverlapOptions,
    wants_grad1: bool,
    wants_grad2: bool,
) -> list[Result]:
    (forward,) = box_iou(boxes1, boxes2, *options, None)
    if tuple(grad.shape) != forward.shape:
        raise ValueError(
            f"box_iou: grad must have shape {list(forward.shape)}, got {list(grad.shape)}"
        )
    return [
        Result(tuple(x.shape), x.dtype, forward.device)
        if wanted
        else Result((0,), forward.dtype, forward.device)
        for x, wanted in ((boxes1, wants_grad1), (boxes2, wants_grad2))
    ]


def max_out(value: Any) -> int | torch.SymInt | None:
    if value is None or type(value) is int or isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"nms: max_out must be an integer or None, got {type(value).__name__}")
    return int(value)


def nms(
    corners: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    mask: Tensor | None,
    iou_threshold: float,
    max_out: int | None,
    fmt: str,
    mode: str,
) -> list[Result]:
    fn = "nms"
    shape = boxes(fn, "boxes", corners, 2, numbers_of(fn, fmt, mode))
    n = shape[-1]
    if isinstance(n, int) and n > MAX_NMS_BOXES:  # a symbolic size is checked when the call runs
        raise ValueError(f"{fn}: boxes must number at most {MAX_NMS_BOXES} an image, got {n}")
    if isinstance(max_out, int) and not 0 <= max_out <= checks.AXIS_LIMIT:
        raise ValueError(f"{fn}: max_out must be from 0 to 2^31 - 1, got {max_out}")

    batch = _by_box("scores", scores, dtypes.FLOATS, shape[:-1], n)
    if labels is not None:
        batch = _by_box("labels", labels, LABELS, batch, n)
    if mask is not None:
        batch = _by_box("mask", mask, (torch.bool,), batch, n)
    device = checks.same_device(
        fn, ("boxes", "scores", "labels", "mask"), corners, scores, labels, mask
    )
    return [
        Result((*batch, n if max_out is None else max_out), torch.int64, device),
        Result(batch, torch.int64, device),
    ]


def _by_box(
    name: str, value: Tensor, allowed: tuple[torch.dtype, ...], batch: tuple[int, ...], n: int
) -> tuple[int, ...]:
    """Check a tensor with one entry for each box, and return the batch shape with it included."""
    checks.tensor("nms", name, value, allowed)
    if value.dim() == 0 or value.shape[-1] != n:
        raise ValueError(
            f"nms: {name} must have shape [..., {n}], one for each box, got {list(value.shape)}"
        )
    return checks.broadcast("nms", f"the batch axes of boxes and {name}", batch, value.shape[:-1])
