"""One workload: every contender is called, then checked, then timed in interleaved rounds."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from tkernels.runtime import dtypes
from tkernels.runtime.layout import MEMO_SIZE
from tkernels.runtime.mode import has_triton
from tkernels.tuning.copies import copy_tensors

from .. import tensors
from ..results import COMPILED, Measurement, Status, Timing
from ..workload import Contender, Inputs, Workload
from .benches import Bench
from .judge import Judge

_SLOW_SECONDS = 0.1


def reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"


class _Entrant:
    """A contender in one contest. If it raises an error it retires, and the others go on."""

    def __init__(self, workload: Workload, contender: Contender, bench: Bench) -> None:
        self.workload, self.contender, self.bench = workload, contender, bench
        self.timing = Timing(contender.name)
        if lack := contender.lacks():
            self.retire("missing", lack)
        elif contender.needs_gpu and bench.device.type == "cpu":
            self.retire("missing", "needs a GPU")

    @property
    def running(self) -> bool:
        return self.timing.status == "ok"

    def retire(self, status: Status, note: str) -> None:
        self.timing = Timing(self.contender.name, status, note)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self.contender.context():
                yield
        except Exception as error:
            self.retire("failed", reason(error))

    def observe(self, inputs: Inputs) -> Any:
        """The result for `inputs`, which it may overwrite."""
        return self.workload.observe(self.function(*self.contender.prepare(*inputs)), *inputs)

    def start(self, inputs: Inputs) -> None:
        with self._turn():
            self.function = self.workload.function(self.contender)
            self.inputs = self.contender.prepare(*copy_tensors(inputs))
            self.bench.synchronize()
            started = time.perf_counter()
            result = self.function(*self.inputs)
            self.bench.synchronize()
            self.timing.first_call = _rounded(time.perf_counter() - started)
            self.nbytes = tensors.nbytes((self.inputs, result))
            self.observed = self.workload.observe(result, *inputs)

    def best_result(self, inputs: Inputs) -> Any:
        """Its result in float64 where the order of a sum matters, and otherwise as it was timed."""
        if not self.workload.is_judged_in_float64:
            return self.observed
        with self.contender.context():
            return self.observe(tensors.widened(inputs, torch.float64))

    def check_strictly(self, judge: Judge, rivals_result: Callable[[], Any]) -> None:
        with self._turn():
            difference = judge.difference_anywhere(self.observed, rivals_result)
            self.timing.note = judge.note
            if difference:
                self.retire("wrong", difference)

    def check_leniently(self, judge: Judge, inputs: Inputs) -> None:
        """A rival that differs for a legitimate reason is still timed, since users do run it."""
        with self._turn():
            if not (difference := judge.difference(self.observed)):
                return
            wider = torch.float32 if tensors.has_halves(inputs) else torch.float64
            if excuse := judge.excuse(self.observed):
                self.timing.note = f"{difference}, {excuse}"
            elif self.workload.sums and not judge.difference(
                self.observe(tensors.widened(inputs, wider))
            ):
                self.timing.note = f"right in {dtypes.name(wider)}, but here it {difference}"
            else:
                self.retire("wrong", difference)

    def warm_up(self) -> None:
        with self._turn():
            self.call = functools.partial(self.function, *self.inputs)
            if self.workload.stubbed:
                # Call it on each of its shapes, so that no sample has to compile a kernel. Its peak
                # of memory is not taken: that would start the CPU's profiler during a GPU's run.
                self.bench.burst(self.call, MEMO_SIZE + 1)
            else:
                self.timing.peak_bytes = self.bench.peak_bytes(self.call)
            self.calls_in_burst = 1
            for _ in range(3):  # each burst's time sets the number of calls in the next
                _, seconds = self.bench.burst(self.call, self.calls_in_burst)
                self.calls_in_burst = self.bench.calls_in_burst(seconds)
                if seconds > _SLOW_SECONDS:
                    break
            self.timer = self.bench.device_timer(
                self.function, self.inputs, seconds, self.nbytes, self.workload.capturable
            )

    def sample(self) -> None:
        with self._turn():
            host, wall = self.bench.burst(self.call, self.calls_in_burst)
            self.timing.wall.append(_rounded(wall))
            if self.timer is not None:
                self.timing.timer = self.timer.method
                self.timing.host.append(_rounded(host))
                self.timing.device.append(_rounded(self.timer.sample()))


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _check(judge: Judge, inputs: Inputs, ours: _Entrant, rivals: list[_Entrant]) -> None:
    for rival in rivals:
        if rival.running:
            rival.check_leniently(judge, inputs)
    if ours.running:
        ours.check_strictly(judge, lambda: next(x for x in rivals if x.running).best_result(inputs))


def measure(workload: Workload, bench: Bench, rounds: int, compiled: bool = True) -> Measurement:
    contenders, stub = [workload.ours, *workload.rivals], None
    if workload.stubbed:
        bench, contenders[0] = Bench(), replace(workload.ours, needs="triton")
    if workload.stubbed and has_triton():
        from .stub import Stub

        stub = Stub()
        contenders = [replace(each, context=stub.installed) for each in contenders]
    ours, *rivals = entrants = [_Entrant(workload, each, bench) for each in contenders]
    for rival in rivals:
        if rival.contender.name == COMPILED and rival.running and not compiled:
            rival.retire("skipped", "left out of this run")

    def running() -> list[_Entrant]:
        return [entrant for entrant in entrants if entrant.running]

    inputs = workload.build(bench.device)
    for entrant in running():
        entrant.start(inputs)
    if workload.stubbed:  # there is no result to check
        if stub is not None and ours.running and not stub.is_reached:
            ours.retire("wrong", "it never reached the launcher")
    elif running():
        _check(Judge(workload, inputs, bench), inputs, ours, rivals)
    for entrant in running():
        entrant.warm_up()
    order = random.Random(0)
    for _ in range(rounds):
        for entrant in order.sample(running(), len(running())):
            entrant.sample()
    return Measurement(
        family=workload.family,
        name=workload.name,
        dtype=workload.dtype_name,
        size=workload.size,
        shapes=tensors.shapes(inputs),
        bytes=ours.nbytes if ours.running and workload.is_counted else 0,
        ceiling=workload.ceiling,
        timings=[entrant.timing for entrant in entrants],
    )
