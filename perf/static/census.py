"""Counts the torch operators, syncs and allocations of eager code.

The counts are lower bounds. One operator may launch several kernels and hold scratch of its own, as
`nms` and `index_put_` do, and a blocking copy from the host is not counted as a sync. Scratch is
all that was allocated, so the peak may be lower.
"""

import contextlib
import warnings
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import tensors
from ..results import COMPILED, OURS
from ..workload import Contender, Inputs, Workload
from .disguise import AsOnGpu
from .figures import RivalFigures

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_SYNCS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::_unique", "torchvision::nms")
_CPU = torch.device("cpu")
_SAMPLED = 512  # proposals of an image, in R-CNN's training
_RUNNABLE_BYTES = 2**31


def waits_for_gpu(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether an operator reads a value, or gives a result whose size depends on values."""
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        fills = func.overloadpacket is not aten.index and args[2].ndim == 0
        return not fills and any(x is not None and x.dtype == torch.bool for x in args[1])
    return func.name().startswith(_SYNCS)


def _made_up(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a step that reads a meta tensor finds: no fault, a full sample, and every box kept."""
    if func is aten._local_scalar_dense.default and args[0].is_meta:
        return False
    if func is aten.nonzero.default:
        return args[0].new_empty(min(args[0].numel(), _SAMPLED), args[0].ndim, dtype=torch.int64)
    if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == _CPU:
        return torch.full(args[0].shape, 2**31 - 1)
    return None


class Census(TorchDispatchMode):
    """Views, bare allocations and tkernels' own operators are not counted as operators."""

    def __init__(self, makes_up_values: bool = False) -> None:
        super().__init__()
        self._makes_up_values = makes_up_values
        self.operators = self.syncs = self.allocated_bytes = self.moved_bytes = 0

    def take(self, workload: Workload, contender: Contender, device: str) -> tuple[Inputs, Any]:
        """Count one call, and return its inputs and result."""
        inputs, function = contender.prepare(*workload.build(device)), workload.function(contender)
        # tkernels' branch is chosen by `record`, and a rival's by what it takes the device to be.
        disguise = contextlib.nullcontext() if contender.name == OURS else AsOnGpu(device)
        with contender.context(), warnings.catch_warnings(action="ignore"), disguise, self:
            return inputs, function(*inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._makes_up_values and (result := _made_up(func, args, kwargs)) is not None:
            self.syncs += 1
            self.operators += isinstance(result, torch.Tensor)
            return result
        result = func(*args, **kwargs)
        if func.namespace == "tkernels":
            return result
        known = {x.untyped_storage()._cdata for x in tensors.within((args, kwargs))}
        fresh = [x for x in tensors.within(result) if x.untyped_storage()._cdata not in known]
        self.allocated_bytes += sum(x.untyped_storage().nbytes() for x in fresh)
        self.syncs += waits_for_gpu(func, args)
        if (fresh or func._schema.is_mutable) and func.overloadpacket not in _ALLOCATIONS:
            self.operators += 1
            self.moved_bytes += tensors.nbytes((args, fresh))
        return result


def of_rivals(workload: Workload) -> dict[str, RivalFigures]:
    """The eager rivals that are installed, on the path that they take on a GPU.

    One that reads values is run on the CPU, unless it is too large.
    """
    found = {}
    for rival in workload.rivals:
        if rival.name == COMPILED or not rival.countable or rival.lacks():
            continue
        census, syncs = Census(), 0
        try:
            inputs, result = census.take(workload, rival, "meta")
        except RuntimeError:  # meta tensors hold no values
            if census.allocated_bytes > _RUNNABLE_BYTES:
                continue
            census, syncs = Census(), 1  # a copy to the host does not show on the host
            inputs, result = census.take(workload, rival, "cpu")
        scratch = max(census.allocated_bytes - tensors.new_bytes(result, inputs), 0)
        found[rival.name] = RivalFigures(census.operators, max(census.syncs, syncs), scratch)
    return found
