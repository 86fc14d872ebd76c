"""Counts the work that depends on the data, by running the compiled kernels on the CPU."""

import math
from dataclasses import replace

from tkernels.testing import execute

from .. import tensors
from ..workload import Contender, Workload
from . import model
from .figures import Work

SECTOR_BYTES = 32


def count(workload: Workload, contender: Contender) -> tuple[Work, int]:
    """The work, and the most bytes that atomics go to at one time.

    On the workload's sample, if it has one. Programs are interleaved, the same way each time.
    """
    inputs = replace(workload, inputs=workload.sample or workload.inputs).build("cpu")
    prepared = contender.prepare(*inputs)
    with contender.context(), execute(model.ARCH, seed=0) as runs:
        result = workload.function(contender)(*prepared)
    work = Work(
        shapes=tensors.shapes(tensors.within(inputs)[:2]),
        issued=sum(run.instructions for run in runs),
        path=sum(run.longest for run in runs),
        sectors_read=sum(run.sectors_read for run in runs),
        sectors_written=sum(run.sectors_written for run in runs),
        atomics_issued=sum(run.atomics for run in runs),
        main_programs=math.prod(max(runs, key=lambda run: run.instructions).grid),
        floor=tensors.nbytes((inputs, result)) // SECTOR_BYTES,
        chain=sum(run.chain for run in runs),
    )
    return work, max(run.atomic_bytes for run in runs)


def of_rivals(workload: Workload) -> dict[str, Work]:
    """Of those that are written in Triton, and are installed."""
    return {
        rival.name: count(workload, replace(rival, run=rival.emulated))[0]
        for rival in workload.rivals
        if rival.emulated and not rival.lacks()
    }
