"""Tiny models of the DETR family, and their losses on given predictions."""

import copy
import functools

import torch
from torch.utils._pytree import tree_flatten_with_path

from perf.workloads import detr
from tkernels.compat.transformers import accelerate

LAYERS, QUERIES, CLASSES = 3, 12, 5
COUNTS = 3, 0, QUERIES + 2  # of each image's objects

LOSSES = {
    each.name: each._replace(
        layers=LAYERS,
        classes=CLASSES,
        queries=13 * 3 + 2 if each.name == "rf-detr" else QUERIES,  # 13 groups, and 2 in none
    )
    for each in detr.MODELS
}

_REAL_TIME = {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3, "num_denoising": 30}
_FINE = _REAL_TIME | {"encoder_in_channels": [8] * 3}
MODELS = {
    "detr": ("Detr", {"class_cost": 2, "eos_coefficient": 0.3}),
    "detr-last-layer": ("Detr", {"auxiliary_loss": False}),
    "deformable": ("DeformableDetr", {"focal_alpha": 0.4}),
    "conditional": ("ConditionalDetr", {"focal_alpha": -2.0}),
    "dab": ("DabDetr", {"hidden_size": 32}),
    "rt-detr": ("RTDetr", _REAL_TIME | {"matcher_alpha": 0.4, "focal_loss_gamma": 1.0}),
    "rt-detr-v2": ("RTDetrV2", _REAL_TIME | {"use_focal_loss": False}),
    "d-fine": ("DFine", _FINE | {"max_num_bins": 16}),
    "rf-detr": ("RfDetr", {"group_detr": 2}),
    "grounding-dino": ("GroundingDino", {"max_text_len": 16}),
    # Only partly switched:
    "deimv2": ("Deimv2", _FINE),
    "rf-detr-masks": ("RfDetr", {"group_detr": 2, "intermediate_size": 8}),
}

_PROMPT = [101, 5, 1012, 6, 7, 1012, 8, 1012, 9, 1012, 10, 11, 1012, 102, 0]  # 1012 is a full stop


def _backbone(transformers, prefix):
    if prefix == "RfDetr":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        return transformers.RfDetrDinov2Config(**sizes, patch_size=8, num_windows=1, image_size=64)
    stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    return transformers.ResNetConfig(**stages, layer_type="basic", out_indices=[2, 3, 4])


@functools.cache
def _built(kind):
    import transformers

    prefix, options = MODELS[kind]
    small = {
        "backbone_config": _backbone(transformers, prefix),
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": LAYERS,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "num_queries": QUERIES,
        "num_labels": CLASSES,
        "auxiliary_loss": True,
    }
    if prefix == "GroundingDino":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        text = transformers.BertConfig(**sizes, vocab_size=1100, intermediate_size=8)
        small |= {"text_config": text, "d_model": 64}
    config = getattr(transformers, f"{prefix}Config")(**small | options)
    task = "InstanceSegmentation" if kind.endswith("masks") else "ObjectDetection"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, f"{prefix}For{task}")(config)
        for each in model.parameters():  # fresh heads give all queries one box, which would tie
            if each.requires_grad:
                each.data += torch.randn_like(each) / 10
    if prefix in ("DFine", "Deimv2"):  # the divergence of nearly equal layers is mostly rounding
        for head in model.model.decoder.bbox_embed:
            head.layers[-1].weight.data *= 8
    return model


def build(kind):
    return copy.deepcopy(_built(kind))


def batch(kind, counts=COUNTS):
    """The arguments of the model's `forward`."""
    labels = [
        {"boxes": 0.1 + torch.rand(n, 4) / 2, "class_labels": torch.randint(CLASSES, (n,))}
        for n in counts
    ]
    found = {"pixel_values": torch.randn(len(counts), 3, 64, 64), "labels": labels}
    if kind == "grounding-dino":
        prompts = torch.tensor(_PROMPT).repeat(len(counts), 1)
        found |= {"input_ids": prompts, "attention_mask": (prompts > 0).long()}
    if kind.endswith("masks"):
        for each in labels:
            each["masks"] = torch.rand(len(each["boxes"]), 16, 16).round()
    return found


def step(model, inputs):
    """The loss, its terms and the gradients of all weights, as one vector."""
    torch.manual_seed(0)  # dropout and denoising draw
    found = model.to(inputs["pixel_values"].device)(**inputs)
    weights = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(found.loss, weights, materialize_grads=True)
    return found.loss, found.loss_dict, torch.cat([each.flatten() for each in gradients])


def stock_and_ours(name):
    """Two modules with a loss function and no network, which a test may change."""
    stock = copy.deepcopy(detr.headless(LOSSES[name], False))
    return stock, accelerate(copy.deepcopy(stock))


def arguments(name, counts=COUNTS):
    return detr.arguments(LOSSES[name], counts)


def assert_same(actual, expected, share=2e-5):
    """The same names in the same order, and values within a share of each tensor's largest.

    The default allows for float32 sums in another order.
    """
    (ours, layout), (theirs, their_layout) = map(tree_flatten_with_path, (actual, expected))
    assert layout == their_layout
    for (path, x), (_, y) in zip(ours, theirs, strict=True):
        atol = 0 if y is None or not y.numel() else share * y.detach().abs().max().item()
        torch.testing.assert_close(x, y, rtol=0, atol=atol, msg=f"{path}: {{}}".format)
