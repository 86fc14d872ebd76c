"""One division in each of three ways, whose machine code `test_division.py` compares."""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.ratios import moderate_share


@triton.jit
def divide_kernel(ptr, HOW: tl.constexpr):
    part, whole = tl.load(ptr), tl.load(ptr + 1)
    if HOW == "moderate_share":
        result = moderate_share(part, whole)
    elif HOW == "div.rn":
        result = tl.div_rn(part, whole)
    else:
        result = tl.inline_asm_elementwise(
            "rcp.rn.f32 $0, $1;", "=f,f", [whole], tl.float32, is_pure=True, pack=1
        )
    tl.store(ptr, result)
