"""DETR's loss with all decoder layers at once, and then as transformers computes it.

Needs transformers and timm, and downloads the model.
"""

import logging

import torch
from transformers import DetrForObjectDetection

from tkernels.compat.transformers import accelerate, restore

logging.basicConfig()
logging.getLogger("tkernels.compat.transformers").setLevel(logging.INFO)  # says what is switched

device = "cuda" if torch.cuda.is_available() else "cpu"
model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", auxiliary_loss=True)
model.to(device)

torch.manual_seed(0)
pixels = torch.randn(1, 3, 192, 192, device=device)
boxes = torch.tensor([[0.3, 0.4, 0.4, 0.6], [0.6, 0.6, 0.5, 0.3]], device=device)  # centre and size
labels = [{"boxes": boxes, "class_labels": torch.tensor([1, 18], device=device)}]
for switch in (accelerate, restore):
    print(f"{switch.__name__}: {switch(model)(pixels, labels=labels).loss.item():.3f}")
