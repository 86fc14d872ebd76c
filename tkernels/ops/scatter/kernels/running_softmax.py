"""A softmax's maximum and its sum of exp(x - maximum), kept together over one pass.

Whenever the maximum rises, what has been summed so far is scaled down to match it. NaN spreads to
both. While all values are -inf the sum is 0, and beside +inf it is NaN.
"""

import triton
import triton.language as tl

from tkernels.runtime.kernels import maximum


@triton.jit
def start(ROWS: tl.constexpr, COLS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    return tl.full([ROWS, COLS], float("-inf"), DTYPE), tl.zeros([ROWS, COLS], DTYPE)


@triton.jit
def weigh(peak: tl.tensor, values: tl.tuple) -> tl.tuple:
    """The maximum of `peak` and `values`, and the exponentials of both, relative to that."""
    raised = peak
    for i in tl.static_range(len(values)):
        raised = maximum(raised, values[i])
    shift = tl.where(raised == float("-inf"), 0, raised)  # -inf less -inf would be NaN
    weights: tl.tuple = ()
    for i in tl.static_range(len(values)):
        weights += (tl.exp(values[i] - shift),)
    return raised, tl.exp(peak - shift), weights


@triton.jit
def sum_in_pairs(values: tl.tuple) -> tl.tensor:
    """Of 1, 2, 4 or 8 tensors."""
    for _ in tl.static_range(3):
        if len(values) > 1:
            pairs: tl.tuple = ()
            for i in tl.static_range(0, len(values), 2):
                pairs += (values[i] + values[i + 1],)
            values = pairs
    tl.static_assert(len(values) == 1)
    return values[0]
