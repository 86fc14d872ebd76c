"""The layers and aggregations of PyTorch Geometric."""

from tkernels.compat.pyg.models import accelerate, restore

__all__ = ["accelerate", "restore"]
