"""The gradient of `scatter_nd`, from torch's gathers and our own scatter. It never synchronises."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.scatter.reference import slots_of
from tkernels.runtime import dtypes
from tkernels.runtime.gradient import Gradient


class _Rows:
    """A call seen as rows [n, cols] going to slots [n_slots, cols]."""

    def __init__(
        self, scatter_nd: Callable[..., Tensor], slot: Tensor, deterministic: bool
    ) -> None:
        self._scatter_nd, self._slot, self._deterministic = scatter_nd, slot, deterministic

    def reduce(self, start: Tensor, rows: Tensor, reduce: str) -> Tensor:
        return self._scatter_nd(
            start, self._slot[:, None], rows, reduce, False, "skip", self._deterministic
        )

    def gather(self, slots: Tensor) -> Tensor:
        """Each row's slot, or zeros for a dropped row."""
        if slots.shape[0] == 0:
            return slots.new_zeros(self._slot.shape[0], slots.shape[1])
        return slots.index_select(0, self._slot.clamp(min=0)).masked_fill(
            self._slot[:, None] < 0, 0
        )


def _update(rows: _Rows, grad: Tensor, n: int) -> tuple[Tensor, Tensor]:
    number = torch.arange(1, n + 1, device=grad.device)[:, None]
    winner = rows.reduce(number.new_zeros(grad.shape[0], 1), number, "max")
    return grad.masked_fill(winner > 0, 0), rows.gather(grad).masked_fill(
        rows.gather(winner) != number, 0
    )


def _extreme(
    rows: _Rows, grad: Tensor, data: Tensor, updates: Tensor, reduce: str
) -> tuple[Tensor, Tensor]:
    """Shared among the values that equal the result. A NaN result is tied with each NaN."""
    result = rows.reduce(data.detach(), updates.detach(), reduce)
    data_tied = (data == result) | data.isnan()
    updates_tied = (updates == rows.gather(result)) | updates.isnan()
    share = grad / rows.reduce(data_tied.int(), updates_tied.int(), "add")
    return share.masked_fill(~data_tied, 0), rows.gather(share).masked_fill(~updates_tied, 0)


def _product(rows: _Rows, grad: Tensor, data: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """The product of the other factors: of the non-zero ones, if no other is zero."""
    zero = updates == 0
    factors = updates.masked_fill(zero, 1)
    zeros = rows.reduce(torch.zeros_like(grad, dtype=torch.int32), zero.int(), "add")
    product = rows.reduce(torch.ones_like(grad), factors, "mul")
    others = rows.gather(data * product) / factors
    grad_updates = (rows.gather(grad) * others).masked_fill(rows.gather(zeros) > zero.int(), 0)
    return (grad * product).masked_fill(zeros > 0, 0), grad_updates


def gradient(scatter_nd: Callable[..., Tensor]) -> Gradient:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        data, indices, updates, *ctx.options = inputs
        values = (data, updates) if ctx.options[0] in ("mul", "max", "min") else ()
        ctx.save_for_backward(indices, *values)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices, *values = ctx.saved_tensors
        reduce, zero_init, out_of_range, deterministic = ctx.options
        if reduce == "mul" and torch.is_grad_enabled():
            raise NotImplementedError("scatter_nd: reduce='mul' has no second derivative")
        shape, k = grad.shape, int(indices.shape[-1])
        slot = slots_of(indices, shape[:k], out_of_range)
        rows = _Rows(scatter_nd, slot, deterministic)
        n, n_slots, cols = slot.shape[0], math.prod(shape[:k]), math.prod(shape[k:])
        grad = grad.reshape(n_slots, cols)
        if reduce in ("add", "sub"):
            grads = grad, rows.gather(grad) if reduce == "add" else -rows.gather(grad)
        elif reduce == "update":
            grads = _update(rows, grad, n)
        else:
            wide = dtypes.working_float(grad.dtype)
            data, updates = values[0].reshape(n_slots, cols), values[1].reshape(n, cols)
            data = torch.zeros_like(data) if zero_init else data
            grad, data, updates = (
                x.to(grad.device, wide, non_blocking=True) for x in (grad, data, updates)
            )
            if reduce == "mul":
                grads = _product(rows, grad, data, updates)
            else:
                grads = _extreme(rows, grad, data, updates, reduce)
        grad_data = torch.zeros_like(grad) if zero_init else grads[0]
        grad_updates = grads[1].reshape((*indices.shape[:-1], *shape[k:]))
        return grad_data.reshape(shape), None, grad_updates, None, None, None, None

    return Gradient(setup_context, backward)
