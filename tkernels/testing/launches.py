"""What the testing modes yield: a record of each launch."""

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from triton.compiler import CompiledKernel

from tkernels.runtime import compiler
from tkernels.runtime.plan import Launch, Plan


@dataclass(frozen=True)
class RecordedLaunch:
    launch: Launch
    arch: int | str

    @property
    def name(self) -> str:
        return self.launch.name

    @property
    def grid(self) -> tuple[int, ...]:
        return (self.launch.programs,)

    @property
    def compiled(self) -> CompiledKernel:
        return compiler.compile_launch(self.launch, self.arch)

    def __repr__(self) -> str:
        return f"{self.name}{list(self.grid)}"


@dataclass(frozen=True)
class Run(RecordedLaunch):
    """A launch that `execute` ran, and the work that it did. None of these is a time.

    Args:
        instructions: PTX instructions issued by warps, moves left out.
        by_line: The same, by line of source, such as "atomic.py:41".
        longest: Those along the longest program's slowest warps, from barrier to barrier.
        sectors_read, sectors_written: 32-byte sectors of global memory, counted for each warp's
            access, before any cache. Atomics are not among them.
        atomics: One for each thread's instruction, so a vector counts once.
        hottest: The most atomics on one address.
        chain: The most global loads and barriers that wait for one another in any program. An
            instruction waits for its operands and for all before the last branch or barrier.
            An atomic counts as a load if its result is used. No load is taken to hit a cache.
        atomic_bytes: The most bytes that atomics go to at one time, if programs run in ascending
            order. A sector counts from the first program that sends it one to the last.
    """

    by_line: collections.Counter[str] = field(compare=False)
    longest: int
    sectors_read: int
    sectors_written: int
    atomics: int
    hottest: int
    chain: int
    atomic_bytes: int

    @property
    def instructions(self) -> int:
        return self.by_line.total()

    def __repr__(self) -> str:
        counts = ("instructions", "longest", "sectors_read", "sectors_written", "atomics")
        return " ".join([super().__repr__(), *(f"{x}={getattr(self, x)}" for x in counts)])


class ForeignLaunch(NamedTuple):
    """An ordinary `kernel[grid](...)`, which no operator of ours made."""

    name: str
    grid: tuple[int, ...]
    compiled: CompiledKernel


@dataclass(frozen=True, repr=False)
class ForeignRun(Run):
    launch: Any  # a ForeignLaunch

    @property
    def grid(self) -> tuple[int, ...]:
        return self.launch.grid

    @property
    def compiled(self) -> CompiledKernel:
        return self.launch.compiled


_L = TypeVar("_L", bound=RecordedLaunch)


class Launches(list[_L]):
    """The launches so far. `plans` holds the plan of each call, with its scratch and choices."""

    def __init__(self) -> None:
        super().__init__()
        self.plans: list[Plan] = []
