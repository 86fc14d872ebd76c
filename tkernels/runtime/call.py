"""What a launch function works with: it allocates, builds arguments and launches through a `Call`.

Compiled kernels are cached; sizes, strides and grids are not. The cache's *key* builds up as the
launch function goes: each method here adds whatever it compiles in, such as a view's dtype,
alignment and layout class. A launch function adds its own options to `call.key`. `plan.Tracer`
fails if one key ever stands for two different kernels, so the tests prove that keys are complete.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.runtime import layout
from tkernels.runtime.arguments import multiple_of
from tkernels.runtime.layout import NARROW_LIMIT, VECTOR_BYTES, Layout, Strided, dense_strides, new

MAX_PROGRAMS = 2**31 - 1


class Gpu(NamedTuple):
    name: str
    arch: int | str  # 90, or "gfx942"
    multiprocessors: int


class Call:
    """One call of an operator, on its way to a GPU."""

    __slots__ = ("_launcher", "_stream", "gpu", "key", "name", "overrides", "wide")

    def __init__(self, name: str, launcher: Any, stream: int) -> None:
        self.name, self._launcher, self._stream = name, launcher, stream
        self.gpu: Gpu = launcher.gpu
        self.overrides: Mapping[str, Any] | None = launcher.overrides
        self.key: list[Hashable] = []
        self.wide = False  # whether indices need 64 bits

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> Tensor:
        """A new, uninitialised tensor. It may be passed to a kernel as it is."""
        x = self._launcher.allocate(shape, dense_strides(shape, order), dtype)
        self.key.append(dtype)
        if not 0 < x.numel() < NARROW_LIMIT:
            self._widen_for(x)
        return x

    def view(self, x: Tensor, axes: Layout, kind: type[Strided] = Strided) -> Strided:
        """`x` as a kernel argument."""
        batch, rows, cols, layout_class = axes
        alignment = kind is Strided and x.data_ptr() % VECTOR_BYTES == 0
        self.key += x.dtype, alignment, layout_class
        if "L" in layout_class:
            self.wide = True
        elif not (0 < x.numel() < NARROW_LIMIT and x.is_contiguous()):
            self._widen_for(x)
        return new(kind, (x, batch, rows, cols))

    def indices(self, x: Tensor, axes: Layout) -> Strided:
        return self.view(x, axes, layout.Indices)

    def matrix(self, x: Tensor, batch: Sequence[int], vector: int = 1) -> Strided:
        """`[..., rows, cols]`, broadcast to `batch`."""
        strides = x.stride()
        if len(strides) == 2 and strides[1] == 1:
            return self.view(x, layout.row_major(strides[0], vector))
        return self.view(x, layout.matrix(x.shape, strides, batch, vector))

    def row_vectors(
        self, x: Tensor | None, batch: Sequence[int], may_be_constant: bool = True
    ) -> Strided | None:
        """An optional `[..., n]`, broadcast to `batch`, as matrices of one row."""
        if x is None:
            self.key.append(None)
            return None
        (*outer, n), (*steps, step) = x.shape, x.stride()
        axes = layout.matrix((*outer, 1, n), (*steps, 0, step), batch, 1, may_be_constant)
        return self.view(x, axes)

    def index(self, value: int, vector: int) -> int:
        """`value`, marked as a multiple of `vector` if it is one."""
        if vector == 1 or value % vector:
            self.key.append(1)
            return value
        self.key.append(vector)
        return multiple_of(vector)(value)

    def launch(
        self, kernel: Any, programs: int, warps: int, args: tuple[Any, ...], *constants: Hashable
    ) -> None:
        """Start a one-dimensional grid. `constants` are for the `tl.constexpr` parameters."""
        if not 0 < programs <= MAX_PROGRAMS:
            return self._require_empty(programs)
        key = (kernel.fn, warps, self.wide, constants, *self.key)
        loaded = self._launcher.kernels.get(key)
        if loaded is None:
            loaded = self._launcher.compile(key, kernel, warps, args, constants, self.wide)
        start, function, metadata = loaded
        start(programs, 1, 1, self._stream, function, metadata, None, None, None, *args, *constants)

    def torch_step(
        self, fn: Callable[..., object], writes: Sequence[Tensor], reads: Sequence[Tensor] = ()
    ) -> None:
        """Call `fn(*writes, *reads)`, for what torch does at full speed: a copy, fill or sort."""
        self._launcher.torch_step(fn, len(writes))(*writes, *reads)

    def _widen_for(self, x: Tensor) -> None:
        """Switch to 64-bit indices if `x` needs them.

        The other sizes of an empty tensor count too, since a kernel may get them as bounds.
        """
        count = math.prod([size or 1 for size in x.shape])
        self.wide |= max(count, layout.extent(x.shape, x.stride())) >= NARROW_LIMIT

    def _require_empty(self, programs: int) -> None:
        if programs:
            raise ValueError(
                f"{self.name}: the input must fit in 2^31 - 1 programs, got {programs}; "
                "split the batch"
            )


def stable_sort(keys: Tensor, order: Tensor, unsorted: Tensor) -> None:
    """Sort `unsorted` into `keys` and `order`, as a step for `Call.torch_step`."""
    torch.sort(unsorted, stable=True, out=(keys, order))
