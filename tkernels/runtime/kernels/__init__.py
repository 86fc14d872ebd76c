"""Device functions that all families share: indexing through `layout`'s types, and rounding."""

import triton
import triton.language as tl

from tkernels.runtime.layout import Divisor, Strided


@triton.jit
def program_index(like: tl.tensor) -> tl.tensor:
    """The program's number, in the integer type of `like`, which is any index argument."""
    return tl.program_id(0).to(like.dtype)


@triton.jit
def divide(index: tl.tensor, divisor: Divisor) -> tl.tuple:
    """Quotient and remainder of an index that is not negative."""
    if divisor.value.dtype == tl.int32:
        bits = index.to(tl.uint32)
        quotient = ((tl.umulhi(bits, divisor.magic) + bits) >> divisor.shift).to(tl.int32)
    else:
        quotient = index // divisor.value
    return quotient, index - quotient * divisor.value


@triton.jit
def step(ptr: tl.tensor, axes: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`ptr` moved to element `index` of a composite axis."""
    for i in tl.static_range(len(axes) - 1):
        index, position = divide(index, axes[i].size)
        ptr = ptr + position * axes[i].stride
    if len(axes) > 0:
        ptr = ptr + index * axes[len(axes) - 1].stride
    return ptr


@triton.jit
def address(view: Strided, batch: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """Pointers to `view[batch, row, col]`, in the shape that the three broadcast to."""
    ptr = step(step(step(view.ptr, view.batch, batch), view.rows, row), view.cols, col)
    return ptr + tl.zeros_like(batch + row + col)


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """torch's cast: to and from the half types it goes by way of float32."""
    if x.dtype != DTYPE:
        if x.dtype.is_fp16() or x.dtype.is_bf16() or DTYPE.is_fp16() or DTYPE.is_bf16():
            x = x.to(tl.float32)
    return x.to(DTYPE)


@triton.jit
def exact_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The correctly rounded quotient. Triton's `/` is approximate in float32."""
    if a.dtype == tl.float32:
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The larger value, or NaN if either is."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The smaller value, or NaN if either is."""
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
