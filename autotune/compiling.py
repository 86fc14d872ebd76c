"""Compiles candidates in parallel, and finds those that are not worth a GPU's time.

The kernels land in Triton's cache on disk, where the process that times them finds them.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from tkernels.runtime import compiler
from tkernels.runtime.call import Gpu
from tkernels.testing import MachineCode
from tkernels.tuning import Config
from tkernels.tuning.pool import Pool
from tkernels.tuning.worker import Failure

from . import calls
from .cases import Case

IMPLAUSIBLE = "implausible: "
"""Begins the failure of a candidate that would have worked."""

_ACCESSES = {"loads": "LDG", "stores": "STG", "atomics": "RED"}


class Traits(NamedTuple):
    """What the machine code of one kernel shows."""

    spilled_bytes: int
    widest: Mapping[str, int]  # bits, by kind of access


Verdict = Callable[[], str | None]
"""Waits for the compilation, and says why the candidate is dropped, if it is."""


def objection(candidate: Mapping[str, Traits], heuristic: Mapping[str, Traits]) -> str | None:
    """Why a candidate is not worth timing, or None.

    Its kernels are compared by name with the heuristic's, so the heuristic is never dropped.
    """
    for name, traits in candidate.items():
        usual = heuristic.get(name, Traits(0, {}))
        if traits.spilled_bytes > usual.spilled_bytes:
            return f"{IMPLAUSIBLE}{name} spills {traits.spilled_bytes} bytes"
        for kind, bits in traits.widest.items():
            if 0 < bits < (possible := usual.widest.get(kind, 0)):
                return f"{IMPLAUSIBLE}{name} has {bits}-bit {kind}, not {possible}-bit"
    return None


class Compilers:
    """Works in the order of submission, and compiles what cases have in common only once."""

    def __init__(self, processes: int, timeout: float) -> None:
        self._pool = Pool(processes, timeout)
        self._futures: dict[object, Future[dict[str, Traits]]] = {}

    def submit(self, call: calls.CaughtCall, gpu: Gpu, configs: list[Config]) -> list[Verdict]:
        configs = [call.case.on(gpu).heuristic, *configs]
        futures = []
        for config, plan in zip(configs, call.plans(gpu, configs), strict=True):
            key = tuple(launch.signature for launch in plan.launches)
            if key not in self._futures:
                self._futures[key] = self._pool.submit(_inspect, call.case, gpu, config)
            futures.append(self._futures[key])
        return [_verdict(future, futures[0]) for future in futures[1:]]

    def close(self) -> None:
        self._pool.close()


def _verdict(candidate: Future[dict[str, Traits]], heuristic: Future[dict[str, Traits]]) -> Verdict:
    def wait() -> str | None:
        try:
            traits = candidate.result()
        except Failure as failure:
            return f"does not compile: {failure}"
        return objection(traits, {} if heuristic.exception() else heuristic.result())

    return wait


def _inspect(case: Case, gpu: Gpu, config: Config) -> dict[str, Traits]:
    (plan,) = calls.sketch(case).plans(gpu, [config])
    traits = {}
    for launch in plan.launches:
        compiled = compiler.compile_launch(launch, gpu.arch)
        if "cubin" in compiled.asm:  # the tools that read machine code are NVIDIA's
            code = MachineCode(compiled)
            widest = {kind: code.widest(opcode) for kind, opcode in _ACCESSES.items()}
            traits[launch.name] = Traits(code.spilled_bytes, widest)
    return traits
