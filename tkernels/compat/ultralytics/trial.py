"""Runs a part of YOLO's loss and ours on a made-up scene, as a second check.

Only this shows a rule that a release, or an edit of its source, has changed under the same names.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.compat import _switching
from tkernels.compat.ultralytics.criterion import Assigner
from tkernels.runtime import mode

_SIDE, _STRIDE = 128.0, 8.0
_WIDTHS = 5.0, 7, 10, 13, 20, 27, 40, 70, 90, 110  # on both sides of each of YOLO's strides
_HEIGHTS = 27.0, 5, 70, 7, 110, 10, 13, 20, 40, 90


class _Scene(NamedTuple):
    points: Tensor
    gt: Tensor
    nearest: Tensor  # each point's true box
    boxes: Tensor  # what each point predicts: that box roughly, and in another shape


def _scene(draw: torch.Generator) -> _Scene:
    points = torch.cartesian_prod(*[torch.arange(_STRIDE / 2, _SIDE, _STRIDE)] * 2)
    sides = torch.tensor([_WIDTHS, _HEIGHTS]).T
    centres = 24 + 80 * torch.rand(sides.shape, generator=draw)
    gt = torch.cat([centres - sides / 2, centres + sides / 2], 1)[None]
    at = (torch.cdist(points, centres) / sides.mean(1).sqrt()).argmin(1)
    errors = (torch.rand(1, len(points), 4, generator=draw) - 0.5) * 0.9 * sides[at].repeat(1, 2)
    return _Scene(points, gt, gt[:, at], gt[:, at] + errors)


def _assigned(assigner: Any, scene: _Scene, draw: torch.Generator) -> list[Tensor]:
    scores = torch.rand(1, len(scene.points), assigner.num_classes, generator=draw)
    labels = (torch.arange(len(_WIDTHS)) % assigner.num_classes).view(1, -1, 1).float()
    found = assigner.forward(scores, scene.boxes, scene.points, labels, scene.gt, labels >= 0)
    return [found[2]]


def _losses(loss: Any, scene: _Scene, draw: torch.Generator) -> list[Tensor]:
    """With their gradients, which an edit may change alone."""
    count = len(scene.points)
    logits = torch.randn(1, count, 4 * loss.dfl_loss.reg_max, generator=draw).requires_grad_()
    boxes = (scene.boxes / _STRIDE).requires_grad_()
    foreground = torch.rand(1, count, generator=draw) < 0.7
    weights = torch.rand(1, count, 1, generator=draw) * foreground[..., None]
    targets = scene.nearest / _STRIDE, weights, weights.sum(), foreground
    image = torch.tensor([_SIDE, _SIDE]), torch.full((count, 1), _STRIDE)
    losses = loss.forward(logits, boxes, scene.points / _STRIDE, *targets, *image)
    return [*losses, *torch.autograd.grad(losses, (logits, boxes), materialize_grads=True)]


def _results(part: Any, mixins: list[type], run: Any) -> list[Tensor]:
    _switching.switch(twin := copy.copy(part), mixins)
    draw = torch.Generator().manual_seed(0)
    return run(twin, _scene(draw), draw)


def agrees(part: Any, mixin: type) -> bool:
    run = _assigned if mixin is Assigner else _losses
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        mode.use(mode.ORDINARY),  # in a mode, our box loss runs on the CPU too
    ):
        pairs = zip(_results(part, [], run), _results(part, [mixin], run), strict=True)
        return all(torch.allclose(x, y, rtol=1e-4, atol=1e-6) for x, y in pairs)
