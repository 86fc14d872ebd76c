"""The divisions that torch does not always get right, in plain torch.

On the CPU its remainders are NaN where the quotient overflows. Compiled, a float32 quotient is
approximate, so that 1.0 // 0.1 is 10 and 1e10 % 3 can be 256.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

Division = Callable[[Tensor, Tensor], Tensor]


def _with_integers(floats: Division, integers: Division, odd: bool) -> Division:
    """Integers give 0 for a divisor of 0, and -1 never traps. `odd`: f(a, -b) is -f(a, b)."""

    def divide(a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return floats(a, b)
        if not is_compiling() and b.numel() and b.min().item() > 0:
            return integers(a, b)
        special = (b == 0) | (b == -1) if b.is_signed() else b == 0
        return torch.where(special, a * b if odd else 0, integers(a, torch.where(special, 1, b)))

    return divide


def _torch_trunc(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="trunc")


def _torch_floor(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """Correctly rounded, compiled too: float64 has over twice the digits of float32."""
    return (a.double() / b.double()).to(a.dtype)


def div(a: Tensor, b: Tensor) -> Tensor:
    return _quotient(a, b) if is_compiling() else a / b


def _crosses_zero(rest: Tensor, b: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


def _surely_no_nan(x: Tensor) -> bool:
    """A sum is the fastest way to look for a NaN."""
    return not math.isnan(x.detach().sum())


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    rest = torch.fmod(a, b)
    if is_compiling() or _surely_no_nan(rest):
        return rest
    with np.errstate(invalid="ignore"):
        return torch.as_tensor(np.fmod(a.numpy(force=True), b.numpy(force=True)), device=a.device)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if not is_compiling() and _surely_no_nan(rest := torch.remainder(a, b)):
        return rest
    rest = _fmod(a, b)
    return torch.where(_crosses_zero(rest, b), rest + b, rest)


def _trunc(a: Tensor, b: Tensor) -> Tensor:
    rough = _torch_trunc(a, b)  # which also carries the gradient, of zero
    if not is_compiling():
        return rough
    return torch.where(b == 0, rough, _quotient(a.detach(), b.detach()).trunc())


def _floor(a: Tensor, b: Tensor) -> Tensor:
    rough = _torch_floor(a, b)
    if not is_compiling():
        return rough
    a, b = a.detach(), b.detach()
    rest = _fmod(a, b)
    near = _quotient(a - rest, b) - _crosses_zero(rest, b).to(a.dtype)
    whole = near.floor() + (near - near.floor() > 0.5)
    return torch.where(b == 0, rough, torch.where(near == 0, near.copysign(a / b), whole))


div_trunc = _with_integers(_trunc, _torch_trunc, odd=True)
floor_divide = _with_integers(_floor, _torch_floor, odd=True)
remainder = _with_integers(_remainder, torch.remainder, odd=False)
fmod = _with_integers(_fmod, torch.fmod, odd=False)
