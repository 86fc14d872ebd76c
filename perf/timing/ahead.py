"""Compiles a run's kernels on every core first, so that the GPU does not wait for each in turn."""

import concurrent.futures
import time
from collections.abc import Callable, Sequence

from tkernels.tuning.pool import Pool, spare_cores

from .isolation import call_session
from .session import Session


def compile_ahead(
    open_session: Callable[[], Session],
    keys: Sequence[str],
    jobs: int | None,
    timeout: float,
    deadline: float,
) -> None:
    """It takes at most half of the time up to `deadline`, on the clock of `time.monotonic`.

    A workload that fails here, perhaps because the others hold the memory, compiles in its turn.
    """
    jobs, start = min(jobs or spare_cores(), len(keys)), time.monotonic()
    if jobs < 2:
        return
    with Pool(jobs, timeout) as pool:
        futures = [pool.submit(call_session, open_session, "compile", key) for key in keys]
        done, _ = concurrent.futures.wait(futures, min((deadline - start) / 2, timeout * len(keys)))
        compiled = sum(future.exception() is None for future in done)
    seconds = time.monotonic() - start
    print(f"Compiled {compiled} of {len(keys)} workloads in {jobs} processes, in {seconds:.0f} s")
