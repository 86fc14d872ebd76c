"""The order in which the interpreter runs programs."""

import random
import threading
from collections.abc import Callable

RESIDENT = 16
"""Programs in flight at once. As on a GPU, a new one starts when one ends."""


class _Cancelled(BaseException):
    """Unwinds a paused program after another has failed."""


class InOrder:
    """Each program runs to its end, in order."""

    def run(self, programs: int, body: Callable[[int], None]) -> None:
        for program in range(programs):
            body(program)

    def pause(self) -> None:
        """A point at which another program may get to run."""


class Interleaved(InOrder):
    """Programs are threads of which one runs at a time; `rng` says which, after every pause."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._stopped = threading.Semaphore(0)
        self._turns: list[threading.Semaphore] = []
        self._turn = threading.Semaphore(0)  # the semaphore of the running program
        self._error: BaseException | None = None

    def run(self, programs: int, body: Callable[[int], None]) -> None:
        waiting = self._rng.sample(range(programs), programs)
        while self._turns or (waiting and self._error is None):
            while waiting and self._error is None and len(self._turns) < RESIDENT:
                self._turns.append(threading.Semaphore(0))
                arguments = (body, waiting.pop(), self._turns[-1])
                threading.Thread(target=self._program, args=arguments, daemon=True).start()
            self._turn = self._rng.choice(self._turns)
            self._turn.release()
            self._stopped.acquire()
        if self._error is not None:
            raise self._error

    def pause(self) -> None:
        turn = self._turn
        self._stopped.release()
        self._wait(turn)

    def _wait(self, turn: threading.Semaphore) -> None:
        turn.acquire()
        if self._error is not None:
            raise _Cancelled

    def _program(self, body: Callable[[int], None], number: int, turn: threading.Semaphore) -> None:
        try:
            self._wait(turn)
            body(number)
        except BaseException as error:
            self._error = self._error or error
        self._turns.remove(turn)
        self._stopped.release()
