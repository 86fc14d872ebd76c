"""How a term of the rows is reduced into their slots.

By atomics, unless there is no such atomic (products), the order matters (deterministic sums), or a
few rows would need scratch for a huge target. Then the rows are sorted by slot, and each segment is
reduced in order. So it is too if they come sorted.
"""

import torch
from torch import Tensor

from tkernels.ops.scatter import configs
from tkernels.ops.scatter.kernels import atomic, edges, segmented, terms
from tkernels.ops.scatter.kernels.segmented import CHUNK
from tkernels.ops.scatter.kernels.slots import Slots
from tkernels.ops.scatter.kernels.walk import Partials, Segments
from tkernels.ops.scatter.problem import VECTOR, Matrix, Problem, Term, column
from tkernels.runtime import checks, dtypes
from tkernels.runtime.call import Call, stable_sort
from tkernels.runtime.layout import NARROW_LIMIT, cdiv
from tkernels.tuning import configure

SPARSE_ELEMENTS = 2**24
"""Up to this many accumulators, it is not worth a sort to spare an in-place call its scratch."""

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size

_BLOCK, _WARPS = configs.INDICES_ONLY["ROWS"], configs.INDICES_ONLY["num_warps"]


def simplify(out: Tensor, src: Tensor, reduce: str) -> tuple[Tensor, Tensor, str]:
    """An equal reduction that the kernels have: none adds bools or unsigned integers."""
    if out.dtype == torch.bool and reduce == "add":
        return out, src, "max"
    if not out.dtype.is_signed and reduce in ("add", "mul"):
        signed = SIGNED[out.itemsize]  # wrapping arithmetic is the same on these
        return out.view(signed), src.view(signed), reduce
    return out, src, reduce


def reduce_term(
    problem: Problem, out: Tensor, term: Term, reduce: str, deterministic: bool,
    in_place: bool = False, counts: Tensor | None = None,
) -> None:  # fmt: skip
    """A mean leaves the number of rows in each slot in `counts`, if that is given."""
    if in_place and problem.slots.n_rows == 0:
        return
    is_few = in_place and is_sparse(problem.slots, problem.cols)
    is_few = is_few and not _is_own_accumulator(out, reduce, True)
    if problem.segments or is_few or needs_order(out.dtype, reduce, deterministic):
        segments = problem.segments or sort(problem, in_place)
        role = "target" if in_place else "result"
        by_segments(problem, segments, problem.per_slot(out), term, reduce, role, counts)
    else:
        problem.tuned_as = sum_or_max(out.dtype, reduce)
        _by_atomics(problem, out, term, reduce, in_place, counts)


def start_totals(problem: Problem, *accumulators: tuple[Matrix, str]) -> None:
    """Before `total`, for all its accumulators at once."""
    if problem.segments is None:
        clear(problem, *accumulators)


def total(problem: Problem, totals: Matrix, term: Term, reduce: str) -> None:
    """Reduce into accumulators that a later kernel will read."""
    if problem.segments is None:
        accumulate(problem, totals, term, reduce)
    else:
        by_segments(problem, problem.segments, totals, term, reduce, "totals")


def needs_order(dtype: torch.dtype, reduce: str, deterministic: bool) -> bool:
    return reduce == "mul" or (
        deterministic and dtype.is_floating_point and reduce in ("add", "mean")
    )


def sum_or_max(dtype: torch.dtype, reduce: str) -> str:
    """What a reduction is tuned as. Bools are added by a maximum."""
    return "max" if reduce in ("max", "min") or dtype is torch.bool else "sum"


def is_sparse(slots: Slots, width: int) -> bool:
    """Whether `width` values for every slot would be many, and out of proportion to the rows."""
    return slots.n_slots * width > SPARSE_ELEMENTS and slots.n_slots > 64 * slots.n_rows


def _is_own_accumulator(out: Tensor, reduce: str, in_place: bool) -> bool:
    suits = reduce == "add" or (in_place and reduce != "mean")
    return suits and accumulator_dtype(out.dtype, reduce) == out.dtype


def accumulator_dtype(dtype: torch.dtype, reduce: str) -> torch.dtype:
    """`kernels/accumulators.py` gives the reasons."""
    if dtype.is_floating_point and reduce not in ("max", "min"):
        return dtypes.working_float(dtype)
    if reduce == "mean":
        return dtype if dtype.itemsize == 8 else torch.int64
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def _by_atomics(
    problem: Problem, out: Tensor, term: Term, reduce: str, in_place: bool, counted: Tensor | None
) -> None:
    if problem.cols == 0 and reduce == "mean":  # there are only indices to check
        reduce = "add"
        if counted is not None:
            problem.call.torch_step(Tensor.zero_, [counted])
    result = problem.per_slot(out)
    if _is_own_accumulator(out, reduce, in_place):
        if not in_place:
            problem.call.torch_step(Tensor.zero_, [out])
        accumulate(problem, result, term, reduce)
        return

    dtype, counts = accumulator_dtype(out.dtype, reduce), None
    if not in_place and dtype.itemsize == out.itemsize:  # each result replaces its accumulator
        totals = result if dtype == out.dtype else problem.per_slot(out.view(dtype))
    else:
        totals = problem.scratch(dtype)
    atomic_op = "add" if reduce == "mean" else reduce
    # The identity of max or min marks an empty slot, unless it is also a value that may occur.
    identity_is_a_value = not out.dtype.is_floating_point and out.itemsize >= 4
    if in_place and reduce != "mean":
        views = problem.view(totals), problem.view(result)
        problem.launch_on_slots(atomic.widen_kernel, True, views, reduce)
    elif problem.cols and (reduce == "mean" or identity_is_a_value):
        counts = problem.scratch_column() if counted is None else (counted, None)
        clear(problem, (totals, atomic_op), (counts, "add"), in_place=in_place)
        one = Term(edges.one, sources=term.sources) if term.sources else Term(terms.one)
        accumulate(problem.indices_only(), counts, one, "add")
    else:
        clear(problem, (totals, atomic_op))
    accumulate(problem, totals, term, atomic_op)
    args = problem.view(result), problem.view(totals), counts and problem.view(counts)
    problem.launch_on_slots(atomic.finalize_kernel, in_place, args, reduce)


