"""A mode that adds to another, and leaves the running of plans to it."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from tkernels.runtime import mode


class Layer(mode.Mode):
    """Lies over the current mode, and over any mode entered inside it: either order will do."""

    def __init__(self) -> None:
        super().__init__()
        self.below = mode.current

    def takes(self, device: torch.device) -> bool:
        return self.below.takes(device)

    def target(self, device: torch.device) -> mode.Target:
        return self.below.target(device)

    def notice(self, planner: mode.Planner, device: torch.device) -> None:
        self.below.notice(planner, device)

    def bind(self, planner: mode.Planner, device: torch.device) -> Callable[..., Any]:
        return self.below.bind(planner, device)

    def around(self, entered: mode.Mode) -> mode.Mode:
        if isinstance(entered, Layer):  # it already lies over this one
            return entered
        layer = copy.copy(self)
        layer.plans, layer.below = {}, self.below.around(entered)
        return layer

    def forget(self) -> None:
        super().forget()
        self.below.forget()
