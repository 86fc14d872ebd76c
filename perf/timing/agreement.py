"""Whether a contender's result is the expected one."""

from typing import Any

import torch
from torch import Tensor

from perf import tensors
from perf.workload import Workload

_SUM_TOLERANCE = 1e-4  # of the largest value


def difference(workload: Workload, actual: Any, expected: Any) -> str | None:
    """How two observed results differ, if they do."""
    ours, theirs = tensors.within(actual), tensors.within(expected)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return f"has shape {tensors.shapes(ours)}, not {tensors.shapes(theirs)}"
    for x, y in zip(ours, theirs, strict=True):
        if wrong := int(_differs(x, y.to(x.device), workload).count_nonzero()):
            return f"differs in {wrong:,} of {x.numel():,} values"
    return None


def _differs(actual: Tensor, expected: Tensor, workload: Workload) -> Tensor:
    if not actual.is_floating_point():
        return actual != expected
    eps = torch.finfo(actual.dtype).eps
    rtol, atol = max(2 * eps, 1e-6), 1e-6
    if workload.sums:
        # A backward pass starts from a result that has been rounded, and its terms may cancel.
        atol = max(_SUM_TOLERANCE, eps if workload.backward else 0) * float(expected.abs().max())
    return ~torch.isclose(actual, expected.to(actual.dtype), rtol, atol, equal_nan=True)
