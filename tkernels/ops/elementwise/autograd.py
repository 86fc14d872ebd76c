"""torch's derivatives of the arithmetic operators.

Each gradient has the broadcast shape. Autograd sums it back to its operand's shape, and rounds it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import definitions
from tkernels.ops.elementwise.checks import public_name
from tkernels.runtime import dtypes
from tkernels.runtime.autograd import Gradient, first_gradients
from tkernels.runtime.host import beside

Derivative = Callable[[Tensor, Tensor, Tensor], Tensor]


def _zero(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.zeros_like(grad)


def _share(grad: Tensor, tied: Tensor, lost: Tensor) -> Tensor:
    return torch.where(tied, grad / 2, grad).masked_fill(lost, 0)


def _over_radius(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    squared = a * a + b * b
    return x * squared.reciprocal().masked_fill(squared == 0, 0)


_DERIVATIVES: dict[str, tuple[Derivative, Derivative]] = {
    "div": (lambda g, a, b: g / b, lambda g, a, b: -g * (a / b / b)),
    "div_trunc": (_zero, _zero),
    "floor_divide": (_zero, _zero),
    "remainder": (lambda g, a, b: g, lambda g, a, b: -g * a.div(b, rounding_mode="floor")),
    "fmod": (lambda g, a, b: g, lambda g, a, b: -g * a.div(b, rounding_mode="trunc")),
    "pow": (
        lambda g, a, b: torch.where(b == 0, 0, g * (b * a.pow(b - 1))),
        lambda g, a, b: g * torch.where((a == 0) & (b >= 0), 0, a.pow(b) * a.log()),
    ),
    "atan2": (
        lambda g, a, b: _over_radius(g * b, a, b),
        lambda g, a, b: _over_radius(-g * a, a, b),
    ),
    "minimum": (lambda g, a, b: _share(g, a == b, a > b), lambda g, a, b: _share(g, a == b, a < b)),
    "maximum": (lambda g, a, b: _share(g, a == b, a < b), lambda g, a, b: _share(g, a == b, a > b)),
    "squared_difference": (lambda g, a, b: 2 * g * (a - b), lambda g, a, b: 2 * g * (b - a)),
}


def gradient(mul: Callable[[Tensor, Any], Tensor]) -> Gradient:
    """The gradient of the `binary` operator. Sums and products go back through `mul`, our own."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, ctx.number, ctx.alpha, ctx.op, _ = inputs
        ctx.fn = public_name(ctx.op)
        # Save no more than torch does, or an in-place change that it allows would be refused.
        if ctx.op == "mul":
            wanted = [x is not None and x.requires_grad for x in (a, b)]
            ctx.save_for_backward(a if wanted[1] else None, b if wanted[0] else None)
        elif ctx.op not in ("add", "sub"):
            ctx.save_for_backward(a, b)

    def derivative(ctx: Any, side: int, grad: Tensor) -> Tensor:
        if ctx.op in ("add", "sub"):
            factor = (1 if ctx.alpha is None else ctx.alpha) * (-1 if ctx.op == "sub" else 1)
            return grad if side == 0 or factor == 1 else mul(grad, factor)
        saved = [ctx.number if x is None else x for x in ctx.saved_tensors]
        if ctx.op == "mul":
            return mul(grad, saved[1 - side])
        dtype = dtypes.working_float(grad.dtype)
        a, b = (
            beside(x, grad).to(dtype)
            if isinstance(x, Tensor)
            else grad.new_full((), x, dtype=dtype)
            for x in saved
        )
        op = "pow" if ctx.op in definitions.FIXED_POWERS else ctx.op
        return _DERIVATIVES[op][side](grad.to(dtype), a, b)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [
            derivative(ctx, side, grad) if ctx.needs_input_grad[side] else None for side in (0, 1)
        ]
        return first_gradients(ctx, *grads)

    return Gradient(setup_context, backward)
