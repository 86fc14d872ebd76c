"""Random boxes."""

import torch
from torch import Tensor


def random_boxes(
    *shape: int, sides: tuple[float, float] = (0.03, 0.3), generator: torch.Generator | None = None
) -> Tensor:
    """[*shape, 4] corners in the unit square, on the generator's device or torch's default.

    Widths and heights are uniform within `sides`. By default about one pair in eight overlaps;
    with sides of 0.05 to 0.55, nearly half do; with sides over 0.5, all do.
    """
    device = None if generator is None else generator.device
    size = torch.empty(*shape, 2, device=device).uniform_(*sides, generator=generator)
    corner = torch.rand(*shape, 2, device=device, generator=generator) * (1 - size)
    return torch.cat([corner, corner + size], -1)
