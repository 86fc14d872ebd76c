"""Records a workload's launches, compiles them for an H100 and reads the result."""

import functools
from collections.abc import Iterator

from triton.compiler import CompiledKernel

from tkernels.runtime.arguments import leaves
from tkernels.runtime.compiler import compile_launch
from tkernels.runtime.plan import Launch, Operand, Plan
from tkernels.testing import MachineCode, record

from .. import tensors
from ..workload import Workload
from . import atomics, model, work
from .census import Census
from .figures import Counts, Figures, Kernel
from .paths import Flow

_WARP = 32


@functools.cache
def _read(compiled: CompiledKernel) -> tuple[Kernel, Flow]:
    code = MachineCode(compiled)
    load, store, reduce = map(code.widest, ("LDG", "STG", "REDG"))
    size = len(code.instructions)
    kernel = Kernel(compiled.name, code.registers, code.spilled_bytes, load, store, reduce, size)
    return kernel, Flow(code)


def _nbytes(operand: Operand) -> int:
    return min(operand.numel, operand.extent) * operand.dtype.itemsize


def _traffic(plan: Plan) -> Iterator[int]:
    """Every step is taken to pass once over each tensor it is given; twice if it updates it.

    So a tensor that is only partly read counts whole.
    """
    for step in plan.steps:
        given = leaves(step.args) if isinstance(step, Launch) else (*step.writes, *step.reads)
        for number, operand in {x.number: x for x in given if isinstance(x, Operand)}.items():
            yield _nbytes(operand) * (2 if number in plan.mutated else 1)


def _issued(plans: list[Plan]) -> float | None:
    """Instructions over all threads; None if a loop's trips cannot be told from the result."""
    total = 0.0
    for plan in plans:
        for launch in plan.launches:
            _, flow = _read(compile_launch(launch, model.ARCH))
            if not flow.has_loop and (path := flow.whole()):
                total += path.instructions * launch.programs * launch.num_warps * _WARP
            elif len(plan.steps) == len(plan.results) == 1 and (trip := flow.writing_loop()):
                total += trip.instructions * 8 * _nbytes(plan.results[0]) / trip.written_bits
            else:
                return None
    return total


class Recording:
    """One call on meta tensors, so any but a whole step would raise if it read a value."""

    def __init__(self, workload: Workload) -> None:
        self._workload, census = workload, Census(makes_up_values=workload.is_step)
        if workload.is_step:
            Census(makes_up_values=True).take(workload, workload.ours, "meta")
        with record(model.ARCH, compile=False) as self._launches:
            inputs, result = census.take(workload, workload.ours, "meta")
        plans = self._launches.plans
        allocated = census.allocated_bytes + sum(_nbytes(x) for plan in plans for x in plan.buffers)
        self._elements = max(x.numel() for x in tensors.within((inputs, result)))
        self._fewest_bytes = tensors.nbytes((inputs, result))
        self._moved_bytes = census.moved_bytes + sum(sum(_traffic(plan)) for plan in plans)
        self.counts = Counts(
            launches=census.operators + sum(len(plan.steps) for plan in plans),
            syncs=census.syncs,
            scratch_bytes=allocated - tensors.new_bytes(result, inputs),
            traffic=round(self._moved_bytes / self._fewest_bytes, 2),
        )

    def figures(self) -> Figures:
        """This compiles the launches, and may run them."""
        distinct = dict.fromkeys(launch.compiled for launch in self._launches)
        issued = _issued(self._launches.plans)
        allowed = model.INSTRUCTIONS_PER_BYTE * self._fewest_bytes
        workload = self._workload
        overall, hot = atomics.per_update(workload) if workload.index else (None, None)
        # A step's kernels have workloads of their own.
        is_counted = not workload.is_step and (issued is None or workload.sample)
        counted, atomic_bytes = work.count(workload, workload.ours) if is_counted else (None, None)
        if counted is None or workload.sample not in (None, workload.inputs):
            is_wanted = "atomic_bytes" in workload.limits  # its inputs take seconds to make
            atomic_bytes = atomics.bytes_at_once(workload) if is_wanted else None
        return Figures(
            self.counts,
            [_read(compiled)[0] for compiled in distinct],
            instructions=issued and round(issued / self._elements, 2),
            pressure=issued and round(issued / allowed, 2),
            atomics=overall,
            hot_atomics=hot,
            bound=model.binding(self.counts.launches, self._moved_bytes, issued),
            work=counted,
            atomic_bytes=atomic_bytes,
        )
