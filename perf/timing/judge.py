"""The expected result. It comes from the CPU, since some rivals' results are undefined on a GPU.

It is that of the first rival that runs there, eagerly, and in float64 where the order of a sum
matters. Indices must be equal, so the workloads' inputs avoid the ties that a GPU may break in
another way. A rival that differs is still timed if `perf.rivals.excuses` allows the difference, or
if it is right in the next wider dtype. tkernels is allowed neither.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tkernels.tuning import agreement

from .. import tensors
from ..workload import Contender, Inputs, Workload
from .benches import Bench


def _eagerly(workload: Workload, contender: Contender, inputs: Inputs) -> Any:
    """The observed result, uncompiled, and in float64 where the order of a sum matters."""
    if workload.is_judged_in_float64:
        inputs = tensors.widened(inputs, torch.float64)
    function = workload.function(replace(contender, name="eager"))
    with contender.context():
        return workload.observe(function(*contender.prepare(*inputs)), *inputs)


def _difference(workload: Workload, actual: Any, expected: Any) -> str | None:
    """How two observed results differ, if they do."""
    ours, theirs = tensors.within(actual), tensors.within(expected)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return f"has shape {tensors.shapes(ours)}, not {tensors.shapes(theirs)}"
    for x, y in zip(ours, theirs, strict=True):
        eps, atol = torch.finfo(x.dtype).eps if x.is_floating_point() else 0, 1e-6
        if workload.sums and x.is_floating_point():
            # Gradients are computed from a rounded result, so they may be off by its rounding.
            share = max(agreement.SUM_TOLERANCE, eps if workload.backward else 0)
            atol = share * agreement.largest(y)
        if wrong := agreement.mismatches(x, y.to(x.device), max(2 * eps, 1e-6), atol):
            return f"differs in {wrong:,} of {x.numel():,} values"
    return None


class Judge:
    """Checks results against the CPU's for the same inputs, or for an excerpt of large ones."""

    def __init__(self, workload: Workload, inputs: Inputs, bench: Bench) -> None:
        self._workload, self._inputs, self._bench = workload, inputs, bench
        self._rivals = [rival for rival in workload.rivals if not rival.lacks()]
        self._excerpt = workload.excerpt(*inputs)
        self._judged = self._excerpt.inputs if self._excerpt else inputs
        self.note = ""
        if workload.judged_on_device and self._rivals:
            self._expected = _eagerly(workload, self._rivals[0], inputs)
        else:
            self._expected = self._on_cpu(self._judged)

    def _on_cpu(self, inputs: Inputs) -> Any:
        """The result of the first rival that runs on the CPU, or else of tkernels' CPU path."""
        workload = self._workload
        with self._bench.on_cpu():
            for rival in () if workload.judged_by_cpu_path else self._rivals:
                with contextlib.suppress(Exception):
                    return _eagerly(workload, rival, tensors.on_cpu(inputs))
            self.note = "checked against its own CPU path, not a rival's"
            return _eagerly(workload, workload.ours, tensors.on_cpu(inputs))

    def _part(self, observed: Any) -> Any:
        return tree_map_only(Tensor, self._excerpt.cut, observed) if self._excerpt else observed

    def difference(self, observed: Any) -> str | None:
        """How a result differs from the CPU's, in the part that the CPU has computed."""
        return _difference(self._workload, self._part(observed), self._expected)

    def difference_anywhere(self, observed: Any, rivals_result: Callable[[], Any]) -> str | None:
        """`difference`, and then the values outside the excerpt.

        Those pass if a rival on the same device has them too. If not, the CPU computes them all.
        """
        if (found := self.difference(observed)) or not self._excerpt:
            return found
        with contextlib.suppress(Exception):  # no rival ran, or it has no memory for float64
            if not _difference(self._workload, observed, rivals_result()):
                return None
        return _difference(self._workload, observed, self._on_cpu(self._inputs))

    def excuse(self, observed: Any) -> str | None:
        """Why a rival's result is right although it differs, if it is."""
        observed = self._part(observed)
        if tensors.shapes(observed) != tensors.shapes(self._expected):
            return None
        return self._workload.excuse(*tensors.on_cpu((observed, self._expected, *self._judged)))
