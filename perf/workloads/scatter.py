"""Scatter along an axis, segments and `scatter_nd_`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.runtime import mode

from .. import excerpts, tensors
from ..results import COMPILED
from ..rivals import scatter as rivals
from ..targets import LEVEL, Goal, Leaner, Share, Speedup
from ..workload import BOTH, GPU, Inputs, Workload, and_compiled
from . import scenes

_workload = functools.partial(
    Workload, family="scatter", sums=True, ceiling="copy", excerpt=excerpts.of_features
)

ROWS, SLOTS = 2_000_000, 100_000
PAPERS = 2708
_SAMPLED = 1000  # slots
_GRID = list(itertools.product((1, 16, 128), (torch.float32, torch.bfloat16)))

_SUMS = (rivals.INDEX_ADD.name, rivals.SCATTER_ADD.name)
UNIFORM = Goal("`scatter` sum, uniform indices", (Speedup(1, _SUMS),))
COLLIDING = Goal("`scatter` sum, sorted or half to one slot", (Speedup(3, (*_SUMS, COMPILED)),))
SEGMENTS = Goal("`segment_csr`, width 128", (Share(0.85),))
TRAINING = Goal(
    "`scatter_max` and `scatter_softmax` with backward", (Speedup(3, ("PyG",)), Leaner(3, "PyG"))
)
DETERMINISTIC = Goal("`scatter` sum, deterministic", (Speedup(3, (rivals.DETERMINISTIC.name,)),))
SLICES = {
    "update": Goal(
        "`scatter_nd_` update, slices of 16 and more",
        (Speedup(LEVEL, ("index_copy_", "index_put_")),),
    ),
    "add": Goal(
        "`scatter_nd_` add, slices of 16 and more, uniform indices",
        (Speedup(LEVEL, ("index_add_",)),),
    ),
}
COLLIDING_SLICES = Goal(
    "`scatter_nd_` add, slices of 16 and more, sorted or half to one slot",
    (Speedup(3, ("index_add_",)),),
)


def workloads() -> Iterator[Workload]:
    yield from _sums()
    yield from _segments()
    yield from _training()
    yield from _graphs()
    yield _hub()
    yield from _slices()


def _uniform(rows: int = ROWS, slots: int = SLOTS) -> Tensor:
    return torch.randint(slots, (rows,))


_INDICES: dict[str, Callable[[], Tensor]] = {
    "uniform": _uniform,
    "sorted": lambda: _uniform().sort().values,
    "hot": lambda: _uniform().masked_fill(torch.rand(ROWS) < 0.5, 7),
}


def _shrunk(index: Callable[[], Tensor]) -> Tensor:
    """The rows that go to the first slots, so as many for each slot."""
    values = index()
    return values[values < _SAMPLED][: 2 * _SAMPLED * ROWS // SLOTS]


def _quick(width: int, dtype: torch.dtype) -> tuple[str, ...]:
    return GPU if (width, dtype) in ((16, torch.float32), (128, torch.bfloat16)) else ()


def _rows(index: Callable[[], Tensor], slots: int, width: int, dtype: torch.dtype) -> Inputs:
    values = index()
    return torch.randn(len(values), width, dtype=dtype), values, slots


def _sixty_fourths(x: Tensor) -> Tensor:
    """Multiples of 1/64, of which float32 adds a million exactly in any order."""
    return x.mul_(64).round_().div_(64)


def _addends(index: Callable[[], Tensor], slots: int, width: int, dtype: torch.dtype) -> Inputs:
    src, *others = _rows(index, slots, width, dtype)
    return _sixty_fourths(src), *others


def summed(
    case: str, index: Callable[[], Tensor], slots: int, width: int, dtype: torch.dtype, **rest: Any
) -> Workload:
    limits: dict[str, float] = (
        {"launches": 2} if dtype == torch.float32 else {}
    )  # one, and the fill
    if width % 4 == 0:
        limits["reduce_bits"] = 128
    if width == 128:  # 300 instructions for each 16 values of a thread, and accumulators in L2
        limits |= {"instructions": 300 / 16, "atomic_bytes": 32e6}
    return _workload(
        name=f"scatter/{case}",
        dtype=dtype,
        inputs=functools.partial(_addends, index, slots, width, dtype),
        run=lambda src, index, slots: tkernels.scatter(src, index, 0, slots),
        rivals=(*and_compiled(rivals.INDEX_ADD), rivals.SCATTER_ADD, rivals.torch_scatter("sum")),
        limits=limits,
        **rest,
    )


def _sums() -> Iterator[Workload]:
    for (pattern, index), (width, dtype) in itertools.product(_INDICES.items(), _GRID):
        plain = summed(f"{pattern}-{width}", index, SLOTS, width, dtype, quick=_quick(width, dtype))
        if pattern == "uniform":
            yield replace(plain, goal=UNIFORM)
        else:
            combined = {"atomics" if pattern == "sorted" else "hot_atomics": 1 / 8}
            yield replace(plain, goal=COLLIDING, index=index).within(**combined)
    for width in (3, 129):
        yield summed(f"uniform-{width}", _uniform, SLOTS, width, torch.float32)
    yield summed("uniform-512", functools.partial(_uniform, ROWS // 4), SLOTS, 512, torch.float32)
    for rows in (200, 2000, 20_000, 200_000, 2_000_000):
        index, quick = functools.partial(_uniform, rows, rows // 10), BOTH if rows < ROWS else GPU
        yield summed("gcn-edges", index, rows // 10, 64, torch.float32, size=rows, quick=quick)
    for width, dtype in _GRID:
        yield _workload(
            name=f"scatter/deterministic-{width}",
            dtype=dtype,
            inputs=functools.partial(_rows, _uniform, SLOTS, width, dtype),
            sample=functools.partial(_rows, lambda: _shrunk(_uniform), _SAMPLED, width, dtype),
            run=lambda src, index, n: tkernels.scatter(src, index, 0, n, deterministic=True),
            rivals=(rivals.DETERMINISTIC,),
            goal=DETERMINISTIC,
            quick=_quick(width, dtype),
        )


def segmented(
    case: str, index: Callable[[], Tensor], slots: int, width: int, dtype: torch.dtype, **rest: Any
) -> Workload:
    def inputs() -> Inputs:
        src, values, _ = _addends(index, slots, width, dtype)
        return src, torch.searchsorted(values.sort().values, torch.arange(slots + 1))

    return _workload(
        name=f"segment_csr/{case}",
        dtype=dtype,
        inputs=inputs,
        run=tkernels.segment_csr,
        rivals=rivals.SEGMENTS,
        **rest,
    )


def _sampled_segments(pattern: str, width: int, dtype: torch.dtype) -> Workload:
    case, index = f"{pattern}-{width}", _INDICES[pattern]
    sample = segmented(case, lambda: _shrunk(index), _SAMPLED, width, dtype).inputs
    return segmented(case, index, SLOTS, width, dtype, sample=sample)


def _segments() -> Iterator[Workload]:
    for width, dtype in _GRID:
        plain = _sampled_segments("uniform", width, dtype)
        yield replace(plain, goal=SEGMENTS, quick=GPU) if width == 128 else plain
    yield _sampled_segments("hot", 128, torch.float32)


def _values_and_slot_gradients(result: Any, src: Tensor, index: Tensor, *_: Any) -> Any:
    """Libraries share the gradient of a tied maximum differently, but its sum is the same."""
    values, *rest = tensors.within(result)
    gradients = [x for x in rest if x.is_floating_point()]
    return values, [torch.zeros_like(values).index_add_(0, index, x) for x in gradients]


def reduced(
    reduce: str, case: str, index: Callable[[], Tensor], slots: int, width: int,
    dtype: torch.dtype = torch.float32, backward: bool = True, **rest: Any,
) -> Workload:  # fmt: skip
    """`scatter_max` or `scatter_softmax`."""
    function = getattr(tkernels, f"scatter_{reduce}")

    def inputs() -> Inputs:
        src, *others = _rows(index, slots, width, dtype)
        if not backward:
            return src, *others
        return src, *others, torch.randn(slots if reduce == "max" else len(src), width, dtype=dtype)

    if reduce == "max":
        rest["observe"] = _values_and_slot_gradients
    return _workload(
        name=f"scatter_{reduce}/{case}{'-backward' if backward else ''}",
        dtype=dtype,
        inputs=inputs,
        run=lambda src, index, slots: function(src, index, 0, slots),
        rivals=(
            *and_compiled(rivals.TORCH[reduce]),
            rivals.pyg(reduce),
            rivals.torch_scatter(reduce),
        ),
        backward=int(backward),
        limits={} if backward else {"launches": 3 if reduce == "max" and dtype.itemsize < 8 else 4},
        **rest,
    )


def _training() -> Iterator[Workload]:
    graph = functools.partial(_uniform, 200_000, 20_000)
    for reduce, features in (("max", 64), ("softmax", 8)):
        for width, dtype in _GRID:
            common = (reduce, f"uniform-{width}", _uniform, SLOTS, width, dtype)
            yield reduced(*common, goal=TRAINING, quick=_quick(width, dtype))
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            yield reduced(reduce, "uniform-16", _uniform, SLOTS, 16, dtype, backward=False)
        yield reduced(reduce, "hot-16", _INDICES["hot"], SLOTS, 16)
        yield reduced(reduce, "gnn", graph, 20_000, features, quick=BOTH)


def _citations() -> Tensor:
    """Both ends of Cora's 5,429 edges, as its file lists them: grouped by the cited paper."""
    cited = (torch.rand(5429) ** 2.5 * PAPERS).long().sort().values
    return torch.randperm(PAPERS)[torch.cat([cited, torch.randint(PAPERS, (5429,))])]


