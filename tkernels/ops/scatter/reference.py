"""Scatter in plain torch: the CPU path and the definition. It has no use for a `sorting`."""

import math
from collections.abc import Iterable, Sequence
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
    bounds, n_rows = data.shape[:k], math.prod(indices.shape[:-1])
    if k == 1 and all_within(indices, bounds[0]):
        slot = indices.flatten().long()
    else:
        slot = slots_of(indices, bounds, out_of_range)
        if (dropped := slot < 0).any():
            if out_of_range != "skip":
                raise IndexError(
                    f"{fn}: indices must lie within {list(bounds)} (out_of_range="
                    f"{out_of_range!r}), got {indices.reshape(n_rows, k)[dropped][0].tolist()}"
                )
            kept = _signed(updates).reshape(n_rows, *data.shape[k:])[~dropped]
            slot, updates, n_rows = slot[~dropped], kept.view(data.dtype), len(kept)
    if zero_init:
        data.zero_()
    if n_rows == 0 or data.numel() == 0:
        return
    if indices.ndim != 2:
        updates = updates.reshape(n_rows, *data.shape[k:])

    if k < 2 or data.is_contiguous():
        _reduce_rows_(data.view(-1, *data.shape[k:]), slot, updates, reduce)
    else:  # the slots do not make one axis, so those that are touched are gathered and put back
        touched, slot = slot.unique(return_inverse=True)
        target, where = _signed(data), torch.unravel_index(touched, bounds)
        _reduce_rows_((rows := target[where]).view(data.dtype), slot, updates, reduce)
        target[where] = rows


def _reduce_rows_(data: Tensor, slot: Tensor, updates: Tensor, reduce: str) -> None:
    if reduce != "update":
        return _reduce_(data, slot, updates, 0, reduce)
    row = torch.arange(len(slot))
    last = row.new_empty(len(data)).scatter_reduce_(0, slot, row, "amax", include_self=False)
    (winners,) = (last.index_select(0, slot) == row).nonzero(as_tuple=True)
    if len(winners) < len(slot):
        slot, updates = slot[winners], _signed(updates).index_select(0, winners)
    _signed(data)[slot] = _signed(updates)


def all_within(index: Tensor, size: int) -> bool:
    """Without its sign a negative index is too large. So one pass checks both bounds."""
    unsigned = index.numpy().view(f"u{index.itemsize}")
    return int(unsigned.max(initial=0)) < min(size, 2 ** (8 * index.itemsize - 1))


def _signed(x: Tensor) -> Tensor:
    """torch can hold wide unsigned integers, but not index or reduce them."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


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


def resolve(fn: str, name: str, index: Tensor, size: int, out_of_range: str) -> Tensor:
    """A new tensor of each entry's slot, or -1 if it is skipped."""
    slot = slots_of(index[..., None], (size,), out_of_range).view(index.shape)
    if out_of_range != "skip" and (bad := slot < 0).any():
        raise IndexError(
            f"{fn}: {name} must lie within the {size} slots (out_of_range={out_of_range!r}), "
            f"got {index[bad][0].item()}"
        )
    return slot


def _widen(x: Tensor, reduce: str) -> Tensor:
    """`x` in a dtype that torch reduces without loss."""
    if x.dtype == torch.uint64:  # flipping the top bit turns unsigned order into signed
        return x.view(torch.int64) ^ (_TOP_BIT if reduce in ("max", "min") else 0)
    if x.is_floating_point():
        return x.float() if x.dtype in dtypes.HALVES else x
    return x if x.is_signed() and reduce != "mean" else x.long()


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


def _reduce_(
    target: Tensor, slot: Tensor, src: Tensor, dim: int, reduce: str, include_target: bool = True
) -> None:
    """Row by row, in order, and in time proportional to `src`. An empty slot keeps its value.

    `slot` is a vector along `dim`, or has the rank of `src`.
    """
    values = _widen(src, reduce)
    if values is src and reduce != "mean":
        _accumulate_(target, slot, src, dim, reduce, include_target)
    elif 2 * slot.numel() < target.shape[dim]:  # widen only the slots that are touched
        touched, slot = slot.unique(return_inverse=True)
        part = _signed(target).index_select(dim, touched)
        _reduce_(part.view(target.dtype), slot, src, dim, reduce, include_target)
        _signed(target).index_copy_(dim, touched, part)
    else:
        total = _widen(target, reduce)
        if reduce == "mean":
            total = _means(total, slot, values, dim, src.dtype)
        else:
            _accumulate_(total, slot, values, dim, reduce, include_target)
        target.copy_(_narrow(total, reduce, target.dtype))


