"""Runs a part of YOLO and ours on a made-up scene, as a second check.

Only this shows a rule that a release, or an edit of its source, has changed under the same names.
"""

import copy
import functools
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tkernels.compat import _switching
from tkernels.compat.ultralytics import criterion, suppression, terms
from tkernels.compat.ultralytics.validation import Matching
from tkernels.runtime import mode

DISAGREES = "gives other results than ours on a trial scene"

_log = logging.getLogger(__package__)

_HEIGHT, _WIDTH, _STRIDE = 128, 160, 8
_WIDTHS = 5.0, 7, 10, 13, 20, 27, 40, 70, 90, 110  # on both sides of each of YOLO's strides
_HEIGHTS = 27.0, 5, 70, 7, 110, 10, 13, 20, 40, 90
_CLASSES = 3


class _Scene(NamedTuple):
    """One image. Boxes are a centre and sides in pixels, and then an angle if they are rotated."""

    points: Tensor
    gt: Tensor
    nearest: Tensor  # each point's true box
    boxes: Tensor  # what each point predicts: that box roughly, and in another shape
    rand: Callable[..., Tensor]


def _scene(is_rotated: bool) -> _Scene:
    rand = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    axes = (torch.arange(_STRIDE / 2, side, _STRIDE) for side in (_WIDTH, _HEIGHT))
    points, sides = torch.cartesian_prod(*axes), torch.tensor([_WIDTHS, _HEIGHTS]).T
    gt = torch.cat([24 + 80 * rand(sides.shape), sides, 2 * rand(len(sides), 1)], 1)
    at = (torch.cdist(points, gt[:, :2]) / sides.mean(1).sqrt()).argmin(1)
    reach = torch.cat([sides / 2, sides, torch.ones(len(sides), 1)], 1)[at]
    boxes, numbers = gt[at] + (rand(reach.shape) - 0.5) * reach, slice(4 + is_rotated)
    return _Scene(
        points, gt[None, :, numbers], gt[None, at, numbers], boxes[None, :, numbers], rand
    )


def _as_the_loss_has(boxes: Tensor, stride: float = 1) -> Tensor:
    """Upright boxes as corners, and all in cells of this stride."""
    centres, sides, angles = boxes[..., :2] / stride, boxes[..., 2:4] / stride, boxes[..., 4:]
    parts = (
        [centres, sides, angles] if angles.numel() else [centres - sides / 2, centres + sides / 2]
    )
    return torch.cat(parts, -1)


class _Only:
    """A dictionary that has nothing but `[]`, so code that looks for more in a batch fails."""

    def __init__(self, **entries: Any) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]


def _batch(scene: _Scene, **more: Any) -> Any:
    """Three images, of which the second has no object. The last object is a pixel wide."""
    scale = torch.tensor([_WIDTH, _HEIGHT, _WIDTH, _HEIGHT, 1])[: scene.gt.shape[-1]]
    boxes = torch.cat([scene.gt[0], scene.gt[0, -4:]])
    boxes[-1, 2] = 1
    order = torch.arange(len(boxes))
    images, labels = 2.0 * (order >= len(_WIDTHS)), order[:, None] % 2.0
    return _Only(batch_idx=images, cls=labels, bboxes=boxes / scale, **more)


def _agree(run: Callable[[bool], Any]) -> bool:
    """`run` takes whether to use our code, and returns numbers in any structure."""

    def results(is_ours: bool) -> list[Tensor]:
        return [torch.as_tensor(x).detach().double() for x in tree_leaves(run(is_ours))]

    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        mode.use(mode.ORDINARY),  # in a mode, nothing of ours gives way on the CPU
    ):
        try:
            pairs = zip(results(False), results(True), strict=True)
            return all(x.shape == y.shape and x.allclose(y, 1e-4, 1e-6) for x, y in pairs)
        except Exception:  # edited code may need what the scene lacks
            _log.debug("The trial scene failed", exc_info=True)
            return False


def _twin(part: Any, *mixins: type) -> Any:
    _switching.switch(twin := copy.copy(part), mixins)
    return twin


def _assigned(assigner: Any, is_ours: bool) -> Any:
    scene = _scene(type(assigner).__name__.startswith("Rotated"))
    scores = scene.rand(1, len(scene.points), assigner.num_classes)
    labels = (torch.arange(len(_WIDTHS)) % assigner.num_classes).view(1, -1, 1).float()
    boxes, gt = _as_the_loss_has(scene.boxes), _as_the_loss_has(scene.gt)
    twin = _twin(assigner, *[criterion.Assigner] * is_ours)
    return twin.forward(scores, boxes, scene.points, labels, gt, labels >= 0)[2]


