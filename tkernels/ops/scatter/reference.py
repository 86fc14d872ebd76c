"""Scatter in plain torch: the CPU path and the definition."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.scatter import axis, offsets
from tkernels.ops.scatter.formulas import FORMULAS, tied
from tkernels.runtime import dtypes

_TORCH_NAMES = {"mul": "prod", "max": "amax", "min": "amin"}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_TOP_BIT = -(2**63)


def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> Tensor:  # fmt: skip
    out = data.clone(memory_format=torch.contiguous_format)
    scatter_nd_(out, indices, updates, reduce, zero_init, out_of_range, deterministic, "scatter_nd")
    return out


def scatter_nd_(
    data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool, fn: str = "scatter_nd_",
) -> None:  # fmt: skip
    k = indices.shape[-1]
    slot = slots_of(indices, data.shape[:k], out_of_range)
    updates = updates.reshape(len(slot), *data.shape[k:])
    if (dropped := slot < 0).any() and out_of_range != "skip":
        bad = indices.reshape(len(slot), k)[dropped][0]
        raise IndexError(
            f"{fn}: indices must lie within {list(data.shape[:k])} "
            f"(out_of_range={out_of_range!r}), got {bad.tolist()}"
        )
    if zero_init:
        data.zero_()
    dtype = data.dtype
    if dtype in _SIGNED:  # torch can hold these, but not index or reduce them
        data, updates = data.view(_SIGNED[dtype]), updates.view(_SIGNED[dtype])
    if dropped.any():
        slot, updates = slot[~dropped], updates[~dropped]
    if len(slot) == 0 or data.numel() == 0:
        return

    # Only the touched slots are gathered, reduced and put back.
    touched, slot = slot.unique(return_inverse=True)
    data, where = (
        (data, torch.unravel_index(touched, data.shape[:k])) if k else (data[None], (touched,))
    )
    if reduce == "update":
        last = torch.zeros_like(touched).scatter_reduce_(0, slot, torch.arange(len(slot)), "amax")
        data[where] = updates[last]
    else:
        start, updates = data[where].view(dtype), updates.view(dtype)
        data[where] = _reduce(start, slot, updates, 0, reduce).view(data.dtype)


def slots_of(indices: Tensor, bounds: tuple[int, ...], out_of_range: str) -> Tensor:
    """The row-major slot of each index, flattened; -1 where it is out of range."""
    indices = indices.reshape(math.prod(indices.shape[:-1]), len(bounds)).long()
    slot = indices.new_zeros(indices.shape[0])
    valid = torch.ones_like(slot, dtype=torch.bool)
    for component, bound in enumerate(bounds):
        index = indices[:, component]
        if out_of_range == "wrap":
            index = torch.where(index < 0, index + bound, index)
        valid = valid & (index >= 0) & (index < bound)
        slot = slot * bound + index
    return slot.where(valid, -1)


def _widen(x: Tensor, reduce: str) -> Tensor:
    """`x` in a dtype that torch reduces without loss."""
    if x.dtype == torch.uint64:  # flipping the top bit turns unsigned order into signed
        return x.view(torch.int64) ^ (_TOP_BIT if reduce in ("max", "min") else 0)
    return x.to(dtypes.working_float(x.dtype) if x.is_floating_point() else torch.int64)


def _narrow(x: Tensor, reduce: str, dtype: torch.dtype) -> Tensor:
    if dtype == torch.uint64:
        return (x ^ (_TOP_BIT if reduce in ("max", "min") else 0)).view(dtype)
    return x.to(dtype)


def _divide(total: Tensor, count: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return total / count
    if dtype != torch.uint64:
        return total // count
    even = ((total >> 1) & ~_TOP_BIT) // count * 2  # half of an unsigned total fits
    return even + (total - even * count >= count)


def _reduce(
    start: Tensor, slot: Tensor, src: Tensor, dim: int, reduce: str, include_start: bool = True
) -> Tensor:
    """Row by row, in order. An empty slot keeps its value from `start`."""
    total, values = _widen(start, reduce), _widen(src, reduce)
    slot = axis.aligned(slot, src.dim(), dim).expand_as(src)
    if reduce in ("add", "sub"):
        total = total.scatter_add(dim, slot, values if reduce == "add" else -values)
    elif reduce == "mean":
        zeros = torch.zeros_like(total, dtype=torch.int64)
        count = zeros.scatter_add(dim, slot, slot.new_ones(()).expand_as(slot))
        sums = torch.zeros_like(total).scatter_add(dim, slot, values)
        total = _divide(sums, count.clamp(min=1), src.dtype).where(count > 0, total)
    else:
        name = _TORCH_NAMES[reduce]
        total = total.scatter_reduce(dim, slot, values, name, include_self=include_start)
    return _narrow(total, reduce, src.dtype)


class _Slots:
    """An index along `dim`. Dropped entries go to one more slot, which is cut off afterwards."""

    def __init__(
        self, fn: str, index: Tensor, shape: Sequence[int], dim: int, size: int, out_of_range: str
    ) -> None:
        slot = slots_of(index[..., None], (size,), out_of_range).view(index.shape)
        if out_of_range != "skip" and shape[dim] and (slot < 0).any():
            raise IndexError(
                f"{fn}: index must lie within the {size} slots (out_of_range={out_of_range!r}), "
                f"got {index[slot < 0][0].item()}"
            )
        self.slot = axis.aligned(slot.where(slot >= 0, size), len(shape), dim).expand(shape)
        self.position = axis.aligned(torch.arange(shape[dim]), len(shape), dim)
        self._dim, self._size = dim, size

    def _pad(self, of_slots: Tensor) -> Tensor:
        return torch.cat(
            [of_slots, of_slots.new_zeros(axis.resized(of_slots.shape, self._dim, 1))], self._dim
        )

    def reduce_into(self, start: Tensor, src: Tensor, reduce: str, include: bool = True) -> Tensor:
        total = _reduce(
            self._pad(start), self.slot, src.expand_as(self.slot), self._dim, reduce, include
        )
        return total.narrow(self._dim, 0, self._size)

    def reduce(self, src: Tensor, reduce: str, empty: int | None = None) -> Tensor:
        empty = int(reduce == "mul") if empty is None else empty
        start = src.new_full(axis.resized(self.slot.shape, self._dim, self._size), empty)
        return self.reduce_into(start, src, reduce, include=False)

    def gather(self, of_slots: Tensor) -> Tensor:
        shape = axis.resized(self.slot.shape, self._dim, self._size)
        return self._pad(of_slots.expand(shape)).gather(self._dim, self.slot)

    def evaluate(self, name: str, rows: Sequence[Any], per_slot: Sequence[Any]) -> Tensor:
        formula = FORMULAS[name]
        return formula(
            *([self.position] if formula.positioned else []),
            *(row for row in rows if row is not None),
            *(self.gather(of_slots) for of_slots in per_slot if of_slots is not None),
        )


def scatter(
    src: Tensor, index: Tensor, dim: int, dim_size: int,
    reduce: str, out_of_range: str, deterministic: bool,
) -> Tensor:  # fmt: skip
    return _Slots("scatter", index, src.shape, dim, dim_size, out_of_range).reduce(src, reduce)


def scatter_into(
    into: Tensor, src: Tensor, index: Tensor, dim: int,
    reduce: str, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    slots = _Slots("scatter", index, src.shape, dim, into.shape[dim], out_of_range)
    into.copy_(slots.reduce_into(into, src, reduce))


def scatter_arg(
    src: Tensor, index: Tensor, dim: int, dim_size: int, reduce: str, out_of_range: str
) -> tuple[Tensor, Tensor]:
    slots = _Slots(f"scatter_{reduce}", index, src.shape, dim, dim_size, out_of_range)
    values, length = _widen(src, reduce), src.shape[dim]
    is_best = tied(values, slots.gather(slots.reduce(values, reduce)))
    arg = slots.reduce(slots.position.where(is_best, length), "min", empty=length)
    zero = _widen(src.new_zeros(axis.resized(src.shape, dim, 1)), reduce)
    return _narrow(torch.cat([values, zero], dim).gather(dim, arg), reduce, src.dtype), arg


def scatter_exp(
    src: Tensor, index: Tensor, dim: int, dim_size: int, function: str, deterministic: bool
) -> Tensor:
    slots = _Slots(f"scatter_{function}", index, src.shape, dim, dim_size, "error")
    x = _widen(src, "max")
    maximum = slots.reduce(x, "max")
    shifted = x - slots.gather(maximum)
    total = slots.reduce(shifted.exp(), "add")
    if function == "softmax":
        out = shifted.exp() / slots.gather(total)
    elif function == "log_softmax":
        out = shifted - slots.gather(total.log())
    else:
        out = maximum.where(maximum.isinf() | (total == 0), maximum + total.log())
    return out.to(src.dtype)


def segment_csr(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    offsets.require_ascending("segment_csr", indptr, len(src))
    index = offsets.segment_of(indptr, len(src))
    return scatter(src, index, 0, len(indptr) - 1, reduce, "skip", True)


def scatter_term(
    index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor | None,
    dim: int, dim_size: int, name: str, out_of_range: str, deterministic: bool,
) -> Tensor:  # fmt: skip
    like, formula = index if a is None else a, FORMULAS[name]
    slots = _Slots("scatter", index, like.shape, dim, dim_size, out_of_range)
    values = slots.evaluate(name, (a, b), (p,)).to(formula.scattered_as(like.dtype))
    lowest = torch.iinfo(torch.int32).min
    return slots.reduce(values, formula.reduce, lowest if formula.reduce == "max" else None)


def gather_term(
    index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor, q: Tensor | None,
    dim: int, length: int, name: str, out_of_range: str,
) -> Tensor:  # fmt: skip
    shape, size = axis.resized(p.shape, dim, length), p.shape[dim]
    slots = _Slots("scatter", index, shape, dim, size, out_of_range)
    values = slots.evaluate(name, (a, b), (p, q)).masked_fill_(slots.slot == size, 0)
    return values.to((p if a is None else a).dtype)
