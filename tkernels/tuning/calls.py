"""A call of an operator, as text from which it can be planned again. It holds no values."""

import ast
import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import Const, Multiple, Number, leaves
from tkernels.runtime.call import Gpu
from tkernels.runtime.operator import Operator
from tkernels.runtime.plan import Launch, Operand, Plan
from tkernels.tuning.files import FormatError

_TENSOR = re.compile(r"(\w+)(\[[\d, ]*])(?: strides (\[[\d, ]*]))?( misaligned)?( grad)?")


@dataclass(frozen=True)
class StoredCall:
    """A tensor reads "float32[5, 4] strides [8, 1] misaligned grad", and the rest as Python."""

    operator: str
    arguments: tuple[str, ...]

    @classmethod
    def of(cls, operator: str, args: Sequence[Any]) -> "StoredCall":
        return cls(operator, tuple(map(_written, args)))

    def on_meta(self) -> tuple[Operator, tuple[Any, ...]]:
        """Raises `FormatError` if this release has no such call."""
        if (operator := Operator.by_name.get(self.operator)) is None:
            raise FormatError(f"tkernels has no operator {self.operator!r}")
        return operator, operator.completed(tuple(map(_read, self.arguments)))

    def plan(self, gpu: Gpu, **overrides: Any) -> Plan:
        operator, args = self.on_meta()
        return operator.trace(args, gpu, **overrides)


def _written(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    text = f"{dtypes.name(x.dtype)}{list(x.shape)}"
    if x.stride() != layout.dense_strides(tuple(x.shape)):
        text += f" strides {list(x.stride())}"
    return text + " misaligned" * (not Operand.of(x).aligned) + " grad" * x.requires_grad


def _read(text: str) -> Any:
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RuntimeError, AttributeError):
        if text in ("inf", "-inf", "nan"):
            return float(text)
        if text.startswith("torch.") and isinstance(dtype := getattr(torch, text[6:]), torch.dtype):
            return dtype
        if (match := _TENSOR.fullmatch(text)) is None:
            return ast.literal_eval(text)
        shape, offset = tuple(ast.literal_eval(match[2])), int(bool(match[4]))
        strides = ast.literal_eval(match[3]) if match[3] else layout.dense_strides(shape)
        size = layout.extent(shape, strides) + offset
        storage = torch.empty(size, dtype=getattr(torch, match[1]), device="meta")
        return storage.as_strided(shape, strides, offset).requires_grad_(bool(match[5]))
    raise FormatError(f"cannot read the argument {text!r:.60}")


def fingerprint(plan: Plan, with_sizes: bool = True) -> str:
    """A hash of how a plan's kernels are specialised and launched. It ignores their code."""
    from tkernels.runtime.compiler import NVIDIA_OPTIONS, OPTIONS

    def described(leaf: Any) -> object:
        if isinstance(leaf, Operand):
            return leaf.dtype, leaf.aligned
        if isinstance(leaf, Const):
            return getattr(leaf.value, "__name__", leaf.value)
        if isinstance(leaf, Number):
            return leaf.dtype
        return leaf.of if isinstance(leaf, Multiple) else 1, int(leaf) * with_sizes

    steps = [
        (x.programs * with_sizes, x.num_warps, x.index_dtype, *map(described, leaves(x.args)))
        if isinstance(x, Launch)
        else "torch"
        for x in plan.steps
    ]
    return hashlib.sha256(repr((steps, OPTIONS, NVIDIA_OPTIONS)).encode()).hexdigest()[:16]
