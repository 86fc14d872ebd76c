"""The short path, for contiguous and aligned operands, where Python would cost more than the GPU.

One call of each *kind* (operator, dtypes and GPU) and layout class is checked and traced, on meta
tensors. The others put their own addresses, strides and sizes into its launch.
"""

import collections
import functools
import math
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import tiling
from tkernels.ops.elementwise.configs import SHORT
from tkernels.runtime import checks, mode
from tkernels.runtime.call import launchers
from tkernels.runtime.guard import is_dense
from tkernels.runtime.layout import (
    NARROW_LIMIT,
    VECTOR_BYTES,
    broadcast_strides,
    dense_strides,
    memoised,
)
from tkernels.runtime.operator import Operator
from tkernels.runtime.plan import Plan
from tkernels.tuning import configure

Shape = tuple[int, ...]
_loaded: dict[Any, dict[Any, Any]] = collections.defaultdict(dict)


def run(operator: Operator, args: checks.Arguments) -> Tensor | None:
    """None if the call must take the general path, which also reports any error."""
    a, b, number, alpha, op, out_dtype = args
    try:
        if mode.blocks or not launchers or alpha is not None:
            return None
        if not is_dense(a, differentiable := operator.is_differentiable):
            return None
        if not (launcher := launchers.get(device := a.device)):
            return None
        if b is None:
            b_kind, b_shape = type(number), None
        elif is_dense(b, differentiable) and b.device == device:
            b_kind, b_shape = b.dtype, b.shape
        else:
            return None
        if (stream := launcher.stream()) is None or launcher.is_profiled:
            return None
        kind: Any = launcher, operator, op, a.dtype, b_kind, out_dtype, torch.get_default_dtype()
        # Once a second the configuration is looked up again.
        if (launch := _launch(kind, a.shape, b_shape, monotonic() // 1)) is None:
            return None
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    result, programs, views, last, (start, function, metadata, as_argument, params, types) = launch
    out = launcher.allocate(*result)
    start(
        programs, 1, 1, stream, function, metadata, None, None, None,
        (out, *views[0]), (a, *views[1]), (as_argument(number) if b is None else b, *views[2]),
        params, types, *last,
    )  # fmt: skip
    return out


@memoised
def _launch(kind: Any, a: Shape, b: Shape | None, second: float) -> Any:
    """All that depends on the first size, which is the one that usually changes."""
    a = tuple(a)  # which is quicker to slice than a torch.Size
    alike: tuple[Shape, Shape | None] = a, b  # tiled as these are, and likelier to recur
    if is_flat := b is None or a == b:
        alike = (SHORT,), b and (SHORT,)
    elif b and len(a) >= len(b) and a[0] > SHORT:
        if len(a) == len(b) and b[0] not in (1, a[0]):  # once `a[0]` is replaced, it might fit
            return None
        alike = (SHORT, *a[1:]), (SHORT, *b[1:]) if len(a) == len(b) and a[0] == b[0] else b
    shape, dtype, widest, space, cols, views, kernels = _tiles(kind, *alike)
    shape = a if is_flat else shape if alike[0] is a else (a[0], *shape[1:])
    if not (a and b != () and 1 < (n := math.prod(shape)) < NARROW_LIMIT):
        return None
    if cols is None:
        rows, config = None, configure(kind[0], space, widest, n)
    else:
        config = configure(kind[0], space, widest, rows := n // cols, cols)
    programs, last = tiling.grid(config, n, rows, cols, None)
    tile = config.get("ROWS"), config["COLS"], config["num_warps"]
    if (loaded := kernels.get(tile)) is None:
        (launch,) = _trace(kind, alike[0], alike[1], **{space.name: config}).launches
        *_, (operand, *_), params, types = launch.args[:5]
        loaded = kernels[tile] = *kind[0].prepare(launch), type(operand), params, types
    return (shape, dense_strides(shape), dtype), programs, views, last, loaded


@memoised
def _tiles(kind: Any, a: Shape, b: Shape | None) -> Any:
    """All the rest. It ends with the kernels loaded for this layout class, by tile and warps."""
    (dtype, widest), shape = _dtypes(kind, b is None), checks.broadcast("", "", a, b or ())
    out, x, y = (broadcast_strides(x, dense_strides(x), shape) for x in (shape, a, b or ()))
    vector = VECTOR_BYTES // widest.itemsize
    space, _, cols, layouts = tiling.arrange(shape, out, x, y, vector)
    kernels = _loaded[kind, space, cols and cols % vector == 0, *(each[3] for each in layouts)]
    return shape, dtype, widest, space, cols, [each[:3] for each in layouts], kernels


@functools.cache
def _dtypes(kind: Any, has_number: bool) -> tuple[torch.dtype, torch.dtype]:
    """The result's, and the one that configurations go by."""
    plan = _trace(kind, (2,), None if has_number else (2,))
    return plan.results[0].dtype, plan.choices[0].dtype


def _trace(kind: Any, a: Shape, b: Shape | None, **overrides: Any) -> Plan:
    launcher, operator, op, a_dtype, b_kind, out_dtype, _ = kind
    x = torch.empty(a, dtype=a_dtype, device="meta")
    operands = (None, b_kind(0)) if b is None else (x.new_empty(b, dtype=b_kind), None)
    return operator.trace((x, *operands, None, op, out_dtype), launcher.gpu, **overrides)
