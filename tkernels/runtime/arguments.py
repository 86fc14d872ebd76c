"""Kernel arguments, whose Python types say what they are compiled as.

    Tensor                           a pointer, known to be 16-byte aligned if the tensor is
    int                              an index, 32 or 64 bits wide, of which nothing is known
    multiple_of(n)(value)            an index with a known factor, which allows wide accesses
    number_of(dtype)(value)          a number of that dtype; a bare float is refused
    const(value)                     compiled in; None, a bool, a str or a dtype needs no wrapper
    a tuple, named or not, of these

Triton's launcher takes all of them as they are. Triton's own inference of a signature would
compile up to three variants for each integer, and inside tuples it cannot be turned off.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


class Multiple(int):
    """An index that the compiler is told is a multiple `of` some number."""

    __slots__ = ()
    of: int


class Number:
    """A scalar that a kernel receives in `dtype`."""

    __slots__ = ()
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Const:
    """A value that is compiled into the kernel."""

    value: Any


const = functools.lru_cache(maxsize=None, typed=True)(Const)
"""Makes one `Const` for each value, so that a cache key can hash it by address, which is fast."""


@functools.cache
def multiple_of(n: int) -> Callable[[int], int]:
    return type(f"MultipleOf{n}", (Multiple,), {"__slots__": (), "of": n})


@functools.cache
def number_of(dtype: torch.dtype) -> Callable[[Any], Any]:
    base = float if dtype.is_floating_point else int
    return type(str(dtype), (Number, base), {"__slots__": (), "dtype": dtype})


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` throughout nested tuples. Named tuples keep their class."""
    if not isinstance(value, tuple):
        return fn(value)
    return tuple.__new__(type(value), [map_leaves(fn, item) for item in value])
