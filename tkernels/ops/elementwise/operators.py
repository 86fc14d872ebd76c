"""The path from a public elementwise function to its operator."""

import numbers
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from tkernels.ops.elementwise import (
    autograd,
    batching,
    checks,
    definitions,
    dense,
    on_cpu,
    reference,
)
from tkernels.runtime import checks as shared_checks
from tkernels.runtime import guard
from tkernels.runtime.guard import DIRECT, is_intercepted, route
from tkernels.runtime.layout import dense_strides
from tkernels.runtime.operator import Operator


def _launches() -> ModuleType:
    from tkernels.ops.elementwise import launch  # which imports Triton

    return launch


_OPERANDS = "Tensor? a, Tensor? b, Scalar? number, Scalar? alpha, str op"
_PARTS: dict[str, Any] = {
    "check": checks.binary,
    "reference": reference.binary,
    "launch": lambda: _launches().binary,
    "size_function": lambda: dense.binary,
    "batch": batching.binary,
}
ARITHMETIC = Operator(
    f"arithmetic({_OPERANDS}, ScalarType? out_dtype) -> Tensor",
    gradient=autograd.gradient(lambda a, b: apply("mul", a, b, None)),
    **_PARTS,
)
PREDICATE = Operator(f"predicate({_OPERANDS}, ScalarType? out_dtype) -> Tensor", **_PARTS)
BINARY_OUT = Operator(
    f"binary_out(Tensor(a!) out, {_OPERANDS}) -> ()",
    check=checks.binary_out,
    prepare=checks.separate_from_out,
    reference=reference.binary_out,
    launch=lambda: _launches().binary,
)
QUANTIZED = Operator(
    "quantized_compare(Tensor a, Tensor b,"
    " Scalar a_zero_point, Scalar a_multiplier, Scalar a_shift,"
    " Scalar b_zero_point, Scalar b_multiplier, Scalar b_shift,"
    " str op, ScalarType out_dtype) -> Tensor",
    check=checks.quantized,
    reference=reference.quantized,
    launch=lambda: _launches().quantized,
    batch=batching.quantized,
)


def as_number(op: str, name: str, x: Any) -> Any:
    """`x` as a Python bool, int or float, which NumPy's scalars also become."""
    if type(x) in (float, bool) or isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x
    fn = checks.public_name(op)
    if isinstance(x, numbers.Integral):
        if not is_compiling() and not -(2**63) <= int(x) < 2**63:
            raise ValueError(f"{fn}: {name} must fit in int64, got {x}")
        return x if type(x) is int else int(x)
    if isinstance(x, numbers.Real | np.bool_):
        return bool(x) if isinstance(x, np.bool_) else float(x)
    if shared_checks.is_traced_numpy_scalar(x):
        return shared_checks.traced_number(fn, name, x)
    wanted = "a real number" if name == "alpha" else "a tensor or a real number"
    raise TypeError(f"{fn}: {name} must be {wanted}, got {type(x).__name__}")


def apply(
    op: str,
    a: Any,
    b: Any,
    out: Tensor | None,
    out_dtype: torch.dtype | None = None,
    alpha: Any = 1,
) -> Tensor:
    """Run one of `definitions.OPERATORS`. Only predicates, such as "eq", come with an `out_dtype`.

    A torch operator cannot take "a tensor or a number". So an operand that is a number becomes
    None, and its value goes in `number`. An `alpha` of 1 becomes None too.
    """
    alpha = None if type(alpha) is int and alpha == 1 else as_number(op, "alpha", alpha)
    number = None
    if not isinstance(b, Tensor):
        b, number = None, as_number(op, "b", b)
        if not isinstance(a, Tensor):
            a = torch.tensor(as_number(op, "a", a))
    elif not isinstance(a, Tensor):
        a, number = None, as_number(op, "a", a)
    if out is not None:
        return _into(out, (a, b, number, alpha, op), out_dtype)
    operator = ARITHMETIC if out_dtype is None else PREDICATE
    args = a, b, number, alpha, op, out_dtype
    # These are the steps of `Operator.__call__`, with two more: plain CPU tensors go straight to
    # torch, and `torch.compile` traces the reference, which it can fuse with its neighbours.
    if not is_intercepted():
        result = operator.short_path(args)
        if result is None and route((a, b)) == DIRECT:
            result = on_cpu.run(*args)
        if result is not None:
            return result
    if is_compiling():
        checks.binary(*args)
        return reference.binary(*args)
    return operator.routed(args)


def _into(out: Tensor, args: tuple[Any, ...], out_dtype: torch.dtype | None) -> Tensor:
    """A call with `out=`."""
    a, b, number, alpha, op = args
    fn = checks.public_name(op)
    if not isinstance(out, Tensor):
        shared_checks.tensor(fn, "out", out, definitions.ALL)
    if guard.wants_gradient((out, a, b) if out_dtype is None else (out,)):
        raise shared_checks.GradientError(
            f"{fn}: out= needs tensors that require no gradient, got one that does"
        )
    if out_dtype not in (None, torch.bool, out.dtype):
        raise TypeError(f"{fn}: out must have out_dtype {out_dtype}, got {out.dtype}")
    if out.numel() == 0:  # torch's idiom for "allocate it"
        (result,) = checks.binary(a, b, number, alpha, op, None)
        if tuple(out.shape) != result.shape:
            # Check before resizing, so that a refused call leaves `out` as it was.
            checks.binary_out(out, a, b, number, alpha, op, any_shape=True)
            out.resize_(result.shape)
            if result.order is not None:
                out.as_strided_(result.shape, dense_strides(result.shape, result.order))
    if is_compiling() or guard.is_transformed():
        checks.binary_out(out, *args)
        operands = (number if x is None else x for x in (a, b))
        scale = 1 if alpha is None else alpha
        return out.copy_(apply(op, *operands, None, out_dtype, scale))  # type: ignore[call-arg]
    BINARY_OUT(out, *args)
    return out
