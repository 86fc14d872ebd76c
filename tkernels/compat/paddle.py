"""PaddlePaddle's SSD operators."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import tkernels
from tkernels.runtime import checks, dtypes

_EPS = 1e-6
_JUST_UNDER_EPS = {
    torch.float32: float(np.nextafter(np.float32(_EPS), np.float32(0))),
    torch.float64: math.nextafter(_EPS, 0),
}


def bipartite_match(
    dist: Tensor,
    offsets: Tensor | Sequence[int] | None = None,
    match_type: str = "bipartite",
    dist_threshold: float = 0.5,
) -> tuple[Tensor, Tensor]:
    """Each column's row as int32 `[B, C]`, and the matched values; -1 and 0 where there is none.

    `dist` is a similarity, `[R, C]`, cut into B problems by `offsets`. With "per_prediction", each
    column left over takes its best row at or above `dist_threshold`. Paddle switches to an unstable
    sort from 130 rows up; this keeps its rule for fewer rows at every size.

    >>> dist = torch.tensor([[0.9, 0.6, 0.2]])
    >>> tkernels.compat.paddle.bipartite_match(dist, match_type="per_prediction")[0]
    tensor([[ 0,  0, -1]], dtype=torch.int32)
    """
    fn = "paddle.bipartite_match"
    checks.tensor(fn, "dist", dist, dtypes.FLOATS)
    checks.rank(fn, "dist", dist, 2, "[R, C]")
    checks.option(fn, "match_type", match_type, ("bipartite", "per_prediction"))
    score = dist.unsqueeze(0) if offsets is None else dist
    if match_type == "bipartite":
        _, indices, values = tkernels.bipartite_match(score, _EPS, row_offsets=offsets)
        return indices.int(), values
    # Paddle holds the threshold as float32, whatever the scores are.
    high = max(dtypes.to_float32(checks.real(fn, "dist_threshold", dist_threshold)), _EPS)
    above = _JUST_UNDER_EPS[dtypes.working_float(dist.dtype)]
    indices, values = tkernels.argmax_match(
        score, high, force="bipartite", force_above=above, row_offsets=offsets
    )
    return indices.int(), values.masked_fill(indices < 0, 0)


def iou_similarity(x: Tensor, y: Tensor, box_normalized: bool = True) -> Tensor:
    """IoU of `[N, 4]` with `[M, 4]`. Boxes that are not normalized count pixels inclusively.

    >>> box = torch.tensor([[0.0, 0.0, 1.0, 1.0]])
    >>> tkernels.compat.paddle.iou_similarity(box, box + 1, box_normalized=False)
    tensor([[0.1429]])
    """
    return tkernels.box_iou(x, y, offset=0 if box_normalized else 1)