_GRAPH_LIMITS: dict[str, dict[str, float]] = {
    "scatter/citations": {"issued": 476e3},
    "scatter/power-law": {"issued": 1.32e6},
    "scatter/power-law-sorted": {"issued": 2.41e6, "atomics_issued": 74.8e3},
    "scatter_max/power-law": {"issued": 3.39e6},
    "scatter_max/power-law-sorted": {"issued": 4.71e6, "atomics_issued": 167e3},
    "scatter_max/degree-64": {"issued": 7.35e6, "atomics_issued": 1.02e6},
    "scatter_softmax/citations": {"issued": 723e3, "main_programs": 132},
    "scatter_softmax/power-law": {"issued": 1.47e6},
    "scatter_softmax/power-law-sorted": {"issued": 1.69e6},
}


def _graphs() -> Iterator[Workload]:
    """Small enough that their work is counted whole."""
    graphs: dict[str, tuple[Callable[[], Tensor], int]] = {
        "citations": (_citations, PAPERS),
        "citations-shuffled": (lambda: scenes.shuffled(_citations()), PAPERS),
        "power-law": (functools.partial(scenes.power_law, 20_000, 2000), 2000),
        "power-law-sorted": (lambda: scenes.power_law(20_000, 2000).sort().values, 2000),
        "degree-64": (functools.partial(_uniform, 64 * 1000, 1000), 1000),
    }
    for case, (index, slots) in graphs.items():
        for each in (
            summed(case, index, slots, 64, torch.float32),
            reduced("max", case, index, slots, 64, backward=False),
            reduced("softmax", case, index, slots, 8, backward=False),
        ):
            yield replace(each, sample=each.inputs).within(**_GRAPH_LIMITS.get(each.name, {}))


