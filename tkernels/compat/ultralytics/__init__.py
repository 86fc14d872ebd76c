"""The assigner and the box loss of Ultralytics' YOLO detectors."""

from tkernels.compat.ultralytics.models import accelerate, restore

__all__ = ["accelerate", "restore"]
