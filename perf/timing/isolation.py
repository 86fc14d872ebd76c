"""A session in a second process, so that a fault, a crash or a hang costs one workload."""

from collections.abc import Callable, Sequence
from typing import Any

from tkernels.tuning.worker import Failure, Worker

from .. import PerfError
from ..results import Environment, Measurement
from ..workload import Workload
from .session import Session, failed

_opened: list[Session] = []  # in the worker: its one session


def call_session(open_session: Callable[[], Session], method: str, *args: Any) -> Any:
    """In a worker, which opens its session at the first call."""
    if not _opened:
        _opened.append(open_session())
    return getattr(_opened[0], method)(*args)


class IsolatedSession:
    """`Session`'s methods. Each new worker calls `open_session`, which must be picklable."""

    def __init__(
        self, open_session: Callable[[], Session], workloads: Sequence[Workload], timeout: float
    ) -> None:
        self._open_session, self._worker = open_session, Worker(timeout)
        self._workloads = {workload.key: workload for workload in workloads}

    def describe(self, command: str, commit: str | None) -> Environment:
        return self._require("describe", command, commit)

    def ceilings(self) -> dict[str, float]:
        return self._require("ceilings")

    def measure(self, key: str) -> Measurement:
        try:
            return self._ask("measure", key)
        except Failure as failure:
            return failed(self._workloads[key], str(failure))

    def reset(self) -> bool:
        """Replace the worker if it can no longer use the device. False if a new one cannot."""
        for _ in range(2):
            try:
                if self._ask("reset"):
                    return True
            except Failure:
                pass
            self._worker.close()
        return False

    def close(self) -> None:
        self._worker.close()

    def _ask(self, method: str, *args: Any) -> Any:
        return self._worker.call(call_session, self._open_session, method, *args)

    def _require(self, method: str, *args: Any) -> Any:
        try:
            return self._ask(method, *args)
        except Failure as failure:
            raise PerfError(f"nothing could be timed: {failure}") from None
