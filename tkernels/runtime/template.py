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

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from tkernels.runtime.arguments import leaves
from tkernels.runtime.layout import Divisor
from tkernels.runtime.plan import Launch, Operand, Plan

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]

_NO_PROFILER = None, None, None  # its metadata and two hooks, in the arguments of `start`

History = tuple[Any, ...]
"""What one thing has been in each example."""


def picker(positions: Sequence[int]) -> Picker:
    """`itemgetter`, but it gives a tuple however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    if not positions:
        return lambda values: ()
    (only,) = positions
    return lambda values: (values[only],)


class Example(NamedTuple):
    numbers: tuple[Any, ...]
    plan: Plan


class Template:
    """Steps over the *values* `[*numbers, *args, stream, *rest]`, where `rest` has the constants
    and a place for what each step makes. A step picks a tuple, and may pass it to a function.

    `scalars` are the positions of the operator's arguments that count as numbers too.
    """

    def __init__(self, launcher: Any, examples: Sequence[Example], scalars: Sequence[int]) -> None:
        self.examples, plans = examples, [example.plan for example in examples]
        self._name = plans[0].name
        if len({tuple(x.signature for x in plan.launches) for plan in plans}) > 1:
            raise AssertionError(f"{self._name}: one size class stands for different kernels")
        first_argument = len(examples[0].numbers)
        self._stream = first_argument + len(plans[0].arguments)
        self._by_operand_number = [*range(first_argument, self._stream)]
        self._rest: list[Any] = []
        self._constants: dict[int, int] = {}  # by id
        self._tuples: dict[tuple[int, ...], int] = {}  # by their items' positions
        self._steps: list[tuple[int, Picker, Callable[..., Any] | None]] = []

        numbers = dict(enumerate(zip(*(example.numbers for example in examples), strict=True)))
        given = [n for n in scalars if plans[0].arguments[n] is not None]
        numbers |= {first_argument + n: tuple(x.arguments[n] for x in plans) for n in given}
        self._numbers = {_typed(history): at for at, history in numbers.items()}
        # One number stands for all that have been equal to it, and a constant for one that has
        # never changed. So `run` checks that each still equals what stands for it.
        replaced = {at: by for at, history in numbers.items() if (by := self._leaf(history)) != at}
        self._replaced, self._replacements = picker([*replaced]), picker([*replaced.values()])

        for buffers in zip(*(plan.buffers for plan in plans), strict=True):
            described = self._items([(x.shape, x.strides, x.dtype) for x in buffers])
            self._by_operand_number.append(self._step(described, launcher.allocate))
        for steps in zip(*(plan.steps for plan in plans), strict=True):
            if isinstance(steps[0], Launch):
                start, *handles = launcher.prepare(steps[0])
                grid = self._items([(x.programs, 1, 1) for x in steps])
                rest = self._items([(*handles, *_NO_PROFILER, *x.args) for x in steps])
                self._step((*grid, self._stream, *rest), start)
            else:
                described = self._items([(x.fn, *x.writes, *x.reads) for x in steps])
                self._step(described, launcher.torch_step)
        self._output = itemgetter(*[self._by_operand_number[x.number] for x in plans[0].results])

    def run(self, numbers: tuple[Any, ...], args: tuple[Any, ...], stream: int) -> Any:
        """The call's results, or None if its numbers differ where the examples' never did."""
        values = [*numbers, *args, stream, *self._rest]
        if self._replaced(values) != self._replacements(values):
            return None
        for at, pick, function in self._steps:
            values[at] = pick(values) if function is None else function(*pick(values))
        return self._output(values)

    def _items(self, history: Sequence[tuple[Any, ...]]) -> tuple[int, ...]:
        return tuple(map(self._position, zip(*history, strict=True)))

    def _position(self, history: History) -> int:
        """Where the values will hold a tensor, a number, a constant or a tuple of them."""
        first = history[0]
        if type(first) is Operand:
            return self._by_operand_number[first.number]
        if not isinstance(first, tuple) or type(first) is Divisor:  # which is listed as one number
            return self._leaf(history)
        if _is_constant(history) and Operand not in map(type, leaves(first)):
            return self._leaf(history)
        if (items := self._items(history)) not in self._tuples:
            self._tuples[items] = self._step(items, None)
        return self._tuples[items]

    def _leaf(self, history: History) -> int:
        if not _is_constant(history):
            if _typed(history) not in self._numbers:
                raise AssertionError(f"{self._name}: the size function lacks what was {history}")
            return self._numbers[_typed(history)]
        if id(history[0]) not in self._constants:
            self._constants[id(history[0])] = self._append(history[0])
        return self._constants[id(history[0])]

    def _step(self, positions: Sequence[int], function: Callable[..., Any] | None) -> int:
        self._steps.append((at := self._append(None), picker(positions), function))
        return at

    def _append(self, value: Any) -> int:
        self._rest.append(value)
        return self._stream + len(self._rest)


def _typed(history: History) -> tuple[bool, History]:
    """A threshold may equal a size, but cannot take its place."""
    return isinstance(history[0], float), history


def _is_constant(history: History) -> bool:
    return history.count(history[0]) == len(history)
