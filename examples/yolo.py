"""YOLO26's loss on one batch, accelerated and then stock. Needs ultralytics.

`accelerate(YOLO("yolo26n.pt"))` is enough for `train`, `val` and `predict`.
"""

import torch
from ultralytics import YOLO
from ultralytics.cfg import get_cfg

from tkernels.compat.ultralytics import accelerate, restore

device = "cuda" if torch.cuda.is_available() else "cpu"
model = YOLO("yolo26n.yaml").model.to(device).train()
model.args = get_cfg()  # the loss's weights, which a trainer would set

batch = {
    "img": torch.rand(2, 3, 160, 160),
    "batch_idx": torch.tensor([0.0, 0, 1]),
    "cls": torch.tensor([[0.0], [16], [2]]),
    "bboxes": torch.tensor([[0.3, 0.4, 0.4, 0.6], [0.6, 0.6, 0.5, 0.3], [0.5, 0.5, 0.8, 0.7]]),
}
batch = {name: value.to(device) for name, value in batch.items()}
for switch in (accelerate, restore):
    loss, _ = switch(model)(batch)
    print(f"{switch.__name__}: {loss.sum().item():.2f}")