def clear(problem: Problem, *accumulators: tuple[Matrix, str], in_place: bool = False) -> None:
    """Start accumulators, each given with its reduction, from its identity, in one launch."""
    matrices, reductions = zip(*accumulators)  # noqa: B905
    problem.call.key += reductions
    views = tuple(map(problem.view, matrices))
    problem.launch_on_slots(atomic.clear_kernel, in_place, (views, reductions))


def accumulate(problem: Problem, totals: Matrix, term: Term, reduce: str) -> None:
    # Only float32 has vector atomics. For the others, neighbouring lanes should hold neighbouring
    # columns, so that the atomics of a warp fall in few sectors.
    slots, vector = problem.slots, VECTOR if totals[0].dtype == torch.float32 else 1
    args = problem.view(totals, vector), problem.operands(term, vector), slots
    problem.launch(atomic.accumulate_kernel, slots.n_rows, args, term.fn, reduce, vector=vector)


def sort_slots(call: Call, slots: Slots, order: Tensor | None = None) -> tuple[Tensor, ...]:
    """The rows' slots as they come and in ascending order, and the row that each came from."""
    n_rows = slots.n_rows
    checks.axis_limit("scatter", "the rows to sort for a product or a deterministic sum", n_rows)
    narrow = torch.int32 if max(n_rows, slots.n_slots) < NARROW_LIMIT else torch.int64
    unsorted, ascending = call.empty((n_rows,), narrow), call.empty((n_rows,), narrow)
    order = call.empty((n_rows,), torch.int64) if order is None else order
    if n_rows:
        call.launch(segmented.slot_kernel, cdiv(n_rows, _BLOCK), _WARPS, (unsorted, slots), _BLOCK)
        call.torch_step(stable_sort, [ascending, order], [unsorted])
    return unsorted, ascending, order


def find_offsets(call: Call, segments: Segments, ascending: Tensor, n_slots: int) -> None:
    args, programs = (segments, column(call, ascending), n_slots), segments.n_segments // _BLOCK + 1
    call.launch(segmented.offsets_kernel, programs, _WARPS, args, _BLOCK)


def sort(problem: Problem, in_place: bool = False) -> Segments:
    """A segment for each slot; in place, for each row instead unless that makes more."""
    call, n_rows, n_slots = problem.call, problem.slots.n_rows, problem.slots.n_slots
    _, ascending, order = sort_slots(call, problem.slots)
    n_segments = min(n_rows, n_slots) if in_place else n_slots
    offsets = column(call, call.empty((n_segments + 1,), ascending.dtype))
    call.key.append(in_place)
    slot_ptr = ascending if in_place else None
    segments = Segments(offsets, n_segments, n_rows, column(call, order), slot_ptr, False)
    find_offsets(call, segments, ascending, n_slots)
    return segments


def by_segments(
    problem: Problem, segments: Segments, out: Matrix, term: Term, reduce: str, role: str,
    counts: Tensor | None = None,
) -> None:  # fmt: skip
    """`role` is that of `out` in `segment_kernel`."""
    call, vector = problem.call, configs.segment_vector(problem.dtype)
    space = configs.EDGE_SEGMENT if term.sources else configs.SEGMENT
    config = configure(call, space, problem.dtype, segments.n_rows, problem.cols)
    has_spans, chunks = problem.segments is not None, segments.n_rows // CHUNK.value
    spans = chunks // CHUNK.value if has_spans else 0
    totals = problem.scratch(accumulator_dtype(out[0].dtype, reduce), chunks + spans or 1)
    edge_counts = call.empty((chunks + spans or 1,), torch.int32) if term.sources else None
    partials = Partials(edge_counts, has_spans, problem.view(totals, vector))
    operands, partly = problem.operands(term, vector), "add" if reduce == "mean" else reduce
    problem.launch(
        segmented.chunk_kernel, chunks, (partials, operands, segments), term.fn, partly,
        vector=vector, config=config,
    )  # fmt: skip
    if has_spans:
        problem.launch(
            segmented.chunk_kernel, spans, (partials, None, segments), None, partly,
            vector=vector, config=config,
        )  # fmt: skip
    results = problem.view(out, vector), None if counts is None else column(call, counts)
    problem.launch(
        segmented.segment_kernel, segments.n_segments, (*results, partials, operands, segments),
        term.fn, reduce, role, vector=vector, config=config,
    )  # fmt: skip
