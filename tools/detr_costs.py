"""Writes the costs of the workload `linear_assignment/detr-trained`.

They come from the predictions of facebook/detr-resnet-50 in all six decoder layers, for mosaics of
scikit-image's public-domain photographs. The targets are model-labelled: they are the same model's
confident detections in the mirror image. It needs transformers, timm, scikit-image and the model.
A trained model's costs need other lengths of augmenting path than random costs do.
"""

import numpy as np
import torch
import transformers
from skimage import data
from torch import Tensor
from torchvision.transforms import v2

from perf.workloads.matching import DETR_COSTS
from tkernels.compat.transformers.layers import Layers
from tkernels.compat.transformers.matching import costs, softmax_cost

SIDE = 768
TILES = (1, 1, 2, 2, 2, 3, 3, 4)  # along a side, for each picture
CONFIDENT = 0.7


def mosaic(photographs: list[Tensor], tiles: int) -> Tensor:
    crop = v2.RandomResizedCrop(SIDE // tiles, scale=(0.6, 1))
    chosen = torch.randint(len(photographs), (tiles, tiles)).tolist()
    return torch.cat([torch.cat([crop(photographs[i]) for i in row], 2) for row in chosen], 1)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", auxiliary_loss=True
    ).eval()
    prepare = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RGB()])
    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    photographs = [prepare(x()) for x in (data.astronaut, data.camera, data.chelsea, data.coffee)]
    pixels = torch.stack([normalise(mosaic(photographs, tiles)) for tiles in TILES])

    mirrored = model(pixels.flip(-1))
    chance, labels = mirrored.logits.softmax(-1)[..., :-1].max(-1)
    boxes = mirrored.pred_boxes
    boxes[..., 0] = 1 - boxes[..., 0]
    targets = [
        {"boxes": box[sure], "class_labels": label[sure]}
        for box, label, sure in zip(boxes, labels, chance > CONFIDENT, strict=True)
    ]
    found, config = model(pixels, labels=targets), model.config
    layers = [*found.auxiliary_outputs, found]
    cost, real = costs(config, softmax_cost, Layers(layers, targets))
    np.savez(DETR_COSTS, cost=cost[:, real].half().numpy(), counts=real.sum(1).numpy())


if __name__ == "__main__":
    main()
