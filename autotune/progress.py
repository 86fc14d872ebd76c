"""Follows a sweep or a prune: saves each record, and shows each case as it ends."""

import time
from collections.abc import Callable, Iterable

from tkernels.tuning.trial import WrongResult

from .log import Record
from .order import Event, Finished
from .report import faults


def follow(events: Iterable[Event], total: int, append: Callable[[Record], None]) -> int:
    """Returns the exit status: 1 if a case failed or a candidate gave a wrong result.

    Running out of time is no failure, and nor is a candidate that gave no result at all.
    """
    start, done, failed, wrong = time.monotonic(), 0, 0, 0
    print(f"{total} cases", flush=True)
    for event in events:
        if isinstance(event, Finished):
            done, failed = done + 1, failed + event.failed
            progress = f"[{done}/{total}, {time.monotonic() - start:.0f} s]"
            summary = f"FAILED: {event.summary}" if event.failed else event.summary
            print(f"{progress} {event.case} on {event.gpu}: {summary}", flush=True)
            continue
        append(event)
        for fault in faults(event.subject.case, event.outcomes):
            wrong += WrongResult.__name__ in fault
            print(fault, flush=True)
    print(f"{done - failed} of {total} cases are done" + (f", {failed} failed" if failed else ""))
    if done < total:
        print("The time budget is spent. The same command carries on from here.")
    if wrong:
        print(f"Candidates with a wrong result: {wrong}. That is a bug in a kernel or its space.")
    return int(failed + wrong > 0)
