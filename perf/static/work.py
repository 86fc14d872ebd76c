"""Counts the work that depends on the data, by running the compiled kernels on the CPU."""

from dataclasses import replace

from tkernels.testing import execute

from .. import tensors
from ..workload import Workload
from . import model
from .figures import Work

SECTOR_BYTES = 32


def count(workload: Workload) -> tuple[Work, int]:
    """The work, and the most bytes that atomics go to at one time.

    On the workload's sample, if it has one. Programs are interleaved, the same way each time.
    """
    inputs = replace(workload, inputs=workload.sample or workload.inputs).build("cpu")
    with execute(model.ARCH, seed=0) as runs:
        result = workload.function(workload.ours)(*inputs)
    work = Work(
        shapes=tensors.shapes(tensors.within(inputs)[:2]),
        issued=sum(run.instructions for run in runs),
        path=sum(run.longest for run in runs),
        sectors_read=sum(run.sectors_read for run in runs),
        sectors_written=sum(run.sectors_written for run in runs),
        atomics_issued=sum(run.atomics for run in runs),
        main_programs=max(runs, key=lambda run: run.instructions).launch.programs,
        floor=tensors.nbytes((inputs, result)) // SECTOR_BYTES,
        chain=sum(run.chain for run in runs),
    )
    return work, max(run.atomic_bytes for run in runs)