def _hub() -> Workload:
    """A softmax over sorted edges, an eighth of which go to one node."""

    def inputs() -> Inputs:
        index = scenes.shuffled(_uniform(20_000, 2000).index_fill(0, torch.arange(2500), 7))
        with mode.use(mode.ORDINARY):  # or it would be counted with the call
            return torch.randn(20_000, 8), tkernels.sort_index(index, 2000)

    def unsorted(src: Tensor, index: Any) -> Inputs:
        return src, index.index, index.dim_size

    return _workload(
        name="scatter_softmax/hub-sorted",
        inputs=inputs,
        sample=inputs,
        run=tkernels.scatter_softmax,
        rivals=(replace(rivals.TORCH["softmax"], prepare=unsorted),),
        excerpt=lambda *inputs: None,
        limits={"path": 70_600 / 4, "launches": 3},
    )


def _slices_of(
    reduce: str, index: Callable[[], Tensor], slots: int, width: int, dtype: torch.dtype
) -> Inputs:
    """On a GPU torch lets any duplicate win an update, so duplicates carry the same values."""
    updates, values, _ = _addends(index, slots, width, dtype)
    if reduce == "update":
        updates = updates[values]
    return _sixty_fourths(torch.randn(slots, width, dtype=dtype)), values[:, None], updates


def sliced(
    reduce: str, case: str, index: Callable[[], Tensor], slots: int, width: int,
    dtype: torch.dtype, **rest: Any,
) -> Workload:  # fmt: skip
    adds = reduce == "add"
    by_rows = rivals.INDEX_ADD_ROWS if adds else rivals.INDEX_COPY_ROWS
    return _workload(
        name=f"scatter_nd_/{reduce}-{case}",
        dtype=dtype,
        inputs=functools.partial(_slices_of, reduce, index, slots, width, dtype),
        run=functools.partial(tkernels.scatter_nd_, reduce=reduce),
        rivals=(by_rows, *and_compiled(rivals.index_put(accumulate=adds))),
        sums=adds,
        ceiling="copy" if adds else None,  # an update that loses need not be read
        **rest,
    )


def _slices() -> Iterator[Workload]:
    for (reduce, goal), (width, dtype) in itertools.product(SLICES.items(), _GRID):
        options = {"goal": goal if width >= 16 else None, "quick": _quick(width, dtype)}
        yield sliced(reduce, str(width), _uniform, SLOTS, width, dtype, **options)
    for pattern, (width, dtype) in itertools.product(("sorted", "hot"), _GRID):
        if width >= 16:
            each = sliced("add", f"{pattern}-{width}", _INDICES[pattern], SLOTS, width, dtype)
            # Eager `index_put_` adds a slot's rows one after another, and here one has a million.
            kept = tuple(x for x in each.rivals if pattern != "hot" or x.name != "index_put_")
            quick = _quick(width, dtype) if pattern == "hot" else ()
            yield replace(each, rivals=kept, goal=COLLIDING_SLICES, quick=quick)
    for rows in (200, 2000, 20_000, 200_000, 2_000_000):
        index, quick = functools.partial(_uniform, rows, rows // 10), BOTH if rows < ROWS else GPU
        yield sliced("add", "rows", index, rows // 10, 64, torch.float32, size=rows, quick=quick)
