"""A training step and inference with an accelerated torchvision detector. Needs torchvision."""

import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from tkernels.compat.torchvision import accelerate, restore

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
model = accelerate(ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

images = [torch.rand(3, 240, 320), torch.rand(3, 320, 200)]
targets = [
    {"boxes": torch.tensor([[20.0, 30, 140, 200]]), "labels": torch.tensor([1])},
    {
        "boxes": torch.tensor([[5.0, 5, 90, 70], [60, 150, 190, 310]]),
        "labels": torch.tensor([1, 2]),
    },
]
losses = model(images, targets)
torch.stack([*losses.values()]).sum().backward()
optimizer.step()
print({name: round(loss.item(), 3) for name, loss in losses.items()})

with torch.inference_mode():
    print("detections:", [len(each["boxes"]) for each in model.eval()(images)])

restore(model)  # before TorchScript, or to pickle it for someone without tkernels
