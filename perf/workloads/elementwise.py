"""Every elementwise operator, and each layout."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8

import tkernels
from tkernels.ops.elementwise.definitions import PREDICATES

from .. import excerpts
from ..results import COMPILED
from ..rivals import excuses
from ..static.model import INSTRUCTIONS_PER_BYTE
from ..targets import LEVEL, Goal, Share, Speedup
from ..workload import BOTH, GPU, Contender, Inputs, Workload, and_compiled

_workload = functools.partial(Workload, family="elementwise", excerpt=excerpts.of_elements)
_TORCH = ("torch",)

OPERAND_BYTES = 2**28

CONTIGUOUS = Goal("Cheap operators, contiguous", (Share(0.95), Speedup(LEVEL, _TORCH)))
LAID_OUT = Goal(
    "Cheap operators, broadcast or transposed",
    (Share(0.9), Speedup(1.3, _TORCH), Speedup(LEVEL, (COMPILED,))),
)
ARITHMETIC = Goal("`pow`, `atan2` and the divisions", (Speedup(LEVEL, _TORCH),))
QUANTIZED = Goal("`quantized_compare`", (Share(0.8), Speedup(5, _TORCH)))
SMALL = Goal("`add`, 1,024 elements", (Speedup(1 / 2, _TORCH, "wall"),))

_CHEAP = ("add", "sub", "mul", "minimum", "maximum", "squared_difference", *PREDICATES)
_BITWISE = tuple(f"bitwise_{op}" for op in ("and", "or", "xor", "left_shift", "right_shift"))
_COSTLY = ("div", "floor_divide", "remainder", "fmod", "pow", "atan2")
_ONE_LAUNCH = {"launches": 1, "scratch_bytes": 0}

Draw = Callable[..., Tensor]


def _rank_8(elements: int) -> tuple[int, ...]:
    return elements // 2**18, 4, 4, 4, 4, 4, 4, 64


# From a function that draws a tensor and a number of elements, the two operands.
_LAYOUTS: dict[str, Callable[[Draw, int], Inputs]] = {
    "contiguous": lambda draw, n: (draw(n), draw(n)),
    "row": lambda draw, n: (draw(n // 4096, 4096), draw(4096)),
    "column": lambda draw, n: (draw(n // 4096, 4096), draw(n // 4096, 1)),
    "channel": lambda draw, n: (draw(n // 2**20, 256, 64, 64), draw(256, 1, 1)),
    "transposed": lambda draw, n: (draw(n // 4096, 4096), draw(4096, n // 4096).T),
    "odd-length": lambda draw, n: (draw(n + 1), draw(n + 1)),
    "odd-row": lambda draw, n: (draw(n // 4096, 4097), draw(4097)),
    "odd-channel": lambda draw, n: (draw(n // 2**14, 256, 7, 7), draw(256, 1, 1)),
    "misaligned": lambda draw, n: (draw(n + 1)[1:], draw(n)),
    "every-other": lambda draw, n: (draw(2 * n)[::2], draw(n)),
    "every-other-column": lambda draw, n: (draw(n // 64, 130)[:, :128:2], draw(n // 64, 64)),
    "rank-8": lambda draw, n: (draw(*_rank_8(n)), draw(*_rank_8(n)).transpose(1, 6)[:, :, :, :1]),
}
_FAST_LAYOUTS = ("row", "column", "channel", "transposed")


def workloads() -> Iterator[Workload]:
    yield from _contiguous()
    yield from _laid_out()
    yield from _quantized()
    yield _binary("add", "contiguous", float32, 1024, goal=SMALL, quick=BOTH)


def _draw(dtype: torch.dtype, *shape: int) -> Tensor:
    """Values that every operator accepts: positive, and small enough to shift by."""
    if dtype.is_floating_point:
        return torch.empty(shape, dtype=dtype).uniform_(0.5, 2)
    low, high = (0, 2) if dtype == torch.bool else (1, 8)
    return torch.randint(low, high, shape, dtype=dtype)


def _squared_difference(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square()


def _binary(
    op: str, layout: str, dtype: torch.dtype, size: int | None = None, **rest: Any
) -> Workload:
    elements = size or OPERAND_BYTES // dtype.itemsize
    rival = _squared_difference if op == "squared_difference" else getattr(torch, op)
    limits: dict[str, float] = dict(_ONE_LAUNCH)
    if size is None and layout in ("contiguous", "odd-length", *_FAST_LAYOUTS):
        result_bytes = 1 if op in PREDICATES else dtype.itemsize
        limits["load_bits"] = 128
        if result_bytes == dtype.itemsize:
            limits["store_bits"] = 128
        if op not in _COSTLY:
            streamed = 1 if layout in ("row", "column", "channel") else 2
            nbytes = streamed * dtype.itemsize + result_bytes
            limits["instructions"] = math.floor(10 * INSTRUCTIONS_PER_BYTE * nbytes) / 10
    if op in ("floor_divide", "remainder", "fmod") and dtype.is_floating_point:
        rest["excuse"] = excuses.of_whole_quotients
        rest["sample"] = lambda: _LAYOUTS[layout](functools.partial(_draw, dtype), 2**16)
    return _workload(
        name=f"{op}/{layout}",
        dtype=dtype,
        size=size,
        inputs=lambda: _LAYOUTS[layout](functools.partial(_draw, dtype), elements),
        run=getattr(tkernels, op),
        rivals=and_compiled(Contender("torch", rival)),
        ceiling="copy",
        limits=limits,
        **rest,
    )


def _contiguous() -> Iterator[Workload]:
    cases = [
        *itertools.product(_CHEAP, [float32]),
        *itertools.product(_BITWISE, [int32]),
        *itertools.product(["add"], [float16, bfloat16, float64, uint8, int8, int16, int32, int64]),
        *itertools.product(["maximum", "lt"], [float16, int8]),
        ("bitwise_and", torch.bool),
    ]
    for op, dtype in cases:
        quick = GPU if op in ("add", "lt") and dtype in (float32, int8) else ()
        yield _binary(op, "contiguous", dtype, goal=CONTIGUOUS, quick=quick)
    for op, dtype in [*itertools.product(_COSTLY, [float32]), ("floor_divide", int32)]:
        yield _binary(op, "contiguous", dtype, goal=ARITHMETIC, quick=GPU if op == "pow" else ())


def _laid_out() -> Iterator[Workload]:
    cases = [
        *itertools.product(["add"], [float32, float16, int8]),
        *itertools.product(["sub", "mul", "minimum"], [float16]),
        *itertools.product(["maximum", "bitwise_and"], [int8]),
        *itertools.product(["lt"], [float16, int8]),
    ]
    for layout, (op, dtype) in itertools.product(_FAST_LAYOUTS, cases):
        quick = GPU if op == "add" and dtype != float32 else ()
        yield _binary(op, layout, dtype, goal=LAID_OUT, quick=quick)
    for layout in _LAYOUTS:
        if layout not in ("contiguous", *_FAST_LAYOUTS):
            yield _binary("add", layout, float16)
    for layout, power in itertools.product(("contiguous", "transposed"), (16, 19, 22, 25, 28)):
        yield _binary("add", layout, float32, 2**power, quick=BOTH if power <= 22 else GPU)


def _quantized() -> Iterator[Workload]:
    """Scales are powers of two, for which fixed-point and float arithmetic agree on ties."""

    def dequantized(a: Tensor, b: Tensor) -> Tensor:
        return (a.float() - 3) * 0.5 < (b.float() - 10) * 0.25

    def codes(dtype: torch.dtype) -> Inputs:
        info = torch.iinfo(dtype)
        return tuple(torch.randint(info.min, info.max, (OPERAND_BYTES,), dtype=dtype) for _ in "ab")

    for dtype in (uint8, int8):
        yield _workload(
            name="quantized_compare/contiguous",
            dtype=dtype,
            inputs=functools.partial(codes, dtype),
            run=lambda a, b: tkernels.quantized_compare(a, b, "lt", 0.5, 3, 0.25, 10),
            rivals=and_compiled(Contender("torch", dequantized)),
            ceiling="copy",
            goal=QUANTIZED,
            limits={**_ONE_LAUNCH, "load_bits": 128, "store_bits": 128},
            quick=GPU if dtype == uint8 else (),
        )
