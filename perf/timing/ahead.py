"""Compiles a run's kernels on every core first, so that the GPU does not wait for each in turn."""

import time
from collections.abc import Callable, Sequence

from tkernels.tuning.pool import compile_in_parallel, spare_cores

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
    summary = compile_in_parallel(
        call_session,
        [(open_session, "compile", key) for key in keys],
        "workloads",
        jobs=jobs or spare_cores(),
        timeout=timeout,
        total_seconds=min((deadline - time.monotonic()) / 2, timeout * len(keys)),
    )
    if summary:
        print(summary)
