"""The loss, NMS and validation of Ultralytics' YOLO models."""

from tkernels.compat.ultralytics.models import accelerate, restore

__all__ = ["accelerate", "restore"]
