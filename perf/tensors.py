"""The tensors in a nest of arguments or results."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tkernels.runtime import dtypes


def within(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def nbytes(nest: Any) -> int:
    """The tensors' size, counting a broadcast one only for the memory that it occupies."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in within(nest))


def new_bytes(result: Any, inputs: Any) -> int:
    """The size of the results, leaving out any that is an input changed in place."""
    given = within(inputs)
    return nbytes([x for x in within(result) if all(x is not y for y in given)])


def shapes(nest: Any) -> str:
    return ", ".join("x".join(map(str, x.shape)) or "scalar" for x in within(nest))


def on_cpu(nest: Any) -> Any:
    """A copy on the CPU. Tensors that are already there are copied too."""
    return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), nest)


def widened(nest: Any, dtype: torch.dtype) -> Any:
    """A copy with every float tensor in `dtype`."""
    return tree_map_only(
        Tensor, lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True), nest
    )


def has_halves(nest: Any) -> bool:
    return any(x.dtype in dtypes.HALVES for x in within(nest))