def _accumulate_(
    total: Tensor, slot: Tensor, values: Tensor, dim: int, reduce: str, include_total: bool = True
) -> None:
    slot = axis.aligned(slot, values.ndim, dim).expand_as(values)
    if reduce in ("add", "sub"):
        total.scatter_add_(dim, slot, values if reduce == "add" else -values)
    else:
        total.scatter_reduce_(dim, slot, values, _TORCH_NAMES[reduce], include_self=include_total)


def _means(empty: Tensor, slot: Tensor, values: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Of `values`, widened from `dtype`. Slots that receive none take theirs from `empty`."""
    slot = axis.aligned(slot, values.ndim, dim)
    slot = slot.expand(axis.resized(slot.shape, dim, values.shape[dim]))
    count = slot.new_zeros(axis.resized(slot.shape, dim, empty.shape[dim]))
    _accumulate_(count, slot, slot.new_ones(()).expand_as(slot), dim, "add")
    _accumulate_(sums := torch.zeros_like(empty), slot, values, dim, "add")
    return _divide(sums, count.clamp(min=1), dtype).where(count > 0, empty)


def select(x: Tensor, index: Tensor) -> Tensor:
    return _signed(x).index_select(0, index).view(x.dtype)


def reduce_chunks(
    shape: Sequence[int], dtype: torch.dtype, slot: Tensor,
    chunks: Iterable[tuple[Tensor, Tensor]], reduce: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A scatter along axis 0 of rows that come as (slots, rows), a few at a time.

    `slot` is all their slots. The second result is how many rows each slot has, except for a sum.
    """
    total = _widen(torch.zeros(shape, dtype=dtype), reduce)
    counts = slot[:0] if reduce == "add" else slot.bincount(minlength=shape[0])
    if reduce in ("max", "min"):
        low, high = (-math.inf, math.inf) if dtype.is_floating_point else _range_of(total.dtype)
        total[counts > 0] = low if reduce == "max" else high
    for part, rows in chunks:
        rows = _widen(rows, reduce).to(total.dtype)
        if reduce in ("add", "mean"):
            total.index_add_(0, part, rows)
        else:
            _accumulate_(total, part, rows, 0, reduce)
    if reduce == "mean":
        divisor = axis.aligned(counts.clamp(min=1), total.ndim, 0)
        total = total.div_(divisor) if dtype.is_floating_point else _divide(total, divisor, dtype)
    return _narrow(total, reduce, dtype), counts


def _range_of(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


class _Slots:
    """An index along `dim`. Dropped entries go to one more slot, which is cut off afterwards."""

    def __init__(
        self, fn: str, index: Tensor, shape: Sequence[int], dim: int, size: int, out_of_range: str
    ) -> None:
        self._shape, self._dim, self._size, self.drops = shape, dim, size, False
        if not all_within(index, size):
            slot = resolve(fn, "index", index, size, out_of_range if shape[dim] else "skip")
            self.drops = bool((slot < 0).any())
            index = slot.where(slot >= 0, size)
        self._is_vector = index.ndim == 1 and index.shape[0] == shape[dim]
        self._slot = index.long() if self._is_vector else self._aligned(index.long())

    def _aligned(self, x: Tensor) -> Tensor:
        return axis.aligned(x, len(self._shape), self._dim)

    @property
    def position(self) -> Tensor:
        return self._aligned(torch.arange(self._shape[self._dim], dtype=torch.int32))

    def fill_dropped(self, rows: Tensor, value: float) -> Tensor:
        if not self.drops:
            return rows
        return rows.masked_fill(self._aligned(self._slot == self._size), value)

    def _pad(self, of_slots: Tensor) -> Tensor:
        spare = of_slots.new_zeros(axis.resized(of_slots.shape, self._dim, 1))
        return torch.cat([of_slots, spare], self._dim)

    def reduce_into(self, into: Tensor, src: Tensor, reduce: str) -> None:
        if not self.drops:
            return _reduce_(into, self._slot, src, self._dim, reduce)
        touched, slot = self._slot.unique(return_inverse=True)  # the last is the spare one
        part = self._pad(_signed(into).index_select(self._dim, touched[:-1]))
        _reduce_(part.view(into.dtype), slot, src, self._dim, reduce)
        _signed(into).index_copy_(
            self._dim, touched[:-1], part.narrow(self._dim, 0, len(touched) - 1)
        )

    def reduce(self, src: Tensor, reduce: str, empty: int | None = None) -> Tensor:
        shape = axis.resized(self._shape, self._dim, self._size + self.drops)
        total = src.new_full(shape, int(reduce == "mul") if empty is None else empty)
        src = src if src.shape == self._shape else src.expand(self._shape)
        _reduce_(total, self._slot, src, self._dim, reduce, include_target=False)
        return total.narrow(self._dim, 0, self._size) if self.drops else total

    def gather(self, of_slots: Tensor) -> Tensor:
        of_slots = of_slots.expand(axis.resized(self._shape, self._dim, self._size))
        of_slots = self._pad(of_slots) if self.drops else of_slots
        if self._is_vector:
            return of_slots.index_select(self._dim, self._slot)
        return of_slots.gather(self._dim, self._slot.expand(self._shape))

    def evaluate(self, name: str, rows: Sequence[Any], per_slot: Sequence[Any]) -> Tensor:
        formula = FORMULAS[name]
        return formula(
            *([self.position] if formula.positioned else []),
            *(row for row in rows if row is not None),
            *(self.gather(of_slots) for of_slots in per_slot if of_slots is not None),
        )


def scatter(
    src: Tensor, index: Tensor, dim: int, dim_size: int,
    reduce: str, out_of_range: str, deterministic: bool, *sorting: Tensor | None,
) -> Tensor:  # fmt: skip
    return _Slots("scatter", index, src.shape, dim, dim_size, out_of_range).reduce(src, reduce)


def scatter_into(
    into: Tensor, src: Tensor, index: Tensor, dim: int,
    reduce: str, out_of_range: str, deterministic: bool, *sorting: Tensor | None,
) -> None:  # fmt: skip
    slots = _Slots("scatter", index, src.shape, dim, into.shape[dim], out_of_range)
    slots.reduce_into(into, src, reduce)


def scatter_arg(
    src: Tensor, index: Tensor, dim: int, dim_size: int, reduce: str, out_of_range: str,
    *sorting: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    slots = _Slots(f"scatter_{reduce}", index, src.shape, dim, dim_size, out_of_range)
    values, length = _widen(src, reduce), src.shape[dim]
    is_best = tied(values, slots.gather(slots.reduce(values, reduce)))
    arg = slots.reduce(slots.position.where(is_best, length), "min", empty=length).long()
    if length == 0:
        return src.new_zeros(arg.shape), arg
    best = _signed(src).gather(dim, arg.clamp(max=length - 1)).masked_fill_(arg == length, 0)
    return best.view(src.dtype) if src.dtype in _SIGNED else best, arg


def scatter_exp(
    src: Tensor, index: Tensor, dim: int, dim_size: int, function: str, deterministic: bool,
    out_of_range: str, *sorting: Tensor | None,
) -> Tensor:  # fmt: skip
    slots = _Slots(f"scatter_{function}", index, src.shape, dim, dim_size, out_of_range)
    x = _widen(src, "max")
    maximum = slots.reduce(x, "max")
    shifted = x - slots.gather(maximum)
    total = slots.reduce(weights := shifted.exp(), "add")
    if function == "softmax":
        out = slots.fill_dropped(weights.div_(slots.gather(total)), 0)
    elif function == "log_softmax":
        out = slots.fill_dropped(shifted - slots.gather(total.log()), -math.inf)
    else:
        out = maximum.where(maximum.isinf() | (total == 0), maximum + total.log())
    return out.to(src.dtype)


def sort_index(index: Tensor, dim_size: int, out_of_range: str) -> tuple[Tensor, Tensor, Tensor]:
    slot = resolve("sort_index", "index", index, dim_size, out_of_range)
    ascending, order = slot.sort(stable=True)
    return slot, order, torch.searchsorted(ascending, torch.arange(dim_size + 1))


def segment_csr(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    offsets.require_ascending("segment_csr", indptr, len(src))
    index = offsets.segment_of(indptr, len(src))
    return scatter(src, index, 0, len(indptr) - 1, reduce, "skip", True)


def scatter_term(
    index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor | None,
    dim: int, dim_size: int, name: str, out_of_range: str, deterministic: bool,
    *sorting: Tensor | None,
) -> Tensor:  # fmt: skip
    like, formula = index if a is None else a, FORMULAS[name]
    slots = _Slots("scatter", index, like.shape, dim, dim_size, out_of_range)
    values = slots.evaluate(name, (a, b), (p,)).to(formula.scattered_as(like.dtype))
    lowest = torch.iinfo(torch.int32).min
    return slots.reduce(values, formula.reduce, lowest if formula.reduce == "max" else None)


def gather_term(
    index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor, q: Tensor | None,
    dim: int, length: int, name: str, out_of_range: str, *for_backward: Any,
) -> Tensor:  # fmt: skip
    shape, size = axis.resized(p.shape, dim, length), p.shape[dim]
    slots = _Slots("scatter", index, shape, dim, size, out_of_range)
    values = slots.fill_dropped(slots.evaluate(name, (a, b), (p, q)), 0)
    return values.to((p if a is None else a).dtype)
