"""A stage's process, which never outlives the program that started it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from perf.timing.commit import ROOT

# Nothing is ever written to its input, so `read` returns only when this program has died.
_WATCHDOG = 'read _; kill -s KILL -- "-$0"'


@contextlib.contextmanager
def running(arguments: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Python with these arguments. On leaving, it is killed with the workers that it started."""
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    command = ["/bin/sh", "-c", _WATCHDOG, str(process.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            watchdog.kill()
            process.wait()
