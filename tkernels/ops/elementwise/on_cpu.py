"""The short path for CPU tensors: the reference, with all that depends on dtypes looked up."""

import functools
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import checks, definitions, reference
from tkernels.ops.elementwise.definitions import OperandKinds, Types
from tkernels.runtime import checks as shared_checks
from tkernels.runtime import mode


def run(a: Any, b: Any, number: Any, alpha: Any, op: str, out_dtype: Any) -> Tensor | None:
    """The result, or None if the call must take the general path, which also reports any error."""
    if not mode.cpu_is_ordinary() or not (_suits(a) and _suits(b)):
        return None
    try:
        alpha_type: type = type(alpha)
        types = _types(op, definitions.operands(a, b, number), alpha_type, out_dtype)
        for x in (a, b):
            if x is not None and x.dtype != types.math and not x.is_contiguous():
                return None  # a cast could change which operand decides the result's layout
        return reference.in_types(types, a, b, number, alpha, op, out_dtype)
    except (RuntimeError, TypeError):
        return None


def _suits(x: Tensor | None) -> bool:
    return x is None or (x.is_cpu and x.layout is torch.strided and not x.is_nested)


@functools.cache
def _types(op: str, operands: OperandKinds, alpha_type: type, out_dtype: Any) -> Types:
    fn, _ = checks.promoted(op, operands, alpha_type)
    if out_dtype is not None:
        shared_checks.dtype(fn, "out_dtype", out_dtype, definitions.ALL)
    types = definitions.promote(op, operands)
    is_native = op in reference.AS_IN_TORCH or op == "div"
    if is_native and alpha_type is type(None) and types.a == types.b == types.common:
        return types._replace(math=types.common)
    return types
