"""A template is a plan with its sizes left open, made from the plans of a few calls.

Each call comes with a list of its *numbers*: sizes, strides, grids and thresholds. Whatever differs
between the plans is replaced by the number that differs in the same way:

    numbers (rows, cols, tiles)      a kernel's arguments
    (2, 70, 2)                       (2, 70, 2, 64)
    (2, 200, 4)                      (2, 200, 4, 64)
    template                         (2, cols, tiles, 64), as long as rows is 2

Numbers that have never changed, or never differed from each other, cannot be told apart. A call in
which they do is traced too, and makes a more general template. That can happen only once for each
number.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tkernels.runtime.arguments import leaves
from tkernels.runtime.layout import Divisor
from tkernels.runtime.plan import Launch, Operand, Plan

History = tuple[Any, ...]
"""The values that one number or kernel argument has had, one for each example."""

_NO_PROFILER = None, None, None  # in place of a profiler's metadata and its two hooks

_FUNCTION = """def run(numbers, args, stream):
    if len(numbers) != {count}: return None
    {numbers} = numbers
    {arguments} = args
    if {differences}: return None
    {steps}
    return {results}"""


class Example(NamedTuple):
    numbers: tuple[Any, ...]
    plan: Plan


class Template:
    """`run(numbers, args, stream)` makes a call and returns its results. It returns None, with
    nothing done, if the numbers differ in a way that the examples' never did.

    `run` is compiled from `source`, which has a line for each allocation and launch. There, `n0` is
    a number, `x0` an argument or a buffer, `c0` a constant and `t0` a tuple of those. `scalars` are
    the positions of the operator's arguments that count as numbers too.
    """

    def __init__(self, launcher: Any, examples: Sequence[Example], scalars: Sequence[int]) -> None:
        self.examples, plans = examples, [example.plan for example in examples]
        if len({tuple(x.signature for x in plan.launches) for plan in plans}) > 1:
            raise ValueError("one size class stands for different kernels")
        self._constants: dict[str, Any] = {}
        self._tuples: dict[str, str] = {}  # names, by source
        self._lines: list[str] = []

        histories = zip(*(example.numbers for example in examples), strict=True)
        numbers = {f"n{n}": history for n, history in enumerate(histories)}
        given = [n for n in scalars if plans[0].arguments[n] is not None]
        varying = numbers | {f"x{n}": tuple(x.arguments[n] for x in plans) for n in given}
        self._names = {_typed(history): name for name, history in varying.items()}
        # Numbers that were equal in every example share one name, and a number that never changed
        # is a constant. So `run` first checks that each number still equals what replaced it.
        replaced = {name: self._leaf(history) for name, history in varying.items()}
        differences = [f"{name} != {by}" for name, by in replaced.items() if name != by]

        for buffers in zip(*(plan.buffers for plan in plans), strict=True):
            described = self._items([(x.shape, x.strides, x.dtype) for x in buffers])
            allocate = self._constant(launcher.allocate)
            self._lines.append(f"x{buffers[0].number} = {allocate}({described})")
        for steps in zip(*(plan.steps for plan in plans), strict=True):
            if isinstance(first := steps[0], Launch):
                function, *handles = launcher.prepare(first)
                grid = self._items([(x.programs, 1, 1) for x in steps])
                kernel_args = self._items([(*handles, *_NO_PROFILER, *x.args) for x in steps])
                passed = f"{grid} stream, {kernel_args}"
            else:
                function = launcher.torch_step(first.fn, len(first.writes))
                passed = self._items([(*x.writes, *x.reads) for x in steps])
            self._lines.append(f"{self._constant(function)}({passed})")
        self.source = _FUNCTION.format(
            count=len(numbers),
            numbers=f"({_listed(numbers)})",
            arguments=_listed(f"x{n}" for n in range(len(plans[0].arguments))),
            differences=" or ".join(differences) or False,
            steps="\n    ".join(self._lines),
            results=", ".join(f"x{result.number}" for result in plans[0].results),
        )
        exec(compile(self.source, f"<template of {plans[0].name}>", "exec"), self._constants)
        self.run: Callable[..., Any] = self._constants.pop("run")

    def _items(self, history: Sequence[tuple[Any, ...]]) -> str:
        return _listed(map(self._name, zip(*history, strict=True)))

    def _name(self, history: History) -> str:
        """The variable that will hold a tensor, a number, a constant or a tuple of them."""
        first = history[0]
        if type(first) is Operand:
            return f"x{first.number}"
        if not isinstance(first, tuple) or type(first) is Divisor:  # which is listed as one number
            return self._leaf(history)
        if _is_constant(history) and Operand not in map(type, leaves(first)):
            return self._leaf(history)
        if (items := self._items(history)) not in self._tuples:
            self._tuples[items] = f"t{len(self._tuples)}"
            self._lines.append(f"{self._tuples[items]} = {items}")
        return self._tuples[items]

    def _leaf(self, history: History) -> str:
        if _is_constant(history):
            return self._constant(history[0])
        if _typed(history) not in self._names:
            raise ValueError(f"the size function lacks what was {history}")
        return self._names[_typed(history)]

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name


def _listed(names: Iterable[str]) -> str:
    return " ".join(f"{name}," for name in names)


def _typed(history: History) -> tuple[bool, History]:
    """A key that tells floats from integers, lest a threshold replace a size that it equals."""
    return isinstance(history[0], float), history


def _is_constant(history: History) -> bool:
    return history.count(history[0]) == len(history)
