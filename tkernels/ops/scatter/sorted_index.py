"""An index that has been sorted once, for all the calls that use it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.runtime.operator import exportable


@exportable
class SortedIndex(NamedTuple):
    """What `sort_index` returns. Slot i has the entries `order[offsets[i] : offsets[i + 1]]`.

    `index` is a copy of the index, with -1 for each entry that was skipped. Those come first in
    `order`, before `offsets[0]`.
    """

    index: Tensor  # type: ignore[assignment]
    order: Tensor
    offsets: Tensor

    @property
    def dim_size(self) -> int:
        return self.offsets.shape[0] - 1

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SortedIndex":
        return SortedIndex(*(x.to(device=device, non_blocking=non_blocking) for x in self))
