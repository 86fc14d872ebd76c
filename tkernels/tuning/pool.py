"""Several workers side by side. Compiling is what takes a first run's time, and it scales."""

import concurrent.futures
import os
import queue
import time
from collections.abc import Callable, Sequence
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


def compile_in_parallel(
    compile_one: Callable[..., object],
    tasks: Sequence[tuple[Any, ...]],
    noun: str,
    *,
    jobs: int,
    timeout: float,
    total_seconds: float | None = None,
) -> str | None:
    """Call `compile_one(*task)` for each task, and return a line that counts those that worked.

    A task has `timeout` seconds, and all together `total_seconds`. If only one process could be
    used, nothing would be gained: then nothing is compiled, and the result is None.
    """
    jobs, start = min(jobs, len(tasks)), time.monotonic()
    if jobs < 2:
        return None
    with Pool(jobs, timeout) as pool:
        futures = [pool.submit(compile_one, *task) for task in tasks]
        done, _ = concurrent.futures.wait(futures, total_seconds)
        compiled = sum(future.exception() is None for future in done)
    seconds = time.monotonic() - start
    return f"Compiled {compiled} of {len(tasks)} {noun} in {jobs} processes, in {seconds:.0f} s"


def spare_cores() -> int:
    """All but two of those that this process may use, and from 1 to 32."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) - 2, 1), 32)
