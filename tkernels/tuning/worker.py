"""A process for work that may crash or hang. Whatever goes wrong, the next call gets a new one."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from tkernels.tuning.search import one_line

_T = TypeVar("_T")

# Forked from a server that has imported torch but never touched a GPU, so a restart is cheap.
# Windows can neither fork nor group processes.
_IS_UNIX = "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _IS_UNIX else "spawn")
if _IS_UNIX:
    _CONTEXT.set_forkserver_preload(["tkernels.testing"])


class Failure(Exception):
    """A call raised, crashed or hung. The message is one line."""


class Worker:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, fn: Callable[..., _T], *args: Any) -> _T:
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send((fn, args))
            answer = pipe.recv() if pipe.poll(self._timeout) else self._hung()
        except (EOFError, OSError):
            process.join()
            answer = Failure(f"crashed with exit code {process.exitcode}")
        if isinstance(answer, Failure):
            self.close()  # after a fault on the device, nothing in that process can be trusted
            raise answer
        return answer

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None and (pid := running[0].pid) and running[0].is_alive():
            _kill_group(pid)
            running[0].kill()
            running[0].join()

    def _hung(self) -> Failure:
        return Failure(f"hung: no answer in {self._timeout:g} s")


def _start() -> tuple[BaseProcess, Connection]:
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(theirs, dict(os.environ)), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    if _IS_UNIX:
        os.setpgid(0, 0)
    os.environ.update(environment)  # the server's may be older, and name another GPU
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            fn, args = pipe.recv()
            try:
                answer = fn(*args)
            except Exception as error:
                answer = Failure(one_line(error))
            pipe.send(answer)


def _die_with_parent() -> None:
    """A killed sweep must not leave a hung kernel holding the GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _kill_group(os.getpid())
    os._exit(1)


def _kill_group(pid: int) -> None:
    """The worker, with any compiler that it has started."""
    if _IS_UNIX:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
