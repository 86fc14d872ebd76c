"""Why `moderate_share` is correctly rounded on a GPU, whose first reciprocal is only approximate.

The emulator's reciprocal is exact, so no kernel test can show it. The argument has two parts. A
NumPy model shows that the quotient is right whenever the refined reciprocal is correctly rounded.
The assembler shows that NVIDIA relies on the same refinement for a correctly rounded reciprocal.
"""

import itertools
import re

import numpy as np
import pytest

ALL_ONES = 2**24 - 1  # the largest significand


def fma(a, b, c):
    """In float32, rounded once: the product is exact in float64, and the sum is rounded to odd."""
    product, c = np.multiply(a, b, dtype=np.float64), np.asarray(c, np.float64)
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    is_short = (error != 0) & (total.view(np.int64) % 2 == 0)
    odd = np.where(is_short, np.nextafter(total, np.copysign(np.inf, error)), total)
    return odd.astype(np.float32)


def modelled(part, whole, ulps):
    """The refined reciprocal and the quotient, from a first reciprocal that is `ulps` off."""
    first = ((1 / whole).view(np.int32) + ulps).view(np.float32)
    inverse = fma(first, fma(-whole, first, 1), first)
    quotient = fma(part, inverse, 0)
    return inverse, fma(inverse, fma(-whole, quotient, part), quotient)


def hardest_to_round(wholes):
    """Pairs of significands whose quotient lies as near to halfway between two floats as can be.

    There, part * 2^k - whole * midpoint is a small integer, for an odd midpoint of 25 bits.
    """
    inverse = wholes.copy()
    for _ in range(4):  # Newton's method, for the inverse modulo 2^25
        inverse = inverse * (2 - wholes * inverse % 2**25) % 2**25
    pairs = []
    for k, gap in itertools.product((24, 25), range(-7, 8, 2)):
        midpoint = -gap * inverse % 2**k | 2**24
        parts, left_over = np.divmod(wholes * midpoint + gap, 2**k)
        pairs.append(np.stack([parts, wholes])[:, (left_over == 0) & (parts <= ALL_ONES)])
    return np.concatenate(pairs, 1).astype(np.float32)


# Significands are from 2^23 to 2^24. Moderate areas are from 2^-82 to 2^41, and so are their sums.
@pytest.mark.parametrize(
    ("part_scale", "whole_scale"), [(0, 0), (-105, 17), (-105, -105), (17, 17)]
)
@pytest.mark.parametrize("ulps", [-1, 0, 1])
def test_the_quotient_is_right_if_the_refined_reciprocal_is(part_scale, whole_scale, ulps):
    # Odd significands give the hardest quotients. Those near 2^24 have the hardest reciprocals.
    wholes = np.r_[2**23 + 1 : 2**24 : 1018, ALL_ONES - 4000 : 2**24 : 2]
    part, whole = hardest_to_round(wholes)
    part, whole = np.ldexp(part, part_scale), np.ldexp(whole, whole_scale)
    inverse, quotient = modelled(part, whole, ulps)
    is_refined = inverse == 1 / whole
    assert is_refined.sum() > 0.99 * len(whole) > 50_000
    np.testing.assert_array_equal(quotient[is_refined], (part / whole)[is_refined])


def test_a_first_reciprocal_within_one_ulp_would_not_be_enough():
    """So the six instructions must not be used on another maker's GPUs, or be changed."""
    part, whole = np.float32([[2**23], [ALL_ONES]])
    assert modelled(part, whole, 0)[1] == part / whole
    assert modelled(part, whole, -1)[1] != part / whole


@pytest.mark.kernel
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_assembler_divides_and_inverts_by_the_same_instructions(arch):
    import triton
    from triton.compiler import ASTSource

    from tests.ops.boxes.division_kernel import divide_kernel
    from tkernels.runtime import compiler
    from tkernels.testing import MachineCode

    def arithmetic(how):
        """The float instructions before the exit, and so outside the assembler's slow routines."""
        source = ASTSource(divide_kernel, {"ptr": "*fp32", "HOW": "constexpr"}, {(1,): how})
        sass = MachineCode(triton.compile(source, compiler.target(arch))).sass
        return re.findall(r"\b(MUFU\.RCP|FFMA|FMUL|FCHK)\b", sass.partition("EXIT")[0])

    ours = arithmetic("moderate_share")
    assert ours == ["MUFU.RCP", *["FFMA"] * 5]
    assert [name for name in arithmetic("div.rn") if name != "FCHK"] == ours
    assert arithmetic("rcp.rn") == ours[:3]
