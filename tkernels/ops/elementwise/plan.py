"""Maps an elementwise call onto tiles. Every layout is one launch that reads in place."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tkernels import tuning
from tkernels.ops.elementwise import functions, kernels, spaces, table
from tkernels.ops.elementwise.quantization import Rescale
from tkernels.ops.elementwise.table import Typed, Types
from tkernels.runtime import dtypes
from tkernels.runtime.layout import Strided, cdiv, divisor, merge, multiple, strided
from tkernels.runtime.plan import Const, Operand, Plan, Scalar


class _Mapping(NamedTuple):
    """Which of the result's axes make up the kernel's three."""

    space: tuning.Space
    batch: Sequence[int]
    rows: Sequence[int]
    cols: Sequence[int]


def binary(plan: Plan, *arguments: Any) -> None:
    binary_out(plan, plan.results[0], *arguments[:-1])


def binary_out(
    plan: Plan, out: Operand, a: Any, b: Any, number: Scalar | None, alpha: Scalar | None, op: str
) -> None:
    a, b = a or number, b or number
    types = table.promote(op, _typed(a), _typed(b))
    params: tuple[Any, ...] = ()
    if alpha is not None:
        sign = -1 if op == "sub" else 1
        op, params = "add_scaled", (_by_value(alpha, types), Const(sign), Const(types.common))
    elif op in table.FIXED_POWERS:
        op, params = "fixed_power", (Const(table.FIXED_POWERS[op]),)
    if types.math == torch.bool:  # one-bit arithmetic wraps, where torch's saturates
        types = types._replace(math=torch.int8)
    _launch(plan, out, a, b, getattr(functions, op), params, types)


def quantized(plan: Plan, a: Operand, b: Operand, *rest: Any) -> None:
    numbers = [number.to(torch.int32) for number in rest[:6]]
    params = (Rescale(*numbers[:3]), Rescale(*numbers[3:]), Const(getattr(functions, rest[6])))
    types = Types(torch.int32, torch.int32, torch.int32, torch.int32, torch.bool)
    _launch(plan, plan.results[0], a, b, functions.quantized, params, types)


def _typed(x: Operand | Scalar) -> Typed:
    if isinstance(x, Operand):
        return Typed.tensor(x.dtype, x.ndim)
    return Typed.number(x.dtype.is_floating_point, x.dtype == torch.bool)


def _by_value(x: Operand | Scalar, types: Types) -> Scalar:
    floating = x.dtype.is_floating_point
    return Scalar(x.slot, dtypes.working_float(types.math) if floating else torch.int64)


def _launch(
    plan: Plan, out: Operand, a: Any, b: Any, function: Any, params: tuple[Any, ...], types: Types
) -> None:
    if out.numel == 0:
        return
    inputs = [
        x.expand(out.shape)
        if isinstance(x, Operand) and (x.ndim or not x.on_host)
        else _by_value(x, types)
        for x in (a, b)
    ]
    tensors = [x for x in (out, *inputs) if isinstance(x, Operand)]
    widest = min(tensors, key=lambda tensor: tensor.vector)
    space, *groups = _choose_mapping(tensors, widest.vector)
    batches, rows, cols = (math.prod(out.shape[axis] for axis in group) for group in groups)

    tiled = "ROWS" in space.values
    sizes = {"rows": rows, "cols": cols} if tiled else {"elements": cols}
    config = {"ROWS": 1, **tuning.choose(plan, space, widest.dtype, **sizes)}
    edge = config["COLS"] if tiled else 4 * 32 * config["num_warps"]
    whole_tiles, left_over = divmod(cols, config["COLS"])
    row_tiles, col_tiles = cdiv(rows, config["ROWS"]), whole_tiles + cdiv(left_over, edge)
    plan.launch(
        kernels.binary_kernel,
        batches * row_tiles * col_tiles,
        *(_view(x, groups, widest.vector if tiled else 1) for x in (out, *inputs)),
        params,
        Types(*map(Const, types)),  # type: ignore[arg-type]
        multiple(rows, widest.vector if space is spaces.TRANSPOSED else 1),
        multiple(cols, widest.vector if tiled else 1),
        divisor(row_tiles) if tiled else None,
        divisor(col_tiles) if tiled else None,
        function,
        EDGE_COLS=edge,
        **config,
    )


def _view(x: Operand | Scalar, groups: Sequence[Sequence[int]], vector: int) -> Strided:
    if isinstance(x, Scalar):
        return Strided(x, (), (), ())
    # To mark only some strides as whole vectors would widen nothing, and compile more variants.
    strides = (stride for group in groups for _, stride in merge(x, group))
    aligned = vector > 1 and all(stride == 1 or stride % vector == 0 for stride in strides)
    batch, rows, cols = groups
    return strided(x, batch, rows, cols, vector if aligned else 1)


def _run(tensors: list[Operand], axes: list[int]) -> list[int]:
    """The longest tail of `axes` that every tensor steps through with a single stride."""
    for start in range(len(axes) - 1, 0, -1):
        outer, inner = axes[start - 1], axes[start]
        if any(x.strides[outer] != x.shape[inner] * x.strides[inner] for x in tensors):
            return axes[start:]
    return axes


def _choose_mapping(tensors: list[Operand], vector: int) -> _Mapping:
    out = tensors[0]
    axes = [axis for axis in range(out.ndim) if out.shape[axis] > 1]
    axes.sort(key=lambda axis: -out.strides[axis])
    inner = _run(tensors, axes)
    outer = axes[: len(axes) - len(inner)]
    if not outer:
        return _Mapping(spaces.FLAT, (), (), inner)

    def length(group: list[int]) -> int:
        return math.prod(out.shape[axis] for axis in group)

    gathered = _Mapping(spaces.GATHERED, (), (), axes)
    if length(inner) < spaces.SHORT:
        return gathered
    for x in tensors:
        across = [place for place, axis in enumerate(outer) if x.strides[axis] == 1]
        if x.strides[inner[-1]] > 1 and across:
            rows = _run(tensors, outer[: across[-1] + 1])
            if length(rows) < spaces.SHORT and length(inner) < spaces.LONG:
                return gathered
            batch = [axis for axis in outer if axis not in rows]
            return _Mapping(spaces.TRANSPOSED, batch, rows, inner)

    # Rows of an odd length are misaligned. If only broadcast operands have rows at all, stream the
    # others flat and let those gather from the cache.
    streamed = [x for x in tensors if all(x.strides[axis] for axis in axes)]
    if length(inner) % vector and all(len(merge(x, axes)) == 1 for x in streamed):
        return gathered
    return _Mapping(spaces.ROWS, (), outer, inner)
