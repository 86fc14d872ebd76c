"""Several workers side by side. Compiling is what takes a first run's time, and it scales."""

import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from tkernels.tuning.worker import Worker

_T = TypeVar("_T")


class Pool:
    """Works in the order of submission. A call that raises, crashes or hangs gives a `Failure`."""

    def __init__(self, processes: int, timeout: float) -> None:
        self._threads = ThreadPoolExecutor(processes)
        self._workers = [Worker(timeout) for _ in range(processes)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, fn: Callable[..., _T], *args: Any) -> Future[_T]:
        return self._threads.submit(self._call, fn, *args)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, fn: Callable[..., _T], *args: Any) -> _T:
        worker = self._idle.get()
        try:
            return worker.call(fn, *args)
        finally:
            self._idle.put(worker)


def spare_cores() -> int:
    """All but two of those that this process may use, and from 1 to 32."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) - 2, 1), 32)
