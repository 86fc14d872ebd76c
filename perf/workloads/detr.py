"""The whole losses of Hugging Face's DETR family, from the predictions to their gradients.

The predictions are random, with the sizes that each model has by default on COCO.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tkernels.compat.transformers import accelerate
from tkernels.inputs.boxes import random_boxes

from ..targets import Goal, Speedup
from ..workload import GPU, Contender, Inputs, Workload
from . import scenes

LOSS = Goal("The whole loss of a DETR, batch 8", (Speedup(5, ("stock",), "wall"),))

_DENOISING = 100  # the most positive denoising queries of an image
_BINS = 33  # for each side of a box in D-FINE
_TOKENS = 256  # of Grounding DINO's padded prompt

Arguments = dict[str, Any]


class Model(NamedTuple):
    name: str
    prefix: str  # of its classes in transformers
    arguments: Callable[["Model", Sequence[int]], Arguments]  # for its loss function
    layers: int = 6
    queries: int = 300
    classes: int = 91


def _centred(*shape: int) -> Tensor:
    low, high = random_boxes(*shape, sides=(0.05, 0.6)).chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def _predictions(names: str, *shape: int, width: int) -> Arguments:
    logits, boxes = names.split()
    return {logits: 2 * torch.randn(*shape, width) - 3, boxes: _centred(*shape)}


def _decoder(model: Model, lengths: Sequence[int], width: int | None = None) -> Arguments:
    shape, width = (len(lengths), model.queries), width or model.classes
    last = _predictions("logits pred_boxes", *shape, width=width)
    return last | _predictions("outputs_class outputs_coord", model.layers, *shape, width=width)


def _detr(model: Model, lengths: Sequence[int]) -> Arguments:
    return _decoder(model, lengths, model.classes + 1)  # the last class is no object


def _rf_detr(model: Model, lengths: Sequence[int]) -> Arguments:
    names, shape = "enc_outputs_class enc_outputs_coord", (len(lengths), model.queries)
    return _decoder(model, lengths) | _predictions(names, *shape, width=model.classes)


def _grounding_dino(model: Model, lengths: Sequence[int]) -> Arguments:
    """In the prompt each class has one token or two, and then a full stop."""
    names, shape = "encoder_logits encoder_pred_boxes", (len(lengths), model.queries)
    token, label = torch.arange(_TOKENS), torch.arange(model.classes)[:, None]
    label_map = ((token > 3 * label) & (token <= 3 * label + 1 + label % 2)).long()
    return {
        **_decoder(model, lengths, _TOKENS),
        **_predictions(names, *shape, width=_TOKENS),
        "label_maps": tuple(label_map.roll(image, 0) for image in range(len(lengths))),
        "text_mask": (token <= 3 * model.classes).repeat(*shape, 1),
    }


def _rt_detr(model: Model, lengths: Sequence[int]) -> Arguments:
    """The denoising queries come first, in groups of positive and then negative ones."""
    images, most, width = len(lengths), max(lengths), model.classes
    groups = max(_DENOISING // most, 1) if most else 0
    split = [2 * most * groups, model.queries]
    starts = 2 * most * torch.arange(groups)[:, None]
    denoising = {
        "dn_positive_idx": tuple((starts + torch.arange(n)).flatten() for n in lengths),
        "dn_num_group": groups,
        "dn_num_split": split,
    }
    return {
        **_predictions("logits pred_boxes", images, sum(split), width=width),
        **_predictions(
            "outputs_class outputs_coord", images, model.layers, sum(split), width=width
        ),
        **_predictions("enc_topk_logits enc_topk_bboxes", images, model.queries, width=width),
        "denoising_meta_values": denoising if groups else None,
    }


def _d_fine(model: Model, lengths: Sequence[int]) -> Arguments:
    found = _rt_detr(model, lengths)
    shape = found["outputs_class"].shape[:-1]
    corners = 2 * torch.randn(*shape, 4 * _BINS)
    return found | {"predicted_corners": corners, "initial_reference_points": _centred(*shape)}


MODELS = (
    Model("detr", "Detr", _detr, queries=100),
    Model("deformable-detr", "DeformableDetr", _decoder),  # also Conditional DETR's and DAB-DETR's
    Model("rt-detr", "RTDetr", _rt_detr, classes=80),
    Model("d-fine", "DFine", _d_fine, classes=80),
    Model("rf-detr", "RfDetr", _rf_detr, layers=3, queries=13 * 300),
    Model("grounding-dino", "GroundingDino", _grounding_dino, queries=900, classes=80),
)

# The most launches, which is a quarter of the stock loss's operators.
_LIMITS = {
    "detr": 405,
    "deformable-detr": 483,
    "rt-detr": 1003,
    "d-fine": 1798,
    "rf-detr": 360,
    "grounding-dino": 593,
}


def workloads() -> Iterator[Workload]:
    for model in MODELS:
        yield loss(model, scenes.counts(8)).within(launches=_LIMITS[model.name])


def arguments(model: Model, lengths: Sequence[int]) -> Arguments:
    """For images with these numbers of objects."""
    labels = [
        {"boxes": _centred(n), "class_labels": torch.randint(model.classes, (n,))} for n in lengths
    ]
    return model.arguments(model, lengths) | {"labels": labels}


@functools.cache
def headless(model: Model, is_accelerated: bool) -> nn.Module:
    """A module with the model's configuration and loss function, and no network."""
    import transformers

    config = getattr(transformers, f"{model.prefix}Config")(
        num_labels=model.classes, decoder_layers=model.layers, auxiliary_loss=True
    )
    module = transformers.PreTrainedModel(config)
    module.loss_type = f"{model.prefix}ForObjectDetection".removeprefix("Detr")
    return accelerate(module) if is_accelerated else module


def evaluate(module: Any, given: Arguments) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and its terms."""
    return module.loss_function(device=given["logits"].device, config=module.config, **given)[:2]


def with_gradients(module: Any, given: Arguments) -> tuple[Tensor, Arguments, Arguments]:
    """The loss, its terms, and its gradient for each prediction."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in given.items()
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    total, terms = evaluate(module, given | leaves)
    gradients = torch.autograd.grad(total, [*leaves.values()], allow_unused=True)
    return total.detach(), terms, dict(zip(leaves, gradients, strict=True))


def loss(model: Model, lengths: Sequence[int]) -> Workload:
    def inputs() -> Inputs:
        return (arguments(model, lengths),)

    def run(is_accelerated: bool, given: Arguments) -> Any:
        total, _, gradients = with_gradients(headless(model, is_accelerated), given)
        return total, *(each for each in gradients.values() if each is not None)

    return Workload(
        family="detection",
        name=f"{model.name}/loss",
        inputs=inputs,
        run=functools.partial(run, True),
        needs="transformers",
        rivals=(Contender("stock", functools.partial(run, False), "transformers"),),
        sums=True,
        breaks_ties=True,
        goal=LOSS,
        is_step=True,
        capturable=False,
        quick=GPU if model.name == "detr" else (),
    )
