"""How the elements of a broadcast are covered with tiles."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tkernels.ops.elementwise import configs
from tkernels.runtime import layout
from tkernels.runtime.layout import Layout, cdiv, divisor
from tkernels.tuning import Config, Space

_Run = tuple[int, int, int, int]
"""Axes that all three tensors step through as one: the size, then each tensor's stride."""


@functools.cache
def widest(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype with the most bytes, by which a configuration is chosen.

    It is given the dtypes of the result and of the operands that have axes.
    """
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def arrange(
    shape: Sequence[int], out: Sequence[int], a: Sequence[int], b: Sequence[int], vector: int
) -> tuple[Space, int | None, int | None, list[Layout]]:
    """From three tensors' strides: the kind of tile, rows, columns and each tensor's layout.

    The number of rows is None unless the tiles are transposed. The number of columns is None for
    flat and gathered tiles.
    """
    runs = _coalesce(shape, out, a, b)
    # The outermost size matters only if it is short. Capping it lets a new number of rows hit the
    # memo of `_map_to_tiles`.
    outermost = min(runs[0][0], configs.SHORT), *runs[0][1:]
    space, row_axis, layouts = _map_to_tiles((outermost, *runs[1:]), vector)
    cols = None if space in (configs.FLAT, configs.GATHERED) else runs[-1][0]
    return space, None if row_axis is None else runs[row_axis][0], cols, layouts


def _coalesce(
    shape: Sequence[int], out: Sequence[int], a: Sequence[int], b: Sequence[int]
) -> list[_Run]:
    """The fewest runs, outermost first in the result's memory."""
    runs: list[_Run] = []
    for step, size, a_step, b_step in sorted(zip(out, shape, a, b), reverse=True):  # noqa: B905
        if size > 1:
            if runs and runs[-1][1:] == (size * step, size * a_step, size * b_step):
                size *= runs.pop()[0]
            runs.append((size, step, a_step, b_step))
    return runs or [(1, 0, 0, 0)]


@layout.memoised
def _map_to_tiles(runs: tuple[_Run, ...], vector: int) -> tuple[Space, int | None, list[Layout]]:
    """The kind of tile, the run that is its rows if it is transposed, and each tensor's layout."""
    sizes, *tensors = zip(*runs, strict=True)
    space, row_axis = _tile_kind(sizes, tensors, vector)
    *outer, inner = every = range(len(runs))
    if space is configs.FLAT or space is configs.GATHERED:
        return space, None, [layout.strided(sizes, strides, (), (), every) for strides in tensors]
    rows = outer if row_axis is None else [row_axis]
    groups = [axis for axis in outer if axis not in rows], rows, [inner]
    layouts = [layout.strided(sizes, strides, *groups, vector) for strides in tensors]
    for i, (*_, layout_class) in enumerate(layouts):
        # To mark only some strides as whole vectors would widen nothing, and compile more variants.
        if "s" in layout_class:
            layouts[i] = layout.strided(sizes, tensors[i], *groups)
    return space, row_axis, layouts


def _tile_kind(
    sizes: Sequence[int], tensors: Sequence[Sequence[int]], vector: int
) -> tuple[Space, int | None]:
    """`tensors` holds the strides of each. docs/architecture.md describes the four kinds."""
    if len(sizes) == 1:
        return configs.FLAT, None
    if sizes[-1] < configs.SHORT:
        return configs.GATHERED, None
    for strides in tensors:
        if strides[-1] > 1 and 1 in strides:  # contiguous along another axis than the result
            axis = max(axis for axis, stride in enumerate(strides) if stride == 1)
            is_small = sizes[axis] < configs.SHORT and sizes[-1] < configs.LONG
            return (configs.GATHERED, None) if is_small else (configs.TRANSPOSED, axis)
    # Rows of an odd length are misaligned. If only broadcast operands have rows at all, stream the
    # others flat and let those gather from the cache.
    streamed = (layout.composite(sizes, x, range(len(sizes)))[0] for x in tensors if all(x))
    if sizes[-1] % vector and all(len(axes) == 1 for axes in streamed):
        return configs.GATHERED, None
    return configs.ROWS, None


def grid(config: Config, n: int, rows: Any, cols: Any) -> tuple[int, Any, Any]:
    """How `binary_kernel` covers `n` elements. `rows` is None for flat tiles.

    Returns the number of programs, the kernel's `(n_rows, n_cols, row_tiles, col_tiles)`, and its
    `(ROWS, COLS, EDGE_COLS)`.
    """
    width = config["COLS"]
    if rows is None:
        edge_width = 4 * 32 * config["num_warps"]  # of the tiles that follow the whole ones
        programs = n // width + cdiv(n % width, edge_width)
        return programs, (1, n, None, None), (1, width, edge_width)
    height = config["ROWS"]
    down, across = cdiv(rows, height), cdiv(cols, width)
    programs = n // (rows * cols) * down * across
    return programs, (rows, cols, divisor(down), divisor(across)), (height, width, width)