def _box_losses(loss: Any, is_ours: bool) -> Any:
    """With their gradients, which an edit may change alone."""
    scene = _scene(type(loss).__name__.startswith("Rotated"))
    count, bins = len(scene.points), getattr(loss.dfl_loss, "reg_max", 1)
    logits = (4 * scene.rand(1, count, 4 * bins)).requires_grad_()
    boxes = _as_the_loss_has(scene.boxes, _STRIDE).requires_grad_()
    foreground = scene.rand(1, count) < 0.7
    weights = scene.rand(1, count, 1) * foreground[..., None]
    targets = _as_the_loss_has(scene.nearest, _STRIDE), weights, weights.sum(), foreground
    image = torch.tensor([_HEIGHT, _WIDTH]).float(), torch.full((count, 1), float(_STRIDE))
    twin = _twin(loss, *[criterion.BoxLoss] * is_ours)
    losses = twin.forward(logits, boxes, scene.points / _STRIDE, *targets, *image)
    return losses, torch.autograd.grad(losses, (logits, boxes), materialize_grads=True)


def _terms(loss: Any, is_ours: bool, is_rotated: bool) -> Any:
    """The parts that the loss calls may be the user's, and keep state, so others stand in."""
    scene, twin = _scene(is_rotated), _twin(loss)
    rule = SimpleNamespace(topk=5, topk2=5, alpha=0.5, beta=6.0, stride_val=_STRIDE)
    twin.assigner, twin.bbox_loss = (
        functools.partial(criterion.assigned, rule),
        criterion.box_losses,
    )
    twin.bce, twin.class_weights = (
        torch.nn.BCEWithLogitsLoss(reduction="none"),
        scene.rand(_CLASSES),
    )
    twin.device, twin.stride = torch.device("cpu"), torch.tensor([2.0, 4.0]) * _STRIDE
    twin.bbox_decode = _decoded
    levels = [torch.empty(3, 0, _HEIGHT // n, _WIDTH // n) for n in twin.stride.long().tolist()]
    count = sum(x.shape[2:].numel() for x in levels)
    widths = {"boxes": 4, "scores": _CLASSES, "angle": 1}
    leaves = {name: (2 * scene.rand(3, n, count)).requires_grad_() for name, n in widths.items()}
    given: Any = twin, _Only(feats=levels, **leaves), _batch(scene)
    if is_rotated:
        found = vector, _ = (terms.rotated_terms if is_ours else type(twin).loss)(*given)
    else:
        run = terms.upright_terms if is_ours else type(twin).get_assigned_targets_and_loss
        found = _, vector, _ = run(*given)
    return found, torch.autograd.grad(vector.sum(), [*leaves.values()], materialize_grads=True)


def _decoded(points: Tensor, distances: Tensor, angles: Tensor | None = None) -> Tensor:
    if angles is None:
        return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)
    return torch.cat([points + distances[..., :2] - 1, 1 + distances[..., 2:], angles], -1)


_LOSS_TRIALS: dict[type, Callable[..., Any]] = {
    criterion.Assigner: _assigned,
    criterion.BoxLoss: _box_losses,
    terms.UprightTerms: functools.partial(_terms, is_rotated=False),
    terms.RotatedTerms: functools.partial(_terms, is_rotated=True),
}


def loss_agrees(part: Any, mixin: type) -> bool:
    return _agree(functools.partial(_LOSS_TRIALS[mixin], part))


def suppression_agrees(stock: Callable[..., Any]) -> bool:
    def run(is_ours: bool) -> Any:
        scene = _scene(is_rotated=True)
        scores = scene.rand(1, len(scene.points), _CLASSES)
        rows = torch.cat([scene.boxes[..., :4], scores, scene.boxes[..., 4:]], 2)
        suppress = functools.partial(suppression.non_max_suppression, stock) if is_ours else stock
        variants: Any = {}, {"multi_label": True}, {"agnostic": True}, {"rotated": True}
        found = [suppress(rows.mT.clone(), 0.3, 0.5, nc=_CLASSES, **each) for each in variants]
        return found, suppress(rows, 0.3, 0.5, end2end=True)

    return _agree(run)


def matching_agrees(validator: Any, stock: type, is_rotated: bool) -> bool:
    """The validator is tried as an object of `stock`, its base class that matches the boxes."""

    def run(is_ours: bool) -> Any:
        scene, twin, noted = _scene(is_rotated), copy.copy(validator), list[Any]()
        twin.__class__, twin.args = stock, copy.copy(twin.args)
        _switching.switch(twin, [Matching, _switching.Mixin] * is_ours)
        twin.args.plots = twin.args.save_json = twin.args.save_txt = False
        twin.is_custom_json = twin.build_gdict = False
        twin.device, twin.seen = torch.device("cpu"), 0
        twin.iouv, twin.metrics = twin.iouv.cpu(), SimpleNamespace(update_stats=noted.append)
        boxes = _as_the_loss_has(scene.boxes[0])
        scores = torch.linspace(1, 0, len(boxes))
        detections = [
            {"bboxes": boxes.clone(), "cls": scene.rand(len(boxes)).round(), "conf": scores}
            for _ in range(3)
        ]
        sizes = {"ori_shape": [(_HEIGHT, _WIDTH)] * 3, "ratio_pad": [((1, 1), (0, 0))] * 3}
        pixels = torch.empty(3, 0, _HEIGHT, _WIDTH)
        twin.update_metrics(detections, _batch(scene, img=pixels, im_file=["trial"] * 3, **sizes))
        return [each["tp"] for each in noted]

    return _agree(run)
