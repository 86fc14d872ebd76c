"""The losses of Hugging Face's DETR family."""

from tkernels.compat.transformers.models import _Loss as _Loss  # stored pickles name it here
from tkernels.compat.transformers.models import accelerate, restore

__all__ = ["accelerate", "restore"]
